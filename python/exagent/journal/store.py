"""The `Store` protocol. A store sees only bytes and rows, and takes its rules from `cas`."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

from exagent.journal.pubsub import PubSub
from exagent.values.errors import InvalidInput

PRUNED = "pruned"
"""The status of a tombstone."""
NEVER = 2**62
ACCOUNTS = ""
"""The namespace in which a store keeps accounts. No user can name it."""
EVERYWHERE = ""
"""Among the namespaces that a process serves, this stands for them all."""

Reply: TypeAlias = Literal[
    "committed",
    "replayed",  # These very bytes are already stored.
    "revision",  # Somebody else has committed: fold that, and decide again.
    "fence",  # The run has another owner now.
    "owned",  # A takeover lost to a renewal of the lease.
    "yield",  # A guest has the next turn: send the same bytes again shortly.
    "lifetime",  # The run was pruned, or the id is another run's.
    "receipt",  # This writer has already stored other bytes at this revision.
    "corrupt",
    "newer",
]
STORED = ("committed", "replayed")


def wall_clock() -> int:
    return time.time_ns() // 1_000_000


class Key(NamedTuple):
    """Names a record: a run, a conversation, a session or an account."""

    namespace: str
    id: str


class Listing(NamedTuple):
    """What a record's state says about it, so that it can be found without folding its journal."""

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
    """The row of one record, which changes with each commit. Times are ms on the store's clock."""

    key: Key
    listing: Listing
    created_at: int
    tip: bytes
    """The end of the chain of commits, as `primitives` encodes it."""
    revision: int
    fence: int
    lease_until: int
    """When its owner's lease ends. For a record that is `ready`, when it became so."""
    guest_until: int
    """Until this time, the owner must let a guest commit first."""
    updated_at: int
    taken_until: int = 0
    """Until this time, or the next commit, `take` gives the record to no other worker."""


def head_of(row: Sequence[Any]) -> Head:
    """The head in a table's row, whose first column is the table's own number for it."""
    return Head(Key(*row[1:3]), Listing(*row[3:12]), *row[12:])


class RequestRow(NamedTuple):
    """An open request, as `pending` reads it."""

    id: str
    kind: str
    tool: str | None
    body: bytes


class IndexEntry(NamedTuple):
    """A row of the store's one ordered index. To a store, its key and value mean nothing."""

    key: str
    value: bytes | None
    """In a change, None removes the entry."""


class UsageKey(NamedTuple):
    """Names one row of the totals of usage."""

    label: str
    """Every run counts once under "", and once more under each of its labels."""
    day: int
    namespace: str
    agent: str
    model: str
    value: str
    """The value of that label."""


COUNTS = (
    *("runs", "steps", "tool_calls", "effects"),
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens"),
    *("estimated", "unknown", "unpriced", "microdollars", "picodollars"),
)
"""What each of those rows counts. Money has two parts, so that its sums fit in 64 bits."""


class Tally(NamedTuple):
    """A run's new summary, and what that adds to the totals. Both outlive the run."""

    namespace: str
    lifetime: str
    summary: bytes
    changes: tuple[tuple[UsageKey, tuple[int, ...]], ...]


class UsageQuery(NamedTuple):
    """Asks for the sums of the rows of one label, grouped `by` some fields of `UsageKey`."""

    by: tuple[str, ...]
    label: str = ""
    value: str | None = None
    first_day: int = 0
    last_day: int = NEVER
    namespaces: tuple[str, ...] | None = None


class Append(NamedTuple):
    """One commit, with all that must change in the same transaction."""

    key: Key
    revision: int
    commit: bytes
    listing: Listing | None = None
    """The record's new listing, or None if it is as before."""
    lease_ms: int = 0
    """How long the writer asks to own the run for. A guest gives 0."""
    expired_lease: int | None = None
    """For a takeover: the `lease_until` that the claimant saw."""
    yield_ms: int = 0
    """For a guest that keeps losing the race: how long the owner must then wait for it."""
    raised: tuple[RequestRow, ...] = ()
    """The requests that the commit raises."""
    ended: tuple[str, ...] = ()
    """The ids of the requests that the commit ends."""
    entries: tuple[IndexEntry, ...] = ()
    """The changes that the commit makes to the record's index entries."""
    tally: Tally | None = None
    """For a store that `KeepsUsage`."""


class Lease(NamedTuple):
    """An owner's request to keep a run for `lease_ms` more."""

    key: Key
    lifetime: str
    owner: str
    lease_ms: int


class RunQuery(NamedTuple):
    """Selects heads, newest first. With no `statuses`, it selects all but tombstones."""

    namespace: str
    statuses: tuple[str, ...] = ()
    name: str | None = None
    after: str | None = None
    """The id of the last run of the previous page."""
    limit: int | None = None
    kind: str | None = "run"
    other_than: tuple[str, ...] = ()
    """Names of agents to leave out."""
    movable_by: int = NEVER
    """Selects only the heads whose `cas.movable_since` is no later."""


class AgeQuery(NamedTuple):
    """Selects runs whose lifetimes lie in a range, in falling order of those. That is newest first,
    since a lifetime begins with the time."""

    namespace: str
    statuses: tuple[str, ...]
    name: str | None
    first: str
    before: str
    limit: int | None


class WorkQuery(NamedTuple):
    """Asks for records to drive whose agents are among `names`."""

    namespace: str
    names: tuple[str, ...]
    limit: int
    hold_ms: int
    """How long no other worker is to be given them."""
    skip: tuple[str, ...] = ()
    """The ids that the worker has already, or cannot drive."""
    ignores_holds: bool = False
    """Whether to give even those that another worker has been given, since it may have died."""


class ProcessRow(NamedTuple):
    """A process that may drive runs. Times are ms on the store's clock."""

    name: str
    host: str
    pid: int
    lease_ms: int
    serves: str
    """As JSON: for each namespace in which it is a worker, the names of its agents."""
    started_at: int = 0
    seen_at: int = 0
    dead_at: int | None = None
    """When it was recorded as dead."""
    declared_by: str | None = None
    """Who said so, if there was no proof."""

    @property
    def silent_from(self) -> int:
        """When it will not have been seen within its lease."""
        return self.seen_at + self.lease_ms

    def agents_in(self, namespace: str) -> list[str]:
        serves = json.loads(self.serves)
        return [*dict.fromkeys([*serves.get(namespace, ()), *serves.get(EVERYWHERE, ())])]


class ExportedRecord(NamedTuple):
    """A record, or a tombstone, as it moves between stores."""

    head: Head
    commits: Sequence[bytes]
    requests: Sequence[RequestRow]
    entries: Sequence[IndexEntry] = ()


class EntryQuery(NamedTuple):
    """Selects the index entries whose keys lie between two others, in order of code points."""

    after: str = ""
    before: str = "\U0010ffff"
    record: Key | None = None
    """If this is given, only that record's entries are selected."""
    limit: int | None = None


class RequestQuery(NamedTuple):
    """Selects open requests in order of id, which puts the oldest run first."""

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


@runtime_checkable
class Migrates(Protocol):
    """What a store adds if its tables can have an earlier format."""

    @property
    def format(self) -> int: ...

    def migrate(self) -> int:
        """Bring the tables to the present format, all at once. Returns the format that they had."""


@runtime_checkable
class Erases(Protocol):
    """What a store adds if it can clear its files of the records that it has removed."""

    def erase_removed(self) -> None:
        """Raises `StoreError` if something is in the way. Calling it again finishes the work."""


class Roster(Protocol):
    """What a store adds if it lists its processes. `is_dead` then covers those declared dead."""

    def announce(self, process: ProcessRow) -> bool:
        """Store what `cas.announce` makes of its row. Returns False if it is recorded as dead.

        `leave` deletes the row of a process that leaves cleanly, unless it is recorded as dead.
        """

    def processes(self) -> list[ProcessRow]: ...

    def declare_dead(self, process: str, by: str) -> ProcessRow | None:
        """Apply `cas.declare_dead`, and return the row as it then is, if there is one."""


class KeepsUsage(Protocol):
    """What a store adds if it keeps runs' summaries and totals. It applies `Append.tally`."""

    def summaries(self, namespace: str, lifetimes: Sequence[str]) -> list[bytes | None]: ...

    def summaries_after(self, last: tuple[str, str], limit: int) -> list[tuple[str, str, bytes]]:
        """The namespace, the lifetime and the summary of the next runs, in that order."""

    def retally(self, changes: Sequence[tuple[bytes | None, Tally]]) -> list[bool]:
        """Apply each tally if the run's summary is still the given one, or is still lacking.

        A row of the totals that comes to nothing is deleted.
        """

    def usage(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        """For each group, in no order: its values of `by`, and then its sums of `COUNTS`."""


class Searches(Protocol):
    """What a store adds if it can look across namespaces, by age and by the start of an id."""

    def due_namespaces(self, query: WorkQuery) -> list[str]:
        """Those for which `take` would find something, if the query had no `skip`."""

    def backlog(self) -> list[tuple[str, int, int]]:
        """Each namespace that has records that are ready, or requests, with how many of each."""

    def runs_by_age(self, query: AgeQuery) -> list[Head]: ...

    def starting_with(
        self, namespace: str, field: Literal["id", "lifetime"], prefix: str, limit: int | None
    ) -> list[Head]:
        """The heads in which this field begins so, in order of it. Tombstones are among them."""


def usage_book_of(store: "Store") -> KeepsUsage | None:
    return cast(KeepsUsage, store) if hasattr(store, "retally") else None


def searches_of(store: "Store") -> Searches:
    if not hasattr(store, "due_namespaces"):
        raise lacks(store, "Searches")
    return cast(Searches, store)


def lacks(store: "Store", protocol: str) -> InvalidInput:
    return InvalidInput(
        f"That needs the methods of `{protocol}`, which {type(store).__name__} lacks. "
        "docs/journal.md describes them."
    )


def tenants_of(store: "Store") -> list[str]:
    return [each for each in store.namespaces() if each != ACCOUNTS]


def roster_of(store: "Store") -> Roster | None:
    return cast(Roster, store) if hasattr(store, "announce") else None


def has_worker(store: "Store", head: Head) -> bool:
    """Whether a process that was seen within its lease works for this record's agent."""
    rows, now = roster.processes() if (roster := roster_of(store)) else [], store.now()
    live = (row for row in rows if now < row.silent_from and not store.is_dead(row.name))
    return any(head.listing.name in row.agents_in(head.key.namespace) for row in live)


class Store(Protocol):
    """Where journals are kept.

    Every method may be called from any thread. One that cannot tell whether it took effect raises
    `StoreUnavailable`.
    """

    blocking: bool
    """Whether calls may wait, and so must be kept off the event loop."""
    pubsub: PubSub
    """Tells those who share the store that it has changed."""

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        """Apply `cas.append` to each in order, in one transaction, and sync it before returning."""

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        """Apply `cas.renew` to each.

        Returns each run's revision, or None if that owner has lost it.
        """

    def heads(self, keys: Sequence[Key]) -> list[Head | None]: ...

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        """The head and the commits past revision `after`, from one snapshot."""

    def find(self, namespace: str, lifetime: str) -> Key | None:
        """The run, or the tombstone, with this lifetime."""

    def runs(self, query: RunQuery) -> list[Head]: ...

    def requests(self, query: RequestQuery) -> list[RequestRow]: ...

    def entries(self, query: EntryQuery) -> list[IndexEntry]: ...

    def put_entries(self, changes: Sequence[tuple[Head, Sequence[IndexEntry]]]) -> list[bool]:
        """Change each record's entries with no commit, if `cas.is_unchanged` since this head."""

    def take(self, query: WorkQuery) -> list[Head]:
        """Mark as taken up to `limit` records that `cas.is_due`, in order of `cas.due_since`.

        Returns their heads as they were before, so that a worker can tell if one was taken in vain.
        """

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        """Store each as it is, in order, unless its key is in use."""

    def namespaces(self) -> list[str]: ...

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        """Delete each record that is still at this tip, with its entries.

        Its tombstone is left, unless `forget` is given.
        """

    def now(self) -> int:
        """The time on the clock that leases run on."""

    def enter(self) -> str:
        """Show that this process is alive until it calls `leave` or dies.

        Returns a new name for it.
        """

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        """Show that nothing that the process started can still act.

        With `cleanly`, no run needs proof of that, so the proof may be deleted.
        """

    def is_dead(self, process: str) -> bool:
        """Whether the process is proven dead. A store that can have no proof always says False."""

    def close(self) -> None: ...


def all_heads(
    store: Store, namespace: str | None, statuses: tuple[str, ...] = ()
) -> Iterator[Head]:
    """The heads of records of every kind, newest first, read a page at a time."""
    for each in store.namespaces() if namespace is None else [namespace]:
        query = RunQuery(each, statuses, limit=500, kind=None)
        while heads := store.runs(query):
            yield from heads
            query = query._replace(after=heads[-1].key.id)
