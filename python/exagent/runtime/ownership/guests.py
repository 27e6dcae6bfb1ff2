"""Commits by anybody but the owner: operators' decisions, and what a former owner leaves behind."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from exagent.core import Event, GuestObservation, Observation, Policy, State, transition
from exagent.journal.record import Record, Writer, seal
from exagent.journal.store import STORED, Key
from exagent.runtime.host.machine import Host
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import ExAgentError, NotFound, StoreUnavailable

MAX_YIELD_MS = 2000

logger = logging.getLogger("exagent")


def decide(
    state: State, observations: Iterable[Observation], policy: Policy
) -> tuple[list[Event], State]:
    """The events that these observations come to, and the state after them. They start no work."""
    events: list[Event] = []
    for observation in observations:
        decided, _, _, state = transition(state, observation, policy)
        events += decided
    return events, state


async def commit_as_guest(
    client: StoreClient, host: Host, record: Record, observations: Sequence[GuestObservation]
) -> Record:
    """Commit what the observations come to, deciding again after each lost race."""
    writer, yield_ms = Writer(int.from_bytes(host.random(8))), 0
    while True:
        events, state = decide(record.state, observations, {})
        if not events:
            return record
        append, after = seal(record, events, state, writer)
        if await client.commit(append._replace(yield_ms=yield_ms)) in STORED:
            return after
        # A busy owner would win every race, so from now on it is asked to wait.
        yield_ms = min(2 * yield_ms or 50, MAX_YIELD_MS)
        _, record = await client.read(record)


class LateOutcomeSender:
    """Commits, in the background, what owners report after they have left or lost their runs."""

    def __init__(self, client: StoreClient, host: Host) -> None:
        self._client, self._host = client, host
        self._unsent: dict[Key, list[GuestObservation]] = {}
        self.tasks: dict[Key, asyncio.Task[None]] = {}
        self.persistent = True

    def send(self, key: Key, observation: GuestObservation) -> None:
        self._unsent.setdefault(key, []).append(observation)
        if key not in self.tasks:
            self.tasks[key] = asyncio.create_task(self._keep_trying(key))

    async def deliver(self, key: Key) -> None:
        """Commit all that waits for this run. Doing so twice is harmless, so it needs no lock."""
        while observations := list(self._unsent.get(key, ())):
            # The owner's last commit may be on its way.
            await self._client.appends.until_answered()
            with suppress(NotFound):  # It was never created, or has been pruned.
                _, record = await self._client.read(Record(key))
                await commit_as_guest(self._client, self._host, record, observations)
            left = [each for each in self._unsent.pop(key, ()) if each not in observations]
            if left:
                self._unsent[key] = left

    @property
    def is_idle(self) -> bool:
        return not self._unsent

    async def _keep_trying(self, key: Key) -> None:
        try:
            while key in self._unsent:
                try:
                    await self.deliver(key)
                except ExAgentError as error:
                    if not (self.persistent and isinstance(error, StoreUnavailable)):
                        logger.error("Could not record the last of run %r: %s", key.id, error)
                        return
                    await asyncio.sleep(1)
        finally:
            del self.tasks[key]
