"""What `transition` is told. Time and ids come in here, as data."""

from typing import NamedTuple, TypeAlias

from attrs import Factory, frozen

from exagent.core.types.events import Compacted, NodeKind, Recalled
from exagent.core.types.ledger import Amount, Limits
from exagent.core.types.results import Refused, Responded, Result, Returned, Verdict
from exagent.values.normalise import Json


class Time(NamedTuple):
    """Two clocks, in milliseconds."""

    wall: int
    steady: int


# From the owner


@frozen
class Start:
    """Create a run and own it. `lifetime` is 24 random hex digits; `owner` is never reused.

    With no `owner`, anybody may send this, and the run is left `ready`.
    """

    at: Time
    owner: str | None
    id: str
    lifetime: str
    kind: NodeKind
    name: str
    input: Json
    context: Json = None
    limits: Limits = Factory(dict)
    deadline: int | None = None
    trace: str | None = None
    parent: str | None = None
    recalls: tuple[Compacted | Recalled, ...] = ()


@frozen
class Claim:
    """Own a run. If it is running, the caller has found its owner dead or past its lease."""

    at: Time
    owner: str
    retry: bool = True
    lease_end: int = 0
    dead: frozenset[str] = frozenset()
    """Earlier owners whose processes are proven dead."""


@frozen
class Wake:
    """An alarm rang, or somebody else has committed."""

    at: Time


@frozen
class Finished:
    """An attempt came to a result. `used` is its tokens and cost, if it told."""

    at: Time
    job: int
    attempt: int
    result: Result
    used: Amount | None = None
    model: str = ""
    """The model that the provider says has answered. It is only for tracing, and is not stored."""


@frozen
class Validation:
    job: int
    given: Json
    args: Json = None
    gated: bool = False
    problem: Refused | None = None
    hooked: Json = None
    """What a hook has put in place of `given`."""


@frozen
class Validated:
    at: Time
    node: int
    calls: tuple[Validation, ...]


@frozen
class Instructed:
    at: Time
    node: int
    instructions: str | Refused
    tools: list[str] | None = None
    settings: Json = None


@frozen
class Inspected:
    """For each job: what the hooks put in its outcome's place, if anything, or what they raised."""

    at: Time
    node: int
    findings: tuple[tuple[int, Returned | Responded | Refused | None], ...]


@frozen
class Evaluated:
    at: Time
    node: int
    token: int
    value: Json | Refused


@frozen
class Child:
    """The policy has its definitions, under `scope`."""

    key: str
    definition: tuple[NodeKind, str]
    scope: str
    input: Json


@frozen
class Spawn:
    """A tool has called `ctx.run`, for all these at once."""

    at: Time
    job: int
    attempt: int
    children: tuple[Child, ...]


# From anybody


@frozen
class Decide:
    at: Time
    request: str
    verdict: Verdict
    by: str


@frozen
class Cancel:
    at: Time
    by: str
    reason: str = ""


@frozen
class Extend:
    at: Time
    limits: Limits
    by: str
    path: str | None = None


@frozen
class Steer:
    at: Time
    id: str
    content: Json


@frozen
class Report:
    """An attempt that `owner` started has finished, and it owns the run no longer."""

    at: Time
    owner: str
    finished: Finished


@frozen
class Release:
    """`owner` has left. What it had in flight may go on, and may be reported later."""

    at: Time
    owner: str


@frozen
class OwnersDied:
    """These earlier owners are proven dead, so their attempts have ended."""

    at: Time
    dead: frozenset[str]


Answered: TypeAlias = Validated | Instructed | Inspected | Evaluated
OwnerObservation: TypeAlias = Start | Claim | Wake | Finished | Answered | Spawn
GuestObservation: TypeAlias = Decide | Cancel | Extend | Steer | Report | Release | OwnersDied
Observation: TypeAlias = OwnerObservation | GuestObservation
