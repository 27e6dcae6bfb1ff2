"""Takes ready, due and abandoned records from the store, and drives a bounded number at once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from attrs import frozen

from exagent.core.rules.limits import MAX_CRASHES
from exagent.journal.store import Head, Key
from exagent.journal.unmoved import Note
from exagent.runtime.engine import Engine
from exagent.runtime.owners import DriveOptions
from exagent.runtime.storage.client import work_topic
from exagent.runtime.worker.notes import Notes
from exagent.runtime.worker.rota import Rota
from exagent.runtime.worker.trials import SUSPECT, Trials
from exagent.values.errors import (
    DeclaredDead,
    ExAgentError,
    MigrationNeeded,
    RunBusy,
    StoreUnavailable,
)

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
        trials: Trials,
        rota: Rota,
        drive: Callable[[Head, DriveOptions], Awaitable[object]],
    ) -> None:
        """The `limit` of the rota's query is how many records to drive at once."""
        self._engine, self._rota, self._drive = engine, rota, drive
        self._tasks: dict[Key, asyncio.Task[None]] = {}
        self._pauses: dict[Key, _Pause] = {}
        self._draining, self._is_stopping = asyncio.Event(), False
        self._notes, self._trials = Notes(engine), trials
        self._hints = engine.client.pubsub.subscribe(work_topic(rota.only), buffer=2)
        self.driven = 0

    async def run(self, stops: list[Flag], poll: float, grace: float, *, until_idle: bool) -> None:
        """Work until one of the `stops` is set, and then drain."""
        self._engine.relay.listen()
        self._trials.room_makers.append(self._make_room)
        try:
            with self._engine.presence.serving(self._rota.namespaces, self._rota.query.names):
                while not self._must_stop(stops):
                    was_idle, found = not self._tasks, await self._take(until_idle=until_idle)
                    if until_idle and was_idle and found == 0:
                        return
                    await self._wait(stops, poll)
        finally:
            self._hints.close()
            self._trials.room_makers.remove(self._make_room)
            await self._drain(grace)

    def _must_stop(self, stops: list[Flag]) -> bool:
        return self._engine.is_closed or any(stop.is_set() for stop in stops)

    async def _wait(self, stops: list[Flag], seconds: float) -> None:
        """Wait for a hint or a free place. It waits in short steps, since a flag wakes nobody."""
        while seconds > 0 and not self._must_stop(stops):
            if await self._hints.batch(min(seconds, 0.1)):
                return
            seconds -= 0.1

    async def _take(self, *, until_idle: bool) -> int | None:
        """Start on whatever is due.

        Returns how many records that was, or None if it could not look.
        """
        engine, free = self._engine, self._rota.query.limit - len(self._tasks)
        if not (free and self._trials.is_open):
            return None
        now = engine.host.time().steady
        self._pauses = {
            key: pause
            for key, pause in self._pauses.items()
            if now < pause.until + LONGEST_PAUSE_MS
        }
        paused = [key for key, pause in self._pauses.items() if now < pause.until]
        take = partial(self._rota.take, free, [*self._tasks], paused)
        try:
            await engine.presence.confirm()
            heads = await self._ask_for(partial(take, ignores_holds=False), insists=until_idle)
            if until_idle and not (heads or self._tasks):  # Whoever holds any may have died.
                heads = await self._ask_for(partial(take, ignores_holds=True), insists=True)
        except (StoreUnavailable, MigrationNeeded) as error:
            if until_idle:
                raise
            logger.warning("The worker cannot look for work: %s", error)
            return None
        for head in () if engine.is_closed else heads:
            self._tasks[head.key] = engine.spawn(self._attend(head))
        return len(heads)

    async def _ask_for(self, take: Callable[[], list[Head]], *, insists: bool) -> list[Head]:
        client = self._engine.client
        ask = partial(client.ask, take)
        return await (client.insist(ask) if insists else ask())

    async def _attend(self, head: Head) -> None:
        key, note = head.key, None
        try:
            note = await self._notes.so_far(head)
            if note and note.deaths >= MAX_CRASHES:
                await self._notes.put(head, note, is_news=note.tried_at > 0)
                self._pause(key)
            else:
                await self._move(head, note)
        except (RunBusy, DeclaredDead):  # The next look for work ends a worker that is dead.
            self._pause(key)
        except Exception as error:
            self._pause(key)
            trace = None if isinstance(error, ExAgentError) else error
            logger.error("The worker leaves %r for now: %s", key.id, error, exc_info=trace)
            if not isinstance(error, StoreUnavailable):
                await self._notes.failed(head, note, error)
        finally:
            del self._tasks[key]
            self._hints.put(None)

    async def _move(self, head: Head, note: Note | None) -> None:
        deaths = note.deaths if note else 0
        if deaths < SUSPECT:  # Otherwise even reading the run must wait for its trial.
            if note:
                await self._notes.trying(head, note)
            deaths = max(deaths, await self._deaths_of_owners(head))
        async with self._trials.admit(deaths, partial(self._engine.is_making_progress, head.key)):
            if self._is_stopping:
                return
            if note and note.deaths >= SUSPECT:
                await self._notes.trying(head, note)
            await self._drive(head, DriveOptions(retry=False, draining=self._draining))
        after = await self._engine.client.head(head.key)
        if after and note:
            await self._notes.put(after, None)
        if after and _is_no_further(head, after):
            self._pause(head.key)
        else:
            self._pauses.pop(head.key, None)
            self.driven += 1
            logger.info("%s is %s.", head.key.id, after.listing.status if after else "pruned")

    async def _deaths_of_owners(self, head: Head) -> int:
        """A run that has died too often counts none, since its claim will only stop it."""
        if head.listing.status not in ("running", "uncertain"):
            return 0
        if head.fence < SUSPECT:  # It has not had enough owners to be worth reading.
            return int(head.listing.status == "running")
        state = (await self._engine.load(head.key)).state
        deaths = state.crashes + (state.status == "running")
        return deaths if deaths < MAX_CRASHES else 0

    def _make_room(self) -> None:
        """Have every run that is driven now left `ready`, once nothing of it is in flight."""
        draining, self._draining = self._draining, asyncio.Event()
        draining.set()
        self._engine.drain(draining)

    def _pause(self, key: Key) -> None:
        before = self._pauses.get(key)
        length = min(2 * before.milliseconds, LONGEST_PAUSE_MS) if before else FIRST_PAUSE_MS
        self._pauses[key] = _Pause(self._engine.host.time().steady + length, length)

    async def _drain(self, grace: float) -> None:
        """Record what is in flight, start nothing new, and leave each run `ready`."""
        self._is_stopping = True
        self._make_room()
        try:
            if self._tasks:
                await asyncio.wait(self._tasks.values(), timeout=grace)
        finally:
            if late := list(self._tasks.values()):
                for task in late:
                    task.cancel()
                await asyncio.wait(late)


def _is_no_further(before: Head, after: Head) -> bool:
    """Whether driving a record has left it as due as it was.

    If the store's clock is ahead of ours, a run that it calls due may commit and then stop to wait
    for the same alarm.
    """
    old, new = before.listing, after.listing
    was_woken = old.alarm is not None and old.status != "ready"
    waits_again = was_woken and (new.status, new.alarm) == (old.status, old.alarm)
    return waits_again or after.revision == before.revision
