"""What those who operate a service read: what needs attention, and the processes."""

from datetime import datetime
from typing import Literal, NamedTuple, TypeAlias

from attrs import frozen

from exagent.values.runs import Request, RequestKind

AttentionKind: TypeAlias = (
    RequestKind
    | Literal[
        "exhausted", "outage", "crash_loop", "no_progress", "failed", "cannot_resume", "no_worker"
    ]
)


@frozen(kw_only=True)
class Attention:
    """One thing that will not move by itself, or has not so far."""

    id: str
    """Its place in the list. For a request, this is the request's id."""
    kind: AttentionKind
    namespace: str = "default"
    run_id: str
    name: str
    """The name of the run's agent, flow or tool."""
    parent: str | None
    """The conversation or session, if the run is one of its turns."""
    status: str
    reason: str | None
    detail: str
    """Why it is in the list, in words."""
    next_step: str
    """What to do, with the command that does it."""
    since: datetime
    due_at: datetime | None = None
    """When a worker will look at the run again, even if nobody acts."""
    request: Request | None = None
    account: str | None = None
    """The account that has stopped the run, if one has."""
    may_retry: bool = False
    """Whether it has failed, and `retry` would take it up."""


@frozen(kw_only=True)
class Erasure:
    """What one call of `erase` has removed. It is empty if an earlier call had removed it all."""

    id: str
    kind: str
    runs: tuple[str, ...]
    """The ids of the run, or of the turns, whose journals are gone."""
    queued: tuple[str, ...]
    """The ids of the messages that will now never be answered."""
    has_removed_record: bool
    """Whether the journal of the conversation, the session or the run itself was among them."""


@frozen(kw_only=True)
class ProcessInfo:
    """One runtime that has driven runs, or is a worker."""

    id: str
    host: str
    pid: int
    status: Literal["alive", "silent", "dead"]
    """A silent process has not been seen within its lease, and is not known to be dead."""
    started_at: datetime
    last_seen: datetime
    runs: tuple[str, ...]
    """The ids of the runs of this namespace that it owns."""
    serves: tuple[str, ...]
    """The agents for which it is a worker in this namespace."""
    declared_dead_by: str | None
    dead_at: datetime | None
    """When its death was recorded."""


class Backlog(NamedTuple):
    """What waits in one namespace."""

    namespace: str
    ready: int
    requests: int
    oldest_request_seconds: float
