"""A store in one SQLite file, for any number of processes on one machine."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import apsw

from exagent._native import FORMAT
from exagent.journal import cas
from exagent.journal.lock_files import KEEP_SECONDS, LockFiles, new_name
from exagent.journal.migration import refuse_if_unindexed
from exagent.journal.pubsub import PubSub
from exagent.journal.sqlite import due, schema, usage
from exagent.journal.sqlite.connection import Database, checked_path, named_errors
from exagent.journal.sqlite.pubsub import PipePubSub
from exagent.journal.sqlite.rows import (
    Appender,
    commits,
    fetch,
    fetch_process,
    insert,
    put_entries,
    put_process,
    update,
)
from exagent.journal.store import (
    NEVER,
    PRUNED,
    AgeQuery,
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
    Tally,
    UsageQuery,
    WorkQuery,
    head_of,
    wall_clock,
)
from exagent.values.errors import NotFound, StoreError

BACKLOG = """
SELECT namespace, sum(is_ready), sum(NOT is_ready) FROM (
    SELECT namespace, 1 AS is_ready FROM heads WHERE status = 'ready'
    UNION ALL SELECT namespace, 0 FROM requests
) GROUP BY 1
"""


# One seek of `runs_by_agent` for each agent and status, however rare a match is.
_RUNS = "FROM heads WHERE kind = 'run' AND namespace = :namespace"
RUNS_BY_AGE = f"""
WITH RECURSIVE names (one) AS (
    SELECT coalesce(:name, (SELECT min(name) {_RUNS})) UNION ALL
    SELECT (SELECT min(name) {_RUNS} AND name > one) FROM names
    WHERE one IS NOT NULL AND :name IS NULL
)
SELECT h.* FROM names CROSS JOIN json_each(:statuses) AS wanted CROSS JOIN heads AS h
WHERE h.number IN (
    SELECT number {_RUNS} AND name = one AND status = wanted.value
    AND lifetime >= :first AND lifetime < :before ORDER BY lifetime DESC LIMIT coalesce(:limit, -1)
) ORDER BY h.lifetime DESC LIMIT coalesce(:limit, -1)
"""


class SQLiteStore:
    """Keeps journals in one SQLite file. With `create=False`, a missing database is an error."""

    blocking = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        self.path = checked_path(path)
        self._clock = clock
        self._pipes = PipePubSub(self.path)
        self.pubsub: PubSub = self._pipes
        self._locks = LockFiles(self.path.with_name(f"{self.path.name}-owners"))
        self._announced: set[str] = set()
        self._appender = Appender()
        self._database = Database(self.path, create, self._appender.forget, self._migrate)
        self._writing, self._reading = self._database.writing, self._database.reading

    @property
    def format(self) -> int:
        with self._reading:
            return self._reading.format

    def migrate(self) -> int:
        with self._writing:  # Every write begins by migrating.
            return self._writing.format

    def _migrate(self, db: apsw.Cursor, format: int) -> None:
        schema.migrate(db, format, self.path, self._clock(), self._locks.is_dead)

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        with self._writing as db:
            return self._appender.append(db, appends, self._clock())

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        revisions: list[int | None] = []
        with self._writing as db:
            self._appender.forget()
            for lease in leases:
                number, before = fetch(db, lease.key)
                head = cas.renew(before, lease, self._clock())
                if before and head:
                    update(db, number, before, head)
                revisions.append(head.revision if head else None)
        return revisions

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        with self._reading as db:
            return [fetch(db, key)[1] for key in keys]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        with self._reading as db:
            number, head = fetch(db, key)
            return None if head is None else (head, commits(db, number, after))

    def find(self, namespace: str, lifetime: str) -> Key | None:
        with self._reading as db:
            query = "SELECT id FROM heads WHERE lifetime = ? AND +namespace = ?"
            id = db.execute(query, (lifetime, namespace)).get
        return None if id is None else Key(namespace, id)

    def runs(self, query: RunQuery) -> list[Head]:
        with self._reading as db:
            below = fetch(db, Key(query.namespace, query.after))[0] if query.after else 2**62
            if not below:
                raise NotFound(f"There is no run {query.after!r} to list after.")
            # One query for each status, since each is in order only within its own index range.
            tests = [("=", status) for status in set(query.statuses)] or [("!=", PRUNED)]
            others = json.dumps(query.other_than), query.movable_by
            rows: list[Any] = []
            for test, status in tests:
                rows += db.execute(
                    f"SELECT * FROM heads WHERE namespace = ? AND status {test} ? AND number < ? "
                    "AND name = coalesce(?, name) AND kind = coalesce(?, kind) "
                    "AND name NOT IN (SELECT value FROM json_each(?)) "
                    f"AND iif(status = 'waiting', coalesce(alarm, {NEVER}), lease_until) <= ? "
                    "ORDER BY number DESC LIMIT coalesce(?, -1)",
                    (query.namespace, status, below, query.name, query.kind, *others, query.limit),
                ).fetchall()
        return [head_of(row) for row in sorted(rows, reverse=True)[: query.limit]]

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        filters = {"run": query.run, "kind": query.kind, "tool": query.tool}
        tests = "".join(f" AND {column} = :{column}" for column in filters if filters[column])
        with self._reading as db:
            rows: list[Any] = db.execute(
                "SELECT id, kind, tool, body FROM requests WHERE namespace = :namespace "
                f"AND id > :after{tests} ORDER BY id LIMIT coalesce(:limit, -1)",
                query._asdict(),
            ).fetchall()
        return [RequestRow(*row) for row in rows]

    def entries(self, query: EntryQuery) -> list[IndexEntry]:
        with self._reading as db:
            refuse_if_unindexed(self.path, self._reading.format)
            values = query._asdict() | {"head": query.record and fetch(db, query.record)[0]}
            test = "AND head = :head" if query.record else ""
            rows: list[Any] = db.execute(
                f"SELECT key, value FROM entries WHERE key > :after AND key < :before {test} "
                "ORDER BY key LIMIT coalesce(:limit, -1)",
                values,
            ).fetchall()
        return [IndexEntry(*row) for row in rows]

    def put_entries(self, changes: Sequence[tuple[Head, Sequence[IndexEntry]]]) -> list[bool]:
        done = []
        with self._writing as db:
            for seen, entries in changes:
                number, head = fetch(db, seen.key)
                done.append(cas.is_unchanged(head, seen))
                put_entries(db, number, entries if done[-1] else ())
        return done

    def take(self, query: WorkQuery) -> list[Head]:
        with self._reading as db:  # An idle worker takes no lock.
            if not self._due(db, query._replace(limit=1)):
                return []
        with self._writing as db:
            self._appender.forget()
            taken = self._due(db, query)
            for number, head in taken:
                update(db, number, head, head._replace(taken_until=self._clock() + query.hold_ms))
            return [head for _, head in taken]

    def _due(self, db: apsw.Cursor, query: WorkQuery) -> list[tuple[int, Head]]:
        is_dead = partial(self._is_dead, db)
        return due.records(db, due.values_of(db, query, self._clock(), is_dead, everywhere=False))

    def due_namespaces(self, query: WorkQuery) -> list[str]:
        with self._reading as db:
            refuse_if_unindexed(self.path, self._reading.format)
            is_dead = partial(self._is_dead, db)
            values = due.values_of(db, query, self._clock(), is_dead, everywhere=True)
            return due.namespaces(db, values)

    def backlog(self) -> list[tuple[str, int, int]]:
        with self._reading as db:
            return list(db.execute(BACKLOG))

    def runs_by_age(self, query: AgeQuery) -> list[Head]:
        values = query._asdict() | {"statuses": json.dumps(query.statuses)}
        with self._reading as db:
            rows: list[Any] = db.execute(RUNS_BY_AGE, values).fetchall()
        return [*map(head_of, rows)]

    def starting_with(
        self, namespace: str, field: str, prefix: str, limit: int | None
    ) -> list[Head]:
        column, test = ("id", "namespace") if field == "id" else ("lifetime", "+namespace")
        with self._reading as db:
            rows: list[Any] = db.execute(
                f"SELECT * FROM heads WHERE {test} = ? AND {column} >= ? AND {column} < ? "
                f"ORDER BY {column} LIMIT coalesce(?, -1)",
                (namespace, prefix, prefix + EntryQuery().before, limit),
            ).fetchall()
        return [*map(head_of, rows)]

    def summaries(self, namespace: str, lifetimes: Sequence[str]) -> list[bytes | None]:
        with self._reading as db:
            if self._reading.format < FORMAT:
                return [None] * len(lifetimes)
            return [usage.summary(db, namespace, each) for each in lifetimes]

    def summaries_after(self, last: tuple[str, str], limit: int) -> list[tuple[str, str, bytes]]:
        with self._reading as db:
            return usage.summaries_after(db, last, limit) if self._reading.format == FORMAT else []

    def retally(self, changes: Sequence[tuple[bytes | None, Tally]]) -> list[bool]:
        with self._writing as db:
            return [usage.replace(db, *each) for each in changes]

    def usage(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        with self._reading as db:
            refuse_if_unindexed(self.path, self._reading.format)
            return usage.sums(db, query)

    def restore(self, records: Sequence[ExportedRecord]) -> list[bool]:
        restored = []
        with self._writing as db:
            self._appender.forget()
            for record in records:
                restored.append(fetch(db, record.head.key)[1] is None)
                if restored[-1]:
                    insert(db, record)
        return restored

    def namespaces(self) -> list[str]:
        with self._reading as db:
            query = due.each_namespace("heads_by_age") + "SELECT one FROM found"
            return [name for (name,) in db.execute(query) if name is not None]

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        removed = []
        with self._writing as db:
            self._appender.forget()
            for seen in heads:
                number, head = fetch(db, seen.key)
                removed.append(head is not None and head.tip == seen.tip)
                if head and removed[-1]:
                    db.execute("DELETE FROM commits WHERE head = ?", (number,))
                    db.execute("DELETE FROM entries WHERE head = ?", (number,))
                    if forget:
                        db.execute("DELETE FROM heads WHERE number = ?", (number,))
                    else:
                        update(db, number, head, cas.tombstone(head))
            forgotten = self._clock() - KEEP_SECONDS * 1000
            db.execute("DELETE FROM processes WHERE seen_at < ? AND dead_at IS NULL", [forgotten])
        self._locks.sweep(self._clock() / 1000)
        return removed

    def erase_removed(self) -> None:
        self._database.empty_log()

    def now(self) -> int:
        return self._clock()

    def enter(self) -> str:
        with named_errors(self.path):  # The file is as private as the database.
            self._locks.lock(name := new_name(), self.path.stat().st_mode & 0o666)
        return name

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        is_listed = process in self._announced
        if cleanly and is_listed:
            with suppress(StoreError), self._writing as db:  # If this fails, the file stays.
                db.execute("DELETE FROM processes WHERE name = ? AND dead_at IS NULL", [process])
                is_listed = False
        self._announced.discard(process)
        with named_errors(self.path):
            self._locks.unlock(process, needed=is_listed or not cleanly)

    def is_dead(self, process: str) -> bool:
        with self._reading as db:
            return self._is_dead(db, process)

    def _is_dead(self, db: apsw.Cursor, name: str) -> bool:
        row = fetch_process(db, name) if self._reading.format == FORMAT else None
        return (row is not None and row.dead_at is not None) or self._locks.is_dead(name)

    def announce(self, process: ProcessRow) -> bool:
        with self._writing as db:
            if row := cas.announce(fetch_process(db, process.name), process, self._clock()):
                put_process(db, row)
        self._announced.add(process.name)
        return row is not None

    def processes(self) -> list[ProcessRow]:
        with self._reading as db:
            if self._reading.format < FORMAT:
                return []
            return [ProcessRow(*row) for row in db.execute("SELECT * FROM processes")]

    def declare_dead(self, process: str, by: str) -> ProcessRow | None:
        with self._writing as db:
            if row := fetch_process(db, process):
                put_process(db, row := cas.declare_dead(row, by, self._clock()))
            return row

    def close(self) -> None:
        self._pipes.close()
        self._database.close()
