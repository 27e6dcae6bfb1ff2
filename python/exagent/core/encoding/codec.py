"""Events as CBOR, in a form that can grow.

An event is an array of its name and then its fields, in order. How a field is stored follows from
its type. A field that was added after its class was released is keyword-only and has a default.
Those that differ from it go in one last map, by name, so an event with none is stored as before.

Whatever a later exagent may have added (a name, a field or a value of a `Literal`) raises
`NewerFormat`.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin

import attrs
import cbor2

from exagent.core.encoding.names import EVENTS, NAMES, PARTS
from exagent.core.types.ledger import Amount
from exagent.values.errors import NewerFormat
from exagent.values.messages import Effect
from exagent.values.normalise import Json
from exagent.values.runs import Request

Convert: TypeAlias = Callable[[Any], Any]


def encode(events: Iterable[object]) -> bytes:
    """The body of a commit that holds these events."""
    return cbor2.dumps([_layouts[type(event)].pack(event) for event in events])


def decode(body: bytes, names: Mapping[str, type] = EVENTS) -> list[Any]:
    """The events in a commit's body, which `primitives.verify` must have checked."""
    return [unpack(row, names) for row in cbor2.loads(body)]


def pack(item: Any) -> Json:
    """An event, or a part of one, as a JSON array."""
    return _layouts[type(item)].pack(item)


def unpack(row: Json, names: Mapping[str, type] = PARTS) -> Any:
    """The object that `pack` made this array of."""
    if (cls := names.get(row[0])) is None:
        raise _newer(f"an event or a value named {row[0]!r}")
    return _layouts[cls].unpack(row)


def describe(item: Any) -> Json:
    """An event, or a part of one, as a JSON object for people to read."""
    if isinstance(item, Amount):
        return {name: count for name, count in item._asdict().items() if count}
    if isinstance(item, tuple):
        return [describe(each) for each in item]
    if type(item) not in NAMES:
        return item
    fields = attrs.asdict(item, recurse=False)
    shown = {name: describe(value) for name, value in fields.items() if value is not None}
    return {"type": NAMES[type(item)], **shown}


class _Form(NamedTuple):
    """How a value of one type is stored. Where a function is None, the value stays as it is."""

    pack: Convert | None = None
    unpack: Convert | None = None


class _Layout(NamedTuple):
    """How the objects of one class are stored."""

    pack: Convert
    unpack: Convert


class _Layouts(dict[type, _Layout]):
    """Makes each layout on its first use, since most programs meet few kinds of event."""

    def __missing__(self, cls: type) -> _Layout:
        fields = attrs.fields(cls)
        defaults = {each.name: each.default for each in fields if each.kw_only}
        # `measure` passes over an added field of an event only while it is None.
        if cls is not Request and any(each is not None for each in defaults.values()):
            raise TypeError(f"The keyword-only fields of {cls.__name__} must default to None.")
        positional = {each.name: _form(each.type) for each in fields if not each.kw_only}
        added = {each.name: _form(each.type) for each in fields if each.kw_only}
        packer = _packer(cls, positional, added, defaults)
        self[cls] = _Layout(packer, _unpacker(cls, positional, added))
        return self[cls]


_layouts = _Layouts()


def _packer(
    cls: type, positional: dict[str, _Form], added: dict[str, _Form], defaults: dict[str, Any]
) -> Convert:
    # One call reads all the fields. Reading the class too keeps the result a tuple, and leaves a
    # place for the name.
    read = attrgetter("__class__", *positional) if positional else lambda _: [None]
    name = NAMES[cls]
    read_added = attrgetter(*added) if added else None
    unset = tuple(defaults.values()) if len(added) > 1 else next(iter(defaults.values()), None)
    packers = [(n, form.pack) for n, form in enumerate(positional.values(), 1) if form.pack]

    def pack_one(item: Any) -> Json:
        row = [*read(item)]
        row[0] = name
        for index, convert in packers:
            if value := row[index]:  # None and an empty sequence are stored as they are.
                row[index] = convert(value)
        if read_added and read_added(item) != unset:
            row.append(_pack_added(item, added, defaults))
        return row

    return pack_one


def _unpacker(cls: type, positional: dict[str, _Form], added: dict[str, _Form]) -> Convert:
    size = len(positional)
    unpackers = [(n, form.unpack) for n, form in enumerate(positional.values()) if form.unpack]

    def unpack_one(row: Json) -> Any:
        values = row[1 : size + 1]
        for index, convert in unpackers:
            if index < len(values) and (value := values[index]) is not None:
                values[index] = convert(value)
        if len(row) <= size + 1:
            return cls(*values)
        return cls(*values, **_unpack_added(row[0], row[size + 1 :], added))

    return unpack_one


def _form(hint: Any) -> _Form:
    origin, inner = get_origin(hint), get_args(hint)
    if hint is Amount:
        return _Form(list, _amount)
    if hint in NAMES:
        return _Form(pack, unpack)
    # Format 1 stored a model's effect as the user spelt it. Any unknown one counts as a write.
    if origin is Literal and hint is not Effect:
        return _Form(None, _Choices(zip(inner, inner, strict=True)).__getitem__)
    if origin is tuple or (origin is list and _form(inner[0]) != _Form()):
        item = _form(inner[0])
        return _Form(_each(list, item.pack), _each(origin, item.unpack))
    if origin in (Union, UnionType):
        forms = {_form(each) for each in inner if each is not NoneType}
        if len(forms) > 1:
            raise TypeError(f"The members of {hint} are stored in different ways.")
        return forms.pop()
    return _Form()


def _pack_added(item: Any, added: dict[str, _Form], defaults: dict[str, Any]) -> Json:
    return {
        name: _apply(form.pack, value)
        for name, form in added.items()
        if (value := getattr(item, name)) != defaults[name]
    }


def _unpack_added(name: str, rest: list[Json], added: dict[str, _Form]) -> dict[str, Any]:
    """The added fields of an object, from what follows its positional ones."""
    values = rest[0]
    if len(rest) > 1 or type(values) is not dict or not values:
        raise _newer(f"more fields in {name!r}")
    if unknown := values.keys() - added.keys():
        raise _newer(f"the field {min(unknown)!r} of {name!r}")
    return {key: _apply(added[key].unpack, value) for key, value in values.items()}


def _apply(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _each(collect: Convert, convert: Convert | None) -> Convert:
    return (lambda values: collect(map(convert, values))) if convert else collect


def _amount(counts: list[int]) -> Amount:
    if len(counts) > len(Amount._fields):
        raise _newer("another kind of cost")
    return Amount._make(counts)


class _Choices(dict[str, str]):
    """Maps each value of a `Literal` to itself."""

    def __missing__(self, value: str) -> str:
        raise _newer(f"the value {value!r}")


def _newer(what: str) -> NewerFormat:
    return NewerFormat(f"it has {what}, which this exagent does not know")
