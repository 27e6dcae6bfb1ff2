"""What a store does. It sees bytes and a head row, and takes its rules from `cas`."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from exagent.journal.pubsub import PubSub

PRUNED = "pruned"
"""The status of a tombstone."""

Reply: TypeAlias = Literal[
    "committed",
    "replayed",  # These very bytes are already stored.
    "revision",  # Somebody else has committed: fold that, and decide again.
    "fence",  # The run has another owner now.
    "owned",  # A takeover lost to a renewal of the lease.
    "yield",  # A guest has the next turn: send the same bytes again shortly.
    "lifetime",  # The run was pruned, or the id is another run's.
    "receipt",  # The operation was already committed with other bytes.
    "corrupt",
    "newer",
]
STORED = ("committed", "replayed")


def wall_clock() -> int:
    return time.time_ns() // 1_000_000


def process_of(owner: str | None) -> str:
    """The process, as `Store.enter` named it, that an owner belongs to."""
    return (owner or "").partition("/")[0]


class Key(NamedTuple):
    namespace: str
    id: str


class Listing(NamedTuple):
    """What a record's state says about it, for finding it without folding it."""

    lifetime: str
    kind: str
    name: str
    status: str
    reason: str | None
    pending: int
    alarm: int | None
    owner: str | None
    link: str | None = None
    """For a run, what it is a turn of. For a conversation or a session, its open run."""


class Head(NamedTuple):
    """Changes in the same transaction as each commit. Times are on the store's clock, in ms."""

    key: Key
    listing: Listing
    created_at: int
    tip: bytes
    revision: int
    fence: int
    lease_until: int
    guest_until: int
    updated_at: int
    taken_until: int = 0
    """Until then, or until its next commit, `take` gives it to no other worker."""


def head_of(row: Sequence[Any]) -> Head:
    """From a table's columns, in the order of the fields, after one column of its own."""
    return Head(Key(*row[1:3]), Listing(*row[3:12]), *row[12:])


class RequestRow(NamedTuple):
    id: str
    kind: str
    tool: str | None
    body: bytes


class Append(NamedTuple):
    key: Key
    revision: int
    commit: bytes
    listing: Listing | None = None
    """None if it is as before."""
    lease_ms: int = 0
    """How long the writer asks to own the run for. Guests give 0."""
    expired_lease: int | None = None
    """For a takeover: the `lease_until` that the claimant saw."""
    yield_ms: int = 0
    """For a guest that keeps losing the race: how long the owner must then wait for it."""
    raised: tuple[RequestRow, ...] = ()
    ended: tuple[str, ...] = ()


class Lease(NamedTuple):
    key: Key
    lifetime: str
    owner: str
    lease_ms: int


class RunQuery(NamedTuple):
    """Newest first. With no `statuses`, everything but tombstones."""

    namespace: str
    statuses: tuple[str, ...] = ()
    name: str | None = None
    after: str | None = None
    """The id of the last run of the previous page."""
    limit: int | None = None
    kind: str | None = "run"


class WorkQuery(NamedTuple):
    namespace: str
    names: tuple[str, ...]
    limit: int
    hold_ms: int
    skip: tuple[str, ...] = ()
    """Ids that the worker has already, or cannot drive."""


class ExportedRecord(NamedTuple):
    """A record, or a tombstone, as it moves between stores."""

    head: Head
    commits: Sequence[bytes]
    requests: Sequence[RequestRow]


class RequestQuery(NamedTuple):
    """In order of id, which is oldest run first."""

    namespace: str
    run: str | None = None
    kind: str | None = None
    tool: str | None = None
    after: str = ""
    limit: int | None = None


class SendsSoon(Protocol):
    """What a store may add, to save commits the trip to a thread."""

    def append_soon(
        self, appends: Sequence[Append], then: Callable[[list[Reply | None]], None]
    ) -> bool:
        """On an event loop, send what can be sent without waiting. False if nothing can.

        `then` gets None for each append that must still go through `append`.
        """


class Store(Protocol):
    """Every method may be called from any thread.

    A method that cannot tell whether it took effect raises `StoreUnavailable`.
    """

    blocking: bool
    """Whether calls may wait, and so must be kept off the event loop."""
    pubsub: PubSub
    """For telling those who share the store that it has changed."""

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        """Apply `cas.append` to each in order, in one transaction, and sync it before returning."""

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        """Apply `cas.renew` to each. Gives the run's revision, or None if it is not so owned."""

    def heads(self, keys: Sequence[Key]) -> list[Head | None]: ...

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        """The head and the commits past revision `after`, from one snapshot."""

    def find(self, namespace: str, lifetime: str) -> Key | None:
        """The run, or the tombstone, with this lifetime."""

    def runs(self, query: RunQuery) -> list[Head]: ...

    def requests(self, query: RequestQuery) -> list[RequestRow]: ...

    def take(self, query: WorkQuery) -> list[Head]:
        """Up to `limit` records that `cas.is_due`, oldest first, each marked as taken."""

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        """Store each as it is, in order, unless its key is in use."""

    def namespaces(self) -> list[str]: ...

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        """Delete each run that is still at this tip, leaving its tombstone unless `forget`."""

    def now(self) -> int:
        """The clock that leases run on."""

    def enter(self) -> str:
        """Show that this process is alive until it calls `leave` or dies. Gives a new name."""

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        """Nothing that it started can act any more. `cleanly`: no run needs proof of that."""

    def is_dead(self, process: str) -> bool:
        """True only with proof. A store that has none always says False."""

    def close(self) -> None: ...
