"""Proof that a process on this machine is dead: the file that it held locked is unlocked.

A process id could be reused, and a missing file could have been deleted by hand, so neither
proves anything.
"""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path

KEEP_SECONDS = 30 * 24 * 3600
"""How long the proof that a process is dead is kept."""


def new_name() -> str:
    return os.urandom(8).hex()


class LockFiles:
    """A folder with one file for each process."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # Bare descriptors: garbage collection must not release a lock while a thread still works.
        self._held: dict[str, int] = {}

    def lock(self, name: str, mode: int) -> str:
        """Create and lock a process's file. Returns its device and inode."""
        self._directory.mkdir(mode | (mode & 0o444) >> 2, exist_ok=True)
        descriptor = os.open(self._directory / name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._held[name] = descriptor
        return _identity(descriptor)

    def unlock(self, name: str, *, needed: bool) -> None:
        """Unlock a process's file, and delete it unless it may be `needed` as proof."""
        if not needed:
            self.delete(name)
        if name in self._held:
            os.close(self._held.pop(name))

    def delete(self, name: str) -> None:
        with suppress(OSError):
            (self._directory / name).unlink()

    def is_dead(self, name: str, identity: str | None = None) -> bool:
        """If `identity` is given, the file must be the very one for which `lock` returned that."""
        if not re.fullmatch("[0-9a-f]{16}", name):
            return False
        try:
            with open(self._directory / name, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return identity in (None, _identity(file.fileno()))
        except OSError:
            return False

    def sweep(self, now: float) -> None:
        """Delete the files of processes that are dead, and started long ago."""
        for path in self._directory.glob("*"):
            with suppress(OSError):
                if path.stat().st_mtime < now - KEEP_SECONDS and self.is_dead(path.name):
                    path.unlink()


def _identity(descriptor: int) -> str:
    found = os.fstat(descriptor)
    return f"{found.st_dev}:{found.st_ino}"
