"""What a runtime has left to do when it closes: record its last writes, and let go of the store."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from exagent.definitions.tool_protocols import Toolbox, ToolServer
from exagent.journal.store import Key
from exagent.runtime.accounts.treasury import Treasury
from exagent.runtime.deps import Leave
from exagent.runtime.execute.relay import Relay
from exagent.runtime.host.machine import Host
from exagent.runtime.ownership.guests import LateOutcomeSender
from exagent.runtime.ownership.presence import Presence
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import ExAgentError, StoreUnavailable

T = TypeVar("T")

HURRIED_SECONDS = 2


class Closable:
    """The base of the engine, with all that it holds and that closing must wait for or release."""

    def __init__(self, client: StoreClient, host: Host, lease_ms: int) -> None:
        self.client, self.store, self.host, self.lease_ms = client, client.store, host, lease_ms
        self.presence, self.treasury = Presence(client, host, lease_ms), Treasury(client, host)
        self.relay = Relay(client.pubsub, host)
        self._late_outcomes = LateOutcomeSender(client, host)
        self._toolboxes: dict[ToolServer, Toolbox] = {}
        self._drivers: set[asyncio.Task[Any]] = set()
        self._stragglers: dict[asyncio.Task[Any], Key] = {}
        """The writes that still run after their owner has left."""
        self.unattended: set[Key] = set()
        """The runs of background calls that are driven here, though no caller waits for them."""
        self._leaving: set[asyncio.Task[None]] = set()
        """The tasks that leave the deps of former owners."""
        self._patience: float | None = None
        """How long each step of closing waits for the store, if not as long as any call does."""
        self.is_closed = False
        self.lingering: asyncio.Task[None] | None = None
        """After `close`, the task that records the writes that still run, and then lets go."""

    def check_open(self) -> None:
        if self.is_closed:
            raise ExAgentError("This runtime is closed.")

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `close` will cancel and wait for."""
        task = asyncio.create_task(work)
        self._drivers.add(task)
        task.add_done_callback(self._drivers.discard)
        return task

    async def leave_after_writes(self, key: Key, leave: Leave) -> None:
        """Leave an owner's deps now or, if writes still use them, when those have ended."""
        writes = [task for task, run in self._stragglers.items() if run == key]

        async def in_the_end() -> None:
            if writes:
                await asyncio.wait(writes)
            await leave()

        self._leaving.add(task := asyncio.create_task(in_the_end()))
        task.add_done_callback(self._leaving.discard)
        if not writes:
            await asyncio.shield(task)

    def hurry(self) -> None:
        """The process has been told to end, so closing is not to wait long for the store."""
        self._patience = HURRIED_SECONDS

    async def close(self, release: Callable[[], None]) -> None:
        """Leave every run resumable. `release` is called once the store is no longer needed."""
        if self.is_closed:
            return
        self.is_closed, self._late_outcomes.persistent = True, False
        if drivers := self._drivers - {asyncio.current_task()}:
            for driver in drivers:
                driver.cancel()
            await asyncio.wait(drivers)
        if any(not task.done() for task in self._stragglers):
            await self._finish_deliveries()
            self.lingering = asyncio.create_task(self._let_go(release))
        else:
            await self._let_go(release)

    async def _let_go(self, release: Callable[[], None]) -> None:
        if self._stragglers:
            await asyncio.wait(self._stragglers)
        if self._leaving:
            await asyncio.wait(self._leaving)
        await self._finish_deliveries()
        try:
            await asyncio.gather(*(box.close() for box in self._toolboxes.values()))
            # A straggler that was cancelled may have left its thread at work.
            if self.presence.name and not any(task.cancelled() for task in self._stragglers):
                leave = partial(self.presence.leave, cleanly=self._late_outcomes.is_idle)
                with suppress(StoreUnavailable, TimeoutError):
                    await asyncio.wait_for(self.client.ask(leave), self._patience)
        finally:
            self.relay.close()
            self.treasury.close()
            self.presence.fall_silent()
            release()

    async def _finish_deliveries(self) -> None:
        while tasks := [*self._late_outcomes.tasks.values(), *self.treasury.tasks]:
            for late in (await asyncio.wait(tasks, timeout=self._patience))[1]:
                late.cancel()
