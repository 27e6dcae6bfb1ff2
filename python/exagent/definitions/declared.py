"""Finds the classes that type hints declare. Stored values are rebuilt only as one of those."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

from exagent.definitions.hints import is_alias
from exagent.values.type_notes import RETURNS

Classes: TypeAlias = dict[str, Any]
"""Classes by their module and name. A tool's whole return type is under "returns" and its name."""

NOT_THE_USERS = ("builtins", "typing", "collections", "enum", "abc", "exagent")


def classes_in(hints: Iterable[Any]) -> Classes:
    """The classes in these hints, with those of their fields, and their subclasses."""
    found: Classes = {}
    seen, todo = dict[int, Any](), list(hints)
    while todo:
        if seen.get(id(hint := todo.pop())) is hint:
            continue
        seen[id(hint)] = hint
        if is_alias(hint):
            todo.append(hint.__value__)
        elif origin := get_origin(hint):
            todo += map(type, get_args(hint)) if origin is Literal else [origin, *get_args(hint)]
        elif isinstance(hint, type) and _is_worth_rebuilding(hint):
            found[f"{hint.__module__}:{hint.__qualname__}"] = hint
            todo += [*_hints_of_fields(hint), *type.__subclasses__(hint)]
    return found


def look_up(tables: Iterable[Classes], name: str) -> Any:
    """What is declared under a stored name. A class may have moved, if no other has its name."""
    module, _, own = name.partition(":")
    namesakes = set()
    for classes in tables:
        if name in classes:
            return classes[name]
        for key, hint in classes.items():
            if key.endswith(f":{own}") and RETURNS not in (module, key.partition(":")[0]):
                namesakes.add(hint)
    return namesakes.pop() if len(namesakes) == 1 else None


def _is_worth_rebuilding(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in NOT_THE_USERS and cls.__name__ != "BaseModel"


def _hints_of_fields(cls: type) -> list[Any]:
    if fields := getattr(cls, "__pydantic_fields__", None):
        return [field.annotation for field in fields.values()]
    with suppress(AttributeError, NameError, TypeError):
        return [*get_type_hints(cls).values()]
    return []
