"""The audit of a history that is sent to a model."""

from collections.abc import Iterable

from exagent.core.audit.violations import require
from exagent.values.messages import Message, ModelResponse, ToolResult


def check_pairs(messages: Iterable[Message]) -> None:
    """Check `paired`: every call has exactly one result, right after it and in order."""
    awaited: list[str] = []
    for message in messages:
        if isinstance(message, ToolResult):
            is_expected = awaited[:1] == [message.call_id]
            require(is_expected, "paired", f"the result {message.call_id} has no call")
            del awaited[0]
        else:
            require(not awaited, "paired", f"the calls {awaited} have no result")
            if isinstance(message, ModelResponse):
                awaited = [call.id for call in message.calls]
                are_distinct = all(awaited) and len(set(awaited)) == len(awaited)
                require(are_distinct, "paired", f"the ids {awaited} are not distinct")
    require(not awaited, "paired", f"the calls {awaited} have no result")
