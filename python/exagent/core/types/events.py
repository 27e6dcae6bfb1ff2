"""Everything that can happen to a run. A journal is a sequence of these events.

The names and the order of the fields are stored, and `rt.events` shows them. A field that is added
later must be `field(default=None, kw_only=True)`. `CONTRIBUTING.md` lists what a new event touches.
"""

from typing import Literal, NamedTuple, TypeAlias

from attrs import field, frozen

from exagent.core.types.ledger import Amount, Limits
from exagent.core.types.results import Refused, Responded, Result, Returned
from exagent.core.types.terms import Briefing, Terms
from exagent.core.types.verdicts import Verdict
from exagent.values.messages import CallStatus, Effect, ToolCall
from exagent.values.normalise import Json
from exagent.values.runs import RequestKind, Status
from exagent.values.type_notes import Types

NodeKind: TypeAlias = Literal[
    "agent", "tool", "pipeline", "router", "parallel", "map", "loop", "gate", "workflow", "wait"
]
"""A gate stands for an agent or a flow that a permission names. It has one call, which it delegates
to that step once the call is allowed. A workflow has one call too, which is its function. A wait is
a `ctx.sleep` or a `ctx.wait_for`."""
Source: TypeAlias = Literal[
    "input", "item", "previous", "computed", "argument", "outputs", "outcomes"
]
"""Where the journal already holds a child's input or a flow's output. See `rules/sources.py`."""
Rules: TypeAlias = list[list[str]]
"""Permissions, in order. Each is a pair of a lower-case glob and "allow", "ask" or "deny"."""


class Hooking(NamedTuple):
    """Whether an agent has hooks that see its model's responses, and its tools' results."""

    responses: bool
    results: bool
    all_statuses: bool = False
    """Whether those results include the ones of calls that were denied, unknown or not run."""
    answers: bool = False
    """Whether a guard must pass its answer before anybody reads that."""


NO_HOOKS = Hooking(responses=False, results=False)


# The run


@frozen
class Tick:
    """The time of the events that follow, in milliseconds. Every decision begins with one."""

    wall: int
    steady: int | None
    """The owner's monotonic clock. It is None in a guest's decision."""


@frozen
class Created:
    """The run begins."""

    id: str
    lifetime: str
    context: Json
    deadline: int | None
    byte_limit: int
    slot: int
    trace: str | None = None
    """The W3C `traceparent` that later owners' spans descend from."""
    parent: str | None = None
    """The conversation or session that the run is a turn of."""
    types: Types = field(default=None, kw_only=True)
    """The types of the context."""
    max_steps: dict[str, int | None] | None = field(default=None, kw_only=True)
    """Those of the agents below the root, to tell later whether a deploy has lowered one."""
    starts_at: int | None = field(default=None, kw_only=True)
    """The time before which nothing of it may begin."""
    accounts: list[str] | None = field(default=None, kw_only=True)
    """The accounts that all its work draws on."""
    labels: dict[str, str] | None = field(default=None, kw_only=True)
    state: Json = field(default=None, kw_only=True)
    """What `ctx.state` begins as, unless that is empty."""


@frozen
class Claimed:
    """An owner takes a run that had none, and raises the fence."""

    owner: str
    steady: int
    retry: bool
    """Whether to try again what had stopped the run, such as an outage."""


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
    """A node's limits are raised to these totals."""

    limits: Limits
    by: str
    node: int = 0


@frozen
class Limited:
    """A node's limits are lowered to these, or are given these where it had none."""

    node: int
    limits: Limits
    giver: Literal["definition", "caller", "operator"]
    by: str | None = None
    max_steps: int | None = None
    width: int | None = None
    deadline: int | None = None
    byte_limit: int | None = None
    """What a limit on bytes comes to, since it must leave the run room to close."""
    accounts: list[str] | None = field(default=None, kw_only=True)
    """Further accounts that the run draws on from here on."""


@frozen
class Stopped:
    """The run has this status, and no owner from here on."""

    status: Status
    reason: str | None = None
    detail: str = ""
    alarm: int | None = None
    """When resuming would help even if nobody acts."""
    node: int = 0
    """The node that waits, or whose limit is in the way."""


@frozen
class Retried:
    """A failed run is ready again. `folding/retry.py` says which failures this undoes."""

    by: str


@frozen
class Sealed:
    """A failed run can no longer be retried."""

    by: str | None
    """Who has cancelled it. None if its conversation has gone on to the next turn."""
    reason: str = ""


@frozen
class Delivered:
    """The conversation has taken the outcome of the background call that this run has made."""


@frozen
class Signalled:
    """A signal arrives. It is kept until a wait for its name takes it."""

    name: str
    id: str | None
    value: Json
    types: Types = None
    by: str | None = None


@frozen
class Shaped:
    """The steps of a flow are fixed, so that no later code may change them under this run."""

    name: str
    shape: list[str]


# Accounts


@frozen
class Granted:
    """Accounts have set these shares aside. New work draws on them, and on no earlier grant."""

    id: str
    shares: dict[str, Limits]
    """For each account: its share of each thing that the account limits."""
    until: int | None
    """When the first of those accounts' periods ends."""
    is_scarce: bool
    """Whether an account gave less than was wanted, because it has no more."""


@frozen
class Relinquished:
    """Nothing more draws on the latest grant, so what is left of it may go back.

    A stop and a takeover mean this too.
    """


@frozen
class Declined:
    """An account cannot cover what this node would do next."""

    node: int
    account: str
    least: Amount
    detail: str
    resets_at: int | None


# Nodes


@frozen
class Opened:
    """A node begins, with the limits and permissions that its definition has now."""

    node: int
    parent: int | None
    kind: NodeKind
    name: str
    input: Json
    limits: Limits
    max_steps: int | None
    rules: Rules
    width: int = 0
    """How many of its children may work at once, if it is a `Parallel` or a `Map`."""
    key: str | None = None
    """What its parent calls it. A delegation has none."""
    job: int | None = None
    """The tool call that it works for."""
    source: Source | None = None
    """Where its input is already stored. If this is given, `input` is None."""
    parameter: str | None = None
    """For a tool: the parameter that takes the input, "" to drop it, or None if it is a dict of the
    arguments."""
    scope: str = ""
    """The prefix of its name in the policy, if a `ctx.run` brought its definition."""
    output: str = ""
    """A digest of the output's schema, if the agent has one."""
    types: Types = field(default=None, kw_only=True)
    """The types of `input`. The root's are None only in a run that keeps no types."""
    given: list[Limits] | None = field(default=None, kw_only=True)
    """For the root: its definition's limits and its caller's, of which `limits` has the lower."""
    by_model: bool | None = field(default=None, kw_only=True)
    """For a tool that `ctx.run` has asked for: it carries out a call that a model has made."""
    in_place: bool | None = field(default=None, kw_only=True)
    """For a wait: it is so short that the run keeps its owner meanwhile."""


@frozen
class Computed:
    """A flow's function has returned this value, or an agent's answer is valid as this value."""

    node: int
    value: Json
    recipe: Json = None
    """What a typed output is rebuilt from, if its JSON alone will not do."""
    types: Types = field(default=None, kw_only=True)


@frozen
class Paused:
    """A node that waits gives up its place in the fans above it, until its next effect."""

    node: int


@frozen
class Draining:
    """Nothing more is admitted below this node, whose open children will then be cancelled."""

    node: int


@frozen
class Succeeded:
    """A node ends with an output. That of a wait for a signal is the oldest one of its name."""

    node: int
    source: Source | None = None
    """For a flow: where its output is already stored."""


@frozen
class Failed:
    """A node ends without an output."""

    node: int
    reason: str
    detail: str
    unexpected: bool | None = field(default=None, kw_only=True)
    """`detail` has the text of an exception that was not written for a model to read."""


@frozen
class PutBack:
    """A wait was given up before its signal was read. It is cancelled, and the signal is kept."""

    node: int


# Agents


@frozen
class RequestPrepared:
    """An agent's computed instructions and its hooks have prepared the next model request."""

    node: int
    instructions: str | None
    """None if they are the same as for the last request."""
    tools: list[str] | None = None
    """The only tools to offer, if a hook has dropped some."""
    settings: Json = None
    """The settings that a hook has changed."""
    tokens: int | None = field(default=None, kw_only=True)
    """An upper bound for the tokens of the tools that toolsets have added."""


@frozen
class Hooked:
    """From here on, these kinds of outcome wait for the agent's hooks before they join its
    history."""

    node: int
    responses: bool
    results: bool
    all_statuses: bool | None = field(default=None, kw_only=True)
    answers: bool | None = field(default=None, kw_only=True)


@frozen
class Compacted:
    """From here on, requests show only a window of the history. Numbers are positions in it."""

    node: int
    start: int
    """Of the messages before this position, only the task is shown."""
    end: int
    """How long the history was when the window was chosen."""
    clip: int | None
    """The most bytes to show of each result of the response at `start`."""
    bare: int
    """The responses before this position are shown without their reasoning."""
    tokens: int
    """An upper bound for the tokens that are shown, not counting any summary."""
    writes: Json = field(default=None, kw_only=True)
    """The writes that this window newly leaves out. See `rules/left_out.py`."""


@frozen
class Recalled:
    """The root's history follows `past` messages of a conversation, which earlier runs hold."""

    node: int
    past: int
    tokens: int
    """An upper bound for the tokens of the earlier messages, as a request shows them."""
    counted_tokens: int
    """The part of `tokens` that a provider has counted."""
    summary: str
    summarised: int
    """The position up to which `summary` stands for the messages."""


@frozen
class Imported:
    """These messages come before the root's task. See `values/transcripts.py`."""

    node: int
    messages: list[Json]


@frozen
class Referred:
    """The conversation was transferred, so the root is to hand off before its first request."""

    node: int
    to: str


@frozen
class HandedOff:
    """Another agent goes on with this node, with the permissions and the output that it has now."""

    node: int
    to: str
    rules: Rules
    output: str
    tokens: int | None
    """An upper bound for the tokens that it is shown. None if it also had the previous turn."""
    messages: list[Json] | None = None
    """What a filter has made of the history. Requests show nothing that came before these."""
    writes: Json = None
    """The writes that those messages leave out."""


@frozen
class Guarding:
    """The guard of this agent is to judge the user's messages, or the answer."""

    node: int
    agent: str
    subject: Literal["input", "output"]


@frozen
class Assigned:
    """The run makes this one call, which a turn has sent to the background, and then ends."""

    node: int
    call: ToolCall
    said: str
    """The text of the response that had the call."""
    listed_from: Json
    """The `ctx.state` from which toolsets gave the tools of that response, if any did."""


@frozen
class Notified:
    """This turn answers no user, but the end of a background call."""

    node: int
    run: str
    call: ToolCall
    args: Json
    """Its arguments as they were validated."""
    status: CallStatus
    content: Json
    wrote: bool
    once: bool
    """Whether it has made a change that must not be repeated unasked."""
    max_result: int | None


@frozen
class Steered:
    """A steering message arrives, to join the history before the next model request."""

    node: int
    id: str
    content: Json


@frozen
class Heard:
    """The steering messages that have arrived join the history now."""

    node: int


@frozen
class Objected:
    """The agent's answer was not accepted, and the model is told why."""

    node: int
    objection: str


# Jobs


@frozen
class Handling:
    """What is to become of a call's result, if that is not the usual."""

    max_result: int | None = None
    """The tokens past which a model is shown only a part. 0 is no limit, and None the default."""
    is_final: bool = False
    hands_to: str | None = None


@frozen
class Checked:
    """A call's arguments were validated against one version of its tool."""

    job: int
    contract: str
    """A digest of that version of the tool."""
    args: Json
    """The arguments that validation added or changed."""
    gated: bool
    """Whether the call needs approval."""
    shared: bool
    """Whether the call may run at the same time as its neighbours."""
    problem: Refused | None = None
    given: Json = None
    """What replaces the model's arguments, if they were repaired or a hook has changed them."""
    types: Types = field(default=None, kw_only=True)
    """The types of a delegate's input, as it was validated."""
    given_types: Types = field(default=None, kw_only=True)
    """The types of `given`, if a hook has put values there that are not JSON."""
    repeatable: bool | None = field(default=None, kw_only=True)
    alone: bool | None = field(default=None, kw_only=True)
    """Whether the call waits for all others of the run that have this too."""
    stale: bool | None = field(default=None, kw_only=True)
    """Whether such a call has ended since this judgement was asked for."""
    terms: Terms | None = field(default=None, kw_only=True)
    handling: Handling | None = field(default=None, kw_only=True)


@frozen
class Replaced:
    """A hook has put this call of another tool in the place of the model's."""

    job: int
    call: ToolCall


@frozen
class Needs:
    """What a call that goes to the background takes with it."""

    limits: Limits
    """The most that one attempt can use, where that is known."""
    attempts: int
    is_alone: bool
    """Whether it is judged by what others of its kind have done, and so must wait for those."""
    is_listed: bool
    """Whether its agent has toolsets."""


@frozen
class Served:
    """A call gets this result with no attempt: it reads a long result, or it has `needs`."""

    job: int
    value: Json
    needs: Needs | None = None


@frozen
class Intent:
    """An attempt is admitted. Its effect may be invoked once this is committed."""

    job: int
    attempt: int
    effect: Effect
    hold: Amount
    """What is reserved for the attempt until its outcome."""


@frozen
class ModelIntent(Intent):
    """The intent of a model request."""

    model: str
    price: str | None
    """The version of the prices that the reservation rests on."""
    cap: int | None
    lowered_for: str | None
    """The limit that made the output cap smaller than was wanted, if any did."""
    choice: int = 0
    """0 is the agent's own model, and 1 its first fallback."""
    summarises: bool = False
    anew: bool | None = field(default=None, kw_only=True)
    """An outage has been waited out, so every model has its retries again."""
    account: str | None = field(default=None, kw_only=True)
    """The model's own account, which the request draws on as well as the run's."""


@frozen
class ReconcileIntent(Intent):
    """The intent of a call to a tool's reconciler."""

    trusted: bool
    """Whether every unknown attempt had ended and settled, so that `NOT_DONE` will count."""


@frozen
class Outcome:
    """An attempt has come to a result. Its reservation is released, and its cost is charged."""

    job: int
    attempt: int
    result: Result
    cost: Amount
    overdue: bool | None = field(default=None, kw_only=True)
    """The attempt is no read, has timed out and still runs. Later writes must wait for it."""
    causes: list[int] | None = field(default=None, kw_only=True)
    """The failed children of `ctx.run` whose errors the tool did not catch."""
    told: int | None = field(default=None, kw_only=True)
    """With `causes`: of how many of its children's ends the tool was told. It has caught no later
    failure."""


@frozen
class Waited:
    """A tool waits in `ctx.run`, and stops counting as in flight."""

    job: int


@frozen
class Resumed:
    """A tool that waited in `ctx.run` counts as in flight again."""

    job: int


@frozen
class Late:
    """News of an attempt whose outcome was recorded as unknown while it could still act."""

    job: int
    attempt: int
    result: Result
    cost: Amount
    """Whatever the attempt cost beyond what was already charged."""


@frozen
class Closed:
    """A job ends with no known success. The model reads `why`, and then the job's last error."""

    job: int
    status: CallStatus
    why: str = ""
    quiet: bool | None = field(default=None, kw_only=True)
    """The last error was unexpected, and the model may not read it."""
    repeats: int | None = field(default=None, kw_only=True)
    """The job whose write this call would have repeated. The model reads that one's result."""


@frozen
class Reviewed:
    """The hooks have seen what a job came to."""

    job: int
    instead: Returned | Responded | Refused | None = None
    """What the hooks put in its place, or what they raised."""
    rejected: bool | None = field(default=None, kw_only=True)
    """A hook has sent the result back, so it neither ends the agent nor hands off."""


@frozen
class Raised:
    """A person is asked. This replaces the job's open request, if it has one."""

    job: int
    request: str
    kind: RequestKind
    detail: str
    digest: str | None = None
    """For an approval: the `call_digest` of the call that is shown."""
    schema: Json = None
    """For an approval: the tool's schema, which an approver's edit must fit."""
    disputed: int | None = None
    """The attempt whose late outcome contradicts a resolution. Such a request blocks nothing.
    It may also be an overdue attempt of a job that is done."""
    parts: Json = field(default=None, kw_only=True)
    """For an approval: `ToolPolicy.parts`."""
    repeats: bool | None = field(default=None, kw_only=True)
    """For an approval: the approver is told that the call would repeat a write."""
    owner: str | None = field(default=None, kw_only=True)
    """For an unknown outcome: the owner in whose process the attempt may still be running."""
    terms: Terms | None = field(default=None, kw_only=True)
    expires_at: int | None = field(default=None, kw_only=True)
    briefing: Briefing | None = field(default=None, kw_only=True)


@frozen
class Voted:
    """A person approves the call that a request shows, and the request waits for more to do so."""

    job: int
    request: str
    by: str


@frozen
class Decided:
    """A person has decided a request."""

    job: int
    request: str
    verdict: Verdict
    by: str
    types: Types = field(default=None, kw_only=True)
    """The types of the verdict's value."""
    deep: bool | None = field(default=None, kw_only=True)
    """An edit is merged into the arguments at every depth, and not only at the top."""
    expired: bool | None = field(default=None, kw_only=True)
    """This is a denial by nobody, because the request's time has run out."""


@frozen
class Retracted:
    """The job's request for approval is withdrawn, since an earlier approval covers the call."""

    job: int


RunEvent: TypeAlias = (
    Tick
    | Created
    | Claimed
    | Recovered
    | Halted
    | Extended
    | Limited
    | Stopped
    | Retried
    | Sealed
    | Delivered
    | Signalled
    | Shaped
)
GrantEvent: TypeAlias = Granted | Relinquished | Declined
NodeEvent: TypeAlias = Opened | Computed | Paused | Draining | Succeeded | Failed | PutBack
AgentEvent: TypeAlias = (
    Recalled
    | Imported
    | Referred
    | HandedOff
    | Guarding
    | Assigned
    | Notified
    | Steered
    | Heard
    | RequestPrepared
    | Hooked
    | Compacted
    | Objected
)
JobEvent: TypeAlias = (
    Outcome
    | Intent
    | Checked
    | Replaced
    | Served
    | Waited
    | Resumed
    | Late
    | Closed
    | Reviewed
    | Raised
    | Voted
    | Decided
    | Retracted
)
Event: TypeAlias = RunEvent | GrantEvent | NodeEvent | AgentEvent | JobEvent
