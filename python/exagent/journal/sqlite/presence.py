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
"""How long the file of a dead process is kept, from when it started."""


class Presence:
    """The folder of lock files of one database, with one file for each process."""

    def __init__(self, database: Path) -> None:
        self._database, self._directory = database, database.with_name(f"{database.name}-owners")
        # Bare descriptors: garbage collection must not release a lock while a thread still works.
        self._held: dict[str, int] = {}

    def enter(self) -> str:
        mode = self._database.stat().st_mode & 0o666  # These are as private as the database.
        self._directory.mkdir(mode | (mode & 0o444) >> 2, exist_ok=True)
        name = os.urandom(8).hex()
        descriptor = os.open(self._directory / name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._held[name] = descriptor
        return name

    def leave(self, name: str, *, needed: bool) -> None:
        """Unlock a process's file, and delete it unless it may be `needed` as proof."""
        if not needed:
            (self._directory / name).unlink(missing_ok=True)
        os.close(self._held.pop(name))

    def is_dead(self, name: str) -> bool:
        if not re.fullmatch("[0-9a-f]{16}", name):
            return False
        try:
            with open(self._directory / name, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def sweep(self, now: float) -> None:
        """Delete the files of processes that are dead, and started long ago."""
        for path in self._directory.glob("*"):
            with suppress(OSError):
                if path.stat().st_mtime < now - KEEP_SECONDS and self.is_dead(path.name):
                    path.unlink()
