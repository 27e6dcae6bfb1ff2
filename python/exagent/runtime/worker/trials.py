"""Finds out which run kills workers, without having others stopped for it.

All the runs of a process that dies count that death. So those that have died often are tried apart:
first beside no other run that has died, and then alone, each until it has finished a call.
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
    """The gate that each record passes before any worker of a runtime drives it."""

    def __init__(self) -> None:
        self.room_makers: list[Callable[[], None]] = []
        """For each worker: has every run that it drives leave as soon as it can."""
        self.is_open = True
        """It is False while a run is tried alone, or is about to be."""
        self._is_trying = False
        self._admitted: dict[Callable[[], bool], int] = {}
        """The deaths of each record that is being driven, by what says whether it is cleared."""

    @asynccontextmanager
    async def admit(self, deaths: int, is_cleared: Callable[[], bool]) -> AsyncIterator[None]:
        trial = None
        try:
            if deaths >= SUSPECT:
                await _until(lambda: not self._is_trying)
                self._is_trying, trial = True, asyncio.create_task(_until(is_cleared))
                trial.add_done_callback(self._end_trial)
            if deaths >= LAST_CHANCE:
                self.is_open = False
                for make_room in self.room_makers:
                    make_room()
                await _until(lambda: not self._admitted)
            elif deaths >= SUSPECT:
                await _until(self._are_all_cleared)
            else:
                await _until(lambda: not self._is_trying if deaths else self.is_open)
            self._admitted[is_cleared] = deaths
            try:
                yield
            finally:
                del self._admitted[is_cleared]
        finally:
            if trial:
                trial.cancel()

    def _are_all_cleared(self) -> bool:
        return all(is_cleared() for is_cleared, deaths in self._admitted.items() if deaths)

    def _end_trial(self, _: object) -> None:
        self.is_open, self._is_trying = True, False


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)
