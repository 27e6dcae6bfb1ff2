"""Tells the project's modules from installed ones, and reads their source without running it."""

import importlib.machinery
import importlib.util
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from exagent.definitions.assignments import Assignments, Chain, Import, Statement, assignments_in

STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Module(NamedTuple):
    """A module of the project, which need not have been imported."""

    name: str
    package: str
    source: Assignments


class Project:
    """The tool's own package, and all code that is neither installed nor Python's."""

    def __init__(self, package: str, loaded_by: float) -> None:
        """A file that has changed since `loaded_by` may not be what runs, so it is not read."""
        self._package, self._loaded_by = package, loaded_by
        self._sources: dict[str, Assignments | None] = {}
        self._followed: set[object] = set()

    def has(self, namespace: Mapping[str, Any]) -> bool:
        """Whether the module with these globals is the project's."""
        file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
        return self._has_file(str(namespace.get("__name__")), file)

    def has_class(self, cls: type) -> bool:
        module = sys.modules.get(str(cls.__module__))
        return module is not None and self.has(vars(module))

    def source(self, file: str | None) -> Assignments | None:
        if file and file not in self._sources:
            self._sources[file] = None
            with suppress(OSError, SyntaxError):
                if os.stat(file).st_ctime <= self._loaded_by:
                    linecache.checkcache(file)
                    self._sources[file] = assignments_in("".join(linecache.getlines(file)))
        return self._sources.get(file or "")

    def follow(
        self, origin: Import, package: str | None, attributes: frozenset[str]
    ) -> Iterator[tuple[str, Statement]]:
        """The statements behind an import that may not have run, and behind all that they name.

        Only sources are read, so the answer does not depend on what this process has imported.
        """
        try:
            name = importlib.util.resolve_name(origin.module, package)
        except ImportError:
            return
        if origin.name and (module := self._module(name)):
            yield from self._follow_name(module, (origin.name,), attributes)
        if module := self._module(f"{name}.{origin.name}" if origin.name else name):
            for attribute in attributes:
                if self._is_new(module.name, attribute, attributes):
                    yield from self.follow(Import(module.name, attribute), None, attributes)

    def _follow_name(
        self, module: Module, chain: Chain, attributes: frozenset[str]
    ) -> Iterator[tuple[str, Statement]]:
        name, source = chain[0], module.source
        if self._is_new(module.name, name):
            for found in (*source.of_name.get(name, ()), *source.definitions(name)):
                yield name, found
                for used in found.chains | found.hints:
                    yield from self._follow_name(module, used, frozenset(used[1:]))
        for origin in source.imports.get(name, ()):
            if self._is_new(module.name, origin, attributes):
                yield from self.follow(origin, module.package, attributes)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._followed
        self._followed.add(key)
        return is_new

    def _module(self, name: str) -> Module | None:
        first, *rest = name.split(".")
        try:
            spec = importlib.util.find_spec(first)
        except (ImportError, ValueError):
            return None
        for part in rest:  # `importlib.util` would import the packages on the way.
            folders = spec and spec.submodule_search_locations
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if folders else None
        if spec is None:
            return None
        file = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if not (os.path.exists(file) and self._has_file(name, file)):
            return None
        is_package = spec.submodule_search_locations is not None
        source = self.source(file if file.endswith(".py") else None) or assignments_in("")
        return Module(name, name if is_package else name.rpartition(".")[0], source)

    def _has_file(self, module: str, file: str) -> bool:
        package, is_installed = module.partition(".")[0], f"-packages{os.sep}" in file
        if package == "exagent" or (file.startswith(STANDARD_LIBRARY) and not is_installed):
            return False
        return package == self._package or bool(file and not is_installed)
