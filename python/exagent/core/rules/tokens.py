"""Upper bounds for the tokens that values and messages take in a request."""

from exagent._native import canonical, measure
from exagent.values.files import MARK, File
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.normalise import Json, parts_of

MESSAGE_TOKENS = 16
"""What a provider may add around a message or a call."""
BYTES_PER_TOKEN = 4
"""For an estimate, where a bound is not needed."""

_MARK = MARK.encode()


def token_bound(value: Json) -> int:
    """No tokenizer makes more tokens of a text than it has bytes."""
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
