"""The observations that `transition` is given. Time and ids enter the core here, as data.

No state keeps one. The large and frequent ones are not frozen, since that is slow to build.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from attrs import Factory, define, field, frozen
from rpds import HashTrieMap

from exagent.core.types.events import (
    Assigned,
    Compacted,
    Declined,
    Granted,
    NodeKind,
    Notified,
    Recalled,
    Referred,
)
from exagent.core.types.ledger import Amount, Limits
from exagent.core.types.policy import Policy
from exagent.core.types.results import Refused, Responded, Result, Returned
from exagent.core.types.terms import Terms
from exagent.core.types.verdicts import Verdict
from exagent.core.types.work import Asking
from exagent.values.messages import ToolCall
from exagent.values.normalise import Json
from exagent.values.type_notes import Types


class Time(NamedTuple):
    """A reading of the wall clock and of a monotonic clock, in milliseconds."""

    wall: int
    steady: int


# From the owner


@define
class Start:
    """Create a run and, if `owner` is given, own it. Without an owner the run is left `ready`."""

    at: Time
    owner: str | None
    """A name that is never used again, not even by the same process."""
    id: str
    lifetime: str
    """24 lower-case hex digits that no other run has. They begin the run's idempotency keys."""
    kind: NodeKind
    name: str
    input: Json
    context: Json = None
    limits: Limits = Factory(dict)
    """These narrow the limits of the root's definition."""
    deadline: int | None = None
    trace: str | None = None
    parent: str | None = None
    recalls: tuple[Compacted | Recalled, ...] = ()
    """For a turn of a conversation: the events that link the run to the earlier turns."""
    input_types: Types = None
    """Give `{}` for plain JSON from the user's code, or None to treat it as a model's JSON."""
    context_types: Types = None
    starts_at: int | None = None
    """The wall time before which nothing of the run may begin."""
    accounts: tuple[str, ...] = ()
    labels: dict[str, str] = Factory(dict)
    state: Json = None
    """What `ctx.state` begins as."""
    history: list[Json] | None = None
    """The messages that come before an agent's input. See `values/transcripts.py`."""
    holder: str | None = None
    """For a turn of a conversation: the agent that had the previous one, if that is not `name`."""
    then: tuple[Referred | Assigned | Notified, ...] = ()
    """For a run of a conversation: the events that say what else it begins with."""


@frozen
class Claim:
    """Own a stored run. If it is running, the driver has found its owner dead or past its lease."""

    at: Time
    owner: str
    retry: bool = True
    """Whether a person asks for another try at what had stopped the run, such as a crash loop."""
    lease_end: int = 0
    """When the last owner's lease ended. Time up to then counts against `seconds`."""
    dead: frozenset[str] = frozenset()
    """The earlier owners whose processes are proven dead."""


@frozen
class Wake:
    """An alarm is due, or a guest has committed."""

    at: Time


@define
class Finished:
    """An attempt has come to a result."""

    at: Time
    job: int
    attempt: int
    result: Result
    used: Amount | None = None
    """Its tokens and cost, if it reported them. Otherwise it is charged its reservation."""
    model: str = ""
    """The model that the provider says has answered. It is only for tracing, and is not stored."""
    asked: "Mapping[str, Child]" = HashTrieMap()
    """For a tool that was entered again: as in `Spawn`."""
    causes: tuple[int, ...] = ()
    """The failed children of `ctx.run` whose errors the tool did not catch."""
    told: int | None = None
    """With `causes`: of how many of its children's ends, from the first, the tool was told."""
    patches_seen: int = 0
    """If the result has changes of `ctx.state`: what `State.patches` was when that was read."""


@define
class Validation:
    """What validating one call came to: either its `args`, or a `problem`."""

    job: int
    given: Json
    """The arguments as `Validate` gave them."""
    args: Json = None
    gated: bool = field(kw_only=True)
    """Whether the call needs approval. It has no default, so that no driver can forget it."""
    problem: Refused | None = None
    replacement: Json = None
    """What stands in place of `given`, if that was repaired or a hook has changed it."""
    types: Types = None
    """For a delegation: the types of the delegate's input."""
    replacement_types: Types = None
    terms: Terms | None = None
    """Who must approve the call if it is asked about. Without terms, any one person will do."""
    instead: ToolCall | None = None
    """A call of another tool that a hook has put in its place. Nothing else then counts."""


@frozen
class Validated:
    """The answer to `Validate`."""

    at: Time
    node: int
    token: Asking
    """The token of that work."""
    calls: tuple[Validation, ...]


@frozen
class Instructed:
    """The answer to `Instruct`."""

    at: Time
    node: int
    instructions: str | Refused
    tools: list[str] | None = None
    settings: Json = None
    tokens: int | None = None
    """An upper bound for the tokens of the tools that toolsets have added."""


@frozen
class Inspected:
    """The answer to `Inspect`."""

    at: Time
    node: int
    findings: tuple[tuple[int, Returned | Responded | Refused | None], ...]
    """For each job: what the hooks put in its outcome's place or raised, or else None."""


@frozen
class Evaluated:
    """The answer to `Parse`, `Keep`, `Filter`, `Relist` or `Evaluate`."""

    at: Time
    node: int
    token: int
    """The token of that work. It lets the core drop an answer that has come too late."""
    value: Json | Refused
    types: Types = None


@frozen
class Drawn:
    """The answer to `Draw`."""

    at: Time
    node: int
    answer: Granted | Declined


@frozen
class Child:
    """A node that a tool asks for with `ctx.run`, `ctx.sleep` or `ctx.wait_for`."""

    key: str
    definition: tuple[NodeKind, str]
    scope: str
    """The prefix under which the policy has its definition, and those below it."""
    input: Json
    """For a wait: `{"signal": name, "ms": length, "after": name}`, any of which may be None. It
    comes after the step or the wait that its task awaited last, not counting reads."""
    types: Types = None
    by_model: bool = False
    """For a tool: it carries out a model's call, so it takes its turn and repeats no write."""
    in_place: bool = False
    """For a wait: it is so short that the run is to keep its owner meanwhile."""


@frozen
class Spawn:
    """A tool asks for these children, or says that it has nothing to do but wait for others."""

    at: Time
    job: int
    attempt: int
    children: tuple[Child, ...]
    """They include again any that were held."""
    asked: Mapping[str, Child] = HashTrieMap()
    """The first child that this attempt has asked for under each key, these included."""
    is_idle: bool = False
    """The tool has waited for a while for nothing but children that are held."""
    given_up: tuple[str, ...] = ()
    """The keys of the waits that the tool has stopped waiting for, without reading them."""
    seen: int | None = None
    """If the tool can do nothing until another child ends: how many have, as far as it knows."""


# From anybody


@frozen
class Decide:
    """A person decides a request."""

    at: Time
    request: str
    verdict: Verdict
    by: str
    types: Types = None
    """The types of the verdict's value."""


@frozen
class Cancel:
    """A person cancels the run."""

    at: Time
    by: str
    reason: str = ""


@frozen
class Retry:
    """A person has a failed run tried again."""

    at: Time
    by: str


@frozen
class Seal:
    """The run's result is about to be taken. If it has failed, it must stay so."""

    at: Time


@frozen
class Deliver:
    """The run was a background call, and its conversation has taken the outcome."""

    at: Time


@frozen
class Extend:
    """A person raises limits to new totals, or adds them."""

    at: Time
    limits: Limits
    by: str
    path: str | None = None
    """Chooses the nodes. By default it is the node whose limit stopped the run, or the root."""


@frozen
class Limit:
    """A person lowers or adds limits. Without `by`, the run's caller gives them again."""

    at: Time
    limits: Limits
    by: str | None
    deadline: int | None = None
    policy: Policy = Factory(dict)
    """The caller's definitions, whose limits count although other code may drive the run."""
    accounts: tuple[str, ...] = ()
    """The run is to draw on these as well, if it does not yet."""


@frozen
class Reconsider:
    """An account has changed, so a run that it has stopped is to ask again."""

    at: Time


@frozen
class Steer:
    """A message is to reach the root agent before its next model request."""

    at: Time
    id: str
    content: Json


@frozen
class Signal:
    """A signal for a `ctx.wait_for`, now or later. Under one name, an `id` counts once."""

    at: Time
    name: str
    value: Json
    id: str | None = None
    types: Types = None
    by: str | None = None


@frozen
class Report:
    """An attempt has finished after `owner`, which started it, lost or left the run."""

    at: Time
    owner: str
    finished: Finished


@frozen
class Release:
    """`owner` leaves the run. What it has in flight may go on, and may be reported later."""

    at: Time
    owner: str


@frozen
class OwnersDied:
    """These earlier owners are proven dead, so their attempts have ended."""

    at: Time
    dead: frozenset[str]


Answered: TypeAlias = Validated | Instructed | Inspected | Evaluated | Drawn
OwnerObservation: TypeAlias = Start | Claim | Wake | Finished | Answered | Spawn
GuestObservation: TypeAlias = (
    Decide
    | Cancel
    | Retry
    | Seal
    | Deliver
    | Extend
    | Limit
    | Reconsider
    | Steer
    | Signal
    | Report
    | Release
    | OwnersDied
)
Observation: TypeAlias = OwnerObservation | GuestObservation
