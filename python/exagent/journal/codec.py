"""Events as CBOR. Each is an array of a name from a closed table, and then its fields in order."""

import json
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import attrs
import cbor2

from exagent._native import digest
from exagent.core import events, results
from exagent.core.events import Event
from exagent.core.ledger import Amount
from exagent.values.messages import ModelResponse, ToolCall
from exagent.values.normalise import Json
from exagent.values.runs import Question, Request

# The names are part of the stored format. None is longer than the ten bytes that `measure` allows.
EVENTS: dict[str, type[Event]] = {
    "tick": events.Tick,
    "create": events.Created,
    "claim": events.Claimed,
    "recover": events.Recovered,
    "halt": events.Halted,
    "extend": events.Extended,
    "stop": events.Stopped,
    "open": events.Opened,
    "brief": events.Briefed,
    "object": events.Objected,
    "succeed": events.Succeeded,
    "fail": events.Failed,
    "check": events.Checked,
    "intent": events.Intent,
    "prompt": events.ModelIntent,
    "reconcile": events.ReconcileIntent,
    "outcome": events.Outcome,
    "late": events.Late,
    "close": events.Closed,
    "raise": events.Raised,
    "decide": events.Decided,
}
PARTS: dict[str, type] = {
    "returned": results.Returned,
    "omitted": results.Omitted,
    "responded": results.Responded,
    "refused": results.Refused,
    "asked": results.Asked,
    "outage": results.Unavailable,
    "crashed": results.Crashed,
    "lost": results.Lost,
    "unstarted": results.NotStarted,
    "not_done": results.NotFoundDone,
    "approve": results.Approve,
    "deny": results.Deny,
    "answer": results.Answer,
    "landed": results.Landed,
    "not_landed": results.NotLanded,
    "response": ModelResponse,
    "call": ToolCall,
    "question": Question,
    "request": Request,
}
NAMES = {cls: name for name, cls in (EVENTS | PARTS).items()}


def pack(item: Any) -> Json:
    name, values, nested = _SHAPES[type(item)]
    packed = [name, *values(item)]
    for index, field in nested:
        if packed[index] is not None:
            packed[index] = field.pack(packed[index])
    return packed


def unpack(packed: Json, table: dict[str, Any] = PARTS) -> Any:
    cls = table[packed[0]]
    for index, field in _SHAPES[cls][2]:
        if packed[index] is not None:
            packed[index] = field.unpack(packed[index])
    return cls(*packed[1:])


def encode(batch: Iterable[Event]) -> bytes:
    return cbor2.dumps([*map(pack, batch)])


def decode(body: bytes) -> list[Event]:
    """Only for a body that Rust has validated."""
    return [unpack(packed, EVENTS) for packed in cbor2.loads(body)]


def encode_request(request: Request) -> bytes:
    """An index row lies outside the chain, so it has a digest of its own."""
    packed = pack(request)
    return json.dumps([digest(packed), packed], ensure_ascii=False).encode()


def decode_request(body: bytes) -> Request:
    expected, packed = json.loads(body)
    if digest(packed) != expected:
        raise ValueError("its digest does not match")
    request: Request = unpack(packed, {"request": Request})
    return request


def describe(item: Any) -> Json:
    """An event or one of its parts as a JSON object, for people to read."""
    if isinstance(item, Amount):
        return {name: count for name, count in item._asdict().items() if count}
    if isinstance(item, tuple):
        return [describe(each) for each in item]
    if type(item) not in NAMES:
        return item
    fields = {
        name: describe(value)
        for name, value in attrs.asdict(item, recurse=False).items()
        if value is not None
    }
    return {"type": NAMES[type(item)], **fields}


class _Field(NamedTuple):
    pack: Callable[[Any], Json]
    unpack: Callable[[Json], Any]


_AMOUNT = _Field(list, Amount._make)
_PART = _Field(pack, unpack)
# The fields that are not plain JSON, by name.
_NESTED = {
    "hold": _AMOUNT,
    "cost": _AMOUNT,
    "calls": _Field(lambda calls: [*map(pack, calls)], lambda calls: tuple(map(unpack, calls))),
    **dict.fromkeys(["result", "response", "question", "problem", "verdict"], _PART),
}


def _shape(cls: type) -> tuple[str, Callable[[Any], Iterable[Any]], list[tuple[int, _Field]]]:
    fields = attrs.fields(cls)
    names = [field.name for field in fields]
    nested = [
        (index, _NESTED[field.name])
        for index, field in enumerate(fields, 1)
        if field.name in _NESTED and field.type is not Json
    ]
    if len(names) > 1:
        return NAMES[cls], attrgetter(*names), nested
    return NAMES[cls], lambda item: map(item.__getattribute__, names), nested


_SHAPES = {cls: _shape(cls) for cls in NAMES}
