"""Everything that can happen to a run. The journal is a sequence of these."""

from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen

from exagent.core.types.ledger import Amount, Limits
from exagent.core.types.results import Refused, Responded, Result, Returned, Verdict
from exagent.values.messages import CallStatus, Effect
from exagent.values.normalise import Json
from exagent.values.runs import RequestKind, Status

NodeKind: TypeAlias = Literal["agent", "tool", "pipeline", "router", "parallel", "map", "loop"]
Source: TypeAlias = Literal[
    "input", "item", "previous", "computed", "argument", "outputs", "outcomes"
]
"""Where a child's input or a flow's output is already stored: see `family.value_from`."""
Rules: TypeAlias = list[list[str]]
"""Permissions, in order: pairs of a lower-case glob and allow, ask or deny."""


class Hooking(NamedTuple):
    """What an agent has hooks after."""

    responses: bool
    results: bool


NO_HOOKS = Hooking(responses=False, results=False)


# The run


@frozen
class Tick:
    """Begins every decision, and dates the events after it. Times are in milliseconds."""

    wall: int
    steady: int | None
    """The owner's monotonic clock. Others leave it out."""


@frozen
class Created:
    id: str
    lifetime: str
    context: Json
    deadline: int | None
    byte_limit: int
    slot: int
    trace: str | None = None
    """The W3C `traceparent` that later owners' spans descend from."""
    parent: str | None = None
    """The conversation or session that it is a turn of."""


@frozen
class Claimed:
    """An owner takes a run that had none, and raises the fence."""

    owner: str
    steady: int
    retry: bool
    """Asked for by a person, so what had stopped the run is tried again."""


@frozen
class Recovered:
    """An owner takes a run from one that is dead or past its lease, and raises the fence."""

    owner: str
    steady: int
    lost_ms: int
    """The time charged for the previous owner's last stretch."""


@frozen
class Halted:
    """Nothing more is admitted, and the run ends as `status` once it has drained."""

    status: Literal["cancelled", "failed"]
    reason: str
    detail: str
    by: str | None = None


@frozen
class Extended:
    limits: Limits
    by: str
    node: int = 0


@frozen
class Stopped:
    """The run has no owner from here on."""

    status: Status
    reason: str | None = None
    detail: str = ""
    alarm: int | None = None
    """When resuming would help even if nobody acts."""
    node: int = 0
    """The node that waits, or whose limit is in the way."""


@frozen
class Shaped:
    """The shape of a flow, which no later code may change under this run."""

    name: str
    shape: list[str]


# Nodes


@frozen
class Opened:
    node: int
    parent: int | None
    kind: NodeKind
    name: str
    input: Json
    limits: Limits
    max_steps: int | None
    rules: Rules
    width: int = 0
    """How many of its children may work at once, if it is a fan."""
    key: str | None = None
    """What its parent calls it. A delegation has none."""
    job: int | None = None
    """The tool call that it works for."""
    source: Source | None = None
    """Stands for `input`."""
    parameter: str | None = None
    """For a tool: the one argument that its input is, or "" if it takes none."""
    scope: str = ""
    """Prefixes the names of the definitions that a `ctx.run` has brought."""
    output: str = ""
    """A digest of the output's schema, if the agent has one."""


@frozen
class Computed:
    """What a flow's mapper, selector, merge or test has returned, or an agent's valid output."""

    node: int
    value: Json
    recipe: Json = None


@frozen
class Paused:
    """Until its next effect, this node takes no place in the fans above it."""

    node: int


@frozen
class Draining:
    """Nothing more is admitted below this node, whose open children will then be cancelled."""

    node: int


@frozen
class RequestPrepared:
    """The instructions for the next request, or None if they are as before."""

    node: int
    instructions: str | None
    tools: list[str] | None = None
    """The only ones to offer, if a hook has chosen."""
    settings: Json = None
    """Those that a hook has changed."""


@frozen
class Hooked:
    """From here on, these wait for the agent's hooks before they join its history."""

    node: int
    responses: bool
    results: bool


@frozen
class Compacted:
    """What requests show of a history from here on. The numbers are positions in that history."""

    node: int
    start: int
    """Of the messages before this, only the task is shown."""
    end: int
    """How long the history was."""
    clip: int | None
    """The most bytes to show of each result of the response at `start`."""
    bare: int
    """The responses before this go without their reasoning."""
    tokens: int
    """An upper bound for what is shown, but for any summary."""


@frozen
class Recalled:
    """The root's history goes on from `past` messages of a conversation, which other runs hold."""

    node: int
    past: int
    tokens: int
    counted_tokens: int
    summary: str
    summarised: int


@frozen
class Steered:
    """A message for the root, to join its history before its next request."""

    node: int
    id: str
    content: Json


@frozen
class Heard:
    """Those messages join it now."""

    node: int


@frozen
class Objected:
    """The agent's answer was not accepted, and the model is told why."""

    node: int
    objection: str


@frozen
class Succeeded:
    node: int
    source: Source | None = None
    """For a flow."""


@frozen
class Failed:
    node: int
    reason: str
    detail: str


# Jobs


@frozen
class Checked:
    """A call's arguments were validated against one version of its tool."""

    job: int
    contract: str
    args: Json
    """The arguments that validation added or changed."""
    gated: bool
    shared: bool
    """It may run beside its neighbours."""
    problem: Refused | None = None
    given: Json = None
    """What stands for the model's arguments, if they were mended or a hook has changed them."""


@frozen
class Intent:
    """An effect may be invoked once this is committed. Its identity is the job and the attempt."""

    job: int
    attempt: int
    effect: Effect
    hold: Amount


@frozen
class ModelIntent(Intent):
    model: str
    price: str | None
    cap: int | None
    lowered_for: str | None
    """The dimension that lowered the cap, if any did."""
    choice: int = 0
    """0 is the agent's own model, and 1 its first fallback."""
    summarises: bool = False


@frozen
class ReconcileIntent(Intent):
    trusted: bool
    """Every unknown attempt had ended and settled, so `NOT_DONE` will count."""


@frozen
class Outcome:
    job: int
    attempt: int
    result: Result
    cost: Amount


@frozen
class Waited:
    """A tool gives up its slot while it waits for its children."""

    job: int


@frozen
class Resumed:
    job: int


@frozen
class Late:
    """News of an attempt whose outcome was recorded as unknown while it could still act."""

    job: int
    attempt: int
    result: Result
    cost: Amount
    """Whatever it cost beyond what was already charged."""


@frozen
class Closed:
    """A job ends without success. The model reads `why`, and then the job's last error."""

    job: int
    status: CallStatus
    why: str = ""


@frozen
class Reviewed:
    """The hooks have seen what a job came to. `instead` is what they returned, or raised."""

    job: int
    instead: Returned | Responded | Refused | None = None


@frozen
class Raised:
    """A person is asked. This replaces the job's open request, if it has one."""

    job: int
    request: str
    kind: RequestKind
    detail: str
    digest: str | None = None
    schema: Json = None
    disputed: int | None = None
    """The attempt whose late outcome contradicts a resolution. Such a request blocks nothing."""


@frozen
class Decided:
    job: int
    request: str
    verdict: Verdict
    by: str


RunEvent: TypeAlias = Tick | Created | Claimed | Recovered | Halted | Extended | Stopped | Shaped
NodeEvent: TypeAlias = (
    Opened
    | Recalled
    | Steered
    | Heard
    | RequestPrepared
    | Hooked
    | Compacted
    | Computed
    | Paused
    | Draining
    | Objected
    | Succeeded
    | Failed
)
JobEvent: TypeAlias = (
    Checked | Intent | Waited | Resumed | Outcome | Late | Closed | Reviewed | Raised | Decided
)
Event: TypeAlias = RunEvent | NodeEvent | JobEvent
