"""One run, two processes that compete to drive it, and an operator."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from exagent.async_runtime import AsyncRuntime
from exagent.core import State
from exagent.journal.store import Append, Key, Reply, roster_of
from exagent.testing.simulation.process import EPOCH, Process
from exagent.testing.simulation.stage import THRESHOLDS_MS, Database, Loss, Stage
from exagent.testing.simulation.witness import Witness
from exagent.values import errors
from exagent.values.runs import Run, process_of

KEY = Key("default", "r")
OPERATOR = 2
REFUSALS = (
    errors.AlreadyDecided,
    errors.DeclaredDead,
    errors.InvalidInput,
    errors.MayStillLand,
    errors.NotAuthorized,
    errors.NotFound,
    errors.RunBusy,
    errors.StillAlive,
    errors.StoreUnavailable,
)

Action: TypeAlias = Callable[[AsyncRuntime], Coroutine[Any, Any, Any]]


class Errand(NamedTuple):
    """A call of the runtime that somebody waits for."""

    task: asyncio.Task[Any]
    process: Process


class World(Stage):
    """Processes 0 and 1 drive the run, and process 2 operates. A subclass says what runs."""

    refusals: tuple[type[Exception], ...] = REFUSALS
    """What a call of the runtime may raise under faults."""

    def __init__(self, database: Database, seed: int, key: Key = KEY) -> None:
        super().__init__(database, seed)
        self.key, self.witness = key, Witness(self, key)
        self.versions = [0, 0, 0]
        """The version of the code that each process has."""
        self.errands: dict[int, Errand] = {}
        """Those of the two drivers and of the operator."""
        self.unproven: list[str] = []
        """The names of the processes that have died with no proof."""
        self.declared: set[str] = set()
        self.closing: set[Process] = set()
        self.processes += map(self.spawn, range(3))

    # What a subclass supplies

    def begin(self, rt: AsyncRuntime, version: int) -> Coroutine[Any, Any, Any]:
        """Start or continue the run, with this version of the code."""
        raise NotImplementedError

    def attend(self) -> None:
        """Have the operator deal with a request."""
        raise NotImplementedError

    def settle(self) -> None:
        """End the faults, and take the run as far as it goes."""
        raise NotImplementedError

    def spawn(self, number: int) -> Process:
        return Process(number, self)

    # Steps

    def go_on(self, steps: int) -> None:
        """Take the steps that would come next if nothing went wrong."""
        for _ in range(steps):
            awake = [number for number in (0, 1) if not self.processes[number].halt]
            if self.calls():
                self.step(0, whole=False)
            elif any(not each.process.halt for each in self.errands.values()):
                self.wait((self.ms_to_next_timer() or 1000) / 1000)
            elif awake and self._is_worth_driving():
                self.drive(awake[0])
            elif self.state.pending:
                self.attend()

    def lose(self, loss: Loss) -> None:
        """Go on to the next commit, and lose it or its acknowledgement."""
        for _ in range(20):
            if (calls := self.calls()) and calls[0].appends and not calls[0].ending:
                self.step(0, loss)
                return
            self.go_on(1)

    def drive(self, number: int) -> None:
        self.ask(number, lambda rt: self.begin(rt, self.versions[number]))

    def interrupt(self, number: int) -> None:
        """The driver gives up, as when its request is cancelled."""
        if number in self.errands and not (process := self.processes[number]).halt:
            self.note("interrupted", process)
            self.note("left", process)
            self.errands[number].task.cancel()
            process.work()
            self.check()

    def shut_down(self, number: int) -> None:
        """The process closes its runtime. It stays until its writes have ended."""
        if not ((process := self.processes[number]).halt or process in self.closing):
            self.note("closing", process)
            self.closing.add(process)
            process.start(process.rt.close(grace=0))
            self.check()

    def crash(self, number: int, version: int | None = None, with_proof: bool = True) -> None:
        """Kill a process, and start another in its place."""
        with_proof |= roster_of(self.store) is None  # Such a store lets nobody be declared dead.
        self.note("crashed", self.processes[number], version=version, with_proof=with_proof)
        self.replace(number, version, with_proof)

    def replace(self, number: int, version: int | None = None, with_proof: bool = True) -> None:
        self.kill(process := self.processes[number], with_proof=with_proof)
        self.unproven += [process.name] if process.name and not with_proof else []
        for who, errand in list(self.errands.items()):
            if errand.process is process:
                _forget(self.errands.pop(who).task)
        self.versions[number] = self.versions[number] if version is None else version
        self.processes[number] = self.spawn(number)
        self.check()

    def declare(self) -> None:
        """The operator vouches for the death of a process that has left no proof."""

        async def declare(rt: AsyncRuntime) -> None:
            with suppress(errors.NotFound):  # It died before it was ever listed.
                await rt.declare_dead(name := self.unproven[0], by="ops")
                self.declared.add(name)
                self.reached["declared"] += 1
            del self.unproven[0]

        if self.unproven:
            self.operate(declare)

    def operate(self, action: Action) -> None:
        self.ask(OPERATOR, action)

    def ask(self, who: int, action: Action, number: int | None = None) -> None:
        """Have a driver or the operator make a call, in its own process or in another."""
        process = self.processes[number := who if number is None else number]
        if who in self.errands or process.halt:
            return
        if process in self.closing:
            if not asyncio.all_tasks(process.loop):
                self.replace(number)
            return
        self.errands[who] = Errand(process.start(action(process.rt)), process)
        self.check()

    def calm_down(self) -> None:
        self.is_calm = True
        for number in range(3):
            self.thaw(number)
        self.run_dry()
        for process in self.closing & set(self.processes):
            self.replace(process.number)

    def close(self) -> None:
        super().close()
        for errand in self.errands.values():
            _forget(errand.task)

    # What is seen

    @property
    def state(self) -> State:
        return self.witness.state

    def is_waited_for(self) -> bool:
        return bool(self.errands)

    def edges(self) -> Iterator[int]:
        yield from super().edges()
        yield from (at - EPOCH for at in (self.state.alarm, self.state.deadline) if at)
        yield from (self.witness.lease_end - THRESHOLDS_MS[-1] + age for age in THRESHOLDS_MS)

    def stored(self, process: Process, append: Append, reply: Reply) -> None:
        try:
            if append.key == self.key:
                self.witness.stored(process, append, reply)
        finally:
            super().stored(process, append, reply)

    def note(self, what: str, process: Process | None = None, **facts: Any) -> None:
        super().note(what, process, **facts)
        if what == "asked":
            self.witness.asked(facts["method"], facts["args"], facts["result"])

    def check(self) -> None:
        self.reached["steps"] += 1
        for who, (task, process) in list(self.errands.items()):
            if task.done():
                del self.errands[who]
                self.note("left", process)
                self._hear(task, process)
        self.witness.check()

    def was_returned(self, run: Run[Any]) -> None:
        self.witness.was_returned(run)

    def _hear(self, task: asyncio.Task[Any], process: Process) -> None:
        try:
            if isinstance(result := task.result(), Run):
                self.was_returned(result)
        except asyncio.CancelledError:
            pass
        except self.refusals as refusal:
            self.reached[type(refusal).__name__] += 1
        except errors.ExAgentError as error:
            if not (process in self.closing and "closed" in str(error)):
                raise

    def _is_worth_driving(self) -> bool:
        state = self.state
        if state.status == "running" and not self.store.is_dead(process_of(state.owner)):
            self.wait(max(0, self.witness.lease_end - self.ms) / 1000)
        return state.status in ("ready", "running")


def _forget(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from warning of the error of a task whose process is gone."""
    if not task.cancelled():
        task.exception()
