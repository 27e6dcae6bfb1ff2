"""Guards a database's files where SQLite's own locks cannot.

SQLite uses POSIX locks, which belong to the process: closing any descriptor of a file drops them
all (sqlite.org/howtocorrupt.html, 2.2). A tool that reads every file in its folder does that, and
so does the standard `sqlite3` module. Another connection then believes that it is alone, and may
delete the log of commits, or write to it at the same time as we do.

The locks here belong to a descriptor, so no other code can drop them.
"""

import fcntl
import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias
from weakref import WeakSet, WeakValueDictionary, finalize

from exagent.values.errors import StoreError

Identity: TypeAlias = tuple[int, int]
"""A file's device and inode."""

IN_USE = {"": (0x4000_0002, 510), "-shm": (128, 1)}
"""For each file's suffix, the first byte and the length of the range that SQLite read-locks to
show that it uses the file (SHARED_FIRST and UNIX_SHM_DMS in its source)."""
FLOCK = struct.Struct("hhqqi4x")
"""Linux's `struct flock`: the kind of lock, whence, start, length and process."""
INDEX = struct.Struct("=14xHI12x8s56xI28xI")
"""The fields of `_Progress` in the log's index (sqlite.org/walformat.html)."""


class _Progress(NamedTuple):
    """How far the log has come, and the checkpoints that copy it into the database."""

    page_size: int
    frames: int
    salt: bytes
    """A value that changes whenever the log starts again."""
    copied: int
    being_copied: int


class FileGuard:
    """One store's hold on the database, its log and the log's index, which must all exist."""

    def __init__(self, path: Path) -> None:
        self._path, self._log_path, self._index_path = str(path), f"{path}-wal", f"{path}-shm"
        self._identity = _identity(os.stat(path))
        self._log = _Descriptor(self._log_path)
        self._marks = [_InUse.share(f"{path}{suffix}", *span) for suffix, span in IN_USE.items()]
        self._index = self._marks[1].file
        self._seen = self._progress(), os.stat(path).st_mtime_ns
        self._changed: str | None = None

    def check(self) -> None:
        """Raise unless the next process to open the path would find what we have open."""
        if not self._log.close.alive:
            raise StoreError("A SQLite store cannot be used after it was closed, or after a fork.")
        if changed := self.changed():
            raise StoreError(
                f"{changed} was removed or replaced while the database was open, so nothing "
                "more is started. Stop every process that uses it, run `exagent verify`, and "
                "compare the open runs with the outside world before you resume them."
            )

    def changed(self) -> str | None:
        """The first file that is no longer ours. Once one is found, it stays so."""
        if not self._index.close.alive:  # We are a forked child, and the files are the parent's.
            return self._path
        if changed := self._changed or self._look():
            self._changed = changed
        return changed

    def has_only_copy_of_log(self) -> bool:
        """Whether the log was deleted from beside our database, and nobody has begun another."""
        return self.changed() == self._log_path and _stat(self._log_path) is None

    def try_to_write(self) -> bool:
        """Take the turn to write. It is a lock on the log, a file which SQLite never locks."""
        try:
            fcntl.flock(self._log.number, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def end_write(self) -> None:
        fcntl.flock(self._log.number, fcntl.LOCK_UN)

    def _look(self) -> str | None:
        (then, modified), before = self._seen, self._progress()
        database = _stat(self._path)
        if database is None or _identity(database) != self._identity:
            return self._path
        if not self._log.is_at_its_path():
            return self._log_path
        if _identity(_stat(self._index_path)) != self._index.identity:
            return self._index_path
        # `cp` writes over a file and leaves its identity. SQLite writes only in checkpoints.
        if database.st_mtime_ns != modified:
            now = self._progress()
            if now[2:] == then[2:] and now.copied == now.being_copied:
                return self._path
        if self._log.size() < before.frames * before.page_size and self._progress() == before:
            return self._log_path
        self._seen = before, database.st_mtime_ns
        return None

    def _progress(self) -> _Progress:
        header = os.pread(self._index.number, INDEX.size, 0)
        return _Progress(*INDEX.unpack(header.ljust(INDEX.size, b"\0")))

    def release(self) -> None:
        """Call this before closing the connections, so that the last of them can tidy up."""
        for mark in self._marks:
            mark.release()
        self._log.close()
        self._marks = []


class _Descriptor:
    """An open file that a forked child does not keep, since it would keep the locks with it."""

    open_ones: ClassVar[WeakSet["_Descriptor"]] = WeakSet()

    def __init__(self, path: str) -> None:
        self.path, self.number = path, os.open(path, os.O_RDONLY)
        self.identity = _identity(os.fstat(self.number))
        self.close = finalize(self, os.close, self.number)
        self.close.atexit = False  # A thread may still be committing while Python exits.
        self.open_ones.add(self)

    def is_at_its_path(self) -> bool:
        """Linux is asked without a `stat`, after which the next write and sync would be slower."""
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{self.number}") == self.path:
                return True
        return _identity(_stat(self.path)) == self.identity

    def size(self) -> int:
        return os.lseek(self.number, 0, os.SEEK_END)


class _InUse:
    """Tells other connections that a file is in use, as SQLite's own lock would.

    The stores of one process share it, because closing it drops SQLite's locks for all of them.
    """

    _lock = threading.Lock()
    _shared: ClassVar[WeakValueDictionary[Identity | None, "_InUse"]] = WeakValueDictionary()

    def __init__(self, path: str, start: int, length: int) -> None:
        self._users, self.file = 0, _Descriptor(path)
        if sys.platform == "linux":  # Elsewhere, `FileGuard.check` finds a log that was deleted.
            lock = FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(self.file.number, fcntl.F_OFD_SETLKW, lock)

    @classmethod
    def share(cls, path: str, start: int, length: int) -> "_InUse":
        with cls._lock:
            mark = cls._shared.get(_identity(_stat(path))) or cls(path, start, length)
            cls._shared[mark.file.identity] = mark
            mark._users += 1
        return mark

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._shared.pop(self.file.identity, None)
                self.file.close()

    @classmethod
    def forget_all(cls) -> None:
        cls._lock = threading.Lock()
        cls._shared.clear()


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _identity(file: os.stat_result | None) -> Identity | None:
    return file and (file.st_dev, file.st_ino)


def _after_fork() -> None:
    _InUse.forget_all()
    for descriptor in list(_Descriptor.open_ones):
        descriptor.close()


os.register_at_fork(after_in_child=_after_fork)
