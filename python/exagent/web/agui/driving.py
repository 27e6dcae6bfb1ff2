"""Drives a conversation in the web process, when no worker would."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from exagent import AsyncConversation, AsyncRuntime, ConversationSeen, NotFound
from exagent.values.runs import FINAL, MOVING

logger = logging.getLogger("exagent")

ROSTER_SECONDS = 2
"""How long an answer to whether there is a worker is used."""


def can_move(seen: ConversationSeen) -> bool:
    if seen.status == "busy" and seen.run:
        return seen.run.status in MOVING | FINAL
    return seen.status == "ready"


class Drivers:
    """The tasks that drive one app's conversations. Each outlives the connection that began it."""

    def __init__(self, agent: str, drive: bool | None, deps: object) -> None:
        self._agent, self._drive, self._deps = agent, drive, deps
        self._tasks: set[asyncio.Task[None]] = set()
        self._workers: dict[str, tuple[float, bool]] = {}

    async def start(
        self, rt: AsyncRuntime, chat: AsyncConversation[Any]
    ) -> asyncio.Task[None] | None:
        if self._drive is False or (self._drive is None and await self._has_worker(rt)):
            return None
        self._tasks.add(task := asyncio.create_task(self._move(rt, chat)))
        task.add_done_callback(self._forget)
        return task

    async def _has_worker(self, rt: AsyncRuntime) -> bool:
        until, has_one = self._workers.get(rt.namespace, (0, False))
        if until < time.monotonic():
            live = (each for each in await rt.processes() if each.status == "alive")
            has_one = any(self._agent in each.serves for each in live)
            self._workers[rt.namespace] = time.monotonic() + ROSTER_SECONDS, has_one
        return has_one

    async def _move(self, rt: AsyncRuntime, chat: AsyncConversation[Any]) -> None:
        """An open turn is advanced and not resumed, which would try again what has stopped it."""
        with suppress(NotFound):  # The turn has no run yet.
            id = (await chat.get()).run_id
            if id and (await rt.advance(id, deps=self._deps)).status not in FINAL:
                return
        await chat.resume()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A chat with %s could not go on: %s", self._agent, error)
