"""The history of an agent, and what is sent to a model."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from attrs import Factory, frozen

from exagent.values.budget import Usage
from exagent.values.log import Log
from exagent.values.normalise import Json

Effect: TypeAlias = Literal["read", "idempotent", "write"]
Finish: TypeAlias = Literal["stop", "length", "filter", "dropped"]
CallStatus: TypeAlias = Literal[
    "succeeded", "validation_error", "denied", "failed", "unknown", "not_executed"
]


@frozen
class UserMessage:
    role: ClassVar[str] = "user"
    content: str


@frozen
class ToolCall:
    name: str
    args: Json = Factory(dict)
    """An object, or the model's text where that was not one."""
    id: str = ""


@frozen
class ModelResponse:
    role: ClassVar[str] = "assistant"
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    """What the provider reported. It goes to the ledger, so it is None in a history."""


@frozen
class ToolResult:
    role: ClassVar[str] = "tool"
    call_id: str
    name: str
    status: CallStatus
    content: Json


Message: TypeAlias = UserMessage | ModelResponse | ToolResult


History: TypeAlias = Log[Message]


@frozen
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    schema: Json


@frozen
class ModelRequest:
    messages: Sequence[Message]
    step: int = 0
    """How many responses this agent has had in this run."""
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    max_tokens: int | None = None
    """The output cap, which the budget may have lowered."""
    settings: Mapping[str, Any] = Factory(dict)
    input_bound: int = 0
    """The input tokens that were reserved for this request."""
