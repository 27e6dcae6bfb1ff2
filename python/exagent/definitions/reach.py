"""Finds the project's code and constants that a function reaches by name, for its version.

It runs none of that code. Where it cannot tell which class an attribute belongs to, it takes that
attribute of every class that was reached: covering too much only asks for an approval again.
"""

import dataclasses
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial, partialmethod
from pathlib import PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

import attrs

from exagent._native import digest
from exagent.definitions.assignments import Chain, Import, Statement
from exagent.definitions.project import Project
from exagent.definitions.signatures import layers
from exagent.definitions.uses import Uses, uses_of

Namespace: TypeAlias = dict[str, Any]

PLAIN = (str, bytes, int, float, Decimal, date, time, timedelta, UUID, PurePath, type(None))
MAX_TABLE = 1000
"""A dict or a list of up to this many items is searched for functions."""


class Composite:
    """The base of a definition that stands for other code, as an agent does for its tools."""

    __slots__ = ()

    def made_of(self) -> Iterable[object]:
        raise NotImplementedError


class Reached(NamedTuple):
    """What a function reaches."""

    parts: dict[str, str]
    """A digest of each thing, under a name that a person would know it by."""
    objects: list[object]
    attributes: set[str]


def reached_from(
    function: Callable[..., Any],
    *,
    loaded_by: float,
    stop_at: object = None,
    libraries: tuple[str, ...] = (),
) -> Reached:
    """Nothing is followed into `stop_at`, whose version is known otherwise.

    `loaded_by` is a time by which the function's modules had been loaded. Its own package
    counts as the project's, unless the name of that begins as one of `libraries` does.
    """
    *_, own = layers(function)
    package = str(getattr(own, "__module__", "")).split(".")[0]
    project = Project("" if package.startswith(libraries) else package, loaded_by)
    return _Search(function, project, stop_at).run()


class _Search:
    """One walk from a function through all that it reaches."""

    def __init__(self, function: Callable[..., Any], project: Project, stop_at: object) -> None:
        *outer, self._own = layers(function)
        self._project = project
        self._own_partials = [] if stop_at else [it for it in outer if type(it) is partial]
        self._todo: list[tuple[object, bool]] = [(function, True)]
        """Each thing to visit, and whether the values that it holds count. Those of what a module
        names do not, since its source says how they came about."""
        self._seen: dict[object, object] = {(id(stop_at), each): None for each in (True, False)}
        self._parts = defaultdict[str, set[str]](set)
        self._attributes: set[str] = set()
        self._classes: dict[tuple[int, bool], type] = {}
        """The classes that were reached, by their id and whether their constants count."""

    def run(self) -> Reached:
        size = -1
        while size != len(self._seen):
            size = len(self._seen)
            while self._todo:
                value, with_values = self._todo.pop()
                if self._is_new((id(value), with_values), value):
                    self._visit(value, with_values)
            for (_, has_constants), cls in list(self._classes.items()):
                self._visit_members(cls, self._attributes, has_constants)
        parts = {name: digest(sorted(each)) for name, each in sorted(self._parts.items())}
        return Reached(parts, [*self._seen.values()], self._attributes)

    def _is_new(self, key: object, value: object = None) -> bool:
        """`value` is kept, so that its id is not used again."""
        is_new = key not in self._seen
        self._seen.setdefault(key, value)
        return is_new

    # Objects

    def _visit(self, value: Any, with_values: bool) -> None:
        kind = type(value)  # `isinstance` would wake a lazy proxy.
        inside: list[object] = [inspect.getattr_static(value, "__wrapped__", None)]
        if issubclass(kind, Composite):
            inside += value.made_of()
        elif kind is FunctionType:
            self._visit_function(value, with_values)
            inside.append(vars(value).get("registry"))  # That of `singledispatch`.
        elif kind is MethodType:
            owner = value.__self__
            self._add_class(owner if issubclass(type(owner), type) else type(owner))
            inside.append(value.__func__)
        elif issubclass(kind, partial | partialmethod):
            self._visit_partial(value, with_values)
            inside.append(value.func)
        elif issubclass(kind, staticmethod | classmethod | cached_property | property):
            inside += (getattr(value, name, None) for name in ("__func__", "func", "fget", "fset"))
        elif issubclass(kind, tuple | frozenset):
            inside += value
        elif kind in (dict, list, MappingProxyType) and len(value) <= MAX_TABLE:
            items = list(value if kind is list else value.values())
            inside += (each for each in items if issubclass(type(each), FunctionType | type))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif self._project.has_class(kind):
            self._add_class(kind)
            inside.append(inspect.getattr_static(kind, "__call__", None))
        self._todo += ((each, with_values) for each in inside)

    def _visit_function(self, function: FunctionType, with_values: bool) -> None:
        namespace = function.__globals__
        if function is not self._own and not self._project.has(namespace):
            return
        uses = uses_of(function)
        if function is not self._own:
            self._parts[f"the function {_short(uses.code.co_qualname)}"].add(uses.version)
        self._attributes |= uses.attributes
        for chain in uses.globals:
            self._visit_global(namespace, chain, is_rebound=chain[0] in uses.rebinds)
        for chain in uses.hints:
            self._visit_hint(namespace, chain)
        for origin in uses.imports:
            self._follow(origin, namespace, uses.attributes)
        self._visit_closure(function, uses, with_values)

    def _visit_closure(self, function: FunctionType, uses: Uses, with_values: bool) -> None:
        source = self._project.source(function.__globals__.get("__file__"))
        outermost = uses.code.co_qualname.partition(".<locals>")[0].rpartition(".")[2]
        rebound = {"__class__", *uses.rebinds, *(source.rebound[outermost] if source else ())}
        for name, cell in zip(uses.code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if name not in rebound:
                    self._visit_value(name, cell.cell_contents, with_values)
                    for chain in (each for each in uses.cells if each[0] == name):
                        self._visit_module(cell.cell_contents, chain[1:])
        # A default may hold what a closure would. The tool's own defaults are in its schema.
        if function is not self._own and "<locals>" in uses.code.co_qualname:
            by_name = function.__kwdefaults__ or {}
            for default in (*(function.__defaults__ or ()), *by_name.values()):
                self._visit_value(f"a default of {uses.code.co_name}", default, with_values)

    def _visit_partial(self, bound: "partial[Any]", with_values: bool) -> None:
        # `version_of` already has the texts and numbers of the tool's own partials.
        is_own = any(bound is each for each in self._own_partials)
        is_known = is_own and not hasattr(bound, "__wrapped__")
        for name, value in [*enumerate(bound.args, 1), *bound.keywords.items()]:
            if not (is_known and issubclass(type(value), str | int | float)):
                label = name if type(name) is str else f"argument {name}"
                self._visit_value(label, value, with_values)

    def _visit_value(self, name: str, value: object, counts: bool) -> None:
        if counts and (text := _plain_text(value)) is not None:
            self._parts[f"the value of {name}"].add(text)
        self._todo.append((value, counts))

    # Names in modules

    def _visit_global(self, namespace: Namespace, chain: Chain, is_rebound: bool = False) -> None:
        name = chain[0]
        if _is_special(name) or not self._is_new((id(namespace), chain), namespace):
            return
        value, source = namespace.get(name), self._project.source(namespace.get("__file__"))
        self._visit_module(value, chain[1:])
        if source is None:
            self._visit_value(name, value, counts=name in namespace and not is_rebound)
            return
        is_assigned = self._add(f"the constant {name}", namespace, source.of_name.get(name, ()))
        for origin in (*source.imports.get(name, ()), *source.imports.get("*", ())):
            is_assigned |= self._visit_import(namespace, chain, origin)
        if not issubclass(type(value), type) and not _has_function(value):
            # A decorator has put something else in the function's place.
            self._add(f"the function {name}", namespace, source.definitions(name))
        # What any other variable holds at this moment may depend on what the process has done.
        if not is_assigned or callable(value) or issubclass(type(value), Composite | dict | list):
            self._todo.append((value, False))

    def _visit_import(self, namespace: Namespace, chain: Chain, origin: Import) -> bool:
        """Follow a name to the module that it was imported from. Returns whether it is there."""
        name = chain[0]
        if name not in namespace and origin.name != "*":  # It is imported only for type checkers.
            self._follow(origin, namespace, frozenset(chain[1:]))
            return True
        original = name if origin.name == "*" else origin.name
        with suppress(ImportError, KeyError):
            module = importlib.util.resolve_name(origin.module, namespace.get("__package__"))
            if original in (home := vars(sys.modules[module])):
                if self._project.has(home):
                    self._visit_global(home, (original, *chain[1:]))
                    return True
                if original != name and _plain_text(home[original]):
                    self._parts[f"the constant {name}"].add(f"{module}.{original}")
        return False

    def _visit_module(self, module: Any, chain: Chain) -> None:
        if chain and issubclass(type(module), ModuleType) and self._project.has(vars(module)):
            self._visit_global(vars(module), chain)

    def _visit_hint(self, namespace: Namespace, chain: Chain) -> None:
        """A hint names a class whose methods may be called. Fields of data are not constants."""
        name, *rest = chain
        value, source = namespace.get(name), self._project.source(namespace.get("__file__"))
        if issubclass(type(value), ModuleType) and rest:
            self._visit_hint(vars(value), tuple(rest))
        elif issubclass(type(value), type):
            self._add_class(value, has_constants=not _is_data(value))
        elif source and name not in namespace:
            for origin in source.imports.get(name, ()):
                self._follow(origin, namespace, frozenset(rest))
        elif (
            source and self._project.has(namespace) and self._is_new((id(namespace), "hint", name))
        ):
            for alias in source.of_name.get(name, ()):
                for each in alias.chains:
                    self._visit_hint(namespace, each)

    def _follow(self, origin: Import, namespace: Namespace, attributes: frozenset[str]) -> None:
        for name, found in self._project.follow(origin, namespace.get("__package__"), attributes):
            self._parts[f"the imported {name}"].add(found.text)

    def _add(self, label: str, namespace: Namespace, statements: Iterable[Statement]) -> bool:
        """Cover these statements, in their order, and what they name. Returns whether any exist."""
        if found := list(statements):
            self._parts[label].add(digest([each.text for each in found]))
        for each in found:
            self._attributes |= each.attributes
            for chain in each.chains:
                self._visit_global(namespace, chain)
        return bool(found)

    # Classes

    def _add_class(self, cls: Any, has_constants: bool = True) -> None:
        self._classes[id(cls), has_constants] = cls

    def _visit_class(self, cls: type) -> None:
        """Code that names a class may make an instance, which runs what it does not name."""
        self._add_class(cls)
        for base in filter(self._project.has_class, cls.__mro__):
            names = {
                name for name, member in vars(base).items() if _is_called_unnamed(name, member)
            }
            source = self._project.source(getattr(sys.modules[base.__module__], "__file__", None))
            if source and _is_data(base):
                names.update(source.fields_of(base.__qualname__))
            if decorators := vars(base).get("__pydantic_decorators__"):
                kinds = ("field_validators", "model_validators", "field_serializers")
                names.update(name for each in kinds for name in getattr(decorators, each))
            self._visit_members(base, names, has_constants=True)

    def _visit_members(self, cls: type, names: Iterable[str], has_constants: bool) -> None:
        for base in filter(self._project.has_class, cls.__mro__):
            namespace = vars(sys.modules[base.__module__])
            source = self._project.source(namespace.get("__file__"))
            for name in list(names):
                if not self._is_new((id(base), name, has_constants), base):
                    continue
                path, member = f"{base.__qualname__}.{name}", vars(base).get(name)
                found = source.of_name.get(path, []) if source else []
                for chain in (each for statement in found for each in statement.hints):
                    self._visit_hint(namespace, chain)
                if has_constants or not _is_field(base, name):
                    self._add(f"the constant {_short(path)}", namespace, found)
                if hasattr(type(member), "__get__") or callable(member):
                    self._todo.append((member, False))
                elif has_constants and source is None and name in vars(base):
                    self._visit_value(_short(path), member, counts=True)


def _has_function(value: object) -> bool:
    """Whether the value is a function, or says which one it wraps."""
    return type(value) is FunctionType or bool(inspect.getattr_static(value, "__wrapped__", None))


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_called_unnamed(name: str, member: object) -> bool:
    """Whether Python calls this method by itself. Generated ones are left out."""
    is_written = type(member) is FunctionType and not member.__code__.co_filename.startswith("<")
    return is_written and (_is_special(name) or name == "model_post_init")


def _is_data(cls: Any) -> bool:
    has_fields = dataclasses.is_dataclass(cls) or attrs.has(cls) or hasattr(cls, "model_fields")
    return has_fields or issubclass(cls, Enum | tuple | dict)


def _is_field(cls: type, name: str) -> bool:
    """Whether an attribute of a class of data is a field, and not a constant beside the fields."""
    hint = inspect.get_annotations(cls).get(name)
    return issubclass(cls, Enum) or (hint is not None and "ClassVar" not in str(hint))


def _plain_text(value: Any) -> str | None:
    """A text for an immutable plain value, which is the same in every process. Otherwise None."""
    kind: Any = type(value)
    if issubclass(kind, Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, PLAIN):
        return ascii(value)
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        value = tuple(getattr(value, field.name, None) for field in dataclasses.fields(kind))
    elif hasattr(kind, "__pydantic_fields__") and getattr(kind, "model_config", {}).get("frozen"):
        value = tuple(vars(value).values())
    elif not issubclass(kind, tuple | frozenset):
        return None
    texts = [text for each in value if (text := _plain_text(each)) is not None]
    if len(texts) < len(value):
        return None
    return str(sorted(texts) if issubclass(kind, frozenset) else texts)


def _short(qualified: str) -> str:
    return qualified.rpartition("<locals>.")[2]
