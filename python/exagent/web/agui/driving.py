"""Drives a conversation in the web process, when no worker would."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, ClassVar

from exagent import AsyncConversation, AsyncRuntime, ConversationSeen, NotFound
from exagent.values.runs import FINAL, MOVING

logger = logging.getLogger("exagent")

LOOK_SECONDS = 3
"""How soon a worker that has come or gone is noticed."""


def can_move(seen: ConversationSeen) -> bool:
    if seen.status == "busy" and seen.run:
        return seen.run.status in MOVING | FINAL
    return seen.status == "ready"


class Workers:
    """Says whether an agent's turns are to be left to workers."""

    def __init__(self, agent: str, drive: bool | None) -> None:
        self._agent, self._drive = agent, drive
        self._found: dict[str, tuple[float, bool]] = {}
        """For each namespace: until when the answer is used, and whether there was one."""

    async def will_drive(self, rt: AsyncRuntime) -> bool:
        if self._drive is not None:
            return not self._drive
        until, has_one = self._found.get(rt.namespace, (0, False))
        if until < time.monotonic():
            if until:  # Others make do with the last answer meanwhile.
                self._found[rt.namespace] = time.monotonic() + LOOK_SECONDS, has_one
            live = (each for each in await rt.processes() if each.status == "alive")
            has_one = any(self._agent in each.serves for each in live)
            self._found[rt.namespace] = time.monotonic() + LOOK_SECONDS, has_one
        return has_one


class Driver:
    """Drives the thread of one connection. What it has begun goes on when that connection ends."""

    _tasks: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(
        self, workers: Workers, rt: AsyncRuntime, chat: AsyncConversation[Any], deps: object
    ) -> None:
        self._workers, self._rt, self._chat, self._deps = workers, rt, chat, deps
        self._task: asyncio.Task[None] | None = None
        self._can_move = asyncio.Event()

    def see(self, seen: ConversationSeen) -> None:
        (self._can_move.set if can_move(seen) else self._can_move.clear)()

    async def start(self) -> None:
        if not await self._workers.will_drive(self._rt):
            self._task = asyncio.create_task(self._move())
            self._tasks.add(self._task)
            self._task.add_done_callback(self._forget)

    async def keep_moving(self) -> None:
        """Drive whenever the thread can move. Raises what keeps it from being driven."""
        while True:
            if task := self._task:
                await asyncio.wait([task])
                self._task = None
                task.result()
            # The watcher needs a moment to see what a driver has done.
            await asyncio.sleep(0.1 if task else 0)
            await self._can_move.wait()
            await self.start()
            if self._task is None:
                await asyncio.sleep(LOOK_SECONDS)

    async def _move(self) -> None:
        """An open turn is advanced and not resumed, which would try again what has stopped it."""
        with suppress(NotFound):  # The turn has no run yet.
            id = (await self._chat.get()).run_id
            if id and (await self._rt.advance(id, deps=self._deps)).status not in FINAL:
                return
        await self._chat.resume()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The chat %s could not go on: %s", self._chat.id, error)
