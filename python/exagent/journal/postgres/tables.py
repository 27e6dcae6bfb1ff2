"""Creates and migrates the tables of the PostgreSQL store."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

from exagent._native import FORMAT
from exagent.journal.migration import (
    derived,
    refuse_if_held,
    refuse_if_newer,
)
from exagent.journal.postgres import schema, sql, swap, usage
from exagent.journal.postgres.deadline import Connection
from exagent.journal.postgres.pool import Pool
from exagent.journal.store import PRUNED, Head, head_of
from exagent.values.errors import MigrationNeeded, NotFound

FIRST_LOOK = """
SELECT to_regnamespace(%(schema)s) IS NOT NULL, EXISTS (
    SELECT FROM pg_class JOIN pg_namespace AS n ON relnamespace = n.oid
    WHERE nspname = %(name)s AND relname = 'exagent_format'
)
"""
LOCK_ATTEMPTS = 10
MIGRATION_SECONDS = 600
PAGE = 500
WITH_STATUS = f"""
SELECT number, {sql.HEAD} FROM $.exagent_heads WHERE status {{}} %s AND number > %s
ORDER BY number LIMIT {PAGE}
"""
COMMITS = "SELECT bytes FROM $.exagent_commits WHERE head = %s ORDER BY revision"
DERIVED = """
SELECT $.exagent_put_entries(%s, %s::jsonb), (
    SELECT $.exagent_tally(tally) FROM CAST(%s AS jsonb) AS tally WHERE tally <> 'null'
)
"""


class Tables:
    """The tables of one schema, and the format that they were last seen to have."""

    def __init__(self, pool: Pool, now: Callable[[], int], *, create: bool) -> None:
        self._pool, self._now, self.format = pool, now, 0
        self._names = {"schema": f'"{pool.schema}"', "name": pool.schema}
        with pool.own_connection() as db:
            if not db.execute(FIRST_LOOK, self._names).fetchall()[0][1]:
                if not create:
                    raise NotFound(
                        f"{pool.label} has no exagent tables in the schema {pool.schema}."
                    )
                self._create(db)
            self._read_format(db)

    def migrate(self) -> int:
        """Bring the tables to the present format, unless they have it. Returns the earlier one."""
        if self.format == FORMAT:
            return FORMAT
        with self._pool.own_connection() as db:
            for _ in range(LOCK_ATTEMPTS):
                try:
                    return self._migrate(db)
                except psycopg.errors.LockNotAvailable:
                    time.sleep(0.4)
                except psycopg.errors.InsufficientPrivilege:
                    raise self._refusal(
                        "this role may not alter its tables. Run `exagent migrate` as the role "
                        "that owns them"
                    ) from None
        raise self._refusal("another session, such as a backup, keeps using its tables. Try later")

    def present_format(self) -> int:
        """The format now. Another process may have migrated the tables since the last look."""
        return self.format if self.format == FORMAT else self._pool.use(self._read_format)

    def _migrate(self, db: Connection) -> int:
        now = self._now()
        with self._one_at_a_time(db):
            if (before := self._read_format(db)) < FORMAT:
                self._upgrade(db, before, now)
        self.format = FORMAT
        return before

    def _refusal(self, why: str) -> MigrationNeeded:
        return MigrationNeeded(f"{self._pool.label} has format {self.format}, and {why}.")

    def _create(self, db: Connection) -> None:
        with self._one_at_a_time(db):
            has_schema, has_tables = db.execute(FIRST_LOOK, self._names).fetchall()[0]
            if not has_tables:  # Another process may have got here first.
                if not has_schema:
                    db.execute(f'CREATE SCHEMA "{self._pool.schema}"'.encode())
                db.execute(self._pool.in_schema(schema.upgrade(0)))

    def _upgrade(self, db: Connection, format: int, now: int) -> None:
        def refuse_while_driven() -> None:
            running = (head for _, head in self._heads(db, "=", "running"))
            refuse_if_held(self._pool.label, running, now, is_dead=lambda _: False)

        in_schema = self._pool.in_schema
        refuse_while_driven()  # This look takes no lock, so a refusal holds up no older process.
        # Everybody queues behind a session that waits for this lock, so it waits only briefly.
        db.execute("SET LOCAL lock_timeout = '100ms'")
        db.execute(in_schema("LOCK $.exagent_heads, $.exagent_commits IN ACCESS EXCLUSIVE MODE"))
        refuse_while_driven()
        db.execute(in_schema(schema.upgrade(format)))
        for number, head in self._heads(db, "<>", PRUNED):
            found = db.execute(in_schema(COMMITS), [number], binary=True)
            entries, tally = derived(head, [commit for (commit,) in found])
            arrays = swap.entry_arrays(entries), tally and usage.as_array(tally)
            db.execute(in_schema(DERIVED), [number, *map(swap.encode, arrays)])

    @contextmanager
    def _one_at_a_time(self, db: Connection) -> Iterator[None]:
        """A transaction that waits until no other process is creating or migrating the tables."""
        db.patience = MIGRATION_SECONDS
        with db.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            # A frozen process must not keep the locks for ever, but folding a run takes time.
            db.execute("SET LOCAL idle_in_transaction_session_timeout = '2min'")
            db.execute("SELECT pg_advisory_xact_lock(hashtext(%(schema)s))", self._names)
            yield

    def _read_format(self, db: Connection) -> int:
        ((format,),) = db.execute(self._pool.in_schema(sql.STORED_FORMAT))
        refuse_if_newer(self._pool.label, format)
        self.format = format
        return int(format)

    def _heads(self, db: Connection, test: str, status: str) -> Iterator[tuple[int, Head]]:
        last, statement = 0, self._pool.in_schema(WITH_STATUS.format(test))
        while page := db.execute(statement, [status, last]).fetchall():
            yield from ((row[0], head_of(row)) for row in page)
            last = page[-1][0]
