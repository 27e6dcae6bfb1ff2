"""The owner, which drives one run from its claim until it stops.

    observations -> transition -> commit -> acknowledgement -> start the work -> observations

That cycle runs on callbacks, which cost a fraction of waking a task. Whatever needs waiting (a
repair, a lost race, other people's commits) is a *chore*, which `drive` awaits. One commit or
chore is under way at a time, and the observations that arrive meanwhile share the next commit.

In a crowd of runs, deciding and sending each wait for the next pass of the loop. All the runs then
go through the same code one after another, while it is in the processor's caches.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from exagent.core import State, transition
from exagent.core.types.events import Event
from exagent.core.types.observations import (
    Answered,
    Claim,
    Finished,
    OwnerObservation,
    Start,
    Time,
    Wake,
)
from exagent.core.types.results import NotStarted
from exagent.core.types.work import (
    Attempt,
    ChildNotice,
    Computation,
    Continue,
    EffectWork,
    RejectChild,
    Suspend,
)
from exagent.journal.record import Record, Writer, seal
from exagent.journal.store import STORED, Append, Lease, Reply
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.execute.flights import Flights
from exagent.runtime.ownership.leases import HeldLease
from exagent.runtime.storage.client import Journal
from exagent.values.errors import LeaseLost

PROMPT_MS = 100
"""An acknowledgement that takes longer is too old to act on without reading the head again."""
COMMIT_BYTES = 8 << 20
"""Past this, further observations wait for the next commit."""

SlowPath: TypeAlias = Callable[[], Awaitable[None]]


class Contended(Exception):
    """Somebody else created or changed the run before this owner's claim."""


class Owner:
    def __init__(
        self,
        journal: Journal,
        env: ExecutionEnv,
        record: Record,
        lease: Lease,
        report: Callable[[Finished], None],
    ) -> None:
        """`report` takes the outcomes that this owner can no longer commit."""
        self._journal, self._report = journal, report
        self._host, self._policy = env.host, env.catalog.policy
        self._loop = asyncio.get_running_loop()
        self._writer = Writer(int.from_bytes(env.host.random(8)), lease.lease_ms)
        self.record, self.root = record, env.catalog.root
        self.held_lease = HeldLease(lease, self._loop, self.notify)
        self._flights, self._child_waits = Flights(env, self._deliver), env.child_waits
        self._child_waits.deliver = self._deliver
        self._watchers = [each.committed for each in (env.emitter, env.trace) if each]
        self._sent: list[Event] = []
        self._held_back: list[EffectWork] | None = None

        self._inbox: deque[OwnerObservation] = deque()
        # Kept until they are committed, so that after a lost race they can be decided on again.
        self._uncommitted: list[OwnerObservation] = []
        self._effects: list[EffectWork] = []
        self._computations: list[Computation] = []
        self._signals: list[Continue | RejectChild | Suspend] = []
        self._computing: set[int] = set()
        self._alarm: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._chore: asyncio.Future[SlowPath | None] = self._loop.create_future()
        self._expired_lease: int | None = None
        self._busy = self._has_news = self._has_left = False

    async def drive(
        self, opening: Start | Claim, expired_lease: int | None, *, draining: bool
    ) -> None:
        self._expired_lease, self._held_back = expired_lease, [] if draining else None
        self._deliver(opening)
        while chore := await self._chore:
            self._chore = self._loop.create_future()
            await chore()
            self._carry_on()

    def notify(self) -> None:
        """Somebody else may have committed."""
        self._has_news = True
        if not self._busy:
            self._carry_on()

    def drain(self) -> None:
        """Start no more effects, and stop driving once those in flight are recorded."""
        self._held_back = self._held_back or []
        if not self._busy:
            self._carry_on()

    def leave(self) -> list[asyncio.Task[Any]]:
        """Hand over what was not committed or not started. Gives the writes that still run."""
        self._has_left = True
        if self._timer:
            self._timer.cancel()
        unstarted = self._not_started([*self._effects, *(self._held_back or ())])
        for observation in (*self._uncommitted, *self._inbox, *unstarted):
            if isinstance(observation, Finished):
                self._report(observation)
        going_on = self._flights.abandon()
        self._child_waits.close()
        return going_on

    def _deliver(self, observation: OwnerObservation) -> None:
        if self._has_left:
            if isinstance(observation, Finished):
                self._report(observation)
            return
        self._inbox.append(observation)
        if self._busy:
            return
        # Other flights may finish in this pass of the loop, and share the commit.
        if self._flights or self._journal.appends.is_batching:
            self._busy = True
            self._loop.call_soon(self._carry_on)
        else:
            self._carry_on()

    def _carry_on(self) -> None:
        """Start the work that is committed, and then commit whatever is next."""
        self._busy = True
        if self._chore.done():  # The caller was cancelled.
            return
        try:
            while self._advance():
                pass
        except Exception as error:
            self._chore.set_exception(error)

    def _advance(self) -> bool:
        """False once there is something to wait for."""
        self._uncommitted.clear()
        self._start_work()
        if self.held_lease.revision and self.record.state.status != "running":
            self._chore.set_result(None)
        elif self._has_news:
            self._chore.set_result(self._catch_up)
        elif self._inbox:
            events, state = self._decide()
            if not events and self.held_lease.revision:
                self.record = self.record._replace(state=state)
                return True
            if not events:  # The claim found nothing to do.
                self._chore.set_result(None)
            elif self._journal.appends.is_batching:
                self._loop.call_soon(self._send_unless_cancelled, events, state)
            else:
                self._send(events, state)
        elif self._held_back is not None and len(self._held_back) >= self._slots():
            self._chore.set_result(None)
        else:
            self._busy = False
            if self._alarm or self._timer:
                self._set_timer()
        return False

    def _slots(self) -> int:
        return self.record.state.root.in_flight

    def _decide(self) -> tuple[list[Event], State]:
        state, inbox = self.record.state, self._inbox
        events: list[Event] = []
        full = state.bytes + COMMIT_BYTES
        while inbox and state.bytes < full and (state.status == "running" or not events):
            observation = inbox.popleft()
            self._uncommitted.append(observation)
            if self._computing and isinstance(observation, Answered):
                self._computing.discard(observation.node)
            decided, work, self._alarm, state = transition(state, observation, self._policy)
            events += decided
            for each in work:
                if isinstance(each, Attempt):
                    self._effects.append(each)
                elif isinstance(each, ChildNotice):
                    self._signals.append(each)
                else:
                    self._computations.append(each)
        return events, state

    def _send(self, events: list[Event], state: State) -> None:
        append, after = seal(self.record, events, state, self._writer)
        self._sent = events
        if not self.held_lease.revision:
            append = append._replace(expired_lease=self._expired_lease)
        self._journal.appends.send(
            append, partial(self._answered, append, after, self._host.time())
        )

    def _send_unless_cancelled(self, events: list[Event], state: State) -> None:
        if not self._chore.done():
            try:
                self._send(events, state)
            except Exception as error:
                self._chore.set_exception(error)

    def _answered(
        self, append: Append, after: Record, sent: Time, reply: Reply | BaseException
    ) -> None:
        if self._chore.done():
            return
        if reply != "committed":
            self._chore.set_result(partial(self._repair, append, after, sent))
        elif self._effects and self._host.since(sent) > PROMPT_MS:
            self._committed(after, sent)
            self._chore.set_result(self._confirm)
        else:
            self._committed(after, sent)
            self._carry_on()

    def _committed(self, after: Record, sent: Time) -> None:
        if not self.held_lease.revision:
            self._writer = self._writer._replace(fence=after.state.fence)
        for watcher in self._watchers:
            watcher(self.record.state, self._sent, after.state)
        self.record, self.held_lease.revision, self.held_lease.renewed = (
            after,
            after.revision,
            sent.steady,
        )
        self._uncommitted.clear()

    async def _repair(self, append: Append, after: Record, sent: Time) -> None:
        """Send the same bytes until their fate is known. Nothing starts in the meantime."""
        if await self._journal.commit(append) in STORED:
            self._committed(after, sent)
            if self._effects:
                await self._confirm()
            return
        self._effects.clear()
        self._computations.clear()
        self._signals.clear()
        if not self.held_lease.revision:
            raise Contended
        await self._catch_up()
        self._inbox.extendleft(reversed(self._uncommitted))

    async def _confirm(self) -> None:
        """Make sure that the run is still ours, with lease to spare, and see any cancel."""
        while True:
            sent = self._host.time()
            if await self._journal.renew(self.held_lease.lease) != self.record.revision:
                await self._catch_up()
            if self._host.since(sent) <= self.held_lease.lease.lease_ms // 2:
                return

    async def _catch_up(self) -> None:
        self._has_news = False
        news: list[Event] = []
        _, record = await self._journal.read(self.record, news)
        if record.state.owner != self.held_lease.lease.owner:
            raise LeaseLost(
                f"Run {record.key.id!r} was taken over after this process stopped renewing its "
                "lease. It starts nothing more here: use get() or resume(wait=True) to follow it."
            )
        for watcher in self._watchers:
            watcher(self.record.state, news, record.state)
        self.record, self.held_lease.revision = record, record.revision
        self._inbox.append(Wake(self._host.time()))

    def _start_work(self) -> None:
        state = self.record.state
        if effects := self._effects:
            self._effects = []
            late = state.deadline is not None and self._host.time().wall >= state.deadline
            if state.halt or late:
                self._inbox.extend(self._not_started(effects))
            elif self._held_back is not None:
                self._held_back += effects
            else:
                for effect in effects:
                    self._flights.start(effect)
        while self._signals:
            self._child_waits.signal(self._signals.pop(0), state)
        while self._computations:
            computation = self._computations.pop()  # The latest for a node is the one that counts.
            is_open = state.status == "running" and state.nodes[computation.node].status == "open"
            if is_open and computation.node not in self._computing:
                self._computing.add(computation.node)
                self._flights.start(computation)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._alarm:
            # The wall clock may jump, so a distant alarm is approached in steps.
            delay = min(60, (self._alarm - self._host.time().wall) / 1000)
            self._timer = self._loop.call_later(
                delay, lambda: self._deliver(Wake(self._host.time()))
            )

    def _not_started(self, effects: Iterable[Attempt]) -> list[Finished]:
        now = self._host.time()
        return [Finished(now, work.job, work.attempt, NotStarted()) for work in effects]
