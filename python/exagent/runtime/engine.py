"""The engine reads and creates runs, and decides when this process may own one."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import evolve

from exagent._native import canonical, digest
from exagent.core import (
    EMPTY,
    Cancel,
    Claim,
    GuestObservation,
    OwnersDied,
    Policy,
    Start,
    State,
)
from exagent.core.read.view import Journal
from exagent.core.types.observations import Limit
from exagent.definitions.catalog import Catalog
from exagent.journal.record import Record, Writer, seal
from exagent.journal.store import STORED, Head, Key, has_worker
from exagent.runtime.accounts.purse import accounts_drawn_on
from exagent.runtime.follower import Follower
from exagent.runtime.owners import DriveOptions, Owners
from exagent.runtime.ownership.guests import commit_as_guest, decide
from exagent.runtime.ownership.owner import Contended
from exagent.values.errors import (
    DefinitionChanged,
    Pruned,
    RunBusy,
    RunConflict,
)
from exagent.values.runs import FINAL, MOVING, Run, process_of

POLL_SECONDS = 0.05
FOLLOW_SECONDS = 0.5
"""How often a stream that follows another owner looks whether that one has died."""


class Engine(Owners):
    """What the runtimes of all namespaces share: the store, the owners and their leases."""

    _recent: Record | None = None
    """The record that a guest last committed to here."""

    async def load(self, key: Key, *, to_decide: bool = False) -> Record:
        """Read a run.

        One that is driven here, or was just decided on, is not read from its start.
        """
        self.check_open()
        warm = self._owners[key].record if key in self._owners else to_decide and self._recent
        with suppress(Pruned):  # The id may be another run's by now.
            if warm and warm.key == key:
                return (await self.client.read(warm))[1]
        return await self.client.read_whole(key)

    async def load_all(self, keys: Sequence[Key]) -> list[State]:
        return await self.client.ask(
            lambda: [self.client.read_now(Record(key))[1].state for key in keys], is_long=True
        )

    def view(self, namespace: str, state: State) -> Run[Any]:
        return self.registry.view(state, Journal(self.store, namespace))

    async def start(
        self,
        key: Key,
        start: Start,
        catalog: Catalog,
        options: DriveOptions,
        *,
        is_new: bool = False,
    ) -> State:
        """Create the run and drive it, or continue the one that has its id.

        `is_new` guesses that there is none, which saves looking.
        """
        is_new = is_new or await self.head(key) is None
        if is_new and (state := await self.create(key, start, catalog, options)):
            return state

        async def same_run(state: State) -> Catalog:
            check_same(state, start)
            return catalog

        record = await self.load(key)
        # If this process can claim the run, its definitions lower the limits then.
        policy = catalog.policy if record.state.status == "running" else {}
        record = await self.redeliver(record, start, policy)
        return await self.resume(key, same_run, options, record)

    async def redeliver(self, record: Record, start: Start, policy: Policy) -> Record:
        """Give the run that has the id of this start any limits that are lower."""
        check_same(record.state, start)
        await self.treasury.check(start.accounts, {})
        limit = Limit(self.host.time(), start.limits, None, start.deadline, policy, start.accounts)
        may_lower = start.limits or start.deadline or policy or start.accounts
        if not (may_lower and decide(record.state, [limit], {})[0]):
            return record
        await self.commit_as_guest(record, [limit])
        return (await self.client.read(record))[1]

    async def create(
        self, key: Key, start: Start, catalog: Catalog, options: DriveOptions
    ) -> State | None:
        """Create the run and drive it until it stops. Returns None if its id is in use."""
        self.check_open()
        with suppress(Contended):
            return await self._own(Record(key), start, catalog, options)
        return None

    async def head(self, key: Key) -> Head | None:
        self.check_open()
        return await self.client.head(key)

    async def submit(self, key: Key, start: Start, policy: Policy, *then: Cancel) -> Record | None:
        """Create the run with no owner. Returns None if its id is in use."""
        self.check_open()
        await self.treasury.check(start.accounts, policy)
        start = evolve(start, trace=self._tracing.current() if self._tracing else None)
        events, state = decide(EMPTY, [start, *then], policy)
        append, record = seal(
            Record(key), events, state, Writer(int.from_bytes(self.host.random(8)))
        )
        return record if await self.client.commit(append) in STORED else None

    async def resume(
        self,
        key: Key,
        catalog_for: Callable[[State], Awaitable[Catalog]],
        options: DriveOptions,
        known: Record | None = None,
    ) -> State:
        """Claim a stored run, and drive it until it stops. `known` is as much as has been read."""
        record = known or Record(key)
        if options.wait and (writes := [t for t, run in self._stragglers.items() if run == key]):
            # An earlier caller here has given up. Its write will soon say by itself what it did.
            await asyncio.wait(writes, timeout=self.lease_ms / 1000)
        if options.emitter is None:
            return await self._resume(record, catalog_for, options, None)
        with Follower(self.client, self.host, key, options.emitter) as follower:
            return await self._resume(record, catalog_for, options, follower)

    async def _resume(
        self,
        record: Record,
        catalog_for: Callable[[State], Awaitable[Catalog]],
        options: DriveOptions,
        follower: Follower | None,
    ) -> State:
        while True:
            self.check_open()
            await self._late_outcomes.deliver(record.key)
            head, record = await self.client.read(record)
            state, catalog = record.state, await catalog_for(record.state)
            has_followed = follower is not None and follower.has_joined
            if state.status in FINAL or (has_followed and state.status not in MOVING):
                if follower:
                    await follower.catch_up(record)
                if state.status in FINAL:  # Its last owner may have died as it stopped.
                    await self.treasury.settle(state, sorted(accounts_drawn_on(state)))
                return state
            try:
                if follower and options.wait and not catalog.root and state.status in MOVING:
                    await self._leave_to_others(head, has_followed)
                return await self._claim(head, record, catalog, options, follower)
            except Contended:
                pass
            except DefinitionChanged:
                # A turn that ends while its history is looked up has no history any more.
                if (latest := await self.client.head(record.key)) and latest.tip == record.tip:
                    raise
            except RunBusy:
                if not options.wait:
                    raise
                # The caller has not seen what will stop the present owner, so it is not retried.
                options = evolve(options, retry=False)
                await (follower.follow(FOLLOW_SECONDS) if follower else asyncio.sleep(POLL_SECONDS))

    async def _leave_to_others(self, head: Head, has_followed: bool) -> None:
        """A reader who lacks the run's code waits for it, if somebody else has that code."""
        if has_followed or await self.client.ask(partial(has_worker, self.store, head)):
            raise RunBusy(f"Run {head.key.id!r} is left to a worker.")

    async def commit_as_guest(
        self, record: Record, observations: Sequence[GuestObservation]
    ) -> State:
        """Commit for an operator. If that halts a run whose owner is gone, close the run too."""
        record = self._recent = await commit_as_guest(self.client, self.host, record, observations)
        if record.state.status != "running":
            return record.state
        if held_lease := self._leases.held_leases.get(record.state.owner):
            held_lease.notify()
        while record.state.halt and record.state.status == "running":
            head, record = await self.client.read(record)
            try:  # If the owner is gone, nobody else would close it.
                return await self._claim(head, record, Catalog(None), DriveOptions(retry=False))
            except Contended:
                pass
            except RunBusy:
                break
        return record.state

    async def record_dead_owners(self, record: Record) -> Record:
        """Record which of the attempts in doubt have ended with their processes."""
        dead = await self._dead_owners(record.state)
        return await commit_as_guest(
            self.client, self.host, record, [OwnersDied(self.host.time(), dead)]
        )

    async def _claim(
        self,
        head: Head,
        record: Record,
        catalog: Catalog,
        options: DriveOptions,
        follower: Follower | None = None,
    ) -> State:
        state, expired_lease = record.state, None
        dead = await self._dead_owners(state)
        if state.status == "running" and state.owner not in dead:
            left = head.lease_until - await self.client.ask(self.store.now)
            if left > 0 or state.owner in self._leases.held_leases:
                raise RunBusy(
                    f"Run {state.id!r} has a live owner. Pass wait=True to wait until it stops."
                )
            expired_lease = head.lease_until
        if follower:
            await follower.catch_up(record)
        # The time is read after looking for dead owners, since it is stored as when they ended.
        claim = Claim(
            at=self.host.time(),
            owner="",
            retry=options.retry,
            lease_end=head.lease_until,
            dead=dead,
        )
        return await self._own(record, claim, catalog, options, expired_lease)

    async def _dead_owners(self, state: State) -> frozenset[str]:
        doubts = (doubt for job in state.jobs.values() for doubt in job.doubts)
        owners = {doubt.owner for doubt in doubts if doubt.ended_at is None}
        if state.status == "running":
            owners.add(state.owner)
        if not owners:
            return frozenset()
        return await self.client.ask(
            lambda: frozenset(each for each in owners if self.store.is_dead(process_of(each)))
        )


def check_same(state: State, start: Start) -> None:
    root = state.root
    for what, stored, given in (
        (start.kind, [root.kind, root.name], [start.kind, start.name]),
        ("input", root.input, start.input),
        ("context", state.context, start.context),
        ("first state", state.first_user_state, start.state or {}),
        ("history", state.imported_digest, digest(start.history) if start.history else ""),
    ):
        if canonical(stored) != canonical(given):
            raise RunConflict(
                f"Run {state.id!r} already exists with another {what}. It is {state.status}."
            )
