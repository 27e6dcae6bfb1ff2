"""Events as CBOR, in a form that can grow.

An event is an array of its name and then its fields, in order. How a field is stored follows from
its type. A field that was added after its class was released is keyword-only and defaults to None.
Those that are set go in one last map, by name, so an event that sets none is stored as before.

Whatever a later exagent may have added (a name, a field or a value of a `Literal`) raises
`NewerFormat`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, Union, get_args, get_origin

import attrs
import cbor2

from exagent.core.encoding.names import EVENTS, NAMES, PARTS
from exagent.core.types.ledger import Amount
from exagent.values.errors import NewerFormat
from exagent.values.normalise import Json

Convert: TypeAlias = Callable[[Any], Any]


def encode(events: Iterable[object]) -> bytes:
    """The body of a commit that holds these events."""
    return cbor2.dumps([*map(pack, events)])


def decode(body: bytes, names: Mapping[str, type] = EVENTS) -> list[Any]:
    """The events in a commit's body, which `primitives.verify` must have checked."""
    return [unpack(row, names) for row in cbor2.loads(body)]


def pack(item: Any) -> Json:
    """An event, or a part of one, as a JSON array."""
    cls: type = type(item)
    name, read, packers, _, added = _layout(cls)
    row = [name, *read(item)]
    for index, convert in packers:
        row[index] = convert(row[index])
    if added and (extra := _pack_added(item, added)):
        row.append(extra)
    return row


def unpack(row: Json, names: Mapping[str, type] = PARTS) -> Any:
    """The object that `pack` made this array of. It changes the array."""
    name, *values = row
    if name not in names:
        raise _newer(f"an event or a value named {name!r}")
    cls: Any = names[name]
    _, _, _, unpackers, added = _layout(cls)
    for index, convert in unpackers:
        if index < len(values):
            values[index] = convert(values[index])
    if len(values) <= len(cls.__match_args__):
        return cls(*values)
    extra = values.pop()
    if len(values) > len(cls.__match_args__) or type(extra) is not dict or not extra:
        raise _newer(f"more fields in {name!r}")
    if unknown := extra.keys() - added.keys():
        raise _newer(f"the field {min(unknown)!r} of {name!r}")
    return cls(*values, **{key: _apply(added[key].unpack, value) for key, value in extra.items()})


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

    name: str
    read: Callable[[Any], Iterable[Any]]
    """Returns the values of the positional fields."""
    packers: list[tuple[int, Convert]]
    unpackers: list[tuple[int, Convert]]
    added: dict[str, _Form]


@cache
def _layout(cls: type) -> _Layout:
    fields = attrs.fields(cls)
    if any(each.kw_only and each.default is not None for each in fields):
        raise TypeError(f"The keyword-only fields of {cls.__name__} must default to None.")
    names = [each.name for each in fields if not each.kw_only]
    forms = {each.name: _form(each.type) for each in fields}
    in_order = [forms.pop(name) for name in names]
    return _Layout(
        name=NAMES[cls],
        # `attrgetter` is the faster, but returns a tuple only for two names or more.
        read=attrgetter(*names) if names[1:] else lambda item: [getattr(item, n) for n in names],
        packers=[(n, form.pack) for n, form in enumerate(in_order, 1) if form.pack],
        unpackers=[(n, form.unpack) for n, form in enumerate(in_order) if form.unpack],
        added=forms,
    )


def _form(hint: Any) -> _Form:
    origin, inner = get_origin(hint), get_args(hint)
    if hint is Amount:
        return _Form(list, _amount)
    if hint in NAMES:
        return _Form(pack, unpack)
    if origin is Literal:
        return _Form(None, partial(_choice, frozenset(inner)))
    if origin is tuple or (origin is list and _form(inner[0]) != _Form()):
        item = _form(inner[0])
        return _Form(partial(_each, list, item.pack), partial(_each, origin, item.unpack))
    if origin in (Union, UnionType):
        forms = {_form(each) for each in inner if each is not NoneType}
        if len(forms) > 1:
            raise TypeError(f"The members of {hint} are stored in different ways.")
        form = forms.pop()
        return _Form(*(f and partial(_apply, f) for f in form)) if NoneType in inner else form
    return _Form()


def _pack_added(item: Any, added: dict[str, _Form]) -> Json:
    values = {name: _apply(form.pack, getattr(item, name)) for name, form in added.items()}
    return {name: value for name, value in values.items() if value is not None}


def _apply(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _each(collect: Convert, convert: Convert | None, values: Iterable[Any]) -> Any:
    return collect(values if convert is None else map(convert, values))


def _amount(counts: list[int]) -> Amount:
    if len(counts) > len(Amount._fields):
        raise _newer("another kind of cost")
    return Amount(*counts)


def _choice(choices: frozenset[str], value: str) -> str:
    if value not in choices:
        raise _newer(f"the value {value!r}")
    return value


def _newer(what: str) -> NewerFormat:
    return NewerFormat(f"it has {what}, which this exagent does not know")
