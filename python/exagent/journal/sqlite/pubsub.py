"""A PubSub between the processes of one machine. Each listener has a named pipe in one folder.

A pipe keeps nothing on the disk, has the permissions of the database, and cannot be opened once
its reader has died. What does not fit into one is dropped, so a frozen reader holds nobody up.
"""

import errno
import fcntl
import os
import selectors
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from exagent.journal.batching import BatchingPubSub

PIPE_BYTES = 1 << 20


class PipePubSub(BatchingPubSub):
    """Reaches every process that has the same database file open."""

    def __init__(self, database: Path) -> None:
        super().__init__()
        self._database, self._folder = database, database.with_name(f"{database.name}-listeners")
        self._pid = os.getpid()

    def close(self) -> None:
        super().close()
        if self._listener.is_alive() and os.getpid() == self._pid:
            _write(self._folder / self._name, [b"\n"])
            self._listener.join(1)

    def _transmit(self, payloads: list[str]) -> None:
        # A line that is torn spoils no other, since each also begins with a line break.
        lines = [f"\n{each}\n".encode() for each in payloads]
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name != self._name and not name.startswith("."):
                    _write(self._folder / name, lines)

    def _listen(self) -> None:
        with suppress(OSError), self._open_pipe() as pipe, selectors.DefaultSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            unfinished = b""
            while not self._closed.is_set():
                selector.select(timeout=1)
                *lines, unfinished = (unfinished + (pipe.read(PIPE_BYTES) or b"")).split(b"\n")
                for line in filter(None, lines):
                    self._hear(line)
            (self._folder / self._name).unlink()

    def _open_pipe(self) -> FileIO:
        """It is hidden until it has its reader, since a sender would take it for a dead one's."""
        mode, hidden = self._database.stat().st_mode & 0o666, self._folder / f".{self._name}"
        self._folder.mkdir(mode | (mode & 0o444) >> 2, exist_ok=True)
        os.mkfifo(hidden, mode)
        hidden.chmod(mode)
        descriptor = os.open(hidden, os.O_RDWR | os.O_NONBLOCK)
        with suppress(AttributeError, OSError):  # Only Linux can enlarge a pipe.
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        hidden.rename(self._folder / self._name)
        return FileIO(descriptor)


def _write(pipe: Path, lines: list[bytes]) -> None:
    with suppress(OSError):
        try:
            descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Its reader has died.
                pipe.unlink()
            return
        try:
            for line in lines if stat.S_ISFIFO(os.fstat(descriptor).st_mode) else ():
                os.write(descriptor, line)
        finally:
            os.close(descriptor)
