"""What `transition` asks for."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from attrs import frozen

from exagent.core.types.events import Event, RequestPrepared
from exagent.core.types.policy import Definition
from exagent.core.types.state import State
from exagent.values.errors import ExAgentError
from exagent.values.messages import Effect, Message, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json


@frozen
class Attempt:
    """An effect. Invoke it once, only after its intent is acknowledged, and answer `Finished`."""

    definition: Definition
    job: int
    attempt: int
    effect: Effect
    key: str


@frozen
class CallModel(Attempt):
    messages: Sequence[Message]
    step: int
    prepared: RequestPrepared | None
    """None unless the agent computes its instructions, or has a hook before the model."""
    cap: int | None
    input_bound: int
    choice: int
    """0 is the first model, and 1 its first fallback."""
    summarises: bool


@frozen
class CallTool(Attempt):
    call: ToolCall
    args: Json


@frozen
class CallReconciler(Attempt):
    call: ToolCall
    args: Json


@frozen
class CallVerifier(Attempt):
    output: Json
    recipe: Json
    answers: tuple[Json, ...]


@frozen
class Validate:
    """Check these jobs' calls, and answer `Validated`."""

    definition: Definition
    node: int
    calls: tuple[tuple[int, ToolCall], ...]


@frozen
class Instruct:
    """Compute an agent's instructions, call its hooks, and answer `Instructed`."""

    definition: Definition
    node: int
    messages: Sequence[Message]
    step: int


@frozen
class Inspect:
    """Show an agent's hooks what these jobs came to, and answer `Inspected`."""

    definition: Definition
    node: int
    jobs: tuple[tuple[int, ModelResponse | tuple[ToolCall, ToolResult]], ...]


@frozen
class Parse:
    """Validate an answer, which is text or a call, and answer `Evaluated` with `Accepted`."""

    definition: Definition
    node: int
    token: int
    answer: str | ToolCall


@frozen
class Keep:
    """Answer `Evaluated` with how many of these messages to keep. `token` is the request's job."""

    definition: Definition
    node: int
    token: int
    messages: Sequence[Message]


@frozen
class Evaluate:
    """Call a flow's function, and answer `Evaluated`. `token` is how many children it has had."""

    definition: Definition
    node: int
    token: int
    args: tuple[Json, ...]


@frozen
class ChildNotice:
    """For a tool that waits in `ctx.run`. Give it after the commit."""

    job: int
    attempt: int


@frozen
class Continue(ChildNotice):
    """Hand over what its children came to, from the state."""

    waited: bool


@frozen
class RejectChild(ChildNotice):
    key: str
    error: ExAgentError


@frozen
class Suspend(ChildNotice):
    """Its attempt is over."""


EffectWork: TypeAlias = CallModel | CallTool | CallReconciler | CallVerifier
Computation: TypeAlias = Validate | Instruct | Inspect | Parse | Keep | Evaluate
"""Needs no commit first. It may be asked for again before it is answered, so run one at a time
for each node."""
Work: TypeAlias = EffectWork | Computation | Continue | RejectChild | Suspend


class Decision(NamedTuple):
    events: list[Event]
    """Commit these atomically. Consecutive decisions may share a commit."""
    work: list[Work]
    alarm: int | None
    """Send `Wake` at this wall time."""
    state: State
    """The state after `events`. Keep it even if there are none, since it has the agenda."""
