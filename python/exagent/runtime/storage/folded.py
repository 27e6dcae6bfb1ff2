"""Keeps the states of long runs that were read lately, so that none is folded twice."""

import threading
from contextlib import suppress

from exagent.journal.record import Record, catch_up, read
from exagent.journal.store import Head, Key
from exagent.values.errors import Pruned, StoreError

LEAST_COMMITS = 200
MOST_BYTES = 64 << 20
"""How large the journals of those that are kept may be together."""


class FoldedRuns:
    """A cache of folds. Every commit is still read and verified each time."""

    def __init__(self) -> None:
        self._records: dict[Key, Record] = {}
        self._lock = threading.Lock()

    def record_of(self, key: Key, head: Head, commits: list[bytes]) -> Record:
        """What `catch_up` makes of all a run's commits. Any thread may call this."""
        with self._lock:
            known, record = self._records.pop(key, None), None
        if known:
            read(key, "", b"", 0, head, commits)
            with suppress(Pruned, StoreError):  # The journal has been replaced, as by a restore.
                record = catch_up(known, head, commits[known.revision :])
        record = record or catch_up(Record(key), head, commits)
        if record.revision >= LEAST_COMMITS:
            with self._lock:
                self._records[key] = record
                while sum(each.state.bytes for each in self._records.values()) > MOST_BYTES:
                    del self._records[next(iter(self._records))]
        return record
