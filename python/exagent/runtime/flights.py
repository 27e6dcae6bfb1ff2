"""The work that one owner has started: its tasks, and their timeouts."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

from exagent.core.observations import Finished, Instructed, Validated
from exagent.core.results import Crashed
from exagent.core.work import Attempt, Computation, EffectWork, Work
from exagent.runtime.execute import Ports, execute, timeout_of
from exagent.runtime.host import waits_for_thread

GRACE_SECONDS = 1
"""How long a cancelled coroutine may take to end before it counts as still running."""

Answer: TypeAlias = Finished | Validated | Instructed


class Flights:
    def __init__(self, ports: Ports, deliver: Callable[[Answer], None]) -> None:
        self._ports, self._deliver = ports, deliver
        self._tasks: dict[asyncio.Task[Any] | None, Work] = {}
        self._timers: dict[asyncio.Task[Any] | None, asyncio.TimerHandle] = {}

    def compute(self, work: Computation) -> None:
        self._tasks[asyncio.create_task(self._fly(work))] = work

    def attempt(self, work: EffectWork) -> None:
        loop = asyncio.get_running_loop()
        task = loop.create_task(self._fly(work))
        self._tasks[task] = work
        if (seconds := timeout_of(work, self._ports.catalog)) is not None:
            self._timers[task] = loop.call_later(seconds, self._time_out, task, work, seconds)

    def abandon(self) -> list[asyncio.Task[Any]]:
        """Stop what changes nothing. Gives the rest, which goes on until it ends or times out."""
        going_on = []
        for task, work in self._tasks.items():
            if task and isinstance(work, Attempt) and work.effect != "read":
                going_on.append(task)
            elif task:
                self._ports.interrupted.pop(task, None)
                self._disarm(task)
                task.cancel()
        return going_on

    async def _fly(self, work: Work) -> None:
        task = asyncio.current_task()
        try:
            answer = await execute(work, self._ports)
        finally:
            self._disarm(task)
        del self._tasks[task]
        self._ports.interrupted.pop(task, None)
        self._deliver(answer)

    def _disarm(self, task: asyncio.Task[Any] | None) -> None:
        if timer := self._timers.pop(task, None):
            timer.cancel()

    def _time_out(self, task: asyncio.Task[Any], work: Attempt, seconds: float) -> None:
        error = f"TimeoutError: no result after {seconds:g} s"
        if waits_for_thread(task):
            self._give_up(work, error)
        else:
            self._ports.interrupted[task] = Crashed(error, ended=True)
            task.cancel()
            loop = task.get_loop()
            self._timers[task] = loop.call_later(GRACE_SECONDS, self._give_up, work, error)

    def _give_up(self, work: Attempt, error: str) -> None:
        """The attempt goes on, and what it comes to is delivered later, as a second answer."""
        now = self._ports.host.time()
        self._deliver(Finished(now, work.job, work.attempt, Crashed(error, ended=False)))
