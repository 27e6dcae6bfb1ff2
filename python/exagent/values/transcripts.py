"""Messages that come from a program: reads them, makes them fit to send, and stores them as rows.

Providers refuse a history in which a call and its result are not side by side, or in which two
calls have one id. Other programs' histories often are so, and a filter can easily make one so.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

from attrs import evolve

from exagent.values.errors import InvalidInput
from exagent.values.files import File
from exagent.values.messages import (
    CallStatus,
    Message,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.normalise import Json, as_text, normalise
from exagent.values.openai_messages import from_openai
from exagent.values.text import clip

MAX_MESSAGES = 100_000
NO_RESULT = "No result of this call was recorded, so it is not known whether it took effect."


def rows_of(given: object, what: str) -> list[Json]:
    """The stored form of a list of exagent's messages, or of OpenAI Chat's."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"{what} must be a list of messages, not {type(given).__name__}.")
    messages: list[Message] = []
    for index, item in enumerate(given):
        if index >= MAX_MESSAGES:
            raise InvalidInput(f"{what} may have {MAX_MESSAGES} messages.")
        try:
            messages += _read(item, is_first=not messages)
        except InvalidInput as error:
            raise InvalidInput(f"Message {index} of {what} cannot be read: {error}") from None
    rows: list[Json] = normalise([*map(_row, _paired(messages))])
    return rows


def messages_in(rows: Sequence[Json]) -> list[Message]:
    return [*map(_message, rows)]


def _read(item: Any, *, is_first: bool) -> list[Message]:
    if isinstance(item, Message):
        message: Message | None = item
    elif isinstance(item, Mapping):
        message = from_openai(item, is_first=is_first)
    elif hasattr(item, "model_dump"):  # The SDK's own object, as programs append it to a list.
        message = from_openai(item.model_dump(), is_first=is_first)
    else:
        raise InvalidInput(f"it is a {type(item).__name__}, and neither a message nor a dict.")
    if isinstance(message, ToolResult) and message.status not in get_args(CallStatus):
        raise InvalidInput(f"its status is none of: {', '.join(get_args(CallStatus))}.")
    if isinstance(message, ModelResponse):
        if not all(isinstance(call, ToolCall) for call in message.calls):
            raise InvalidInput("its calls are not all of the class ToolCall.")
        return [message] if message.content or message.calls else []
    return [] if message is None or message == UserMessage("") else [message]


def _paired(messages: list[Message]) -> list[Message]:
    """Each call is followed by one result, and has an id of its own."""
    steps: list[tuple[Message, list[ToolResult | None]]] = []
    unanswered: dict[str, list[tuple[list[ToolResult | None], int]]] = {}
    for message in messages:
        if not isinstance(message, ToolResult):
            calls = message.calls if isinstance(message, ModelResponse) else ()
            results: list[ToolResult | None] = [None] * len(calls)
            steps.append((message, results))
            unanswered |= {call.id: [] for call in calls}
            for place, call in enumerate(calls):
                unanswered[call.id].append((results, place))
        elif unanswered.get(message.call_id):
            results, place = unanswered[message.call_id].pop(0)
            results[place] = message
        else:  # Its call has been trimmed away.
            call = ToolCall(message.name or "unknown_tool", {}, message.call_id)
            steps.append((ModelResponse(calls=(call,)), [message]))

    paired: list[Message] = []
    ids = {""}
    for message, results in steps:
        if not isinstance(message, ModelResponse):
            paired.append(message)
            continue
        calls = tuple(_with_new_id(call, ids) for call in message.calls)
        paired.append(evolve(message, calls=calls))
        for call, result in zip(calls, results, strict=True):
            known = result or ToolResult("", "", "unknown", NO_RESULT)
            paired.append(evolve(known, call_id=call.id, name=call.name))
    return paired


def _with_new_id(call: ToolCall, ids: set[str]) -> ToolCall:
    id, number = clip(str(call.id or ""), 512), len(ids)
    while id in ids:
        id, number = f"h{number:08}", number + 1
    ids.add(id)
    args = call.args or {}
    with suppress(RecursionError, ValueError):  # What a model got wrong stays text.
        args = json.loads(args) if isinstance(args, str) else args
    return ToolCall(clip(str(call.name), 128), args, id)


def _row(message: Message) -> Json:
    """A provider's own data is left out, since it is signed for another history."""
    if isinstance(message, ModelResponse):
        calls = [[call.name, call.args, call.id] for call in message.calls]
        return ["assistant", as_text(normalise(message.content or "")), calls]
    if isinstance(message, ToolResult):
        content = message.content
        return ["tool", message.call_id, message.name, message.status, content]
    is_text = isinstance(message.content, str | File | list | tuple)
    content = message.content if is_text else as_text(normalise(message.content))
    return ["user", content, message.background_run]


def _message(row: Json) -> Message:
    role, *fields = row
    if role == "assistant":
        return ModelResponse(fields[0], tuple(ToolCall(*call) for call in fields[1]))
    if role == "tool":
        call_id, name, status, content, *wrote = fields  # Only the core marks a row as a write.
        return ToolResult(call_id, name, status, content, wrote=bool(wrote))
    return UserMessage(fields[0], background_run=fields[1])
