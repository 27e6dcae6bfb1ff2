"""The work that `transition` asks a driver to do."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from attrs import define, frozen

from exagent.core.types.events import Event, RequestPrepared
from exagent.core.types.ledger import Amount
from exagent.core.types.policy import Definition
from exagent.core.types.results import Returned
from exagent.core.types.state import State
from exagent.values.errors import ExAgentError
from exagent.values.messages import Effect, Message, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json
from exagent.values.type_notes import Types


@define
class Attempt:
    """An effect. Invoke it once, only after its intent is committed, and answer `Finished`.

    No state keeps one, so it is not frozen, which would make it several times as slow to build.
    """

    definition: Definition
    """The policy's key for the node that the job belongs to."""
    job: int
    attempt: int
    effect: Effect
    key: str
    """The idempotency key, which is the same for all attempts at one job."""


@define
class CallModel(Attempt):
    """Send a request to a model."""

    messages: Sequence[Message]
    step: int
    """How many responses the agent has had."""
    prepared: RequestPrepared | None
    """None unless the agent computes its instructions, or has a hook before the model."""
    cap: int | None
    """The most output tokens to allow. The budget holds only if this is sent."""
    input_bound: int
    choice: int
    """0 is the first model, and 1 its first fallback."""
    summarises: bool
    """Whether the request is for the compaction's summariser, and not the agent's model."""
    has_cuts: bool = False
    """Whether to offer the tool that reads long results. See `rules/long_results.py`."""
    is_held: bool = False
    """Whether a guard must pass an answer before any of it is streamed."""


@define
class CallTool(Attempt):
    """Call a tool."""

    call: ToolCall
    args: Json
    """The validated arguments, which are those that any approver saw."""
    types: Types = None
    """Their types, if they came from the user's code."""
    approved_by: tuple[str, ...] = ()


@define
class CallReconciler(Attempt):
    """Ask the reconciler of a tool whether an unknown call has taken effect."""

    call: ToolCall
    args: Json
    types: Types = None


@define
class CallVerifier(Attempt):
    """Ask an agent's verifier about the answer that the agent has proposed."""

    output: Json
    recipe: Json
    answers: tuple[Json, ...]
    """What people have replied to the verifier's earlier questions."""
    answer_types: tuple[Types, ...]
    guard: Literal["input", "output"] | None = None
    """Call this guard of `definition` instead. For "input", `output` is a list of messages."""
    holder: Definition | None = None
    """For a guard: the agent that has given the answer."""
    messages: Sequence[Message] = ()
    """For a guard: the history, as a request would show it."""


class Asking(NamedTuple):
    """When and why a `Validate` was asked for."""

    changes: int
    again: bool


class ToValidate(NamedTuple):
    """One call in a `Validate`."""

    job: int
    call: ToolCall
    types: Types = None
    fixed: Json = None
    """If the call is judged again and its arguments may no longer change: what they are."""


@frozen
class Validate:
    """Validate the calls of these jobs, and answer `Validated`."""

    definition: Definition
    node: int
    token: Asking
    """Give this back in `Validated`."""
    calls: tuple[ToValidate, ...]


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
    """Validate a typed answer, which is text, a call or a final tool's result.

    Answer `Evaluated` with `Accepted`.
    """

    definition: Definition
    node: int
    token: int
    """Give this back in `Evaluated`. The same goes for the four that follow."""
    answer: str | ToolCall | Returned


@frozen
class Keep:
    """Answer `Evaluated` with how many of the latest of these messages to keep showing."""

    definition: Definition
    node: int
    token: int
    messages: Sequence[Message]


@frozen
class Filter:
    """Call the filter of a handoff, and answer `Evaluated` with the rows of its messages."""

    definition: Definition
    node: int
    token: int
    to: str
    messages: Sequence[Message]


@frozen
class Relist:
    """Add to the policy the tools that an agent's toolsets gave to an earlier owner of the run.

    They go under the key `listed_as` that node. Answer `Evaluated` with None.
    """

    definition: Definition
    node: int
    token: int
    state: Json
    """What `ctx.state` was then."""


@frozen
class Evaluate:
    """Call a flow's function with `args`, and answer `Evaluated`."""

    definition: Definition
    node: int
    token: int
    """How many children the flow has had, which in a pipeline is the index of the step."""
    args: tuple[Json, ...]
    types: tuple[Types, ...]


@frozen
class Draw:
    """Take a grant from all these accounts or from none, and answer `Drawn`.

    Put the answer off for as long as waiting will help, as it does under a limit by the minute.
    """

    definition: Definition
    node: int
    accounts: tuple[str, ...]
    wanted: Amount
    least: Amount
    """What would do if an account has no more, as for a request with a lower output cap."""
    within_ms: float
    """How long the node can wait before it has used up its `seconds`."""


@frozen
class ChildNotice:
    """News for a tool that waits in `ctx.run`. Deliver it after the commit."""

    job: int
    attempt: int


@frozen
class Continue(ChildNotice):
    """Tell the tool of the children in its job's `ended`, one at a time and in that order."""

    is_reply: bool = False
    """Each `Spawn` of a live attempt gets one such reply, after any notices about its children."""
    must_answer: bool = False
    """The run could stop. It will not until the tool has finished, or has sent a `Spawn`."""


@frozen
class RejectChild(ChildNotice):
    """The child with this key cannot be opened. Raise `error` in the tool."""

    key: str
    error: ExAgentError


@frozen
class Hold(ChildNotice):
    """The child with this key may not open yet. Send it again with the next `Spawn`."""

    key: str


@frozen
class Redirect(ChildNotice):
    """A person has ruled on the child with this key. Ask for it again under the key `to`."""

    key: str
    to: str


@frozen
class Suspend(ChildNotice):
    """The run must stop, so the tool's attempt is over. Unwind the tool."""


EffectWork: TypeAlias = CallModel | CallTool | CallReconciler | CallVerifier
Computation: TypeAlias = (
    Validate | Instruct | Inspect | Parse | Keep | Filter | Relist | Evaluate | Draw
)
"""Work that changes nothing outside, and so has no intent. It may be asked for again before it is
answered, so run one at a time for each node."""
Work: TypeAlias = EffectWork | Computation | Continue | RejectChild | Hold | Redirect | Suspend


class Decision(NamedTuple):
    """What `transition` makes of one observation."""

    events: list[Event]
    """Commit these atomically. Consecutive decisions may share a commit."""
    work: list[Work]
    """Start this once `events` are committed."""
    alarm: int | None
    """Send `Wake` at this wall time."""
    state: State
    """The state after `events`. Keep it even if there are none, because its agenda may be new."""
