"""This process's copy of a record that has no owner, and the one way to change it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from exagent.core.types.events import Tick
from exagent.journal.kinds import AnyState, Kind
from exagent.journal.record import Record, seal_unowned
from exagent.journal.store import STORED, Append, Key
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import ExAgentError, NotFound, Pruned, StoreUnavailable

S = TypeVar("S", bound=AnyState)


class RecordHandle(Generic[S]):
    """A record that has no owner, so that everybody commits to it as a guest."""

    kind: Kind[S]

    def __init__(self, client: StoreClient, host: Host, key: Key) -> None:
        self._client, self._host, self.key = client, host, key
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
            self._check_open()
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
        host = self._host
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
            reply = await self._client.commit(append)
        except ExAgentError as error:
            self._unanswered = append if isinstance(error, StoreUnavailable) else None
            raise
        self._unanswered = None
        return reply in STORED

    def _check_open(self) -> None:
        """Raise if the record may no longer be used. An account is, while its runtime closes."""

    async def _read(self) -> S:
        self._check_open()
        try:
            _, self._record = await self._client.read(self._record)
        except Pruned:
            was_known, self._record = self._record.revision, Record(self.key, self.kind.empty)
            if not was_known:  # Otherwise it may have been forgotten, and its id be free.
                raise
            return await self._read()
        except NotFound:
            pass
        return self.state
