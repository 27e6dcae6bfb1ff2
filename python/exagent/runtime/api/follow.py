"""Reads a record's events from the store, numbered from 1 without gaps."""

from collections.abc import AsyncGenerator
from itertools import islice

from exagent.core.encoding import codec
from exagent.core.reduce import fold
from exagent.core.types.events import Hooked, Tick
from exagent.core.types.state import EMPTY, State
from exagent.journal.record import events_in, read
from exagent.journal.store import Head, Key
from exagent.runtime.api.withheld import Screen
from exagent.runtime.engine import Engine
from exagent.runtime.storage.client import topic_of
from exagent.values.errors import InvalidInput, NotFound, Pruned
from exagent.values.runs import FINAL, Entry, moment

POLL_SECONDS = 0.2


class Cursor:
    """One reader's place in the events of one record."""

    def __init__(self, engine: Engine, key: Key, after: int | str | None, raw: bool) -> None:
        """`after` may be text, as a `Last-Event-ID` header is. `raw` shows what hooks replaced."""
        if not (text := str(after or 0).strip()).isdecimal():
            raise InvalidInput(f"after is the number of an event, not {after!r}.")
        self._engine, self._key, self._after = engine, key, int(text)
        self._head: Head | None = None
        self._number = self._at = self._count = 0
        self._is_raw = raw
        self._screen: Screen | None = None

    async def read(self) -> list[Entry]:
        """The events that are new since the last call."""
        self._engine.check_open()
        return await self._engine.client.ask(self._read, is_long=True)

    async def follow(self) -> AsyncGenerator[list[Entry]]:
        """Yield new events until a run is final or a session is closed.

        It polls the store, and a hint only shortens the wait.
        """
        client = self._engine.client
        with client.pubsub.subscribe(topic_of(self._key), buffer=2) as hints:
            while True:
                yield await self.read()
                if (seen := self._head) and _is_over(seen):
                    return
                while seen and _same(await client.head(self._key), seen):
                    await hints.batch(POLL_SECONDS)
                    if self._engine.is_closed:
                        return

    def _read(self) -> list[Entry]:
        key, seen = self._key, self._head
        known = (seen.listing.lifetime, seen.tip, seen.revision) if seen else ("", b"", 0)
        found = self._engine.store.read(key, known[2])
        if found is None:
            raise (Pruned if seen else NotFound)(f"There is no run {key.id!r}.")
        entries = []
        for revision, events in read(key, *known, *found):
            for event in events:
                if isinstance(event, Hooked) and not (self._screen or self._is_raw):
                    self._screen = Screen(self._state_so_far())
                data = self._screen.describe(event) if self._screen else None
                self._count += 1
                if isinstance(event, Tick):
                    self._at = event.wall
                    continue
                self._number += 1
                if self._number > self._after:
                    data = data or codec.describe(event)
                    kind = data.pop("type")
                    entries.append(Entry(self._number, revision, moment(self._at), kind, data))
        self._head = found[0]
        return entries

    def _state_so_far(self) -> State:
        """Only a run that has hooks is folded, so its earlier events are read again."""
        if (found := self._engine.store.read(self._key, 0)) is None:
            raise Pruned(f"There is no run {self._key.id!r}.")
        commits = read(self._key, "", b"", 0, *found)
        return fold(EMPTY, islice(events_in(commits), self._count))


def _is_over(head: Head) -> bool:
    listing = head.listing
    return listing.status in FINAL or (listing.status == "closed" and listing.link is None)


def _same(head: Head | None, seen: Head) -> bool:
    return head is not None and (head.tip, head.listing) == (seen.tip, seen.listing)
