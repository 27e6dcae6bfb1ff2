"""A store in one SQLite file, for any number of processes on one machine."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import apsw

from exagent._native import FORMAT
from exagent.journal import cas
from exagent.journal.lock_files import KEEP_SECONDS, LockFiles, new_name
from exagent.journal.migration import refuse_if_unindexed
from exagent.journal.pubsub import MemoryPubSub, PubSub
from exagent.journal.sqlite import schema
from exagent.journal.sqlite.connection import Database, checked_path, named_errors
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
    head_of,
    wall_clock,
)
from exagent.values.errors import NotFound, StoreError

PROCESS = "substr(owner, 1, instr(owner, '/') - 1)"
OWNERS = f"SELECT DISTINCT {PROCESS} FROM heads WHERE namespace = ? AND status = 'running'"
WANTED = """
SELECT * FROM heads AS h WHERE namespace = :namespace AND (taken_until <= :now OR :ignores_holds)
AND name IN (SELECT value FROM json_each(:names)) AND id NOT IN (SELECT value FROM json_each(:skip))
AND %s LIMIT :limit
"""
# The cases of `cas.is_due`, each of which reads one range of an index.
DUE = (
    "status = 'ready' ORDER BY lease_until, number",
    "alarm <= :now ORDER BY alarm",
    "status = 'running' "
    f"AND (lease_until <= :now OR {PROCESS} IN (SELECT value FROM json_each(:dead))) "
    "ORDER BY updated_at",
    "status = 'busy' AND coalesce((SELECT status IN ('succeeded', 'failed', 'cancelled') "
    "FROM heads WHERE namespace = h.namespace AND id = h.link), "
    f"updated_at + {cas.TURN_GRACE_MS} <= :now) ORDER BY updated_at",
)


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
        self.pubsub: PubSub = MemoryPubSub()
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
            due = self._due(db, query)
            for number, head in due:
                update(db, number, head, head._replace(taken_until=self._clock() + query.hold_ms))
            return [head for _, head in due]

    def _due(self, db: apsw.Cursor, query: WorkQuery) -> list[tuple[int, Head]]:
        owners = db.execute(OWNERS, [query.namespace]).fetchall()
        dead = [name for (name,) in owners if isinstance(name, str) and self._is_dead(db, name)]
        lists = {"names": query.names, "skip": query.skip, "dead": dead}
        values = query._asdict() | {key: json.dumps(each) for key, each in lists.items()}
        rows: dict[int, Head] = {}
        for test in DUE:
            found: list[Any] = db.execute(WANTED % test, values | {"now": self._clock()}).fetchall()
            rows |= {row[0]: head_of(row) for row in found}
        return sorted(rows.items(), key=lambda row: (cas.due_since(row[1]), row[0]))[: query.limit]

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
            return [
                name for (name,) in db.execute("SELECT DISTINCT namespace FROM heads ORDER BY 1")
            ]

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
        self._database.close()
