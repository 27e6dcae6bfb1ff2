"""Events as CBOR. Each is an array of a name from a closed table, and then its fields in order."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import cbor2

from exagent._native import digest
from exagent.core.multi_run import conversation, session, shared_budget
from exagent.core.types import events, results
from exagent.core.types.events import Event
from exagent.core.types.ledger import Amount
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
    "shape": events.Shaped,
    "compute": events.Computed,
    "pause": events.Paused,
    "drain": events.Draining,
    "wait": events.Waited,
    "resume": events.Resumed,
    "brief": events.RequestPrepared,
    "recall": events.Recalled,
    "steer": events.Steered,
    "hear": events.Heard,
    "hook": events.Hooked,
    "compact": events.Compacted,
    "review": events.Reviewed,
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
_SHARED: dict[str, type] = {
    "tick": events.Tick,
    "fund": shared_budget.Funded,
    "park": shared_budget.Parked,
    "consume": shared_budget.Consumed,
}
CONVERSATION_EVENTS = _SHARED | {
    "begin": conversation.ConversationCreated,
    "queue": conversation.Queued,
    "turn": conversation.TurnOpened,
    "reset": conversation.Reset,
}
SESSION_EVENTS = _SHARED | {
    "convene": session.SessionCreated,
    "join": session.Joined,
    "leave": session.Left,
    "act": session.Acted,
    "update": session.Updated,
    "say": session.Said,
    "pass": session.Passed,
    "cue": session.TurnRunAssigned,
    "switch": session.Switched,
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
    "suspended": results.Suspended,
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
NAMES = {cls: name for name, cls in (EVENTS | CONVERSATION_EVENTS | SESSION_EVENTS | PARTS).items()}


def pack(item: Any) -> Json:
    return _PACKERS[type(item)](item)


def unpack(packed: Json, table: dict[str, Any] = PARTS) -> Any:
    return _UNPACKERS[table[packed[0]]](*packed)


def encode(batch: Iterable[object]) -> bytes:
    return cbor2.dumps([_PACKERS[type(event)](event) for event in batch])


def decode(body: bytes, table: dict[str, Any] = EVENTS) -> list[Any]:
    """Only for a body that Rust has validated."""
    return [unpack(packed, table) for packed in cbor2.loads(body)]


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


# How the fields that are not plain JSON are packed and unpacked, by name.
_AMOUNT = "[*{0}]", "Amount(*{0})"
_PART = "{0} and pack({0})", "{0} and unpack({0})"
_NESTED = {
    "hold": _AMOUNT,
    "cost": _AMOUNT,
    "calls": ("[*map(pack, {0})]", "tuple(map(unpack, {0}))"),
    **dict.fromkeys(["result", "response", "question", "problem", "verdict", "instead"], _PART),
}


def _compile(cls: type) -> tuple[Callable[[Any], Json], Callable[..., Any]]:
    """One expression each way, written from the class as attrs writes `__init__`: for speed."""
    names, packed, unpacked = [], [repr(NAMES[cls])], []
    for field in attrs.fields(cls):
        out, back = ("{0}", "{0}") if field.type is Json else _NESTED.get(field.name, ("{0}",) * 2)
        names.append(field.name)
        packed.append(out.format(f"item.{field.name}"))
        unpacked.append(back.format(field.name))
    scope = {"cls": cls, "pack": pack, "unpack": unpack, "Amount": Amount}
    return (
        eval(f"lambda item: [{', '.join(packed)}]", scope),
        eval(f"lambda _, {', '.join(names)}: cls({', '.join(unpacked)})", scope),
    )


class _Compiled(dict[type, Callable[..., Any]]):
    """Each on its first use, since most programs meet few kinds of event."""

    def __init__(self, direction: int) -> None:
        self._direction = direction

    def __missing__(self, cls: type) -> Callable[..., Any]:
        self[cls] = _compile(cls)[self._direction]
        return self[cls]


_PACKERS, _UNPACKERS = _Compiled(0), _Compiled(1)
