"""The processes of the PostgreSQL store, and the proof that one is dead.

A lost connection proves nothing: its process may be in the midst of a write. A lock file does, to a
process that can see that very file since the same boot. That one records the death for all others.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from exagent.journal.lock_files import KEEP_SECONDS, LockFiles, new_name
from exagent.journal.postgres.pool import Pool
from exagent.journal.postgres.sql import FOR_A_WRITE, NOW
from exagent.journal.store import ProcessRow
from exagent.values.errors import StoreError

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

ROW = ", ".join(ProcessRow._fields)
TIME = f"coalesce(%(now)s, {NOW})"
NAME = f"(SELECT %(name)s::text FROM {FOR_A_WRITE})"
# These two are `cas.announce` and `cas.declare_dead`.
ANNOUNCE = f"""
INSERT INTO $.exagent_processes AS p VALUES (
    {NAME}, %(host)s, %(pid)s, %(lease_ms)s, %(serves)s, {TIME}, {TIME}, NULL, NULL,
    %(boot)s, %(lock_file)s
) ON CONFLICT (name) DO UPDATE SET seen_at = greatest(p.seen_at, excluded.seen_at),
    serves = excluded.serves
WHERE p.dead_at IS NULL RETURNING true
"""
DECLARE = f"""
UPDATE $.exagent_processes SET dead_at = {TIME}, declared_by = %(by)s
WHERE name = {NAME} AND dead_at IS NULL AND seen_at + lease_ms <= {TIME} RETURNING true
"""
BURY = f"""
UPDATE $.exagent_processes SET dead_at = {TIME} WHERE name = {NAME} AND dead_at IS NULL
RETURNING true
"""
DELETE = f"DELETE FROM $.exagent_processes WHERE name = {NAME} AND dead_at IS NULL RETURNING true"
SWEEP = f"""
DELETE FROM $.exagent_processes
WHERE seen_at < {TIME} - {KEEP_SECONDS * 1000} AND declared_by IS NULL RETURNING true
"""
ALL = f"SELECT {ROW} FROM $.exagent_processes ORDER BY started_at"
ONE = "SELECT dead_at, boot, lock_file FROM $.exagent_processes WHERE name = %(name)s"
NEIGHBOURS = """
SELECT name, lock_file FROM $.exagent_processes WHERE boot = %(boot)s AND dead_at IS NULL
"""


class Processes:
    """The table of processes, and this machine's lock files. The tables must have been migrated."""

    def __init__(self, pool: Pool, clock: Callable[[], int] | None) -> None:
        self._pool, self._clock, self._boot = pool, clock, None
        self._locks: LockFiles | None = None
        self._files: dict[str, str] = {}
        self._announced: set[str] = set()
        with suppress(OSError):  # Without a boot id or a folder, there is only no proof.
            self._boot = BOOT_ID.read_text().strip()
            self._locks = LockFiles(Path(tempfile.gettempdir(), f"exagent-owners-{os.getuid()}"))

    def enter(self) -> str:
        name = new_name()
        with suppress(OSError):
            if self._locks:
                self._files[name] = self._locks.lock(name, 0o600)
        return name

    def announce(self, process: ProcessRow) -> bool:
        self._announced.add(process.name)
        file = self._files.get(process.name)
        return bool(
            self._rows(ANNOUNCE, **process._asdict(), boot=file and self._boot, lock_file=file)
        )

    def leave(self, name: str, *, cleanly: bool) -> None:
        if name in self._announced:
            with suppress(StoreError):  # If this fails, the file stays as proof.
                self._rows(DELETE if cleanly else BURY, name=name)
                self._announced.remove(name)
        if self._locks and self._files.pop(name, None):
            self._locks.unlock(name, needed=name in self._announced)

    def is_dead(self, name: str) -> bool:
        for dead_at, boot, file in self._rows(ONE, name=name):
            return dead_at is not None or (boot == self._boot and self._is_unlocked(name, file))
        return False

    def record_deaths(self) -> None:
        """Record those that this machine can prove, so that their runs are due everywhere."""
        for name, file in self._rows(NEIGHBOURS, boot=self._boot):
            if self._locks and self._is_unlocked(name, file):
                self._rows(BURY, name=name)
                self._locks.delete(name)

    def all(self) -> list[ProcessRow]:
        return [ProcessRow(*row) for row in self._rows(ALL)]

    def declare_dead(self, name: str, by: str) -> ProcessRow | None:
        self._rows(DECLARE, name=name, by=by)
        return next((row for row in self.all() if row.name == name), None)

    def sweep(self) -> None:
        self._rows(SWEEP)

    def _is_unlocked(self, name: str, file: str | None) -> bool:
        return bool(self._locks and file and self._locks.is_dead(name, file))

    def _rows(self, statement: str, **values: object) -> list[Any]:
        return self._pool.rows(statement, values | {"now": self._clock and self._clock()})
