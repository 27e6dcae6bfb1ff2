"""The history of an agent, and what is sent to a model."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeAlias

from attrs import Factory, evolve, field, frozen

from exagent.values.budget import Usage
from exagent.values.files import File
from exagent.values.log import Log
from exagent.values.normalise import Json, parts_of, text_of

Effect: TypeAlias = Literal["read", "idempotent", "write"]
Finish: TypeAlias = Literal["stop", "length", "filter", "dropped", "pause"]
"""Why a response ended. After "pause", the provider expects the response to be sent back unchanged,
so that the model can continue it."""
CallStatus: TypeAlias = Literal[
    "succeeded", "validation_error", "denied", "failed", "unknown", "not_executed"
]

OUTPUT_TOOL = "final_result"
"""The name of the tool that an agent with a typed output calls to give its answer."""
WRAPPER = "response"
"""The one property of the object that wraps any other output type. Providers require an object."""
CONTEXT_TOKENS = "context_tokens"
"""The key in a response's `native` that holds the request's size in tokens. It is set when the
provider bills the input several times, so that the usage overstates the size."""


class _Content:
    """A mixin that gives a message's `content` as parts or as plain text."""

    __slots__ = ()
    content: Json

    @property
    def parts(self) -> list[str | File]:
        """The content as a model gets it: texts and files, in order."""
        return parts_of(self.content)

    @property
    def text(self) -> str:
        return text_of(self.content)


@frozen(repr=False)
class UserMessage(_Content):
    """A message from the user to the model."""

    role: ClassVar[str] = "user"
    content: Json
    """The content is a string, unless the message includes files."""
    background_run: str | None = field(default=None, kw_only=True)
    """If no user has sent this, but a background call has ended: the id of that call's run."""
    is_objection: bool = field(default=False, kw_only=True, eq=False)
    """Whether no user has sent this, but a verifier or a guard has turned an answer down."""

    def __repr__(self) -> str:
        run = f", background_run={self.background_run!r}" if self.background_run else ""
        return f"UserMessage(content={self.content!r}{run})"


@frozen
class ToolCall:
    """A model's request to call one tool."""

    name: str
    args: Json = Factory(dict)
    """The arguments as a JSON object, or the model's raw text if that was not a JSON object."""
    id: str = ""
    digits: Json = field(default=None, kw_only=True, eq=False, repr=False)
    """The numbers in `args` as the model wrote them, where a float does not keep that."""


@frozen
class ModelResponse(_Content):
    """A model's reply to one request: its text, its tool calls and why it ended."""

    role: ClassVar[str] = "assistant"
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    """The usage that the provider reported. The run's ledger stores it, so this field is None in a
    history."""
    thinking: str = field(default="", repr=False)
    """As much of its reasoning as the model showed."""
    native: Json = field(default=None, repr=False)
    """Provider data that the adapter must send back unchanged, such as signed reasoning. It also
    names the model that the data may be sent to."""

    @property
    def is_whole(self) -> bool:
        return self.finish in ("stop", "pause")


class Cut(NamedTuple):
    """What stands behind a result of which a model is shown only the head and the tail."""

    whole: Json
    limit: int
    """The most bytes of it to show at once."""


@frozen
class ToolResult(_Content):
    """The outcome of one tool call, as the model is shown it."""

    role: ClassVar[str] = "tool"
    call_id: str
    name: str
    status: CallStatus
    content: Json
    wrote: bool = field(default=False, kw_only=True, eq=False, repr=False)
    """Whether the call, or a child of it, has changed the outside world or may have."""
    cut: Cut | None = field(default=None, kw_only=True, eq=False, repr=False)
    """Set in a request, if `content` is only a part of the result."""


Message: TypeAlias = UserMessage | ModelResponse | ToolResult


History: TypeAlias = Log[Message]


@frozen
class ToolSpec:
    """A tool as a model sees it."""

    name: str
    description: str
    schema: Json


class Emit(Protocol):
    """A receiver for the pieces of a response as they arrive. Any thread may call it."""

    def text(self, text: str) -> None: ...
    def thinking(self, text: str) -> None: ...
    def arguments(self, index: int, tool: str, text: str) -> None: ...


@frozen
class ModelRequest:
    """Everything that a model is given to produce one response."""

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
    """True if the model must answer by calling the last of `tools`, and not with text alone."""
    emit: Emit | None = None
    """The receiver for the response's pieces. It is set only if somebody may read them."""

    def replace(self, **changes: Any) -> Self:
        return evolve(self, **changes)
