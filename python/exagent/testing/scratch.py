"""A store beside the user's own, on the same disk or server, which is removed after use."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import apsw

from exagent.journal import SQLiteStore, Store
from exagent.journal.sqlite.connection import DURABLE, named_errors
from exagent.runtime.storage.open import IN_MEMORY, path_or_url
from exagent.values.errors import InvalidInput, StoreError


class Scratch(NamedTuple):
    """An empty store, and a bare table beside it."""

    name: str
    store: Store
    commit: Callable[[Sequence[bytes]], object]
    """Insert these rows into the table, in one transaction that is as durable as the store's."""


def scratch(location: str) -> AbstractContextManager[Scratch]:
    """The database at this location is never opened, and need not exist."""
    place = path_or_url(location)
    if place == IN_MEMORY:
        raise InvalidInput("A store in memory commits nothing. Give a path or a URL.")
    return _file(place) if isinstance(place, Path) else _schema(place)


@contextmanager
def _file(beside: Path) -> Iterator[Scratch]:
    parent = beside if beside.is_dir() else beside.parent
    try:
        folder = tempfile.TemporaryDirectory(prefix="exagent-bench-", dir=parent)
    except OSError as error:
        raise StoreError(f"Could not make a folder in {parent}: {error.strerror}.") from None
    raw = Path(folder.name, "raw.db")
    with (
        folder,
        closing(SQLiteStore(raw.with_name("runs.db"))) as store,
        closing(apsw.Connection(str(raw))) as db,
    ):
        db.execute(f"PRAGMA journal_mode = WAL; {DURABLE}; CREATE TABLE raw (bytes)").fetchall()

        def commit(rows: Sequence[bytes]) -> None:
            with named_errors(raw), db:
                db.executemany("INSERT INTO raw VALUES (?)", zip(rows))

        yield Scratch(f"SQLite in {parent}", store, commit)


@contextmanager
def _schema(url: str) -> Iterator[Scratch]:
    from exagent.journal.postgres import PostgresStore, sql
    from exagent.journal.postgres.pool import Pool

    pool = Pool(url, f"exagent_bench_{os.urandom(6).hex()}", 1)
    insert = pool.in_schema(
        f"INSERT INTO $.raw SELECT unnest(%b::bytea[]) FROM (SELECT {sql.SYNCHRONOUS}) AS durable"
    )
    with pool.own_connection() as db:
        db.execute(f'CREATE SCHEMA "{pool.schema}"'.encode())
    try:
        with closing(PostgresStore(url, schema=pool.schema)) as store, pool.own_connection() as db:
            db.execute(pool.in_schema("CREATE TABLE $.raw (bytes bytea)"))
            yield Scratch(pool.label, store, lambda rows: db.execute(insert, [list(rows)]))
    finally:
        with pool.own_connection() as db:
            db.execute(f'DROP SCHEMA "{pool.schema}" CASCADE'.encode())
