"""Opens a SQLite file as an exagent database, and names what can go wrong with one."""

import time
from pathlib import Path
from types import TracebackType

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
    name TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT,
    pending INTEGER NOT NULL,
    alarm INTEGER,
    owner TEXT,
    created_at INTEGER NOT NULL,
    tip BLOB NOT NULL,
    revision INTEGER NOT NULL,
    fence INTEGER NOT NULL,
    lease_until INTEGER NOT NULL,
    guest_until INTEGER NOT NULL,
    updated_at INTEGER NOT NULL
) STRICT;
CREATE UNIQUE INDEX heads_by_id ON heads (namespace, id);
CREATE INDEX heads_by_lifetime ON heads (lifetime);
CREATE INDEX heads_by_age ON heads (namespace);
CREATE INDEX heads_by_status ON heads (namespace, status);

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


class NamedErrors:
    """A context that turns SQLite's errors into exagent's."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is None:
            return
        path = self._path
        match error:
            case apsw.BusyError() | apsw.LockedError():
                raise StoreBusy(f"Another process keeps {path} locked.") from error
            case apsw.NotADBError():
                raise ForeignDatabase(f"{path} is not an exagent database.") from error
            case apsw.CorruptError() | apsw.ConstraintError() | apsw.SQLError() | UnicodeError():
                raise CorruptJournal(f"{path} is damaged ({error}). Restore a backup.") from error
            case apsw.Error() | OSError():
                raise StoreUnavailable(f"{path} cannot be used: {error}") from error
            case _:
                pass


def connect(path: Path, *, create: bool) -> apsw.Connection:
    """Nothing is written to a file that is not ours."""
    if not (path.is_file() or (create and path.parent.is_dir() and not path.exists())):
        hint = "" if path.parent.is_dir() else f" The folder {path.parent} does not exist."
        raise NotFound(f"There is no database at {path}.{hint}")
    with NamedErrors(path):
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
    db.execute("BEGIN IMMEDIATE")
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
