"""Opens a SQLite file as an exagent database, and names what can go wrong with one."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import apsw

from exagent._native import FORMAT
from exagent.journal.sqlite.guard import FileGuard
from exagent.values.errors import (
    CorruptJournal,
    ForeignDatabase,
    InvalidInput,
    NewerFormat,
    NotFound,
    StoreBusy,
    StoreUnavailable,
)

APPLICATION_ID = int.from_bytes(b"exag")
BUSY_SECONDS = 5
ADDRESS = re.compile(
    r":.*@|^[a-z][\w+]+:/"  # A URL, or a part of one.
    r"|(^|[\s;&?])(dbname|host)\s*=|(password|pwd)\W*[=:]"  # Settings, as text or as JSON.
    r"|^[^:/]+:(\d{4,5}|\*):",  # A line of `.pgpass`.
    re.I | re.S,
)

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


class Database:
    """The two connections of a store. Readers have their own, and so never wait for a sync."""

    def __init__(self, path: Path, create: bool, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called when a write was rolled back, or may have been."""
        with ExitStack() as opened, named_errors(path):
            writer, reader = (opened.enter_context(closing(_connect(path, create))) for _ in "wr")
            self._guard = FileGuard(path)
            opened.pop_all()
        self._path, self._connections = path, [reader, writer]
        self.reading = Transactions(path, reader, self._guard)
        self.writing = WriteTransactions(path, writer, self._guard, on_failure)

    def close(self) -> None:
        with self.reading.lock, self.writing.lock, named_errors(self._path):
            connections, self._connections = self._connections, []
            if connections and self._guard.changed():
                self._keep_what_is_left(*connections)
            self._guard.release()
            for db in connections:
                db.close()

    def _keep_what_is_left(self, reader: apsw.Connection, writer: apsw.Connection) -> None:
        """Closing copies the log into the database. That must not overwrite another's commits."""
        if self._guard.has_only_copy_of_log():
            with suppress(apsw.Error):
                writer.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_FULL)
        for db in (reader, writer):
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)


class Transactions:
    """One connection. Each `with` is a transaction on it, and threads take turns."""

    def __init__(self, path: Path, db: apsw.Connection, guard: FileGuard) -> None:
        self._path, self._cursor, self._guard = path, db.cursor(), guard
        self.lock = threading.Lock()

    def __enter__(self) -> apsw.Cursor:
        self.lock.acquire()
        try:
            self._begin()
        except BaseException as error:
            self.lock.release()
            raise _named(error, self._path) from error.__cause__
        return self._cursor

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            self._end(error)
        except BaseException as failure:
            raise _named(failure, self._path) from failure.__cause__
        finally:
            self.lock.release()

    def _begin(self) -> None:
        self._cursor.execute("BEGIN")

    def _end(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                raise error
            self._cursor.execute("COMMIT")
        except BaseException:
            with suppress(apsw.Error):  # SQLite may have rolled back by itself.
                self._cursor.execute("ROLLBACK")
            raise
        self._guard.check()  # A commit counts only if it is in the files that others will open.


class WriteTransactions(Transactions):
    """Each also holds the guard's turn to write, in case SQLite's own lock is dropped meanwhile."""

    def __init__(
        self, path: Path, db: apsw.Connection, guard: FileGuard, on_failure: Callable[[], None]
    ) -> None:
        super().__init__(path, db, guard)
        self._on_failure = on_failure

    def _begin(self) -> None:
        self._guard.check()
        _keep_trying(self._guard.try_to_write)
        try:
            self._cursor.execute("BEGIN IMMEDIATE")
        except BaseException:
            self._guard.end_write()
            raise

    def _end(self, error: BaseException | None) -> None:
        try:
            super()._end(error)
        except BaseException:
            self._on_failure()
            raise
        finally:
            self._guard.end_write()


def checked_path(given: str | os.PathLike[str]) -> Path:
    """Refuses a new path that looks like a server's address, before an error can show it."""
    text = os.fspath(given)
    if not os.path.lexists(text):
        folder, name = os.path.split(text)
        if ADDRESS.search(name if os.path.isdir(folder) else text):
            raise InvalidInput(
                "That is no path, but looks like a server's address. Give PostgreSQL as a URL in "
                "a str: postgresql://user:password@host/database."
            )
        if variable := re.fullmatch(r"\$\{?(\w+)\}?", text):
            raise InvalidInput(f"The database is the name ${variable[1]}, and not its value.")
    return Path(text).expanduser().resolve()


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
            _keep_trying(lambda: _use_wal(db))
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


def _use_wal(db: apsw.Connection) -> bool:
    """False if the file is locked: SQLite does not wait when it changes the journal mode."""
    try:
        db.pragma("journal_mode", "wal")
        db.pragma("schema_version")  # The log and its index are made by the first read.
    except apsw.BusyError:
        return False
    return True


def _keep_trying(attempt: Callable[[], bool]) -> None:
    give_up, pause = time.monotonic() + BUSY_SECONDS, 0.0005
    while not attempt():
        if time.monotonic() > give_up:
            raise apsw.BusyError
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
