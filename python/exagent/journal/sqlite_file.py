"""Opens a SQLite file as an exagent database, and names what can go wrong with one."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import apsw

from exagent._native import FORMAT
from exagent.values.errors import (
    CorruptJournal,
    ForeignDatabase,
    NewerFormat,
    NotFound,
    StoreBusy,
    StoreUnavailable,
)

APPLICATION_ID = int.from_bytes(b"exag")
BUSY_SECONDS = 5

SCHEMA = f"""
CREATE TABLE heads (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    lifetime TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    pending INTEGER NOT NULL,
    alarm INTEGER,
    owner TEXT,
    link TEXT,
    created_at INTEGER NOT NULL,
    tip BLOB NOT NULL,
    revision INTEGER NOT NULL,
    fence INTEGER NOT NULL,
    lease_until INTEGER NOT NULL,
    guest_until INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    taken_until INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX heads_by_id ON heads (namespace, id);
CREATE INDEX heads_by_lifetime ON heads (lifetime);
CREATE INDEX heads_by_age ON heads (namespace);
CREATE INDEX heads_by_status ON heads (namespace, status);
CREATE INDEX heads_by_alarm ON heads (namespace, alarm) WHERE alarm IS NOT NULL;

-- A first commit repeats its run's key, so that a lost head is not taken for a run never started.
CREATE TABLE commits (
    head INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    origin TEXT,
    bytes BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX commits_by_revision ON commits (head, revision);
CREATE INDEX commits_by_origin ON commits (origin) WHERE origin IS NOT NULL;

CREATE TABLE requests (
    namespace TEXT NOT NULL,
    run TEXT NOT NULL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    tool TEXT,
    body BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX requests_by_id ON requests (namespace, id);
CREATE INDEX requests_by_run ON requests (namespace, run, id);

PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
"""


class Transactions:
    """One connection. Each `with` is a transaction on it, and threads take turns."""

    def __init__(
        self, path: Path, create: bool, begin: str, on_failure: Callable[[], None]
    ) -> None:
        self._path, self._begin, self._on_failure = path, begin, on_failure
        self._db, self._lock = _connect(path, create), threading.Lock()
        self._cursor = self._db.cursor()

    def __enter__(self) -> apsw.Cursor:
        self._lock.acquire()
        try:
            return self._cursor.execute(self._begin)
        except BaseException as error:
            self._lock.release()
            raise _named(error, self._path) from error.__cause__

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is not None:
                raise error
            self._cursor.execute("COMMIT")
        except BaseException as failure:
            self._on_failure()
            with suppress(apsw.Error):  # SQLite may have rolled back by itself.
                self._cursor.execute("ROLLBACK")
            raise _named(failure, self._path) from failure.__cause__
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock, named_errors(self._path):
            self._db.close()


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _named(error, path) from error.__cause__


def _named(error: BaseException, path: Path) -> BaseException:
    match error:
        case apsw.BusyError() | apsw.LockedError():
            return StoreBusy(f"Another process keeps {path} locked.")
        case apsw.NotADBError():
            return ForeignDatabase(f"{path} is not an exagent database.")
        case apsw.CorruptError() | apsw.ConstraintError() | apsw.SQLError() | UnicodeError():
            return CorruptJournal(f"{path} is damaged ({error}). Restore a backup.")
        case apsw.Error() | OSError():
            return StoreUnavailable(f"{path} cannot be used: {error}")
        case _:
            return error


def _connect(path: Path, create: bool) -> apsw.Connection:
    """Nothing is written to a file that is not ours."""
    if not (path.is_file() or (create and path.parent.is_dir() and not path.exists())):
        hint = "" if path.parent.is_dir() else f" The folder {path.parent} does not exist."
        raise NotFound(f"There is no database at {path}.{hint}")
    with named_errors(path):
        db = apsw.Connection(str(path))
        try:
            db.set_busy_timeout(BUSY_SECONDS * 1000)
            if not _is_ours(db, path):
                if not create:
                    raise ForeignDatabase(f"{path} is empty: it is not an exagent database.")
                _initialise(db, path)
            _use_wal(db)
            # fullfsync is what makes a sync reach the disk on macOS. Others ignore it.
            db.execute("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
            db.execute("PRAGMA trusted_schema = OFF")
        except BaseException:
            db.close()
            raise
    return db


def _is_ours(db: apsw.Connection, path: Path) -> bool:
    """False only for an empty database."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) "
        "FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != APPLICATION_ID:
        raise ForeignDatabase(f"{path} is another program's database. Choose another path.")
    if version > FORMAT:
        raise NewerFormat(f"{path} has format {version}; this exagent reads {FORMAT}. Upgrade it.")
    return True


def _initialise(db: apsw.Connection, path: Path) -> None:
    # Commits are small: with 4 KiB pages a sync writes more, and a quarter of the file is gaps.
    db.execute("PRAGMA page_size = 1024; BEGIN IMMEDIATE")
    if not _is_ours(db, path):  # Another process may have got here first.
        db.execute(SCHEMA)
    db.execute("COMMIT")


def _use_wal(db: apsw.Connection) -> None:
    """SQLite does not wait for the lock when it changes the journal mode."""
    give_up = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.pragma("journal_mode", "wal")
            return
        except apsw.BusyError:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.005)
