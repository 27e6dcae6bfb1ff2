"""The owner, which drives one run from its claim until it stops.

    observations -> transition -> commit -> acknowledgement -> start the work -> observations

That cycle runs on callbacks, which cost a fraction of waking a task. Whatever needs waiting, such
as a lost acknowledgement or a guest's commit, is a slow path, which `drive` awaits. One commit or
slow path is under way at a time, and the observations that arrive meanwhile share the next commit.

When many runs commit together, deciding and sending each wait for the next pass of the loop. All
the runs then go through the same code one after another, while it is in the processor's caches.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeAlias

from exagent.core import (
    Attempt,
    ChildNotice,
    Claim,
    Computation,
    EffectWork,
    Event,
    Finished,
    NotStarted,
    OwnerObservation,
    Start,
    State,
    Time,
    Wake,
    transition,
)
from exagent.core.types.observations import Answered
from exagent.journal.record import Commit, Record, Writer, events_in, seal
from exagent.journal.store import STORED, Append, Lease, Reply
from exagent.runtime.accounts.purse import Purse
from exagent.runtime.execute.children import OwnerLink
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.execute.flights import Flights
from exagent.runtime.execute.tickets import STALE_SECONDS
from exagent.runtime.ownership.leases import HeldLease
from exagent.runtime.ownership.lookout import Lookout
from exagent.runtime.ownership.presence import Presence
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import LeaseLost

COMMIT_BYTES = 8 << 20
"""Once a commit is this large, further observations wait for the next."""

Phase: TypeAlias = Literal[
    "idle",  # It waits for an observation, for news of a guest or for its alarm.
    "deciding",  # It is about to start committed work, and to decide on its inbox.
    "committing",  # It waits for the store to acknowledge a commit.
    "slow_path",  # `drive` is repairing a commit, looking for news or catching up.
    "left",  # It decides nothing more. Outcomes that still arrive are reported as a guest's.
]
"""An owner goes from idle to deciding to committing, and then back to deciding, by way of a slow
path if need be. It becomes idle when its inbox is empty, and may leave in any phase."""

SlowPath: TypeAlias = Callable[[], Awaitable[None]]


class Contended(Exception):
    """Somebody else created or changed the run before this owner's claim."""


class Owner:
    """Drives one run. Only an idle owner reacts to news at once; otherwise the news waits."""

    def __init__(
        self,
        client: StoreClient,
        env: ExecutionEnv,
        record: Record,
        lease: Lease,
        presence: Presence,
        report: Callable[[Finished], None],
        purse: Purse,
    ) -> None:
        """`report` takes the outcomes that this owner can no longer commit."""
        self._client, self._presence, self._report = client, presence, report
        self._host, self._policy = env.host, env.catalog.policy
        self._loop = asyncio.get_running_loop()
        self._writer = Writer(nonce=int.from_bytes(env.host.random(8)), lease_ms=lease.lease_ms)
        self.record, self.root = record, env.catalog.root
        self.held_lease = HeldLease(lease=lease, loop=self._loop, notify=self.notify)
        self._flights = Flights(env, self._deliver, lambda: self.record.state)
        self._lookout = Lookout(client.store, env.host, presence, lease, lambda: self.record)
        self._child_waits = env.child_waits
        self._child_waits.owner = OwnerLink(
            lambda: self.record.state, env.host.time, self._deliver, self._flights.interrupt
        )
        self._watchers = [each.committed for each in (env.emitter, env.trace, purse) if each]

        self.phase: Phase = "idle"
        self._slow_path: asyncio.Future[SlowPath | None] = self._loop.create_future()
        """What `drive` waits for: the next slow path, or None when the owner has finished."""
        self._expired_lease: int | None = None

        # What the owner has been told, and has yet to act on.
        self._inbox: deque[OwnerObservation] = deque()
        self._has_news = self._must_drain = False

        # The commit under way. After a lost race, its observations are decided on again.
        self._uncommitted: list[OwnerObservation] = []
        self._sent: list[Event] = []

        # The work that may start once that commit is acknowledged.
        self._effects: list[EffectWork] = []
        self._computations: list[Computation] = []
        self._notices: list[ChildNotice] = []
        self._alarm: int | None = None
        self._looked = Time(0, 0)
        """When the owner last sent a commit or a renewal, which would have shown any news."""

        self._unstarted: list[EffectWork] = []
        """Effects that are committed, but that a draining owner does not start."""
        self._computing: set[int] = set()
        """The nodes that have a computation under way."""
        self._timer: asyncio.TimerHandle | None = None
        self._timer_for: int | None = None

    async def drive(self, opening: Start | Claim, expired_lease: int | None) -> None:
        """Return when the run has stopped, or has been drained. The caller must then `leave`."""
        self._expired_lease = expired_lease
        self._deliver(opening)
        while slow_path := await self._slow_path:
            self._slow_path = self._loop.create_future()
            await slow_path()
            self._carry_on()

    def notify(self) -> None:
        """Tell the owner that somebody else may have committed."""
        self._has_news = True
        if self.phase == "idle":
            self._carry_on()

    def drain(self) -> None:
        """Start no more effects, and stop driving once those in flight are recorded."""
        self._must_drain = True
        if self.phase == "idle" and self.held_lease.is_claimed:
            self._carry_on()

    def leave(self) -> list[asyncio.Task[Any]]:
        """Report what was not committed or not started. Returns the writes that still run."""
        self.phase = "left"
        if self._timer:
            self._timer.cancel()
        unstarted = self._not_started([*self._effects, *self._unstarted])
        for observation in (*self._uncommitted, *self._inbox, *unstarted):
            if isinstance(observation, Finished):
                self._report(observation)
        going_on = self._flights.abandon()
        self._child_waits.close()
        return going_on

    def _deliver(self, observation: OwnerObservation) -> None:
        if self.phase == "left":
            if isinstance(observation, Finished):
                self._report(observation)
            return
        self._inbox.append(observation)
        if self.phase != "idle":
            return
        # Other flights may finish in this pass of the loop, and share the commit.
        if self._flights or self._client.appends.is_batching:
            self.phase = "deciding"
            self._loop.call_soon(self._carry_on)
        else:
            self._carry_on()

    def _carry_on(self) -> None:
        """Start the work that is committed, and then commit whatever is next."""
        if self._slow_path.done():  # `drive` has ended or was cancelled.
            return
        self.phase = "deciding"
        try:
            while self._advance():
                pass
        except Exception as error:
            self._slow_path.set_exception(error)

    def _advance(self) -> bool:
        """Take one step in the deciding phase. Returns whether there is another to take."""
        self._uncommitted.clear()
        self._start_work()
        is_claimed = self.held_lease.is_claimed
        if is_claimed and self.record.state.status != "running":
            self._finish()
        elif self._has_news:
            self._take(self._catch_up)
        elif self._inbox:
            events, state = self._decide()
            if events:
                self._commit(events, state)
            elif is_claimed:
                self.record = self.record._replace(state=state)
                return True
            else:  # The claim found nothing to do.
                self._finish()
        elif self._must_drain and len(self._unstarted) >= self.record.state.root.in_flight:
            self._finish()
        else:
            self.phase = "idle"
            if self._alarm != self._timer_for:
                self._set_timer()
        return False

    def _take(self, slow_path: SlowPath) -> None:
        self.phase = "slow_path"
        self._slow_path.set_result(slow_path)

    def _finish(self) -> None:
        self._slow_path.set_result(None)

    def _decide(self) -> tuple[list[Event], State]:
        """Decide on the observations in the inbox, and note the work that they lead to."""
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
                    self._notices.append(each)
                else:
                    self._computations.append(each)
        return events, state

    def _commit(self, events: list[Event], state: State) -> None:
        self.phase = "committing"
        if self._client.appends.is_batching:
            self._loop.call_soon(self._send_unless_cancelled, events, state)
        else:
            self._send(events, state)

    def _send(self, events: list[Event], state: State) -> None:
        append, after = seal(self.record, events, state, self._writer)
        self._sent = events
        if not self.held_lease.is_claimed:
            append = append._replace(expired_lease=self._expired_lease)
        sent = self._host.time()
        self.held_lease.waits_since = sent.steady
        self._client.appends.send(append, partial(self._answered, append, after, sent))

    def _send_unless_cancelled(self, events: list[Event], state: State) -> None:
        if not self._slow_path.done():
            try:
                self._send(events, state)
            except Exception as error:
                self._slow_path.set_exception(error)

    def _answered(
        self, append: Append, after: Record, sent: Time, reply: Reply | BaseException
    ) -> None:
        if self._slow_path.done():
            return
        if reply != "committed":
            self._take(partial(self._repair, append, after, sent))
        elif self._effects and (
            self._host.since(sent) > STALE_SECONDS * 1000 or not self._lookout.is_recent(sent)
        ):
            self._committed(after, sent)
            self._take(self._look_again)
        else:
            self._committed(after, sent)
            self._carry_on()

    def _committed(self, after: Record, sent: Time) -> None:
        if not self.held_lease.is_claimed:
            self._writer = self._writer._replace(fence=after.state.fence)
            self.held_lease.is_claimed = True
        for watcher in self._watchers:
            watcher(self.record.state, self._sent, after.state)
        self.record, self._looked = after, sent
        self.held_lease.revision, self.held_lease.renewed = after.revision, sent.steady
        self.held_lease.waits_since = None
        self._uncommitted.clear()

    async def _repair(self, append: Append, after: Record, sent: Time) -> None:
        """Send the same bytes until their fate is known. Nothing starts in the meantime."""
        if await self._client.commit(append) in STORED:
            self._committed(after, sent)
            if self._effects:  # A receipt says nothing of what has been committed since.
                await self._look_again()
            return
        self.held_lease.waits_since = None
        self._effects.clear()
        self._computations.clear()
        self._notices.clear()
        if not self.held_lease.is_claimed:
            raise Contended
        await self._catch_up()
        self._inbox.extendleft(reversed(self._uncommitted))

    async def _look_again(self) -> None:
        """Make sure that the run is still ours, with lease to spare, and see any cancel."""
        while True:
            self._looked = self._host.time()
            await self._presence.confirm()
            if await self._client.renew(self.held_lease.lease) != self.record.revision:
                await self._catch_up()
            if self._lookout.is_recent(self._looked):
                return

    async def _catch_up(self) -> None:
        """Fold the commits of others. Raises if one of them has taken the run over."""
        self._has_news = False
        news: list[Commit] = []
        _, record = await self._client.read(self.record, news)
        if record.state.owner != self.held_lease.lease.owner:
            raise LeaseLost(
                f"Run {record.key.id!r} was taken over after this process stopped renewing its "
                "lease. It starts nothing more here: use get() or resume(wait=True) to follow it."
            )
        for watcher in self._watchers:
            watcher(self.record.state, [*events_in(news)], record.state)
        self.record, self.held_lease.revision = record, record.revision
        self._flights.follow_limits()
        self._inbox.append(Wake(self._host.time()))

    def _start_work(self) -> None:
        """Start what the last commit allows. The lookout has the last word on each effect."""
        state, may_start = self.record.state, partial(self._lookout.may_start, self._looked)
        if state.halt:
            self._flights.halt()
        if effects := self._effects:
            self._effects = []
            if state.halt:
                self._inbox.extend(self._not_started(effects))
            elif self._must_drain:
                self._unstarted += effects
            else:
                for effect in effects:
                    self._flights.start(effect, may_start)
        while self._notices:
            self._child_waits.notify(self._notices.pop(0))
        while self._computations:
            computation = self._computations.pop()  # The latest for a node is the one that counts.
            is_open = state.status == "running" and state.nodes[computation.node].status == "open"
            if is_open and computation.node not in self._computing:
                self._computing.add(computation.node)
                self._flights.start(computation, may_start)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._timer_for = self._alarm
        if self._alarm:
            # The wall clock may jump, so a distant alarm is approached in steps.
            delay = min(60, (self._alarm - self._host.time().wall) / 1000)
            self._timer = self._loop.call_later(delay, self._wake)

    def _wake(self) -> None:
        self._timer_for = None
        self._deliver(Wake(self._host.time()))

    def _not_started(self, effects: Iterable[Attempt]) -> list[Finished]:
        now = self._host.time()
        return [
            Finished(at=now, job=work.job, attempt=work.attempt, result=NotStarted())
            for work in effects
        ]
