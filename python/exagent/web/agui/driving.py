"""Drives a conversation in the web process, when no worker would."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from exagent import AsyncConversation, AsyncRuntime, ConversationSeen, NotFound
from exagent.values.runs import FINAL

logger = logging.getLogger("exagent")

LOOK_SECONDS = 3
"""How soon it is noticed that a worker has come or gone, or that a turn's wait is over."""


class Workers:
    """Knows who drives an agent's threads: the workers, or else tasks of this process."""

    def __init__(self, agent: str, drive: bool | None) -> None:
        self._agent, self._drive = agent, drive
        self._found: dict[str, tuple[float, bool]] = {}
        """For each namespace: until when the answer is used, and whether there was one."""
        self.tasks: dict[tuple[str, str], dict[object, asyncio.Task[object]]] = {}
        """For each thread: its tasks, by what they drive. All its connections share them."""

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

    def __init__(
        self, workers: Workers, rt: AsyncRuntime, chat: AsyncConversation[Any], deps: object
    ) -> None:
        self._workers, self._rt, self._chat, self._deps = workers, rt, chat, deps
        self._key = rt.namespace, chat.id
        self._is_due = asyncio.Event()
        self._is_ready = False
        """Whether the open turn was last seen to have no owner, and to wait for nothing."""
        self._error: BaseException | None = None

    def see(self, seen: ConversationSeen) -> None:
        self._is_ready = bool(seen.status == "busy" and seen.run and seen.run.status == "ready")
        if self._is_ready or seen.status == "ready":
            self._is_due.set()

    async def keep_moving(self) -> None:
        """Drive whatever is due. Raises what keeps the thread from being driven."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._is_due.wait()
            if self._error:
                raise self._error
            await self.start()

    async def start(self) -> None:
        self._is_due.clear()
        if await self._workers.will_drive(self._rt):
            return
        info = await self._chat.get()
        if info.run_id is None and info.status != "idle":
            self._once((info.turns, info.queued[:1]), self._chat.resume)
        elif info.run_id and (self._is_ready or self._key not in self._workers.tasks):
            for id in (info.run_id, *info.background):
                self._once(id, partial(self._advance, id))

    async def _advance(self, id: str) -> None:
        """A run is advanced and not resumed, which would try again what has stopped it."""
        try:
            is_over = (await self._rt.advance(id, deps=self._deps)).status in FINAL
        except NotFound:  # It has yet to be created.
            is_over = True
        if is_over and (await self._chat.get()).run_id in (None, id):
            await self._chat.resume()

    def _once(self, what: object, drive: Callable[[], Coroutine[Any, Any, object]]) -> None:
        def ended(task: asyncio.Task[object]) -> None:
            del tasks[what]
            if not tasks:
                del self._workers.tasks[self._key]
            if not task.cancelled() and (error := task.exception()):
                logger.error("The chat %s could not go on: %s", self._chat.id, error)
                self._error = error
                self._is_due.set()

        if what not in (tasks := self._workers.tasks.setdefault(self._key, {})):
            tasks[what] = asyncio.create_task(drive())
            tasks[what].add_done_callback(ended)
