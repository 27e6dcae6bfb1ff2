"""What a stream yields. Deltas are provisional, and everything else has been committed."""

from typing import Generic, TypeAlias, TypeVar

from attrs import frozen

from exagent.values.messages import ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json
from exagent.values.runs import Request, Run

T_co = TypeVar("T_co", covariant=True)


@frozen
class TextDelta:
    path: str
    """The labels of the nodes from the root down, joined by slashes."""
    text: str


@frozen
class ThinkingDelta:
    path: str
    text: str


@frozen
class ArgumentsDelta:
    """A piece of the JSON of the response's call number `index`. A typed output comes so too."""

    path: str
    text: str
    index: int
    tool: str


@frozen
class Voided:
    """Drop this path's deltas since its last `ModelReplied`: they led to no response."""

    path: str
    reason: str


@frozen
class ModelReplied:
    path: str
    response: ModelResponse


@frozen
class AnswerRejected:
    """The last response was an answer that is not accepted, and the model is asked again."""

    path: str
    reason: str


@frozen
class ToolStarted:
    """Once for each attempt. The call has its validated arguments."""

    path: str
    call: ToolCall


@frozen
class ToolFinished:
    path: str
    result: ToolResult


@frozen
class NodeStarted:
    """A child: an agent, a tool or a flow."""

    path: str
    kind: str


@frozen
class NodeFinished:
    path: str
    status: str
    output: Json
    error: str | None


@frozen
class RequestRaised:
    path: str
    request: Request


@frozen
class RunStopped(Generic[T_co]):
    """The last event of every stream. The run is final, or waits for a person or for budget."""

    run: Run[T_co]


Delta: TypeAlias = TextDelta | ThinkingDelta | ArgumentsDelta
Progress: TypeAlias = (
    Delta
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
