"""A store in this process's memory. Several runtimes may share one."""

import threading
from collections.abc import Callable, Sequence
from itertools import islice

from exagent.journal import cas
from exagent.journal.pubsub import MemoryPubSub, PubSub
from exagent.journal.store import (
    PRUNED,
    Append,
    EntryQuery,
    ExportedRecord,
    Head,
    IndexEntry,
    Key,
    Lease,
    ProcessRow,
    Reply,
    RequestQuery,
    RequestRow,
    RunQuery,
    WorkQuery,
    wall_clock,
)
from exagent.values.errors import NotFound
from exagent.values.runs import process_of


class MemoryStore:
    """Keeps journals in dicts, so that they are lost with the process."""

    blocking = False

    def __init__(self, *, clock: Callable[[], int] = wall_clock) -> None:
        self._clock = clock
        self.pubsub: PubSub = MemoryPubSub()
        self._lock = threading.Lock()
        self._heads: dict[Key, Head] = {}
        self._commits: dict[Key, list[bytes]] = {}
        self._lifetimes: dict[tuple[str, str], Key] = {}
        self._requests: dict[str, tuple[Key, RequestRow]] = {}
        self._entries: dict[Key, dict[str, bytes]] = {}
        self._alive: dict[str, bool] = {}
        self._processes: dict[str, ProcessRow] = {}

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        with self._lock:
            now = self._clock()
            return [self._append(append, now) for append in appends]

    def _append(self, append: Append, now: int) -> Reply:
        key, commits = append.key, self._commits.get(append.key, [])
        stored = commits[append.revision - 1] if 0 < append.revision <= len(commits) else None
        reply, head = cas.append(self._heads.get(key), append, stored, now)
        if head:
            self._heads[key] = head
        if head and reply == "committed":
            if not commits:
                self._commits[key] = commits
                self._lifetimes[key.namespace, head.listing.lifetime] = key
            commits.append(append.commit)
            for id in append.ended:
                del self._requests[id]
            for row in append.raised:
                self._requests[row.id] = (key, row)
            if append.entries:
                self._put(key, append.entries)
        return reply

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        with self._lock:
            now = self._clock()
            heads = [cas.renew(self._heads.get(lease.key), lease, now) for lease in leases]
            self._heads.update((head.key, head) for head in heads if head)
            return [head.revision if head else None for head in heads]

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        return [self._heads.get(key) for key in keys]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        with self._lock:
            head = self._heads.get(key)
            return (head, self._commits.get(key, [])[after:]) if head else None

    def find(self, namespace: str, lifetime: str) -> Key | None:
        return self._lifetimes.get((namespace, lifetime))

    def runs(self, query: RunQuery) -> list[Head]:
        with self._lock:
            heads = reversed(self._heads.values())
            last = Key(query.namespace, query.after or "")
            if query.after and not any(head.key == last for head in heads):
                raise NotFound(f"There is no run {query.after!r} to list after.")
            return list(islice((head for head in heads if _matches(head, query)), query.limit))

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        with self._lock:
            rows = [
                row
                for key, row in self._requests.values()
                if key.namespace == query.namespace
                and query.run in (None, key.id)
                and query.kind in (None, row.kind)
                and query.tool in (None, row.tool)
                and row.id > query.after
            ]
        return sorted(rows)[: query.limit]

    def entries(self, query: EntryQuery) -> list[IndexEntry]:
        with self._lock:
            keys = [query.record] if query.record else self._entries
            found = [
                IndexEntry(*each) for key in keys for each in self._entries.get(key, {}).items()
            ]
        in_range = (each for each in found if query.after < each.key < query.before)
        return sorted(in_range)[: query.limit]

    def put_entries(self, changes: Sequence[tuple[Head, Sequence[IndexEntry]]]) -> list[bool]:
        done = []
        with self._lock:
            for seen, entries in changes:
                done.append(cas.is_unchanged(self._heads.get(seen.key), seen))
                self._put(seen.key, entries if done[-1] else ())
        return done

    def _put(self, record: Key, entries: Sequence[IndexEntry]) -> None:
        for key, value in entries:
            if value is None:
                self._entries.get(record, {}).pop(key, None)
            else:
                self._entries.setdefault(record, {})[key] = value

    def take(self, query: WorkQuery) -> list[Head]:
        def is_wanted(head: Head) -> bool:
            key, listing = head.key, head.listing
            if key.namespace != query.namespace or listing.name not in query.names:
                return False
            linked = self._heads.get(Key(key.namespace, listing.link or ""))
            is_dead = self.is_dead(process_of(listing.owner))
            return key.id not in query.skip and cas.is_due(
                head, linked, now, owner_is_dead=is_dead, ignores_holds=query.ignores_holds
            )

        with self._lock:
            now = self._clock()
            due = sorted(filter(is_wanted, self._heads.values()), key=cas.due_since)[: query.limit]
            for head in due:
                self._heads[head.key] = head._replace(taken_until=now + query.hold_ms)
            return due

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        with self._lock:
            return [*map(self._restore, records)]

    def _restore(self, record: ExportedRecord) -> bool:
        head, commits, requests, entries = record
        if (key := head.key) in self._heads:
            return False
        self._heads[key], self._commits[key] = head, list(commits)
        self._lifetimes[key.namespace, head.listing.lifetime] = key
        self._requests.update((row.id, (key, row)) for row in requests)
        self._put(key, entries)
        return True

    def namespaces(self) -> list[str]:
        with self._lock:
            return sorted({key.namespace for key in self._heads})

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        with self._lock:
            return [self._remove(head, forget) for head in heads]

    def _remove(self, seen: Head, forget: bool) -> bool:
        head = self._heads.get(seen.key)
        if head is None or head.tip != seen.tip:
            return False
        self._commits.pop(head.key, None)
        self._entries.pop(head.key, None)
        if forget:
            del self._heads[head.key], self._lifetimes[head.key.namespace, head.listing.lifetime]
        else:
            self._heads[head.key] = cas.tombstone(head)
        return True

    def now(self) -> int:
        return self._clock()

    def enter(self) -> str:
        with self._lock:
            name = f"{len(self._alive):x}"
            self._alive[name] = True
            return name

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        self._alive[process] = False
        if cleanly and (row := self._processes.get(process)) and row.dead_at is None:
            del self._processes[process]

    def is_dead(self, process: str) -> bool:
        row = self._processes.get(process)
        return not self._alive.get(process, True) or (row is not None and row.dead_at is not None)

    def announce(self, process: ProcessRow) -> bool:
        with self._lock:
            if row := cas.announce(self._processes.get(process.name), process, self._clock()):
                self._processes[row.name] = row
            return row is not None

    def processes(self) -> list[ProcessRow]:
        return list(self._processes.values())

    def declare_dead(self, process: str, by: str) -> ProcessRow | None:
        with self._lock:
            if row := self._processes.get(process):
                row = self._processes[process] = cas.declare_dead(row, by, self._clock())
            return row

    def close(self) -> None:
        """There is nothing to release."""


def _matches(head: Head, query: RunQuery) -> bool:
    status = head.listing.status
    return (
        head.key.namespace == query.namespace
        and query.kind in (None, head.listing.kind)
        and query.name in (None, head.listing.name)
        and head.listing.name not in query.other_than
        and cas.movable_since(head) <= query.movable_by
        and (status in query.statuses if query.statuses else status != PRUNED)
    )
