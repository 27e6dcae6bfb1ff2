"""This process's copy of one account. What its runs ask of it together shares one commit."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from exagent.core import Time
from exagent.core.multi_run.account import AccountEvent, AccountState, apply
from exagent.core.multi_run.account_rules import turn_of_period
from exagent.journal.kinds import ACCOUNT
from exagent.journal.record import Record
from exagent.journal.snapshots import from_snapshot
from exagent.journal.store import ACCOUNTS, EntryQuery, Key
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient
from exagent.runtime.storage.record_handle import RecordHandle

T = TypeVar("T")

BEHIND_MS = 10_000
"""A copy that has not been read for this long may be far behind, so the snapshot is tried."""


class StoreClock(NamedTuple):
    """A reading of the store's clock, which was made between two readings of ours."""

    sent: Time
    reading: int
    received: Time

    def earliest(self, now: Time) -> int:
        """The least that the store's clock can say by now."""
        passed = min(now.wall - self.received.wall, now.steady - self.received.steady)
        return self.reading + max(0, passed)

    def first_wall_at(self, time: int | None) -> int | None:
        """The least that our wall clock can say when the store's says this."""
        return None if time is None else self.sent.wall + time - self.reading


class Books:
    """An account as one commit will leave it."""

    def __init__(self, state: AccountState, clock: StoreClock, now: Time) -> None:
        self.state, self.clock, self.now = state.thaw(), clock, now
        self.events: list[AccountEvent] = []
        self.emit(turn_of_period(state, clock.earliest(now)))

    def emit(self, events: Iterable[AccountEvent]) -> None:
        for event in list(events):
            apply(self.state, event)
            self.events.append(event)


class AccountRecord(RecordHandle[AccountState]):
    """Operations take effect in the order in which they are asked for."""

    kind = ACCOUNT

    def __init__(self, client: StoreClient, host: Host, name: str) -> None:
        super().__init__(client, host, Key(ACCOUNTS, name))
        self._waiting: list[tuple[Callable[[Books], Any], asyncio.Future[Any]]] = []
        self.server: asyncio.Task[None] | None = None
        self._read_at: Time | None = None

    def ask(self, operation: Callable[[Books], T]) -> asyncio.Future[T]:
        """The future gets what the operation returns, once what it has emitted is committed.

        It is called again after a lost race, so it must be pure.
        """
        self._waiting.append((operation, future := asyncio.get_running_loop().create_future()))
        if self.server is None or self.server.done():
            self.server = asyncio.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        try:
            while self._waiting:
                await asyncio.sleep(0)  # Others may ask in this pass of the loop.
                count = len(self._waiting)
                try:
                    answers = await self._carry_out([each for each, _ in self._waiting])
                except Exception as error:
                    answers = [error] * count
                for (_, future), answer in zip(self._waiting, answers, strict=False):
                    if not future.done():
                        is_error = isinstance(answer, Exception)
                        (future.set_exception if is_error else future.set_result)(answer)
                del self._waiting[:count]
        finally:  # If this was cancelled, so is whoever waits.
            for _, future in self._waiting:
                future.cancel()
            self._waiting = []

    async def _carry_out(self, operations: list[Callable[[Books], Any]]) -> list[Any]:
        def decide(state: AccountState) -> list[AccountEvent]:
            books = Books(state, clock, self._host.time())
            answers[:] = [operation(books) for operation in operations]
            return books.events

        answers, clock = list[Any](), await self.clock()
        await self.change(decide)
        return answers

    async def clock(self) -> StoreClock:
        client, host = self._client, self._host
        sent, reading = host.time(), await client.insist(partial(client.ask, client.store.now))
        return StoreClock(sent, reading, host.time())

    async def _read(self) -> AccountState:
        client, host = self._client, self._host
        is_behind = self._read_at is None or host.since(self._read_at) > BEHIND_MS
        if is_behind and await client.head(self.key):
            read = partial(client.store.entries, EntryQuery(record=self.key))
            found = from_snapshot(await client.insist(partial(client.ask, read)))
            if found and found[2] > self._record.revision:
                self._record = Record(self.key, *found)
        self._read_at = host.time()
        return await super()._read()
