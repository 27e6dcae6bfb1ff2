"""Finds out which run kills workers, without having others stopped for it.

All the runs of a worker that dies count that death. So those that have died often are tried apart:
first one at a time, and then alone, each until it has finished a call.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from exagent.core.rules.limits import MAX_CRASHES

SUSPECT = MAX_CRASHES - 2
"""The deaths after which a run is tried. A fleet that was killed twice has no suspects."""
LAST_CHANCE = MAX_CRASHES - 1
POLL_SECONDS = 0.02


class Trials:
    """The gate that each record passes before one worker drives it."""

    def __init__(self, make_room: Callable[[], None]) -> None:
        """`make_room` has every run that is being driven leave as soon as it can."""
        self._make_room, self._stand = make_room, asyncio.Lock()
        self._admitted = 0
        self.is_open = asyncio.Event()
        """It is not set while a run is tried alone, or is about to be."""
        self.is_open.set()

    @asynccontextmanager
    async def admit(self, deaths: int, is_cleared: Callable[[], bool]) -> AsyncIterator[None]:
        trial = None
        try:
            if deaths >= SUSPECT:
                await self._stand.acquire()
                trial = asyncio.create_task(_until(is_cleared))
                trial.add_done_callback(self._end_trial)
            if deaths >= LAST_CHANCE:
                self.is_open.clear()
                self._make_room()
                await _until(lambda: not self._admitted)
            while deaths < LAST_CHANCE and not self.is_open.is_set():
                await self.is_open.wait()
            self._admitted += 1
            try:
                yield
            finally:
                self._admitted -= 1
        finally:
            if trial:
                trial.cancel()

    def _end_trial(self, _: object) -> None:
        self.is_open.set()
        self._stand.release()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)
