"""Opens a SQLite file as an exagent database, and names what can go wrong with one."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

import apsw

from exagent._native import FORMAT
from exagent.journal.migration import refuse_if_newer
from exagent.journal.sqlite.guard import FileGuard
from exagent.journal.sqlite.schema import APPLICATION_ID, upgrade_tables
from exagent.values.errors import (
    CorruptJournal,
    ForeignDatabase,
    InvalidInput,
    NotFound,
    StoreBusy,
    StoreError,
    StoreUnavailable,
)

DURABLE = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON"
"""fullfsync is what makes a sync reach the disk on macOS. Others ignore it."""
BUSY_SECONDS = 5
READER_SECONDS = 2
"""How long all writers may be kept waiting while a prune waits for a reader."""
ADDRESS = re.compile(
    r":.*@|^[a-z][\w+]+:/"  # A URL, or a part of one.
    r"|(^|[\s;&?])(dbname|host)\s*=|(password|pwd)\W*[=:]"  # Settings, as text or as JSON.
    r"|^[^:/]+:(\d{4,5}|\*):",  # A line of `.pgpass`.
    re.I | re.S,
)

_creating = threading.Lock()

Migrate: TypeAlias = Callable[[apsw.Cursor, int], None]
"""Migrates the database from the format that is given, inside a write transaction."""


class Database:
    """The two connections of a store. Readers have their own, so they never wait for a sync."""

    def __init__(
        self, path: Path, create: bool, on_failure: Callable[[], None], migrate: Migrate
    ) -> None:
        """`on_failure` is called when a write was rolled back, or may have been."""
        with ExitStack() as opened, named_errors(path):
            writer, reader = (opened.enter_context(closing(_connect(path, create))) for _ in "wr")
            self._guard = FileGuard(path)
            opened.pop_all()
        self._path, self._connections = path, [reader, writer]
        self.reading = Transactions(path, reader, self._guard)
        self.writing = WriteTransactions(path, writer, self._guard, on_failure, migrate)

    def empty_log(self) -> None:
        """Copy the log into the database and truncate it, since it has old versions of pages."""
        with self.writing.lock, named_errors(self._path):
            self._guard.check()
            _, writer = self._connections
            _keep_trying(self._guard.try_to_write)
            try:
                writer.set_busy_timeout(READER_SECONDS * 1000)
                _keep_trying(partial(_try_to_empty_log, writer), READER_SECONDS)
            except apsw.BusyError:
                raise StoreError(
                    f"The records are removed, but a reader of {self._path} is in the way, so "
                    "their content is still in its files. Prune again when that reader has ended."
                ) from None
            finally:
                self._guard.end_write()
                writer.set_busy_timeout(BUSY_SECONDS * 1000)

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
        self.format = 0
        """The format that the database had when the latest transaction began."""

    def __enter__(self) -> apsw.Cursor:
        self.lock.acquire()
        try:
            self._begin()
        except BaseException as error:
            self.lock.release()
            raise _named(error, self._path) from error.__cause__
        try:
            self._check_format()
        except BaseException as error:
            self.__exit__(None, error, None)  # This rolls back, and raises.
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

    def _check_format(self) -> None:
        """Another process may have migrated the database since the last transaction."""
        self.format = self._cursor.execute("PRAGMA user_version").get
        refuse_if_newer(self._path, self.format)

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
    """Transactions that write. Each first migrates the database, if it has an earlier format.

    Each also holds the guard's turn to write, in case SQLite's own lock is dropped meanwhile.
    """

    def __init__(
        self,
        path: Path,
        db: apsw.Connection,
        guard: FileGuard,
        on_failure: Callable[[], None],
        migrate: Migrate,
    ) -> None:
        super().__init__(path, db, guard)
        self._on_failure, self._migrate = on_failure, migrate

    def _check_format(self) -> None:
        super()._check_format()
        if self.format < FORMAT:
            self._migrate(self._cursor, self.format)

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
    """The absolute path.

    A new path that looks like a server's address is refused without being quoted, since it may hold
    a password.
    """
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
    """Open the database, and create it if allowed.

    Nothing is written to a file that is not ours.
    """
    if not (path.is_file() or (create and path.parent.is_dir() and not path.exists())):
        hint = "" if path.parent.is_dir() else f" The folder {path.parent} does not exist."
        raise NotFound(f"There is no database at {path}.{hint}")
    with named_errors(path):
        # SQLite gives its other files this one's mode. Closing a descriptor would drop the locks of
        # any connection here, so none is opened meanwhile.
        with _creating, suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        db = apsw.Connection(str(path))
        try:
            db.set_busy_timeout(BUSY_SECONDS * 1000)
            if not _is_ours(db, path):
                if not create:
                    raise ForeignDatabase(f"{path} is empty: it is not an exagent database.")
                _initialise(db, path)
            _keep_trying(lambda: _use_wal(db))
            db.execute(DURABLE)
            db.execute("PRAGMA trusted_schema = OFF; PRAGMA secure_delete = ON")
            db.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)  # See `schema.FORMAT_2`.
        except BaseException:
            db.close()
            raise
    return db


def _is_ours(db: apsw.Connection, path: Path) -> bool:
    """True for an exagent database and False for an empty one. Any other raises."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) "
        "FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != APPLICATION_ID:
        raise ForeignDatabase(f"{path} is another program's database. Choose another path.")
    refuse_if_newer(path, version)
    return True


def _initialise(db: apsw.Connection, path: Path) -> None:
    # Commits are small: with 4 KiB pages a sync writes more, and a quarter of the file is gaps.
    db.execute("PRAGMA page_size = 1024; BEGIN IMMEDIATE")
    if not _is_ours(db, path):  # Another process may have got here first.
        upgrade_tables(db, 0)
    db.execute("COMMIT")


def _use_wal(db: apsw.Connection) -> bool:
    """Switch to WAL mode. Returns False if the file is locked, since SQLite does not wait here."""
    try:
        db.pragma("journal_mode", "wal")
        db.pragma("schema_version")  # The log and its index are made by the first read.
    except apsw.BusyError:
        return False
    return True


def _try_to_empty_log(db: apsw.Connection) -> bool:
    """SQLite waits for readers, but gives up at once if another process is checkpointing."""
    with suppress(apsw.BusyError):
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        return True
    return False


def _keep_trying(attempt: Callable[[], bool], seconds: float | None = None) -> None:
    give_up, pause = time.monotonic() + (BUSY_SECONDS if seconds is None else seconds), 0.0005
    while not attempt():
        if time.monotonic() > give_up:
            raise apsw.BusyError
        time.sleep(pause)
        pause = min(2 * pause, 0.01)
