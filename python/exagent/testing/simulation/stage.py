"""Processes on one store, whose every call to a thread waits for the test to make it."""

import logging
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from exagent.journal import MemoryStore
from exagent.journal.store import Append, Head, Key, Reply, Store
from exagent.runtime.api.attention import AttentionList
from exagent.runtime.engine import POLL_SECONDS
from exagent.testing.simulation.process import EPOCH, LEASE, Call, Halt, Process
from exagent.testing.simulation.story import Note
from exagent.values.errors import DefinitionError, StoreUnavailable

PAUSES = [0.001, 0.2, 1, 6, 11, LEASE + 1, 70, 700]
THRESHOLDS_MS = [100, LEASE * 500, LEASE * 750, LEASE * 1000]
"""The ages at which an answer is stale, a look or a sign of life too old, and a lease over."""
MOST_STEPS = round(6 * 5 * LEASE / POLL_SECONDS)
"""On PostgreSQL six callers may poll through a dead owner's whole lease, at five steps a poll."""

Clock: TypeAlias = Callable[[], int]
Loss: TypeAlias = Literal["lost_request", "lost_ack"]


class Database(NamedTuple):
    """How to make an empty store, and how a process connects to that one."""

    make: Callable[[Clock, Path], Store]
    connect: Callable[[Store, Clock, Path], Store] = lambda store, clock, folder: store


IN_MEMORY = Database(lambda clock, folder: MemoryStore(clock=clock))


class Stage:
    """The clock, the store and the processes. A subclass says what is played."""

    reached: ClassVar[Counter[str]] = Counter()
    """What has happened on all stages so far, to show that rare branches are reached."""

    def __init__(self, database: Database, seed: int) -> None:
        self.ms = 0
        """The time since the stage was set."""
        self.ids, self.dice = random.Random(0), random.Random(seed)
        self.skew_ms = self.dice.choice([0, 0, 0, -40_000, 40_000]) if seed else 0
        """How far the store's clock is ahead of the processes' clocks."""
        self._database, self._folder = database, tempfile.TemporaryDirectory()
        self.store = database.make(self.store_clock, Path(self._folder.name))
        if not hasattr(self.store, "now") or self.store.now() != self.store_clock():
            self._folder.cleanup()
            raise DefinitionError("make_store must return a store whose `now` is the given clock.")
        self.is_calm = False
        """Whether the faults are over."""
        self.processes: list[Process] = []
        self.notes: list[Note] = []
        self._unproven: list[Process] = []
        self._logged: list[str] = []
        self._audited: dict[Key, int] = {}
        logging.getLogger("exagent").addFilter(self._hear_log)

    # What a subclass supplies

    def check(self) -> None:
        """Called after every step."""
        raise NotImplementedError

    def is_waited_for(self) -> bool:
        raise NotImplementedError

    def note(self, what: str, process: Process | None = None, **facts: Any) -> None:
        """Told of everything that happens, in order."""
        self.notes.append(Note(self.ms, what, process, facts))

    def time_passed(self) -> None:
        """Called before any process notices."""

    def edges(self) -> Iterator[int]:
        """The times at which something is about to change."""
        for process in self.processes:
            if wait := process.loop.ms_to_next_timer():
                yield self.ms + wait
            for call in process.calls:
                yield from (call.submitted_at + process.slept_ms + age for age in THRESHOLDS_MS)

    # Steps

    def calls(self) -> list[Call]:
        waiting = (call for each in self.processes if not each.halt for call in each.calls)
        return [call for call in waiting if self.is_calm or not call.is_stuck]

    def step(self, choice: int, loss: Loss | None = None, *, whole: bool = True) -> None:
        """Take one waiting call through its next half, or through both."""
        if call := self._take(choice, loss, whole=whole):
            call.process.work()
        self.check()

    def stall(self, choice: int, passes: int, how: Halt = "frozen") -> None:
        """Answer a call, and halt its process so many passes of its loop later."""
        if call := self._take(choice, None, whole=True):
            for _ in range(passes):
                call.process.loop.run_one_pass()
            self.freeze(call.process.number, how)

    def hang(self, choice: int) -> None:
        """Have a thread of the user's get stuck, or come free."""
        if calls := [call for each in self.processes for call in each.calls if call.kind == "user"]:
            calls[choice % len(calls)].is_stuck ^= True

    def jam(self, number: int) -> None:
        """Have the store be locked when the process next renews a lease or gives a sign of life."""
        self.processes[number].jammed = 2
        self.note("jammed", self.processes[number])

    def flush(self) -> None:
        """Finish the store's calls, and leave the tools' threads where they are."""
        while waiting := [n for n, call in enumerate(self.calls()) if call.kind == "store"]:
            self.step(waiting[0])

    def freeze(self, number: int, how: Halt = "frozen") -> None:
        self.processes[number].halt = how
        self.note(how, self.processes[number])
        self.check()

    def thaw(self, number: int, threads_first: bool = False) -> None:
        if (process := self.processes[number]).halt:
            process.halt = None
            self.note("thawed", process)
            if threads_first:  # They go on before the event loop has heard any news.
                for call in [each for each in self.calls() if each.process is process]:
                    if call.kind == "user" and call.ending is None:
                        self._run(call)
                process.beat()
            process.work()
            self.check()

    def wait(self, seconds: float) -> None:
        self.ms += (ms := round(seconds * 1000))
        for process in self.processes:
            process.slept_ms += ms if process.halt == "asleep" else 0
        self.time_passed()
        for process in self.processes:
            if not process.halt:
                process.beat()
                process.work()
        self.check()

    def wait_for_edge(self, choice: int, offset_ms: int) -> None:
        """Wait until just before a threshold, until exactly then, or until just after it."""
        if coming := sorted(
            {edge + offset_ms for edge in self.edges() if edge + offset_ms > self.ms}
        ):
            self.wait((coming[choice % len(coming)] - self.ms) / 1000)

    def kill(self, process: Process, *, with_proof: bool = True) -> None:
        """A process on another machine leaves no proof of its death."""
        process.kill()
        if with_proof:
            self._disconnect(process)
        else:
            self._unproven.append(process)

    def run_dry(self) -> None:
        """Go on until no call waits, no task is left and no timer is near."""
        for _ in range(MOST_STEPS):
            if self.calls():
                self.step(0)
            elif (wait := self.ms_to_next_timer()) and wait < 2000:
                self.wait(wait / 1000)
            elif self.is_waited_for():
                self.wait(wait / 1000 if wait else 1)
            else:
                return
        raise AssertionError("live: a call never returned")

    def close(self) -> None:
        logger = logging.getLogger("exagent")
        try:
            for process in self.processes:
                self.kill(process)
            for process in self._unproven:
                self._disconnect(process)
            self.store.close()
        finally:
            logger.removeFilter(self._hear_log)
            self._folder.cleanup()

    # What is seen

    def store_clock(self) -> int:
        return EPOCH + self.ms + self.skew_ms

    def connect(self) -> Store:
        return self._database.connect(self.store, self.store_clock, Path(self._folder.name))

    def ms_to_next_timer(self) -> int | None:
        waits = (each.loop.ms_to_next_timer() for each in self.processes if not each.halt)
        return min(filter(None, waits), default=None)

    def attention(self) -> list[Any]:
        now = self.store_clock()
        return AttentionList(self.store, "default", now, failed_since=0, limit=None).read("")

    def check_for_dead_ends(self, heads: Iterable[Head]) -> None:
        """A run that has stopped and could go on must be listed. Workers take all the others."""
        assert not self._logged, self._logged[0]
        for head in heads:
            is_new = self._audited.get(head.key) != head.revision
            if is_new and head.listing.status in ("needs_human", "uncertain", "exhausted"):
                listed = [each.run_id for each in self.attention()]
                assert head.key.id in listed, f"live: attention() lacks {head.listing}"
            self._audited[head.key] = head.revision

    def _take(self, choice: int, loss: Loss | None, *, whole: bool) -> Call | None:
        """Returns the call, if it has been answered."""
        if not (calls := self.calls()):
            return None
        call = calls[choice % len(calls)]
        if call.ending is None:
            if loss == "lost_request" and call.appends:
                self._lose(call, loss)
            else:
                self._run(call)
            if not whole:
                return None
        if loss == "lost_ack" and call.appends and not call.error:
            self._lose(call, loss)
        for append, reply in call.replies():
            self.note("acknowledged", call.process, append=append, reply=reply)
        self.note("answered", call.process, call=call)
        call.answer()
        return call

    def _run(self, call: Call) -> None:
        call.run()
        if call.appends and call.error:
            raise call.error
        for append, reply in call.replies():
            self.reached[f"reply {reply}"] += 1
            self.stored(call.process, append, reply)

    def stored(self, process: Process, append: Append, reply: Reply) -> None:
        """The store has dealt with a commit. Its writer has yet to hear of that."""
        self.note("stored", process, append=append, reply=reply)

    def _lose(self, call: Call, loss: Loss) -> None:
        self.reached[loss] += 1
        for append in call.appends:
            self.note(loss, call.process, append=append)
        call.lose()

    def _disconnect(self, process: Process) -> None:
        if process.name:
            process.store.leave(process.name)
        if process.store is not self.store:
            process.store.close()

    def _hear_log(self, record: logging.LogRecord) -> bool:
        """Tools may raise, and the store may fail. Any other error is one that nobody hears of."""
        is_expected = (
            record.module in ("effects", "results")
            or any(isinstance(each, StoreUnavailable) for each in record.args or ())
            or any(each.is_dead for each in self.processes)
        )
        if record.levelno >= logging.ERROR and not is_expected:
            self._logged.append(f"live: only the log has this error: {record.getMessage()}")
        return False
