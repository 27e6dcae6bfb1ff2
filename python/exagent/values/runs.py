"""Runs and their requests, as users read them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Generic, Literal, TypeAlias, TypeVar

from attrs import Factory, field, frozen

from exagent.values.budget import Usage
from exagent.values.errors import RunError
from exagent.values.messages import Effect, Message
from exagent.values.money import from_pico
from exagent.values.normalise import Json
from exagent.values.text import is_among

Status: TypeAlias = Literal[
    "ready",
    "running",
    "waiting",
    "needs_human",
    "uncertain",
    "exhausted",
    "succeeded",
    "failed",
    "cancelled",
]
RequestKind: TypeAlias = Literal["approval", "question", "uncertain", "diverged"]

FINAL: frozenset[Status] = frozenset({"succeeded", "failed", "cancelled"})
"""A run with one of these has ended. Only a retry moves one again, and only if it has failed."""

MOVING: frozenset[Status] = frozenset({"ready", "running"})
"""A run with one of these needs nothing but a process to drive it."""

T_co = TypeVar("T_co", covariant=True)


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def process_of(owner: str | None) -> str:
    """The process, as `Store.enter` named it, that an owner belongs to."""
    return (owner or "").partition("/")[0]


@frozen
class Question:
    """A question for a person, with the details that `NeedsHuman` was raised with."""

    text: str
    options: Json = None
    risk: Json = None
    cost: Json = None
    action: Json = None


@frozen
class Request:
    """Something that waits for a person's decision, such as an approval."""

    id: str
    kind: RequestKind
    run_id: str
    path: str
    """The labels of the nodes from the root down, joined by slashes."""
    tool: str | None
    args: Json
    context: Json
    created_ms: int
    detail: str
    question: Question | None
    idempotency_key: str
    """The key that the tool saw as `ctx.idempotency_key`. Search the external system for it to
    learn whether the write happened."""
    process: str | None = field(default=None, kw_only=True)
    """For an uncertain write that may still be running: the id of the process that began it."""

    # For an approval: what the call is
    summary: str = field(default="", kw_only=True)
    """What the tool's `Approval` says of this call."""
    description: str = field(default="", kw_only=True, repr=False)
    effect: Effect | None = field(default=None, kw_only=True)
    max_picodollars: int = field(default=0, kw_only=True, repr=False)
    schema: Json = field(default=None, kw_only=True, repr=False)
    """What an edit must fit. Only `Runtime.request` gives it."""

    # For an approval: what has happened around the call
    said: str = field(default="", kw_only=True)
    """The text of the response in which the model made the call."""
    earlier_call: str = field(default="", kw_only=True)
    """What became of an identical call that the model made before, if it made one."""
    messages_since: tuple[str, ...] = field(default=(), kw_only=True)
    """What the user has sent to the conversation, and the model has yet to read."""

    # For an approval: who must decide, and by when
    approvers: int = field(default=1, kw_only=True)
    votes: tuple[str, ...] = field(default=(), kw_only=True)
    """Who has approved so far."""
    excluded: tuple[str, ...] = field(default=(), kw_only=True)
    expires_ms: int | None = field(default=None, kw_only=True)

    @property
    def created_at(self) -> datetime:
        return moment(self.created_ms)

    @property
    def expires_at(self) -> datetime | None:
        return None if self.expires_ms is None else moment(self.expires_ms)

    def awaits(self, name: str) -> bool:
        """Whether an approval by this person would count as a further vote."""
        return not is_among(name, [*self.votes, *self.excluded])

    @property
    def max_usd(self) -> Decimal:
        """What one attempt at the call may cost."""
        return from_pico(self.max_picodollars)


@frozen(kw_only=True)
class DecisionInfo:
    """One vote or decision on a request of a run."""

    request: str
    tool: str | None
    verdict: Literal["approved", "edited", "denied", "expired", "answered", "resolved"]
    by: str | None
    """None for a request that has expired."""
    at: datetime
    detail: str = ""
    """The reason for a denial, or the changes of an edit."""


@frozen
class NodeInfo:
    """One agent, tool, flow or wait of a run. `id` is its index in `Run.nodes`."""

    id: int
    parent: int | None
    name: str
    label: str
    """The node's name, followed by its key in brackets if the key differs from the name."""
    path: str
    kind: str
    status: Status
    reason: str | None
    usage: Usage
    output: Json
    evidence: Json
    """What the verifier returned, or what `Impossible` carried."""
    error: str | None
    messages: tuple[Message, ...] = field(repr=False)
    is_screened: bool = field(default=False, repr=False)
    """Whether it works for a call whose result an `after_tool` hook may replace."""
    started_at: datetime = field(kw_only=True, repr=False, eq=False)
    ended_at: datetime | None = field(kw_only=True, repr=False, eq=False)


@frozen
class Entry:
    """One event of a journal. `docs/journal.md` lists the types."""

    number: int
    revision: int
    at: datetime
    type: str
    data: dict[str, Json]


@frozen
class RunInfo:
    """A summary of one run, as `Runtime.runs` lists it. It is read from the index alone."""

    id: str
    name: str
    status: Status
    reason: str | None
    pending: int
    created_at: datetime
    updated_at: datetime
    parent: str | None = None
    """The conversation or session, if the run is one of its turns."""
    labels: dict[str, str] = field(factory=dict, hash=False)
    usage: Usage = Factory(Usage)
    """What it had used when it last stopped."""


@frozen(kw_only=True)
class Run(Generic[T_co]):
    """A snapshot of one run."""

    id: str
    name: str
    parent: str | None
    """The id of the conversation or session, if this run is one of its turns."""
    status: Status
    reason: str | None
    detail: str
    next_step: str = field(default="", repr=False)
    """What to do about it, in words. It is empty if the run has succeeded."""
    may_retry: bool = field(default=False, repr=False)
    usage: Usage
    pending: tuple[Request, ...]
    decisions: tuple[DecisionInfo, ...] = field(default=(), repr=False)
    """Who has decided what, oldest first."""
    labels: dict[str, str] = field(default=Factory(dict), repr=False)
    accounts: tuple[str, ...] = field(default=(), repr=False)
    context: Json = field(repr=False)
    state: Json = field(default=Factory(dict), repr=False)
    """What `ctx.state` has come to."""
    agent: str = field(default="", repr=False)
    """The name of the agent that has the run now. After a handoff it is not `name`."""
    messages: tuple[Message, ...] = field(repr=False)
    nodes: Sequence[NodeInfo] = field(repr=False)
    _output: T_co = field(repr=False)

    @property
    def output(self) -> T_co:
        """The result. Raises `RunError` unless the run succeeded."""
        if self.status == "succeeded":
            return self._output
        cause = "".join([f" ({self.reason})" if self.reason else "", self.detail and ": "])
        raise RunError(
            f"Run {self.id!r} has no output: its status is {self.status}{cause}{self.detail}\n"
            f"So far it made {self.usage.steps} model requests and {self.usage.tool_calls} tool "
            f"calls. {self.next_step}",
            status=self.status,
            reason=self.reason,
            detail=self.detail,
        )
