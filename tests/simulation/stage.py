"""Processes on one store, whose every call to a thread waits for the test to make it."""

import logging
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import ClassVar

from exagent import StoreUnavailable
from exagent.journal import MemoryStore, SQLiteStore
from exagent.journal.postgres import PostgresStore
from exagent.runtime.api.attention import AttentionList
from exagent.runtime.engine import POLL_SECONDS
from tests.simulation.machine import LEASE, Clock

PAUSES = [0.001, 0.2, 1, 6, 11, LEASE + 1, 70, 700]
MOST_STEPS = round(6 * 5 * LEASE / POLL_SECONDS)
"""On PostgreSQL six callers may poll through a dead owner's whole lease, at five steps a poll."""


class Stage:
    """`store` is "memory", "sqlite", or a PostgreSQL server. A subclass says what is played."""

    reached: ClassVar = Counter()
    """What has happened in all worlds so far, to show that rare branches are reached."""

    def __init__(self, store, seed):
        self.clock, self.ids, self.dice = Clock(), random.Random(0), random.Random(seed)
        self._folder = tempfile.TemporaryDirectory() if store == "sqlite" else None
        if self._folder:
            self.store = SQLiteStore(Path(self._folder.name, "runs.db"), clock=self.clock)
        elif store == "memory":
            self.store = MemoryStore(clock=self.clock)
        else:
            self.store = PostgresStore(store.url(), clock=self.clock)
        self.calm = False
        self.processes = []
        self._logged, self._audited = [], {}
        logging.getLogger("exagent").addFilter(self._hear_log)

    def _hear_log(self, record):
        """Tools may raise, and the store may fail. Any other error is one that nobody hears of."""
        is_expected = record.module in ("effects", "results") or any(
            isinstance(each, StoreUnavailable) for each in record.args
        )
        if record.levelno >= logging.ERROR and not is_expected:
            self._logged.append(f"live: only the log has this error: {record.getMessage()}")
        return False

    def attention(self):
        return AttentionList(self.store, "default", self.clock(), failed_since=0, limit=None).read(
            ""
        )

    def check_for_dead_ends(self, heads):
        """A run that has stopped and could go on must be listed. Workers take all the others."""
        assert not self._logged, self._logged[0]
        for head in heads:
            is_new = self._audited.get(head.key) != head.revision
            if is_new and head.listing.status in ("needs_human", "uncertain", "exhausted"):
                listed = [each.run_id for each in self.attention()]
                assert head.key.id in listed, f"live: attention() lacks {head.listing}"
            self._audited[head.key] = head.revision

    def note(self, what, process=None, **facts):
        """Told of everything that happens, in order."""

    def executed(self, call):
        """Told of each call that has run."""

    def check(self):
        raise NotImplementedError

    def is_waited_for(self):
        raise NotImplementedError

    def calls(self):
        return [call for each in self.processes if not each.frozen for call in each.calls]

    def submitted(self, call):
        for append in call.appends:
            self.note("sent", call.process, append=append)

    def step(self, choice, fault=None, *, whole=True):
        """Take one waiting call through its next half, or through both."""
        if not (calls := self.calls()):
            return
        call = calls[choice % len(calls)]
        if call.ending is None:
            if fault == "lost_request" and call.appends:
                self._lose(call, fault)
            else:
                call.run()
                self.executed(call)
            if not whole:
                self.check()
                return
        if fault == "lost_ack" and call.appends and call.ending[1] is None:
            self._lose(call, fault)
        for append, reply in call.replies():
            self.note("acknowledged", call.process, append=append, reply=reply)
        call.answer()
        self.check()

    def flush(self):
        """Finish the store's calls, and leave the tools' threads where they are."""
        while waiting := [n for n, call in enumerate(self.calls()) if call.kind == "store"]:
            self.step(waiting[0])

    def freeze(self, number, frozen):
        self.processes[number].frozen = frozen
        if not frozen:
            self.processes[number].work()
        self.check()

    def wait(self, seconds):
        self.clock.ms += round(seconds * 1000)
        self.time_passed()
        for process in self.processes:
            if not process.frozen:
                process.beat()
        self.check()

    def time_passed(self):
        """Before any process notices."""

    def close(self):
        for process in self.processes:
            process.kill()
        logging.getLogger("exagent").removeFilter(self._hear_log)
        self.store.close()
        if self._folder:
            self._folder.cleanup()

    def _lose(self, call, fault):
        self.reached[fault] += 1
        for append in call.appends:
            self.note(fault, call.process, append=append)
        call.lose()

    def run_dry(self):
        """Until no call waits, no task is left and no timer is near."""
        for _ in range(MOST_STEPS):
            timers = [time for each in self.processes if (time := each.loop.next_timer())]
            if self.calls():
                self.step(0)
            elif timers and min(timers) < self.clock.ms + 2000:
                self.wait(max(1, min(timers) - self.clock.ms) / 1000)
            elif self.is_waited_for():
                self.wait(1)
            else:
                return
        raise AssertionError("live: a call never returned")
