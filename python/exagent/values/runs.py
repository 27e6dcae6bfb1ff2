"""Runs and their requests, as users read them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Generic, Literal, TypeAlias, TypeVar

from attrs import field, frozen

from exagent.values.budget import Usage
from exagent.values.errors import RunError
from exagent.values.messages import Message
from exagent.values.normalise import Json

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

    @property
    def created_at(self) -> datetime:
        return moment(self.created_ms)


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
    context: Json = field(repr=False)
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
