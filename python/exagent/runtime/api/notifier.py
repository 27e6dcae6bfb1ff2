"""Tells `on_attention` of each new request and stop, at least once.

The commit that makes an item also makes an entry that says that it is untold. A process claims that
entry for a while, calls the function, and removes the entry only when that has returned.
"""

import asyncio
import inspect
import json
import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from exagent._native import canonical
from exagent.journal.indexes import STOPPED, UNTOLD, index_and_place, key_in
from exagent.journal.store import EntryQuery, IndexEntry, Key
from exagent.runtime.api.attention import FAILED_WITHIN, AttentionList
from exagent.runtime.engine import Engine
from exagent.runtime.execute.computations import CALLBACK_SECONDS, pass_on_shutdown
from exagent.runtime.host.machine import CURRENT_HOST, invoke
from exagent.values.errors import ExAgentError, InvalidInput
from exagent.values.fleet import Attention

logger = logging.getLogger("exagent")

PAGE = 500
AT_ONCE = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 600
CLOSING_SECONDS = 10
"""How long closing the runtime waits for calls that have not yet failed."""
END = EntryQuery().before


class Telling(NamedTuple):
    """The calls of the function for one item."""

    run: Key
    task: asyncio.Task[None]
    tried: asyncio.Future[None]


def check_on_attention(given: Any) -> None:
    """A function that can never be called would be retried for ever, and tell nobody."""
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            if given is not None:
                inspect.signature(given).bind("an item")
    except TypeError as error:
        raise InvalidInput(f"on_attention must be a function of one item: {error}.") from None


class Notifier:
    """Looks for untold items in the namespaces in which this runtime drives runs."""

    def __init__(self, engine: Engine, function: Callable[[Attention], Any]) -> None:
        self._engine, self._store, self._function = engine, engine.store, function
        self._namespaces: set[str] | None = set()
        self._tellings: dict[str, Telling] = {}
        self._poller: asyncio.Task[None] | None = None
        self._looking, self._places = asyncio.Lock(), asyncio.Semaphore(AT_ONCE)

    def watch(self, namespaces: Iterable[str] | None) -> None:
        if namespaces is None or self._namespaces is None:
            self._namespaces = None
        else:
            self._namespaces.update(namespaces)
        if self._poller is None or self._poller.done():
            self._poller = self._start(self._poll())

    async def collect(self, key: Key | None = None) -> None:
        """Begin to tell what is untold of one run, or of all, and do not wait for that."""
        client = self._engine.client
        namespaces = None if self._namespaces is None else sorted(self._namespaces)
        try:
            async with self._looking:
                process = await self._engine.presence.confirm()
                look = partial(self._claim, key, namespaces, process, {*self._tellings})
                untold, claimed = await client.ask(look, is_long=True)
                for place, telling in list(self._tellings.items()):
                    if key is None and place not in untold and telling.tried.done():
                        telling.task.cancel()  # It is no longer worth trying again.
                for place, item in claimed.items():
                    tried = asyncio.get_running_loop().create_future()
                    task = self._start(self._tell(place, item, tried))
                    self._tellings[place] = Telling(Key(item.namespace, item.run_id), task, tried)
        except ExAgentError as error:
            logger.warning("Could not look for what on_attention has yet to hear: %s", error)

    async def flush(self) -> None:
        """Wait until the function has been tried once for each item that has been collected."""
        if tried := [each.tried for each in self._tellings.values()]:
            await asyncio.wait(tried, timeout=CLOSING_SECONDS)

    async def close(self) -> None:
        """What is still untold is left to any other process."""
        if self._poller:
            self._poller.cancel()
        await self.flush()
        for place, (run, task, _) in list(self._tellings.items()):
            task.cancel()
            await self._put(run, IndexEntry(place, canonical({"id": run.id})))

    def _start(self, work: Any) -> asyncio.Task[None]:
        """The task is part of no run, so it has none of its caller's context."""
        (context := Context()).run(CURRENT_HOST.set, self._engine.host)
        return asyncio.create_task(work, context=context)

    async def _poll(self) -> None:
        while not self._engine.is_closed:
            await self.collect()
            await asyncio.sleep(min(1, self._engine.lease_ms / 4000))

    async def _tell(self, place: str, item: Attention, tried: asyncio.Future[None]) -> None:
        pause = FIRST_PAUSE
        try:
            while not await self._call(item):
                if not tried.done():
                    tried.set_result(None)
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            async with self._looking:  # Otherwise a look could put its claim back.
                await self._put(Key(item.namespace, item.run_id), IndexEntry(place, None))
        finally:
            self._tellings.pop(place, None)
            tried.cancel()

    async def _call(self, item: Attention) -> bool:
        try:
            async with self._places, asyncio.timeout(CALLBACK_SECONDS):
                await invoke(self._function, item)
        except BaseException as error:
            pass_on_shutdown(error)
            logger.error(
                "on_attention has raised for %s, and will be called again.", item.id, exc_info=error
            )
            return False
        return True

    async def _put(self, run: Key, entry: IndexEntry) -> None:
        def put() -> None:
            for _ in range(100):  # A run that is being driven may commit in between.
                (head,) = self._store.heads([run])
                if head is None or all(self._store.put_entries([(head, [entry])])):
                    return

        try:
            await self._engine.client.ask(put)
        except ExAgentError as error:
            logger.warning("on_attention may hear of %s again: %s", run.id, error)

    # These block

    def _claim(
        self, only: Key | None, namespaces: list[str] | None, process: str, own: set[str]
    ) -> tuple[set[str], dict[str, Attention]]:
        """The keys of all untold entries, and the items that this process has newly claimed."""
        found = self._store.entries(EntryQuery(record=only)) if only else self._entries(namespaces)
        entries = [each for each in found if each.key.startswith(UNTOLD)]
        free, now = defaultdict[Key, list[str]](list), self._store.now() if entries else 0
        for entry in entries:
            claim = json.loads(entry.value or b"")
            is_fresh = entry.key in own and claim.get("until", 0) > now + self._engine.lease_ms // 2
            if not is_fresh and _is_free(entry.value, process, now, self._store.is_dead):
                free[Key(entry.key.split("\n")[1], claim["id"])].append(entry.key)
        claimed: dict[str, Attention] = {}
        for run, places in free.items():
            claimed |= self._claim_of_run(run, places, process, now, own)
        return {each.key for each in entries}, claimed

    def _claim_of_run(
        self, run: Key, places: list[str], process: str, now: int, own: set[str]
    ) -> dict[str, Attention]:
        """Two processes may both claim an entry. Reading it back leaves little time for that."""
        (head,) = self._store.heads([run])
        if head is None:
            return {}
        wall = self._engine.host.time().wall
        since = wall - round(FAILED_WITHIN.total_seconds() * 1000)
        listed = AttentionList(self._store, run.namespace, wall, since, None).read_about(
            [run.id], ""
        )
        items = {each.id: each for each in listed}
        stop = next((it for it in listed if it.id.endswith(STOPPED) or it.kind == "failed"), None)
        claim = canonical({"id": run.id, "by": process, "until": now + self._engine.lease_ms})
        stored = dict(self._store.entries(EntryQuery(record=run)))
        found, changes = {}, []
        for place in places:
            id = index_and_place(IndexEntry(place, None))[1]
            if place not in stored or not _is_free(
                stored[place], process, now, self._store.is_dead
            ):
                continue
            if item := stop if STOPPED in id else items.get(id):
                found[place] = item
                changes.append(IndexEntry(place, claim))
            elif head.listing.status not in ("ready", "running"):  # It is over, or too old.
                changes.append(IndexEntry(place, None))
        if not (changes and all(self._store.put_entries([(head, changes)]))):
            return {}
        stored = dict(self._store.entries(EntryQuery(record=run)))
        return {at: it for at, it in found.items() if stored.get(at) == claim and at not in own}

    def _entries(self, namespaces: list[str] | None) -> Iterator[IndexEntry]:
        """This skips over the entries of namespaces that are not wanted."""
        first, last = (namespaces[0], namespaces[-1]) if namespaces else ("", END)
        query = EntryQuery(key_in(UNTOLD, first, ""), key_in(UNTOLD, last, END), limit=PAGE)
        wanted = {*(namespaces or ())}
        while page := self._store.entries(query):
            yield from (it for it in page if not wanted or it.key.split("\n")[1] in wanted)
            if len(page) < PAGE:
                return
            after, at = page[-1].key, page[-1].key.split("\n")[1]
            if namespaces and at not in wanted:
                after = key_in(UNTOLD, namespaces[bisect_right(namespaces, at)], "")
            query = query._replace(after=after)


def _is_free(value: bytes | None, process: str, now: int, is_dead: Callable[[str], bool]) -> bool:
    claim = json.loads(value or b"")
    return claim.get("until", 0) <= now or claim["by"] == process or is_dead(claim["by"])
