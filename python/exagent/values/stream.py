"""What a stream yields. Deltas are provisional, and everything else has been committed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar

from attrs import field, frozen

from exagent.values.messages import Message, ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.normalise import Json
from exagent.values.runs import Request, Run, Status

T_co = TypeVar("T_co", covariant=True)


@frozen
class TextDelta:
    """A piece of the text of a response that is still arriving."""

    path: str
    """The labels of the nodes from the root down, joined by slashes."""
    text: str


@frozen
class ThinkingDelta:
    """A piece of the model's reasoning, from a response that is still arriving."""

    path: str
    text: str


@frozen
class ArgumentsDelta:
    """A piece of the JSON arguments of the response's tool call number `index`.

    A typed output that the model gives by a tool call also arrives this way.
    """

    path: str
    text: str
    index: int
    tool: str


@frozen
class PartialOutput:
    """A typed output as far as it has arrived, as JSON that has not been validated."""

    path: str
    value: Json


@frozen
class Emitted:
    """A value that a tool has passed to `ctx.emit`. It is not stored."""

    path: str
    value: Any
    call_id: str


@frozen
class AgentChanged:
    """A notice that a handoff has been committed, so that `agent` answers from here on."""

    path: str
    agent: str


@frozen
class Voided:
    """A notice to drop the deltas of `path` since its last `ModelReplied`.

    Those deltas led to no response.
    """

    path: str
    reason: str


@frozen
class ModelReplied:
    """A notice that a model's response has been committed."""

    path: str
    response: ModelResponse


@frozen
class AnswerRejected:
    """A notice that the answer in the last response was rejected, so the model is asked again."""

    path: str
    reason: str


@frozen
class ToolStarted:
    """A notice that an attempt of a tool call has started. `call` has the validated arguments."""

    path: str
    call: ToolCall


@frozen
class ToolFinished:
    """A notice that a tool call has its result."""

    path: str
    result: ToolResult


@frozen
class NodeStarted:
    """A notice that a child node has started. The child is an agent, a tool, a flow or a wait."""

    path: str
    kind: str
    is_screened: bool = field(default=False, kw_only=True, repr=False, eq=False)
    """Whether it works for a call whose result an `after_tool` hook may replace."""


@frozen
class NodeFinished:
    """A notice that a child node has ended, with its output or its error."""

    path: str
    status: str
    output: Json
    error: str | None


@frozen
class RequestRaised:
    """A notice that the run has raised a request for a person to decide."""

    path: str
    request: Request


@frozen
class RunStopped(Generic[T_co]):
    """The last event of every stream. The run is final, or waits for a person or for budget."""

    run: Run[T_co]


@frozen(eq=False)
class RunSeen:
    """For one who watches a run: where it stands after the events so far."""

    status: Status
    _read: Callable[[], Run[Any]] = field(repr=False)

    @cached_property
    def run(self) -> Run[Any]:
        """This is made only when it is read, since it grows with the run."""
        return self._read()


@frozen(kw_only=True)
class ConversationSeen:
    """For one who watches a conversation: where it stands after the events so far."""

    status: str
    """As `get` gives it, except that a turn which no process has begun leaves it "ready"."""
    turns: int
    """How many turns it has opened."""
    messages: tuple[Message, ...] = field(repr=False)
    """Its history, with the open turn so far."""
    ids: dict[int, str] = field(repr=False)
    """The id of each message that has opened a turn, by its position in `messages`."""
    queued: dict[str, UserMessage]
    """The messages that wait, by id and in order."""
    state: Json = field(repr=False)
    run: Run[Any] | None
    """The open turn if the status is "busy", and otherwise the last one."""
    call_ids: dict[str, str] = field(factory=dict, repr=False)
    """For each open request about a call: the id of that call. Those that a guard or a verifier has
    led to are left out, since they may quote what it has yet to pass."""


Delta: TypeAlias = TextDelta | ThinkingDelta | ArgumentsDelta
Progress: TypeAlias = (
    Delta
    | PartialOutput
    | Emitted
    | AgentChanged
    | Voided
    | ModelReplied
    | AnswerRejected
    | ToolStarted
    | ToolFinished
    | NodeStarted
    | NodeFinished
    | RequestRaised
)
StreamEvent: TypeAlias = Progress | RunStopped[T_co]
