"""Takes ready, due and abandoned records from the store, and drives a bounded number at once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from attrs import frozen

from exagent.journal.store import Head, WorkQuery
from exagent.runtime.engine import DriveOptions, Engine
from exagent.runtime.storage.client import work_topic
from exagent.values.errors import ExAgentError, MigrationNeeded, RunBusy, StoreUnavailable

HOLD_MS = 5000
"""If a worker dies between taking a record and claiming it, others get it after this long."""
FIRST_PAUSE_MS = 2000
LONGEST_PAUSE_MS = 600_000

logger = logging.getLogger("exagent")


class Flag(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


@frozen
class _Pause:
    """A time during which this worker leaves alone a record that it could not move."""

    until: int
    milliseconds: int


class Worker:
    """The loop behind `Runtime.work`."""

    def __init__(
        self,
        engine: Engine,
        query: WorkQuery,
        drive: Callable[[Head, DriveOptions], Awaitable[object]],
    ) -> None:
        """The query's `limit` is how many records to drive at once."""
        self._engine, self._query, self._drive = engine, query, drive
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._pauses: dict[str, _Pause] = {}
        self._draining = asyncio.Event()
        self._hints = engine.client.pubsub.subscribe(work_topic(query.namespace), buffer=2)
        self.driven = 0

    async def run(self, stops: list[Flag], poll: float, grace: float, *, until_idle: bool) -> None:
        """Work until one of the `stops` is set, and then drain."""
        try:
            while not self._must_stop(stops):
                was_idle, found = not self._tasks, await self._take(waits_to_migrate=not until_idle)
                if until_idle and was_idle and found == 0:
                    return
                await self._wait(stops, poll)
        finally:
            self._hints.close()
            await self._drain(grace)

    def _must_stop(self, stops: list[Flag]) -> bool:
        return self._engine.is_closed or any(stop.is_set() for stop in stops)

    async def _wait(self, stops: list[Flag], seconds: float) -> None:
        """Wait for a hint or a free place. It waits in short steps, since a flag wakes nobody."""
        while seconds > 0 and not self._must_stop(stops):
            if await self._hints.batch(min(seconds, 0.1)):
                return
            seconds -= 0.1

    async def _take(self, *, waits_to_migrate: bool) -> int | None:
        """Start on whatever is due.

        Returns how many records that was, or None if it could not look.
        """
        engine, free = self._engine, self._query.limit - len(self._tasks)
        if not free:
            return None
        now = engine.host.time().steady
        self._pauses = {
            id: pause for id, pause in self._pauses.items() if now < pause.until + LONGEST_PAUSE_MS
        }
        paused = (id for id, pause in self._pauses.items() if now < pause.until)
        query = self._query._replace(limit=free, skip=(*self._tasks, *paused))
        try:
            heads = await engine.client.ask(partial(engine.store.take, query))
        except (StoreUnavailable, MigrationNeeded) as error:
            if isinstance(error, MigrationNeeded) and not waits_to_migrate:
                raise
            logger.warning("The worker cannot look for work: %s", error)
            return None
        for head in () if engine.is_closed else heads:
            self._tasks[head.key.id] = engine.spawn(self._attend(head))
        return len(heads)

    async def _attend(self, head: Head) -> None:
        id, status = head.key.id, head.listing.status
        # A stopped run is taken only for its alarm, which is when an outage is worth another try.
        retry = status not in ("ready", "running", "busy")
        try:
            await self._drive(head, DriveOptions(retry=retry, draining=self._draining))
            after = await self._engine.client.head(head.key)
            if after and after.revision == head.revision:
                self._pause(id)
            else:
                self._pauses.pop(id, None)
                self.driven += 1
                logger.info("%s is %s.", id, after.listing.status if after else "pruned")
        except RunBusy:
            self._pause(id)
        except Exception as error:
            self._pause(id)
            trace = None if isinstance(error, ExAgentError) else error
            logger.error("The worker leaves %r for now: %s", id, error, exc_info=trace)
        finally:
            del self._tasks[id]
            self._hints.put(None)

    def _pause(self, id: str) -> None:
        before = self._pauses.get(id)
        length = min(2 * before.milliseconds, LONGEST_PAUSE_MS) if before else FIRST_PAUSE_MS
        self._pauses[id] = _Pause(self._engine.host.time().steady + length, length)

    async def _drain(self, grace: float) -> None:
        """Record what is in flight, start nothing new, and leave each run `ready`."""
        self._draining.set()
        self._engine.drain(self._draining)
        try:
            if self._tasks:
                await asyncio.wait(self._tasks.values(), timeout=grace)
        finally:
            if late := list(self._tasks.values()):
                for task in late:
                    task.cancel()
                await asyncio.wait(late)
