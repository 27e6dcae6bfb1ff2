"""Upper bounds for the tokens that values and messages take in a request."""

from collections.abc import Sequence

from exagent._native import canonical, measure
from exagent.values.files import MARK, File
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.normalise import Json, parts_of

MESSAGE_TOKENS = 16
"""The most tokens that a provider may add around a message or a call."""
BYTES_PER_TOKEN = 4
"""A typical ratio, for where an estimate will do."""

MAX_OVERFLOWS = 5
"""How many shorter requests may follow one that was too long."""
LEAST_SHOWN = 200
"""No result is cut to fewer bytes than this."""

_MARK = MARK.encode()


def token_bound(value: Json) -> int:
    """The value's size in bytes is the bound, since no tokenizer makes more tokens than that."""
    if type(value) is str:
        return MESSAGE_TOKENS + measure(value)
    if _MARK not in (encoded := canonical(value)):
        return MESSAGE_TOKENS + len(encoded)
    sizes = (part.tokens if type(part) is File else measure(part) for part in parts_of(value))
    return sum(MESSAGE_TOKENS + size for size in sizes)


def message_bound(message: Message) -> int:
    bound = token_bound(message.content)
    if type(message) is ToolResult:
        return bound + len(message.call_id)
    if type(message) is ModelResponse:
        for call in message.calls:
            bound += token_bound(call.args) + len(call.name) + len(call.id)
        if message.native:
            bound += token_bound(message.native)
    return bound


def could_be_shorter(messages: Sequence[Message]) -> bool:
    """Whether these messages have an older step to leave out, or a long result to cut."""
    responses = sum(type(each) is ModelResponse for each in messages)
    sizes = (message_bound(each) for each in messages if type(each) is ToolResult)
    return responses > 1 or any(size > 4 * LEAST_SHOWN for size in sizes)
