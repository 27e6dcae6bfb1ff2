"""Finds the project's code and constants that a function reaches by name, for its version.

Where it cannot tell which class an attribute belongs to, it takes that attribute of every class
that was reached. Covering too much only asks for an approval again.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias
from uuid import UUID

from exagent._native import digest
from exagent.definitions.assignments import Assignments, assignments_in
from exagent.definitions.signatures import layers
from exagent.definitions.uses import uses_of

Namespace: TypeAlias = dict[str, Any]

PLAIN = (str, bytes, int, float, Decimal, date, time, timedelta, UUID, PurePath, Enum, type(None))
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class Composite:
    """The base of a definition that stands for other code, as an agent does for its tools."""

    __slots__ = ()

    def made_of(self) -> Iterable[object]:
        raise NotImplementedError


def reached_from(
    function: Callable[..., Any], *, loaded_by: float, stop_at: object = None
) -> dict[str, str]:
    """A digest of each thing that the function reaches, under a name that a person would know.

    A file that has changed since the time `loaded_by` may not be what this process runs, so its
    source is not believed. Nothing is followed into `stop_at`, whose version is known otherwise.
    """
    return _Search(function, loaded_by, stop_at).parts()


class _Search:
    """One walk from a function through all that it reaches."""

    def __init__(self, function: Callable[..., Any], loaded_by: float, stop_at: object) -> None:
        *self._outer, self._own = layers(function)
        self._package = str(getattr(self._own, "__module__", "")).partition(".")[0]
        self._loaded_by, self._has_own_version = loaded_by, stop_at is None
        self._todo: list[object] = [function]
        self._seen: dict[object, object] = {id(stop_at): stop_at}
        self._parts = defaultdict[str, set[str]](set)
        self._attributes: set[str] = set()
        self._classes: dict[type, bool] = {}
        """The classes that were reached, and whether their constants count, or only methods."""
        self._sources: dict[int, Assignments | None] = {}

    def parts(self) -> dict[str, str]:
        while True:
            while self._todo:
                if self._is_new(id(value := self._todo.pop()), value):
                    self._visit(value)
            size = len(self._seen)
            for cls, has_constants in list(self._classes.items()):
                self._visit_members(cls, has_constants)
            if len(self._seen) == size:
                return {name: digest(sorted(each)) for name, each in sorted(self._parts.items())}

    def _is_new(self, key: object, value: object = None) -> bool:
        """`value` is kept, so that its id is not used again."""
        is_new = key not in self._seen
        self._seen.setdefault(key, value)
        return is_new

    def _visit(self, value: Any) -> None:
        kind = type(value)  # `isinstance` would wake a lazy proxy.
        self._todo.append(inspect.getattr_static(value, "__wrapped__", None))
        if issubclass(kind, Composite):
            self._todo += value.made_of()
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._todo.append(value.__func__)
            owner = value.__self__
            self._add_class(owner if issubclass(type(owner), type) else type(owner))
        elif issubclass(kind, partial):
            self._visit_partial(value)
        elif issubclass(kind, staticmethod | classmethod):
            self._todo.append(value.__func__)
        elif issubclass(kind, property | cached_property):
            self._todo.append(value.fget if issubclass(kind, property) else value.func)
        elif issubclass(kind, tuple | frozenset):
            self._todo += value
        elif issubclass(kind, type):
            self._add_class(value)
            for base in filter(self._is_project_class, value.__mro__):
                self._todo += (each for name, each in vars(base).items() if _is_special(name, each))
        elif self._is_project_class(kind):
            self._add_class(kind)
            self._todo.append(inspect.getattr_static(kind, "__call__", None))

    def _visit_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        if function is not self._own and not self._is_project(namespace):
            return
        uses = uses_of(function)
        if function is not self._own:
            self._parts[f"the function {_short(uses.code.co_qualname)}"].add(uses.version)
        self._attributes |= uses.attributes
        for name in uses.names:
            self._visit_global(namespace, name, uses.attributes, name in uses.rebinds)
        for name in uses.hinted:
            if issubclass(type(hint := namespace.get(name)), type):
                self._classes.setdefault(hint, False)  # type: ignore[arg-type]
        for name in uses.imports:
            self._visit_module(self._import(name, namespace), uses.attributes)
        for name, cell in zip(uses.code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if name not in uses.rebinds and name != "__class__":
                    self._visit_value(name, cell.cell_contents)
                    self._visit_module(cell.cell_contents, uses.attributes)

    def _visit_partial(self, bound: "partial[Any]") -> None:
        self._todo.append(bound.func)
        is_own = self._has_own_version and any(bound is each for each in self._outer)
        for name, value in [*enumerate(bound.args, 1), *bound.keywords.items()]:
            # `version_of` has the texts and numbers of the tool's own partials.
            is_known = is_own and not hasattr(bound, "__wrapped__")
            if not (is_known and issubclass(type(value), str | int | float)):
                self._visit_value(name if type(name) is str else f"argument {name}", value)

    def _visit_value(self, name: str, value: object) -> None:
        if (text := _plain_text(value)) is None:
            self._todo.append(value)
        else:
            self._parts[f"the value of {name}"].add(text)

    def _visit_global(
        self, namespace: Namespace, name: str, attributes: frozenset[str], is_rebound: bool = False
    ) -> None:
        if name.startswith("__") and name.endswith("__"):
            return
        if not self._is_new((id(namespace), name, attributes), namespace):
            return
        value, source = namespace.get(name), self._source(namespace)
        self._visit_module(value, attributes)
        if source is None:
            if name in namespace and not is_rebound:
                self._visit_value(name, value)
            return
        is_assigned = self._visit_assignments(namespace, name, name)
        for module, original in (*source.imports.get(name, ()), *source.imports.get("*", ())):
            home, original = self._import(module, namespace), name if original == "*" else original
            if home and original in vars(home):
                self._visit_global(vars(home), original, attributes)
                is_assigned = True
        # What any other variable holds at this moment may depend on what the process has done.
        if not is_assigned or callable(value) or issubclass(type(value), Composite):
            self._todo.append(value)

    def _visit_assignments(self, namespace: Namespace, name: str, label: str) -> bool:
        source = self._source(namespace)
        found = source.of_name.get(name, []) if source else []
        if found and self._is_new((id(namespace), name), namespace):
            self._parts[f"the constant {label}"].add(digest([each.text for each in found]))
            for each in found:
                self._attributes |= each.attributes
                for used in each.names - {name}:
                    self._visit_global(namespace, used, each.attributes)
        return bool(found)

    def _visit_module(self, module: Any, attributes: frozenset[str]) -> None:
        if issubclass(type(module), ModuleType) and self._is_project(vars(module)):
            for name in attributes & vars(module).keys():
                self._visit_global(vars(module), name, attributes)

    def _visit_members(self, cls: type, has_constants: bool) -> None:
        for base in filter(self._is_project_class, cls.__mro__):
            namespace = vars(sys.modules[base.__module__])
            for name in list(self._attributes):
                if not self._is_new((base, name, has_constants)):
                    continue
                path, member = f"{base.__qualname__}.{name}", vars(base).get(name)
                is_assigned = has_constants and self._visit_assignments(
                    namespace, path, _short(path)
                )
                if hasattr(type(member), "__get__") or callable(member):
                    self._todo.append(member)
                elif has_constants and not is_assigned and name in vars(base):
                    self._visit_value(_short(path), member)

    def _add_class(self, cls: type) -> None:
        self._classes[cls] = True

    def _source(self, namespace: Namespace) -> Assignments | None:
        if id(namespace) not in self._sources:
            self._sources[id(namespace)], file = None, namespace.get("__file__") or ""
            with suppress(OSError, SyntaxError):
                if os.stat(file).st_ctime <= self._loaded_by:
                    linecache.checkcache(file)
                    self._sources[id(namespace)] = assignments_in("".join(linecache.getlines(file)))
        return self._sources[id(namespace)]

    def _import(self, name: str, namespace: Namespace) -> ModuleType | None:
        """Import a module of the project, since the version must not depend on whether it was."""
        with suppress(Exception):
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            package = name.partition(".")[0]
            spec = importlib.util.find_spec(package)
            file = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            is_file = file and os.path.exists(file)  # A built-in module's origin is only a word.
            if is_file and self._is_project({"__name__": package, "__file__": file}):
                return importlib.import_module(name)
        return None

    def _is_project_class(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        return module is not None and self._is_project(vars(module))

    def _is_project(self, namespace: Namespace) -> bool:
        """Whether a module is the tool's own package, or is neither installed nor Python's."""
        package = str(namespace.get("__name__")).partition(".")[0]
        file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
        if package == "exagent" or (file.startswith(STANDARD_LIBRARY) and "-packages" not in file):
            return False
        return package == self._package or bool(file and "-packages" + os.sep not in file)


def _is_special(name: str, member: object) -> bool:
    """Whether Python calls this method without its name. Generated ones are left out."""
    is_written = type(member) is FunctionType and not member.__code__.co_filename.startswith("<")
    return name.startswith("__") and name.endswith("__") and is_written


def _plain_text(value: Any) -> str | None:
    """A text for an immutable plain value, which is the same in every process. Otherwise None."""
    kind = type(value)
    if issubclass(kind, PLAIN):
        return ascii(value)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        value = tuple(getattr(value, field.name, None) for field in dataclasses.fields(kind))
    elif not issubclass(kind, tuple | frozenset):
        return None
    texts = [text for each in value if (text := _plain_text(each)) is not None]
    if len(texts) < len(value):
        return None
    return str(sorted(texts) if issubclass(kind, frozenset) else texts)


def _short(qualified: str) -> str:
    return qualified.rpartition("<locals>.")[2]
