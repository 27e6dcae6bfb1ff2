"""Lets a value pass from the user's code to the user's code through JSON, and arrive as it was.

`types_of` makes the notes that are stored beside the JSON, and `restore` follows them. Stored data
chooses no code: a note names one of a fixed set of kinds, or a class that today's hints declare.
"""

import base64
import dataclasses
import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs

from exagent._native import canonical
from exagent.definitions.unset_fields import UNSET, unset_in, with_unset
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import ExAgentError, InvalidInput
from exagent.values.files import MARK, File
from exagent.values.foreign import conversion_of
from exagent.values.normalise import Json, as_text, copy_json, normalise, omitted
from exagent.values.read_only import plain_type
from exagent.values.type_notes import (
    CLASS,
    KIND,
    OMITTED,
    RETURNS,
    SECRET,
    TEXT,
    Types,
    of_part,
    of_parts,
)

Declared: TypeAlias = Callable[[str], Any]
"""Returns what today's hints declare under a name from a note, or None."""
Otherwise: TypeAlias = Literal["refuse", "plain", "stand_in"]
"""What `restore` does with an instance that it cannot rebuild."""

HOW = "how"
"""How an instance is rebuilt: "validate", "never", or by default from its fields alone."""
UNDECLARED = (
    "no type hint declares it. Declare its type where it is returned or received, or convert it to "
    "dicts and lists."
)
DOES_NOT_COME_BACK = (
    "its JSON does not give the same value again, as with a table, a private attribute or a field "
    "that holds a subclass of its type. Convert it to dicts and lists."
)
HAS_SECRET = (
    "it has a secret, which would turn into asterisks. Keep the secret in `deps`, or pass "
    "`get_secret_value()` to store it in the clear"
)


def _timedelta(text: str) -> Any:
    from pydantic import TypeAdapter  # pydantic is slow to import.

    return TypeAdapter(timedelta).validate_python(text)


KINDS: dict[str, tuple[type, Callable[[Any], object]]] = {
    "decimal": (Decimal, lambda number: Decimal(str(number))),
    "datetime": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
    "time": (time, time.fromisoformat),
    "timedelta": (timedelta, _timedelta),
    "uuid": (UUID, UUID),
    "path": (Path, Path),
    "bytes": (bytes, base64.b64decode),
    "bytearray": (bytearray, lambda text: bytearray(base64.b64decode(text))),
    "float": (float, float),
    "tuple": (tuple, tuple),
    "frozenset": (frozenset, frozenset),
    "set": (Set, set),
    "counter": (Counter, Counter),
    "ordered": (OrderedDict, OrderedDict),
}
"""The types that survive without being declared, and how each is read from its JSON."""


FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, Decimal)}
"""What a `defaultdict` may make its defaults with."""


class Typed(NamedTuple):
    """A value as it is stored."""

    json: Json
    types: Types


class Unrebuilt(InvalidInput):
    """A stored value cannot be given to the user's code as what it was."""


class StandIn:
    """The plain form of an instance that was not rebuilt. A validator may make something of it."""

    refusal: Unrebuilt


def keep(value: object) -> Typed:
    """The value as it is stored. Raises `InvalidInput` if it cannot be."""
    try:
        stored = normalise(value)
    except TypeError as error:  # pydantic raises this for a set of records.
        raise InvalidInput(f"A {type(value).__name__} cannot be stored: {error}") from error
    return Typed(stored, without_secrets(types_of(value, stored)))


def without_secrets(types: Types) -> Types:
    """Return the notes, unless they tell of a secret."""
    if types == SECRET:
        raise InvalidInput(f"The value cannot be stored: {HAS_SECRET}.")
    for key, part in types.items() if type(types) is dict else ():
        if key.startswith("."):
            without_secrets(part)
    return types


def types_of(value: Any, stored: Json) -> Types:
    """The notes for a value whose JSON is `stored`."""
    if stored is value or stored is None or (kind := plain_type(value)) in (str, File):
        return None
    if kind is list:
        return _of_items(value, stored)
    if type(stored) is dict and len(stored) == 1 and type(stored.get("omitted")) is str:
        return None if kind is dict and value.keys() == stored.keys() else OMITTED
    if isinstance(value, Mapping):
        notes = _of_mapping(value, stored)
        return notes if kind is dict else _of_special_mapping(value, notes or {})
    if hasattr(kind, "get_secret_value"):
        return SECRET
    name = _kind_of(kind)
    if name in ("set", "frozenset", "tuple"):
        items = value if name == "tuple" else sorted(value, key=lambda v: canonical(normalise(v)))
        return {KIND: name, **(_of_items(items, stored) or {})}
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # Only pandas has them.
        return {KIND: name, CLASS: _name_of(kind), HOW: "never"}
    if name in ("datetime", "time") and isinstance(value.tzinfo, ZoneInfo):
        return {KIND: name, "zone": value.tzinfo.key}
    if name in ("datetime", "time") and value.fold:
        return {KIND: name, "fold": 1}
    if name:
        return name if type(stored) is str else None  # A finite float is plain.
    return _of_instance(value, stored)


def restore(
    stored: Json, types: Types, declared: Declared | None = None, otherwise: Otherwise = "refuse"
) -> Any:
    """A copy of a stored value, with the types that it had."""
    if not types:
        return copy_json(stored)
    return _Restorer(cache(declared or (lambda _: None)), otherwise).restore(stored, types)


def by_field_name(kind: type, fields: Any) -> Any:
    """A pydantic model is stored by its aliases for writing, which it may be unable to read."""
    if not (type(fields) is dict and (declared := getattr(kind, "__pydantic_fields__", None))):
        return fields
    own = {field.serialization_alias: name for name, field in declared.items()}
    return {own.get(key, key): item for key, item in fields.items()}


def refuse_stand_ins(value: object) -> None:
    """Raise if validation has let a `StandIn` through, as it does where no type is declared."""
    if isinstance(value, StandIn):
        raise value.refusal
    if isinstance(value, dict | list | tuple | set | frozenset):
        for part in value.items() if isinstance(value, dict) else value:
            refuse_stand_ins(part)


@cache
def _kind_of(kind: type) -> str | None:
    if issubclass(kind, Enum) or hasattr(kind, "_fields"):
        return None
    return next((name for name, (base, _) in KINDS.items() if issubclass(kind, base)), None)


def _of_items(items: Iterable[object], stored: Json) -> Types:
    if type(stored) is not list:  # A marker stands in its place.
        return None
    return of_parts(enumerate(map(types_of, items, stored)))


def _of_mapping(value: Mapping[Any, object], stored: Json) -> Types:
    if type(stored) is not dict or len(stored) != len(value):
        return None
    notes = {}
    for (key, item), (text, part) in zip(value.items(), stored.items(), strict=True):
        if part is not item and (types := types_of(item, part)):
            notes[f".{text}"] = types
        if type(key) is not str and not text.startswith("omitted key"):
            plain = keep(tuple(key) if isinstance(key, tuple) else key)
            notes[f"#{text}"] = [type(plain.json) is str, plain.types]
    return notes or None


def _of_special_mapping(value: Mapping[Any, object], notes: Types) -> Types:
    kind: type = type(value)
    if isinstance(value, defaultdict) and (factory := value.default_factory):
        if FACTORIES.get(name := getattr(factory, "__name__", "")) is factory:
            return notes | {"factory": name}
        return notes | {CLASS: _name_of(kind), HOW: "never"}
    return notes | {KIND: name} if (name := _kind_of(kind) or "") else notes or None


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _of_instance(value: Any, stored: Json) -> Types:
    kind: type = type(value)
    name = _name_of(kind)
    least_size, simplify = conversion_of(kind)
    try:  # It may be that only some of its fields could be stored.
        if least_size and least_size(value) > MAX_SLOT:
            return {CLASS: name, HOW: "never"}
        simpler = simplify(value)
    except Exception:
        return {CLASS: name, HOW: "never"}
    inner = types_of(simpler, stored)
    is_scalar = isinstance(value, str | int) or getattr(value, "shape", None) == ()
    if is_scalar and not isinstance(value, Enum):  # It is equal to the Python value.
        return inner
    notes = {KIND: inner} if type(inner) is str else dict(inner or {})
    how = _how_to_rebuild(value, stored, notes)
    if hasattr(kind, "model_fields_set") and (unset := unset_in(value)):
        notes[UNSET] = unset
    return notes | {CLASS: name} | ({HOW: how} if how else {})


def _how_to_rebuild(value: Any, stored: Json, notes: Types) -> str | None:
    """Find the way that gives this instance again, now that it is at hand to compare with."""
    kind: Any = type(value)
    if isinstance(value, Enum) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return None
    names = _field_names(kind)
    if names is not None and _own_attributes(value) <= set(names):
        return None
    if names is not None or hasattr(kind, "__pydantic_fields__") or type(stored) is str:
        for how in (None, "validate"):
            with suppress(Exception):
                again = _build(kind, restore(stored, notes, otherwise="plain"), how)
                is_equal = again == value or kind.__eq__ is object.__eq__
                if is_equal and _own_attributes(again) == _own_attributes(value):
                    return how
    return "never"


def _field_names(kind: type) -> list[str] | None:
    if attrs.has(kind):
        return [field.name for field in attrs.fields(kind)]
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__pydantic_fields__"):
        return [field.name for field in dataclasses.fields(kind)]
    return None


def _own_attributes(value: object) -> set[str]:
    """The names in an instance's `__dict__`, apart from those that only cache a property."""
    names, kind = getattr(value, "__dict__", ()), type(value)
    return {name for name in names if not isinstance(getattr(kind, name, None), cached_property)}


def _build(kind: Any, fields: Any, how: str | None) -> Any:
    """Make an instance. The user's validators and initialisers run only if `how` says so."""
    from exagent.definitions.outputs import output_for  # pydantic is slow to import.

    if issubclass(kind, Enum):
        return kind(fields)
    if issubclass(kind, tuple):
        return kind(**fields)
    fields = by_field_name(kind, fields)
    names = _field_names(kind)
    if how or names is None or fields.keys() != set(names):  # Its class may have changed since.
        return output_for(kind).build(fields, checked=bool(how))
    instance = object.__new__(kind)
    for name, field in fields.items():
        object.__setattr__(instance, name, field)
    return instance


@attrs.frozen
class _Restorer:
    """Follows notes. One that does not fit its value, as after an approver's edit, is ignored."""

    declared: Declared
    otherwise: Otherwise

    def restore(self, stored: Json, types: Types) -> Any:
        if not types or (type(stored) is dict and MARK in stored):
            return copy_json(stored)
        if types == SECRET and self.otherwise == "plain":
            return omitted(InvalidInput(HAS_SECRET))
        if types == SECRET:
            raise Unrebuilt(f"The value cannot be passed on: {HAS_SECRET}.")
        if types == OMITTED:
            return self._otherwise(stored, Unrebuilt(f"It cannot be passed on. {as_text(stored)}"))
        notes = {KIND: types} if type(types) is str else types
        if CLASS in notes:
            return self._instance(stored, notes)
        if TEXT in notes:
            return notes[TEXT]
        if RETURNS in notes:
            return self._as_returned(stored, notes[RETURNS])
        return self._without_class(stored, notes)

    def _without_class(self, stored: Json, notes: Types) -> Any:
        value = stored
        if type(stored) is list:
            value = [self.restore(item, of_part(notes, n)) for n, item in enumerate(stored)]
        elif type(stored) is dict:
            value = {
                self._key(key, notes): self.restore(item, of_part(notes, key))
                for key, item in stored.items()
            }
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            if KIND in notes:
                value = KINDS[notes[KIND]][1](value)
            if "factory" in notes:
                value = defaultdict(FACTORIES[notes["factory"]], value)
            if "fold" in notes:
                value = value.replace(fold=1)
            if "zone" in notes:
                zone = ZoneInfo(notes["zone"])
                value = (
                    value.replace(tzinfo=zone) if type(value) is time else value.astimezone(zone)
                )
        return value

    def _key(self, text: str, notes: Types) -> Any:
        is_text, types = notes.get(f"#{text}", (True, None))
        return self.restore(text if is_text else json.loads(text), types)

    def _instance(self, stored: Json, notes: Types) -> Any:
        name, how = notes[CLASS].partition(":")[2], notes.get(HOW)
        kind, why = self.declared(notes[CLASS]), UNDECLARED
        if how == "never":
            why = f"{HAS_SECRET}." if f'"{SECRET}"' in as_text(notes) else DOES_NOT_COME_BACK
        elif kind:
            # A validator makes what it needs of the plain forms of an instance's fields.
            is_validated = how or _field_names(kind) is None
            inner = _Restorer(self.declared, "plain") if is_validated else self
            try:
                built = _build(kind, inner._without_class(stored, notes), how)
            except (ExAgentError, AttributeError, TypeError, ValueError) as error:
                why = f"it no longer fits its class. {error}"
            else:
                return with_unset(built, notes.get(UNSET))
        refusal = Unrebuilt(f"A {name} cannot be passed on as it was, because {why}")
        # A validator would make another such record of the plain form, without what was lost.
        is_record = kind and (_field_names(kind) or hasattr(kind, "__pydantic_fields__"))
        if is_record and how and self.otherwise == "stand_in":
            raise refusal
        return self._otherwise(self._without_class(stored, notes), refusal)

    def _otherwise(self, plain: Any, refusal: Unrebuilt) -> Any:
        if self.otherwise == "refuse":
            raise refusal
        if self.otherwise == "plain" or type(plain) not in (dict, list, str, int, float):
            return plain
        base: type = type(plain)
        stand_in = _stand_in_for(base)(plain)
        stand_in.refusal = refusal
        return stand_in

    def _as_returned(self, stored: Json, tool: str) -> Any:
        from exagent.definitions.outputs import output_for  # pydantic is slow to import.

        with suppress(ExAgentError, TypeError):
            if hint := self.declared(f"{RETURNS}:{tool}"):
                return output_for(hint).load(stored)
        return copy_json(stored)


@cache
def _stand_in_for(base: type) -> Any:
    return type(base.__name__, (StandIn, base), {})
