"""What `transition` asks for."""

from typing import NamedTuple, TypeAlias

from attrs import frozen

from exagent.core.events import Event, NodeKind
from exagent.core.state import State
from exagent.values.messages import Effect, History, ToolCall
from exagent.values.normalise import Json

Definition: TypeAlias = tuple[NodeKind, str]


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
    messages: History
    step: int
    instructions: str | None
    """None unless the agent computes them."""
    cap: int | None
    input_bound: int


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
    answers: tuple[Json, ...]


@frozen
class Validate:
    """Check these jobs' calls, and answer `Validated`."""

    definition: Definition
    node: int
    calls: tuple[tuple[int, ToolCall], ...]


@frozen
class Instruct:
    """Compute an agent's instructions, and answer `Instructed`."""

    definition: Definition
    node: int


EffectWork: TypeAlias = CallModel | CallTool | CallReconciler | CallVerifier
Computation: TypeAlias = Validate | Instruct
"""Needs no commit first. It is asked for in every decision until it is answered, so run one at a
time for each node."""
Work: TypeAlias = EffectWork | Computation


class Decision(NamedTuple):
    events: list[Event]
    """Commit these atomically. Consecutive decisions may share a commit."""
    work: list[Work]
    alarm: int | None
    """Send `Wake` at this wall time."""
    state: State
    """The state after `events`, so that the caller need not fold them again."""
