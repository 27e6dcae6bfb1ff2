"""The work that one owner has started: its tasks, and their timeouts."""

import asyncio
import math
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from attrs import define

from exagent.core import (
    Attempt,
    CallModel,
    CallTool,
    CallVerifier,
    Computation,
    Crashed,
    EffectWork,
    Finished,
    Unavailable,
)
from exagent.core.rules.limits import time_left
from exagent.core.types.results import SUCCESSES, Lost, NotStarted, Refused, Result
from exagent.core.types.state import State
from exagent.definitions.direct_calls import Caller
from exagent.runtime.execute.effects import execute, timeout_of
from exagent.runtime.execute.env import ExecutionEnv, WorkResult
from exagent.runtime.execute.tickets import MayStart, Ticket
from exagent.runtime.host.machine import waits_for_thread

GRACE_SECONDS = 1
"""How long a cancelled coroutine may take to end before it counts as still running."""
LEAST_THREAD_WAIT = 2
"""However short a timeout is, a call may wait this long for a thread, as on a busy machine."""


@define(eq=False)
class Flight:
    """One piece of work that has been started and has not ended."""

    work: EffectWork | Computation
    seconds: float
    """Its timeout."""
    deadline: float
    ticket: Ticket
    waited: float = 0
    """The time in `ctx.run` that the deadline already allows for."""
    spent_at: float = math.inf
    """For a read: when the `seconds` of its node, or of one above, run out."""

    @property
    def due(self) -> float:
        return min(self.deadline, self.spent_at)


class Flights:
    """Runs the work of one owner, and delivers each result or timeout to it."""

    def __init__(
        self, env: ExecutionEnv, deliver: Callable[[WorkResult], None], state: Callable[[], State]
    ) -> None:
        self._env, self._deliver, self._state = env, deliver, state
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()  # All work runs in the context of whoever drives the run.
        self._tasks: dict[Flight, asyncio.Task[Any]] = {}
        # Few flights reach their deadline, so there is one timer, set for the earliest.
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._abandoned = self._is_halted = False

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: EffectWork | Computation, may_start: MayStart) -> None:
        seconds = timeout_of(work, self._env.catalog) or math.inf
        ticket = Ticket(self._loop.time, may_start)
        flight = Flight(work, seconds, self._loop.time() + seconds, ticket)
        self._tasks[flight] = self._loop.create_task(
            self._fly(flight), context=self._context.copy()
        )
        flight.spent_at = self._when_spent(flight)
        if flight.due < self._due:
            self._set_timer(flight.due)

    def halt(self) -> None:
        """Take back the attempts that still wait for a thread, and interrupt the reads."""
        self._withdraw()
        if not self._is_halted:
            self._is_halted = True
            self.follow_limits()

    def follow_limits(self) -> None:
        """Work out again when each read is to be interrupted."""
        for flight in self._tasks:
            flight.spent_at = self._when_spent(flight)
        self._set_timer_for_the_earliest()

    def _withdraw(self) -> None:
        for flight, task in self._tasks.items():
            if flight.ticket.withdraw():
                self.interrupt(task, NotStarted())

    def _when_spent(self, flight: Flight) -> float:
        work, state = flight.work, self._state()
        job = (
            state.jobs.get(work.job)
            if isinstance(work, Attempt) and work.effect == "read"
            else None
        )
        if job is None:
            return math.inf
        if self._is_halted:
            return self._loop.time()
        left = time_left(state, state.nodes[job.node])
        if left == math.inf:
            return left
        since = self._env.host.time().steady - state.owner_steady_ms
        return self._loop.time() + (left - since + 2) / 1000  # The clocks are rounded.

    def abandon(self) -> list[asyncio.Task[Any]]:
        """Cancel the work that changes nothing. Returns the rest, which runs until it ends."""
        self._withdraw()
        for flight, task in list(self._tasks.items()):
            if not isinstance(flight.work, Attempt) or flight.work.effect == "read":
                self._env.interrupted.pop(task, None)
                self._tasks.pop(flight).cancel()
        self._abandoned = True
        self._check_deadlines()
        return list(self._tasks.values())

    async def _fly(self, flight: Flight) -> None:
        coming, trace = execute(flight.work, self._env, flight.ticket), self._env.trace
        with Caller(flight.work, self._env.catalog, self._state):
            answer = await (trace.follow(flight.work, coming) if trace else coming)
        if task := self._tasks.pop(flight, None):
            self._env.interrupted.pop(task, None)
        if type(flight.work) is CallTool or type(flight.work) is CallVerifier:
            has_succeeded = type(answer) is Finished and isinstance(answer.result, SUCCESSES)
            self._env.child_waits.forget(flight.work, has_succeeded=has_succeeded)
        self._deliver(answer)
        if self._abandoned:
            self._check_deadlines()

    def _set_timer_for_the_earliest(self) -> None:
        self._set_timer(min((flight.due for flight in self._tasks), default=math.inf))

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(due, self._check_deadlines) if due < math.inf else None
        self._due = due

    def _check_deadlines(self) -> None:
        now = self._loop.time() + 0.001  # A timer may fire one tick of the clock early.
        for flight, task in list(self._tasks.items()):
            if flight.deadline <= now and isinstance(flight.work, Attempt):
                self._time_out(flight, flight.work, task)
            elif flight.spent_at <= now and isinstance(flight.work, Attempt):
                self._cut_short(flight, flight.work, task)
        self._set_timer_for_the_earliest()

    def _cut_short(self, flight: Flight, work: Attempt, task: asyncio.Task[Any]) -> None:
        """Interrupt a read. A tool that waits in `ctx.run` is left for the core to suspend."""
        job, flight.spent_at = self._state().jobs.get(work.job), math.inf
        if (spent_at := self._when_spent(flight)) > self._loop.time() + 0.005:
            flight.spent_at = spent_at  # It has waited since, which has cost it nothing.
        elif job and job.waiting:
            flight.spent_at = self._loop.time() + GRACE_SECONDS / 10
        elif task not in self._env.interrupted:
            flight.deadline = self._loop.time() + GRACE_SECONDS
            self.interrupt(task, NotStarted() if flight.ticket.withdraw() else Lost(ended=False))

    def _time_out(self, flight: Flight, work: Attempt, task: asyncio.Task[Any]) -> None:
        error = f"TimeoutError: no result after {flight.seconds:g} s"
        waited = self._env.child_waits.seconds_waited(work)
        queued_at, begun_at = flight.ticket.waits_since(), flight.ticket.begun_at
        clock, patience = self._loop.time(), max(flight.seconds, LEAST_THREAD_WAIT)
        if queued_at is not None and clock < queued_at + LEAST_THREAD_WAIT:
            flight.deadline = min(queued_at + LEAST_THREAD_WAIT, clock + flight.seconds)
        elif flight.ticket.withdraw():
            flight.deadline = math.inf
            why = f"Not called: no thread was free for {patience:g} s."
            outage = Unavailable(why, transient=True, retry_after_ms=0, sent=False)
            self.interrupt(task, outage if isinstance(work, CallModel) else Refused("failed", why))
        elif begun_at is not None and begun_at + flight.seconds > flight.deadline:
            flight.deadline = begun_at + flight.seconds  # The wait for its thread does not count.
        elif waited > flight.waited and task not in self._env.interrupted:
            flight.deadline += max(waited - flight.waited, 0.01)
            flight.waited = waited
        elif self._goes_on(work) or task in self._env.interrupted or waits_for_thread(task):
            # What the attempt comes to is delivered as a second answer.
            flight.deadline, now = math.inf, self._env.host.time()
            self._deliver(Finished(now, work.job, work.attempt, result=Crashed(error, ended=False)))
        else:
            flight.deadline = self._loop.time() + GRACE_SECONDS
            outage = Unavailable(error, transient=True, retry_after_ms=0, sent=True)
            crash = Crashed(error, ended=True)
            self.interrupt(task, outage if isinstance(work, CallModel) else crash)

    def _goes_on(self, work: Attempt) -> bool:
        """Cancelling would not stop a thread or a server that a write waits for, only hide it."""
        if type(work) is CallTool and work.effect == "idempotent":
            tool = self._env.catalog.tools[work.definition][work.call.name]
            return getattr(tool, "is_remote", False)
        return work.effect == "write"

    def interrupt(self, task: asyncio.Task[Any], result: Result) -> None:
        self._env.interrupted[task] = result
        task.cancel()
