"""A store in one SQLite file, for any number of processes on one machine."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import apsw

from exagent.journal import cas
from exagent.journal.presence import Presence
from exagent.journal.sqlite_file import NamedErrors, connect
from exagent.journal.store import (
    PRUNED,
    Append,
    Head,
    Key,
    Lease,
    Listing,
    Reply,
    RequestQuery,
    RequestRow,
    RunQuery,
    wall_clock,
)
from exagent.values.errors import CorruptJournal, NotFound

MOVING = ("tip", "revision", "fence", "lease_until", "guest_until", "updated_at")
SELECT_HEAD = "SELECT * FROM heads WHERE namespace = ? AND id = ?"
INSERT_HEAD = f"INSERT INTO heads VALUES (NULL{', ?' * 16})"
# Two statements, because SQLite rewrites the index entries of every column that is named.
MOVE_HEAD = f"UPDATE heads SET {' = ?, '.join(MOVING)} = ? WHERE number = ?"
LIST_HEAD = f"UPDATE heads SET {' = ?, '.join(Listing._fields[2:])} = ? WHERE number = ?"


class SQLiteStore:
    """With `create=False`, a path that has no database is an error."""

    blocking = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        clock: Callable[[], int] = wall_clock,
    ) -> None:
        self.path = Path(path).expanduser().resolve()
        self._clock = clock
        self._errors = NamedErrors(self.path)
        self._presence = Presence(self.path.with_name(f"{self.path.name}-owners"))
        # Readers have a connection of their own, so that they never wait for a sync.
        self._writer = (connect(self.path, create=create), threading.Lock(), "BEGIN IMMEDIATE")
        self._reader = (connect(self.path, create=False), threading.Lock(), "BEGIN")

    @contextmanager
    def _transaction(
        self, side: tuple[apsw.Connection, threading.Lock, str]
    ) -> Iterator[apsw.Cursor]:
        db, lock, begin = side
        with lock, self._errors:
            cursor = db.execute(begin)
            try:
                yield cursor
                cursor.execute("COMMIT")
            finally:
                if db.in_transaction:
                    cursor.close(force=True)
                    db.execute("ROLLBACK")

    def append(self, appends: Sequence[Append]) -> list[Reply]:
        with self._transaction(self._writer) as db:
            now = self._clock()
            return [self._append(db, entry, now) for entry in appends]

    def _append(self, db: apsw.Cursor, entry: Append, now: int) -> Reply:
        key, revision, stored = entry.key, entry.revision, None
        number, before = _fetch(db, key)
        if before is None and _is_orphaned(db, key):
            return "corrupt"
        if before and revision <= before.revision:
            query = "SELECT bytes FROM commits WHERE head = ? AND revision = ?"
            stored = db.execute(query, (number, revision)).get
        reply, head = cas.append(before, entry, stored, now)
        if head is None:
            return reply
        if before is None:
            db.execute(INSERT_HEAD, (*key, *head.listing, *head[2:]))
            number = db.connection.last_insert_rowid()
        else:
            _update(db, number, before, head)
        if reply == "committed":
            origin = _origin(key) if before is None else None
            row = (number, revision, origin, entry.commit)
            db.execute("INSERT INTO commits VALUES (?, ?, ?, ?)", row)
            for id in entry.ended:
                db.execute("DELETE FROM requests WHERE namespace = ? AND id = ?", (key[0], id))
            for request in entry.raised:
                db.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?)", (*key, *request))
        return reply

    def renew(self, leases: Sequence[Lease]) -> list[int | None]:
        revisions: list[int | None] = []
        with self._transaction(self._writer) as db:
            for lease in leases:
                number, before = _fetch(db, lease.key)
                head = cas.renew(before, lease, self._clock())
                if before and head:
                    _update(db, number, before, head)
                revisions.append(head.revision if head else None)
        return revisions

    def heads(self, keys: Sequence[Key]) -> list[Head | None]:
        with self._transaction(self._reader) as db:
            return [_fetch(db, key)[1] for key in keys]

    def read(self, key: Key, after: int = 0) -> tuple[Head, list[bytes]] | None:
        with self._transaction(self._reader) as db:
            number, head = _fetch(db, key)
            if head is None:
                if _is_orphaned(db, key):
                    raise CorruptJournal(f"Run {key.id!r} has commits but no head in {self.path}.")
                return None
            query = "SELECT bytes FROM commits WHERE head = ? AND revision > ? ORDER BY revision"
            rows: list[Any] = db.execute(query, (number, after)).fetchall()
        return head, [commit for (commit,) in rows]

    def find(self, namespace: str, lifetime: str) -> Key | None:
        with self._transaction(self._reader) as db:
            query = "SELECT id FROM heads WHERE lifetime = ? AND +namespace = ?"
            id = db.execute(query, (lifetime, namespace)).get
        return None if id is None else Key(namespace, id)

    def runs(self, query: RunQuery) -> list[Head]:
        with self._transaction(self._reader) as db:
            below = _fetch(db, Key(query.namespace, query.after))[0] if query.after else 2**62
            if not below:
                raise NotFound(f"There is no run {query.after!r} to list after.")
            # One query for each status, since each is in order only within its own index range.
            tests = [("=", status) for status in set(query.statuses)] or [("!=", PRUNED)]
            rows: list[Any] = []
            for test, status in tests:
                rows += db.execute(
                    f"SELECT * FROM heads WHERE namespace = ? AND status {test} ? AND number < ? "
                    "AND name = coalesce(?, name) ORDER BY number DESC LIMIT coalesce(?, -1)",
                    (query.namespace, status, below, query.name, query.limit),
                ).fetchall()
        return [_head(row) for row in sorted(rows, reverse=True)[: query.limit]]

    def requests(self, query: RequestQuery) -> list[RequestRow]:
        filters = {"run": query.run, "kind": query.kind, "tool": query.tool}
        tests = "".join(f" AND {column} = :{column}" for column in filters if filters[column])
        with self._transaction(self._reader) as db:
            rows: list[Any] = db.execute(
                "SELECT id, kind, tool, body FROM requests WHERE namespace = :namespace "
                f"AND id > :after{tests} ORDER BY id LIMIT coalesce(:limit, -1)",
                query._asdict(),
            ).fetchall()
        return [RequestRow(*row) for row in rows]

    def namespaces(self) -> list[str]:
        with self._transaction(self._reader) as db:
            return [
                name for (name,) in db.execute("SELECT DISTINCT namespace FROM heads ORDER BY 1")
            ]

    def remove(self, heads: Sequence[Head], *, forget: bool) -> list[bool]:
        removed = []
        with self._transaction(self._writer) as db:
            for seen in heads:
                number, head = _fetch(db, seen.key)
                removed.append(head is not None and head.tip == seen.tip)
                if head and removed[-1]:
                    db.execute("DELETE FROM commits WHERE head = ?", (number,))
                    if forget:
                        db.execute("DELETE FROM heads WHERE number = ?", (number,))
                    else:
                        _update(db, number, head, cas.tombstone(head))
        self._presence.sweep(self._clock() / 1000)
        return removed

    def now(self) -> int:
        return self._clock()

    def enter(self) -> str:
        with self._errors:
            return self._presence.enter()

    def leave(self, process: str, *, cleanly: bool = False) -> None:
        with self._errors:
            self._presence.leave(process, needed=not cleanly)

    def is_dead(self, process: str) -> bool:
        return self._presence.is_dead(process)

    def close(self) -> None:
        for db, lock, _ in (self._reader, self._writer):
            with lock, self._errors:
                db.close()


def _head(row: Any) -> Head:
    return Head(Key(*row[1:3]), Listing(*row[3:10]), *row[10:])


def _fetch(db: apsw.Cursor, key: Key) -> tuple[int, Head | None]:
    row = db.execute(SELECT_HEAD, key).get
    return (row[0], _head(row)) if row else (0, None)


def _update(db: apsw.Cursor, number: int, before: Head, head: Head) -> None:
    db.execute(MOVE_HEAD, (*head[3:], number))
    if head.listing is not before.listing:
        db.execute(LIST_HEAD, (*head.listing[2:], number))


def _origin(key: Key) -> str:
    return "\n".join(key)


def _is_orphaned(db: apsw.Cursor, key: Key) -> bool:
    return bool(db.execute("SELECT count(*) FROM commits WHERE origin = ?", (_origin(key),)).get)
