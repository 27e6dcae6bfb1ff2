"""The history of an agent, and what is sent to a model."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias

from attrs import Factory, evolve, field, frozen

from exagent.values.budget import Usage
from exagent.values.files import File
from exagent.values.log import Log
from exagent.values.normalise import Json, parts_of, text_of

Effect: TypeAlias = Literal["read", "idempotent", "write"]
Finish: TypeAlias = Literal["stop", "length", "filter", "dropped", "pause"]
"""After "pause" the provider wants the response back as it is, to go on with it."""
CallStatus: TypeAlias = Literal[
    "succeeded", "validation_error", "denied", "failed", "unknown", "not_executed"
]

OUTPUT_TOOL = "final_result"
"""How an agent with a typed output gives its answer."""
CONTEXT_TOKENS = "context_tokens"
"""In a response's `native`: the size of its request, where the bill counts that several times."""


class _Content:
    __slots__ = ()
    content: Json

    @property
    def parts(self) -> list[str | File]:
        """The content as a model gets it: texts and files, in order."""
        return parts_of(self.content)

    @property
    def text(self) -> str:
        return text_of(self.content)


@frozen
class UserMessage(_Content):
    role: ClassVar[str] = "user"
    content: Json
    """Text, unless it has files."""


@frozen
class ToolCall:
    name: str
    args: Json = Factory(dict)
    """An object, or the model's text where that was not one."""
    id: str = ""


@frozen
class ModelResponse(_Content):
    role: ClassVar[str] = "assistant"
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    """What the provider reported. It goes to the ledger, so it is None in a history."""
    thinking: str = field(default="", repr=False)
    """As much of its reasoning as the model showed."""
    native: Json = field(default=None, repr=False)
    """What the adapter must send back unchanged, such as signed reasoning, and to whom."""

    @property
    def is_whole(self) -> bool:
        return self.finish in ("stop", "pause")


@frozen
class ToolResult(_Content):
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


class Emit(Protocol):
    """Takes the pieces of a response as they arrive, from any thread."""

    def text(self, text: str) -> None: ...
    def thinking(self, text: str) -> None: ...
    def arguments(self, index: int, tool: str, text: str) -> None: ...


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
    output_schema: Json = None
    """The JSON schema that the text must follow, by the provider's own means."""
    must_call: bool = False
    """Text alone is no answer: that is given by calling the last of the tools."""
    emit: Emit | None = None
    """Set if somebody watches the response arrive."""

    def replace(self, **changes: Any) -> Self:
        return evolve(self, **changes)
