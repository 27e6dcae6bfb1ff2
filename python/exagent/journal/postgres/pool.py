"""Connections to PostgreSQL, and the errors that they can give."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from exagent.journal.postgres import sql
from exagent.journal.postgres.deadline import Connection
from exagent.journal.postgres.url import read_url
from exagent.values.errors import (
    CorruptJournal,
    InvalidInput,
    NewerFormat,
    StoreBusy,
    StoreError,
    StoreUnavailable,
)

T = TypeVar("T")

WAIT_SECONDS = 5
BULK_SECONDS = 30
"""The patience with a statement about many records."""
DEFAULTS = {
    "application_name": "exagent",
    "connect_timeout": 7,
    # So that a server that has vanished is noticed within about the default lease.
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
AMONG_HOSTS: dict[str, Any] = {"target_session_attrs": "read-write", "connect_timeout": 3}
"""The defaults for a URL with several hosts, each of which may be a standby or be lost."""


class Pool:
    """The connections of one store, which all use one schema."""

    def __init__(self, url: str, schema: str | None, connections: int) -> None:
        options, named = read_url(url)
        self.schema = (schema or named or "exagent").strip()
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", self.schema):
            raise InvalidInput(f"A schema's name is letters, digits and _, not {self.schema!r}.")
        hosts = options.get("host") or options.get("hostaddr") or os.environ.get("PGHOST", "")
        others = hosts.count(",")
        self._options = (
            DEFAULTS | (AMONG_HOSTS if others else {}) | options | {"client_encoding": "utf8"}
        )
        where = (self._options.get(part, "") for part in ("host", "port", "dbname"))
        self.label = "PostgreSQL at {}:{}/{}".format(*where)
        self.in_schema = cache(lambda text: text.replace("$.", f'"{self.schema}".').encode())
        self._connections = ConnectionPool(
            connection_class=Connection,
            kwargs=self._arguments,
            min_size=1,
            max_size=connections,
            timeout=WAIT_SECONDS + others * AMONG_HOSTS["connect_timeout"],
            reconnect_timeout=1,  # Callers try again by themselves, and sooner than it would.
            num_workers=1,
            open=False,
        )

    def open(self) -> None:
        self._connections.open()

    @contextmanager
    def own_connection(self) -> Iterator[Connection]:
        """A connection outside the pool, for work that may take long or that comes before it."""
        with self._named_errors(), self.connect() as db:
            yield db

    @property
    def _arguments(self) -> dict[str, Any]:
        """Statements are never prepared, because a pooler in transaction mode would lose them."""
        return {**self._options, "autocommit": True, "prepare_threshold": None}

    def connect(self) -> Connection:
        return Connection.connect(**self._arguments)

    def rows(
        self, statement: str, values: Any = None, *, patience: float | None = None
    ) -> list[Any]:
        """`patience` is for a statement that may keep a healthy server silent for long."""
        text = self.in_schema(statement)
        return self.use(lambda db: db.execute(text, values, binary=True).fetchall(), patience)

    def swap(self, arguments: Sequence[bytes | None]) -> bytes:
        statement = self.in_schema(sql.SWAP_AS_TEXT)
        values = [each if n == 1 else each and each.decode() for n, each in enumerate(arguments)]
        ((heads,),) = self.use(lambda db: db.execute(statement, values).fetchall())
        return str(heads).encode()

    def many(self, statement: str, each: list[Any]) -> list[Any]:
        """Run the statement for each set of values, in one transaction. Returns the first rows."""

        def run(db: Connection) -> list[Any]:
            cursor = db.cursor()
            with db.transaction():
                db.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
                cursor.executemany(self.in_schema(statement), each, returning=True)
            return [cursor.fetchone() for _ in cursor.results()]

        return self.use(run, BULK_SECONDS) if each else []

    def use(self, work: Callable[[Connection], T], patience: float | None = None) -> T:
        """Do the work, and again on a new connection if one has broken or leads to a standby.

        It must be safe to repeat.
        """
        with self._named_errors():
            try:
                return self._use(work, patience)
            except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
                if isinstance(error, PoolTimeout | psycopg.errors.LockNotAvailable):
                    raise
            self._connections.drain()
            return self._use(work, patience)

    def close(self) -> None:
        self._connections.close(timeout=1)

    def _use(self, work: Callable[[Connection], T], patience: float | None) -> T:
        db = self._connections.getconn()
        db.patience = patience
        try:
            return work(db)
        finally:
            self._connections.putconn(db)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            text = " ".join(str(error).split())
            if password := self._options.get("password"):
                text = re.sub(rf"(?<!\w){re.escape(str(password))}(?!\w)", "[password]", text)
            raise _kind_of(error)(f"{self.label}: {text}") from None


def _kind_of(error: psycopg.Error) -> type[StoreError]:
    match error:
        case psycopg.errors.LockNotAvailable():
            return StoreBusy
        case _ if error.diag.constraint_name == "exagent_format":
            return NewerFormat
        case psycopg.errors.InsufficientPrivilege():
            return StoreError
        case psycopg.IntegrityError() | psycopg.ProgrammingError() | psycopg.errors.DataCorrupted():
            return CorruptJournal
        case _:
            return StoreUnavailable
