"""Converts messages between exagent and AG-UI, and gives them their ids."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ag_ui import core as agui

from exagent import (
    ConversationSeen,
    File,
    InvalidInput,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.messages import OUTPUT_TOOL, Message
from exagent.values.normalise import normalise
from exagent.values.rendering import rendered

OURS = "exagent-"
"""How the ids begin that the server gives. A message that comes back with one is never new."""
THEIRS = "agui:"
"""What a client's id is stored behind, so that it cannot be that of any other sender's message."""
MOST_SHOWN = 1000


class Sent(NamedTuple):
    """A user's message, with its id as that is stored."""

    id: str
    content: str | list[str | File]


def new_message(given: agui.RunAgentInput) -> Sent | None:
    """Only the last message can be new, and only if it is the user's."""
    last = given.messages[-1] if given.messages else None
    if not isinstance(last, agui.UserMessage) or last.id.startswith(OURS):
        return None
    if not last.id.strip():
        raise InvalidInput("The message needs an id, by which it is taken only once.")
    if not str(content := content_in(last.content)).strip():
        raise InvalidInput("The message is empty.")
    return Sent(THEIRS + last.id.strip(), content)


def content_in(given: str | Iterable[object]) -> str | list[str | File]:
    """It is one text, unless it has a file."""
    parts: list[str | File] = [given] if isinstance(given, str) else [*map(_part, given)]
    return parts if File in map(type, parts) else "\n\n".join(map(str, parts))


def _part(part: object) -> str | File:
    if isinstance(part, agui.TextPart):
        return part.text
    if not isinstance(source := getattr(part, "source", None), agui.DataSource):
        raise InvalidInput("Send a file as data, and not by its address.")
    try:
        data = base64.b64decode(source.value)
    except ValueError:
        raise InvalidInput("The data of a file must be in base64.") from None
    return File(data, source.mime_type)


def snapshot_of(seen: ConversationSeen, sent: Sent | None) -> list[agui.Message]:
    """The latest messages, and then those that wait. `sent` may be too new to be among them."""
    first = max(0, len(seen.messages) - MOST_SHOWN)
    while first and first < len(seen.messages) and seen.messages[first].role == "tool":
        first += 1
    shown = [
        each
        for place, message in enumerate(seen.messages[first:], first)
        for each in _converted(message, _id_for(seen.ids.get(place, ""), str(place)))
    ]
    queued = dict(seen.queued)
    if sent and not is_known(sent, seen):
        queued[sent.id] = UserMessage(normalise(sent.content))
    for id, message in queued.items():
        shown += _converted(message, _id_for(id, f"queued-{id}"))
    return shown


def is_known(sent: Sent, seen: ConversationSeen) -> bool:
    return sent.id in seen.queued or sent.id in seen.ids.values()


def text_of(result: ToolResult) -> str:
    """An objection to a typed answer may quote what a guard has withheld."""
    is_objection = (result.name, result.status) == (OUTPUT_TOOL, "validation_error")
    return "The answer was not accepted." if is_objection else result.text


def arguments_of(call: ToolCall) -> str:
    """What a model wrote in place of an object becomes a JSON string."""
    return json.dumps(rendered(call.args), ensure_ascii=False)


def _id_for(stored: str, otherwise: str) -> str:
    return stored.removeprefix(THEIRS) if stored.startswith(THEIRS) else OURS + otherwise


def _converted(message: Message, id: str) -> Iterator[agui.Message]:
    match message:
        case UserMessage(is_objection=True):
            pass
        case UserMessage(background_run=None):
            yield agui.UserMessage(id=id, content=message.text)
        case UserMessage():
            content = {"text": message.text}
            yield agui.ActivityMessage(id=id, activity_type="exagent.background", content=content)
        case ToolResult():
            error = None if message.status == "succeeded" else message.status
            yield agui.ToolMessage(
                id=id, tool_call_id=message.call_id, content=text_of(message), error=error
            )
        case ModelResponse():
            if message.thinking:
                yield agui.ReasoningMessage(id=f"{id}-reasoning", content=message.thinking)
            calls = [*map(_call, message.calls)] or None
            yield agui.AssistantMessage(id=id, content=message.text or None, tool_calls=calls)


def _call(call: ToolCall) -> agui.ToolCall:
    function = agui.FunctionCall(name=call.name, arguments=arguments_of(call))
    return agui.ToolCall(id=call.id, function=function)
