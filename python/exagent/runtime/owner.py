"""The owner: the one task that drives a run, from its claim until it stops.

    observations -> transition -> commit -> acknowledgement -> invoke the effects -> observations

Observations that are waiting together share a commit. Until that is acknowledged they are kept,
so that after losing a race the owner can fold the winner's commits and decide again.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from exagent.core import State, transition
from exagent.core.events import Event
from exagent.core.observations import (
    Claim,
    Finished,
    Instructed,
    OwnerObservation,
    Start,
    Time,
    Validated,
    Wake,
)
from exagent.core.results import NotStarted
from exagent.core.work import Attempt, Computation, EffectWork
from exagent.journal.record import Record, seal
from exagent.journal.store import Lease
from exagent.runtime.execute import Ports
from exagent.runtime.flights import Answer, Flights
from exagent.runtime.journal import Journal
from exagent.runtime.leases import Tenure
from exagent.values.errors import LeaseLost

PROMPT_MS = 100
"""An acknowledgement that takes longer is too old to act on without reading the head again."""
COMMIT_BYTES = 8 << 20
"""Past this, further observations wait for the next commit."""


class Contended(Exception):
    """Somebody else created or changed the run before this owner's claim."""


class Owner:
    def __init__(
        self,
        journal: Journal,
        ports: Ports,
        record: Record,
        lease: Lease,
        report: Callable[[Finished], None],
    ) -> None:
        """`report` takes the outcomes that this owner can no longer commit."""
        self._journal, self._ports, self._report = journal, ports, report
        self._host, self._policy = ports.host, ports.catalog.policy
        self._nonce = int.from_bytes(self._host.random(8))
        self._flights = Flights(ports, self._deliver)
        self.record = record
        self.tenure = Tenure(lease, asyncio.get_running_loop(), self.notify)

        self._inbox: deque[OwnerObservation] = deque()
        self._uncommitted: list[OwnerObservation] = []
        self._unstarted: list[EffectWork] = []
        self._computing: set[int] = set()
        self._alarm: int | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._has_news = self._has_left = False

    async def drive(self, opening: Start | Claim, expired_lease: int | None) -> None:
        self._inbox.append(opening)
        await self._step(expired_lease)
        while self.tenure.revision and self.record.state.status == "running":
            if not (self._inbox or self._has_news):
                await self._wait()
            if self._has_news:
                await self._catch_up()
            await self._step(None)

    def notify(self) -> None:
        """Somebody else may have committed."""
        self._has_news = True
        self._wake()

    def leave(self) -> list[asyncio.Task[Any]]:
        """Hand over what was not committed or not started. Gives the writes that still run."""
        self._has_left = True
        for observation in (*self._uncommitted, *self._inbox, *self._not_started(self._unstarted)):
            if isinstance(observation, Finished):
                self._report(observation)
        return self._flights.abandon()

    async def _step(self, expired_lease: int | None) -> None:
        events, state, computations = self._decide()
        if events and not await self._commit(events, state, expired_lease):
            return
        self._uncommitted.clear()
        for computation in computations:
            if computation.node not in self._computing:
                self._computing.add(computation.node)
                self._flights.start(computation)
        if self._unstarted:
            self._dispatch()

    def _decide(self) -> tuple[list[Event], State, list[Computation]]:
        state, inbox = self.record.state, self._inbox
        events: list[Event] = []
        computations: list[Computation] = []
        full = state.bytes + COMMIT_BYTES
        while inbox and state.bytes < full and (state.status == "running" or not events):
            observation = inbox.popleft()
            self._uncommitted.append(observation)
            if isinstance(observation, (Validated, Instructed)):
                self._computing.discard(observation.node)
            decision = transition(state, observation, self._policy)
            events += decision.events
            state, self._alarm, computations = decision.state, decision.alarm, []
            for work in decision.work:
                if isinstance(work, Attempt):
                    self._unstarted.append(work)
                else:
                    computations.append(work)
        return events, state, computations

    async def _commit(self, events: list[Event], state: State, expired_lease: int | None) -> bool:
        """False if the owner lost the race, and must decide again."""
        tenure = self.tenure
        append, after = seal(self.record, events, state, self._nonce, tenure.lease.lease_ms)
        if expired_lease is not None:
            append = append._replace(expired_lease=expired_lease)
        sent = self._host.time()
        reply = await self._journal.commit(append)
        if reply not in ("committed", "replayed"):
            self._unstarted.clear()
            if not tenure.revision:
                raise Contended
            await self._catch_up()
            self._inbox.extendleft(reversed(self._uncommitted))
            self._uncommitted.clear()
            return False
        self.record, tenure.revision, tenure.renewed = after, after.revision, sent.steady
        if self._unstarted and (reply == "replayed" or self._since(sent) > PROMPT_MS):
            await self._confirm()
        return True

    async def _confirm(self) -> None:
        """Make sure that the run is still ours, with lease to spare, and see any cancel."""
        while True:
            sent = self._host.time()
            if await self._journal.renew(self.tenure.lease) != self.record.revision:
                await self._catch_up()
            if self._since(sent) <= self.tenure.lease.lease_ms // 2:
                return

    def _dispatch(self) -> None:
        state, effects, self._unstarted = self.record.state, self._unstarted, []
        late = state.deadline is not None and self._host.time().wall >= state.deadline
        if state.halt or late:
            self._inbox.extend(self._not_started(effects))
        else:
            for work in effects:
                self._flights.start(work)

    async def _catch_up(self) -> None:
        self._has_news = False
        _, record = await self._journal.read(self.record)
        if record.state.owner != self.tenure.lease.owner:
            raise LeaseLost(
                f"Run {record.key.id!r} was taken over after this process stopped renewing its "
                "lease. It starts nothing more here: use get() or resume(wait=True) to follow it."
            )
        self.record, self.tenure.revision = record, record.revision
        self._inbox.append(Wake(self._host.time()))

    async def _wait(self) -> None:
        loop = self.tenure.loop
        self._waiter, timer = loop.create_future(), None
        if self._alarm is not None:
            # The wall clock may jump, so a distant alarm is approached in steps.
            timer = loop.call_later(
                min(60, (self._alarm - self._host.time().wall) / 1000), self._ring
            )
        try:
            await self._waiter
        finally:
            self._waiter = None
            if timer:
                timer.cancel()

    def _ring(self) -> None:
        self._inbox.append(Wake(self._host.time()))
        self._wake()

    def _deliver(self, answer: Answer) -> None:
        if not self._has_left:
            self._inbox.append(answer)
            self._wake()
        elif isinstance(answer, Finished):
            self._report(answer)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _not_started(self, effects: Iterable[Attempt]) -> list[Finished]:
        now = self._host.time()
        return [Finished(now, work.job, work.attempt, NotStarted()) for work in effects]

    def _since(self, then: Time) -> int:
        """By both clocks: the monotonic one stands still while the machine sleeps."""
        now = self._host.time()
        return max(now.wall - then.wall, now.steady - then.steady)
