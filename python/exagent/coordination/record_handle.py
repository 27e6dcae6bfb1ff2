"""This process's copy of a conversation's or a session's record, and the one way to change it."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from exagent.core.types.events import Tick
from exagent.journal.kinds import AnyState, Kind
from exagent.journal.record import Record, seal_unowned
from exagent.journal.store import STORED, Append, Key
from exagent.runtime.engine import Engine
from exagent.values.errors import ExAgentError, NotFound, Pruned, StoreUnavailable

S = TypeVar("S", bound=AnyState)
H = TypeVar("H", bound="RecordHandle[Any]")

KEPT = 1000
"""How many records stay in the cache while nothing uses them."""


class RecordHandle(Generic[S]):
    """A record that has no owner, so that everybody commits to it as a guest."""

    kind: Kind[S]

    def __init__(self, engine: Engine, key: Key) -> None:
        self.engine, self.key = engine, key
        self._record = Record(key, self.kind.empty)
        self._unanswered: Append | None = None
        self._lock = asyncio.Lock()

    @property
    def state(self) -> S:
        """The state as it was last seen. It is empty if the record does not exist."""
        return self._record.state

    async def refresh(self) -> S:
        async with self._lock:
            return await self._read()

    async def change(
        self, decide: Callable[[S], Sequence[object]], *, read_first: bool = False
    ) -> S:
        """Commit what `decide` returns. It is asked again after a lost race, so it must be pure.

        A commit is tried on the state as last seen, since the CAS will tell if that was old. A
        refusal, or finding nothing to do, counts only on a state that has just been read.

        A call that usually only looks must `read_first`, since even a commit that loses migrates
        the database.
        """
        async with self._lock:
            self.engine.check_open()
            if is_fresh := read_first or self._unanswered is not None:
                await self._resend_and_read()
            while True:
                try:
                    events = decide(self.state)
                except ExAgentError:
                    if is_fresh:
                        raise
                    events = ()
                if (is_fresh and not events) or (events and await self._commit(events)):
                    return self.state
                await self._read()
                is_fresh = True

    async def _commit(self, events: Sequence[object]) -> bool:
        host = self.engine.host
        tick, nonce = Tick(host.time().wall, None), int.from_bytes(host.random(8))
        self._unanswered, after = seal_unowned(self._record, [tick, *events], nonce)
        if landed := await self._send(self._unanswered):
            self._record = after
        return landed

    async def _resend_and_read(self) -> None:
        """Find out what became of a commit whose answer was lost, before anything else is
        decided."""
        if self._unanswered:
            await self._send(self._unanswered)
        await self._read()

    async def _send(self, append: Append) -> bool:
        try:
            reply = await self.engine.client.commit(append)
        except ExAgentError as error:
            self._unanswered = append if isinstance(error, StoreUnavailable) else None
            raise
        self._unanswered = None
        return reply in STORED

    async def _read(self) -> S:
        self.engine.check_open()
        try:
            _, self._record = await self.engine.client.read(self._record)
        except Pruned:
            was_known, self._record = self._record.revision, Record(self.key, self.kind.empty)
            if not was_known:  # Otherwise it may have been forgotten, and its id be free.
                raise
            return await self._read()
        except NotFound:
            pass
        return self.state


class RecordCache:
    """Keeps one handle for each record that is in use, or was lately."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._handles: WeakValueDictionary[tuple[type, Key], Any] = WeakValueDictionary()
        self._recent: OrderedDict[tuple[type, Key], object] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, cls: type[H], key: Key) -> H:
        with self._lock:
            handle: H = self._handles.get((cls, key)) or cls(self._engine, key)
            self._handles[cls, key] = self._recent[cls, key] = handle
            self._recent.move_to_end((cls, key))
            if len(self._recent) > KEPT:
                self._recent.popitem(last=False)
            return handle
