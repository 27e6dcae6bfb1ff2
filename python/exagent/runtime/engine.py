"""The engine decides who may own a run, and starts and ends this process's owners."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from attrs import evolve, frozen

from exagent._native import canonical, digest
from exagent.core import (
    EMPTY,
    Cancel,
    Claim,
    Finished,
    GuestObservation,
    OwnersDied,
    Policy,
    Release,
    Report,
    Start,
    State,
)
from exagent.core.read.view import Journal
from exagent.core.types.observations import Limit
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Runnable
from exagent.definitions.tool_protocols import Toolbox, ToolServer
from exagent.definitions.typed_values import Typed
from exagent.journal.record import Record, Writer, seal
from exagent.journal.store import STORED, Head, Key, Lease, has_worker
from exagent.runtime.accounts.purse import Purse, accounts_drawn_on
from exagent.runtime.closing import Closable
from exagent.runtime.deps import make_deps
from exagent.runtime.execute.ctx_run import ChildWaits
from exagent.runtime.execute.env import ExecutionEnv, Tracing
from exagent.runtime.execute.relay import Broadcast
from exagent.runtime.execute.scopes import Scopes
from exagent.runtime.execute.stand_in import StandIn
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.host.machine import Host
from exagent.runtime.ownership.follower import Follower
from exagent.runtime.ownership.guests import commit_as_guest, decide
from exagent.runtime.ownership.leases import Leases
from exagent.runtime.ownership.owner import Contended, Owner
from exagent.runtime.registry import DefinitionRegistry
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import (
    DefinitionChanged,
    ExAgentError,
    Pruned,
    RunBusy,
    RunConflict,
)
from exagent.values.runs import FINAL, MOVING, Run, process_of

POLL_SECONDS = 0.05
FOLLOW_SECONDS = 0.5
"""How often a stream that follows another owner looks whether that one has died."""


@frozen
class DriveOptions:
    """How whoever asked for a run wants it to be driven."""

    wait: bool = False
    """Whether to wait for a live owner, instead of raising `RunBusy`."""
    emitter: StreamEmitter | None = None
    retry: bool = True
    """Whether a person asks for another try at what had stopped the run, such as a crash loop."""
    draining: asyncio.Event | None = None
    """Once this is set, the run is left `ready` as soon as nothing is in flight."""
    deps: object = None
    """What stands in place of the runtime's own `deps`."""
    stand_in: StandIn | None = None
    streams: bool = False
    """Whether to stream every response, for readers who may come while it arrives."""

    @property
    def is_draining(self) -> bool:
        return self.draining is not None and self.draining.is_set()


class Listener(Protocol):
    """Hears of the runs that this process drives, so as to tell `on_attention` of them."""

    def watch(self, namespaces: Iterable[str] | None) -> None: ...

    async def collect(self, key: Key) -> None: ...


class Engine(Closable):
    """What the runtimes of all namespaces share: the store, the owners and their leases."""

    def __init__(
        self,
        client: StoreClient,
        host: Host,
        registry: DefinitionRegistry,
        lease_ms: int,
        deps: object,
        tracing: Tracing | None,
    ) -> None:
        super().__init__(client, host, lease_ms)
        self.registry, self._deps, self._tracing = registry, deps, tracing
        self.listener: Listener | None = None
        self._leases = Leases(client.store, host, lease_ms, self.presence)
        self._owners: dict[Key, Owner] = {}
        self._options: dict[Owner, DriveOptions] = {}
        self._recent: Record | None = None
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

    def root_of(self, key: Key, state: State) -> Runnable | None:
        """Today's definition of the run's root, if this runtime has one."""
        owner = self._owners.get(key)
        return (owner and owner.root) or self.registry.root(key, state.root.origin)

    def is_making_progress(self, key: Key) -> bool:
        """Whether the run is driven here, and has finished a call since its last owner died."""
        owner = self._owners.get(key)
        return owner is not None and owner.held_lease.is_claimed and not owner.record.state.crashes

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

    def drain(self, flag: asyncio.Event) -> None:
        """Drain the owners whose `DriveOptions.draining` is this flag."""
        for owner, options in list(self._options.items()):
            if options.draining is flag:
                owner.drain()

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

    async def _own(
        self,
        record: Record,
        opening: Start | Claim,
        catalog: Catalog,
        options: DriveOptions,
        expired_lease: int | None = None,
    ) -> State:
        """Become the owner of the run, and drive it until it stops."""
        run = opening if isinstance(opening, Start) else record.state
        given = self._deps if options.deps is None else options.deps
        own = partial(self._own_with, record, opening, catalog, options, expired_lease)
        if given is None or not catalog.policy:
            return await own(None)
        deps, leave = await make_deps(given, Typed(run.context, run.context_types))
        try:
            return await own(deps)
        finally:
            if leave:
                await self.leave_after_writes(record.key, leave)

    async def _own_with(
        self,
        record: Record,
        opening: Start | Claim,
        catalog: Catalog,
        options: DriveOptions,
        expired_lease: int | None,
        deps: object,
    ) -> State:
        run = opening if isinstance(opening, Start) else record.state
        if not record.state.halt:
            await self.discover(catalog)
            await self.treasury.check(run.accounts, catalog.policy)
        self.check_open()
        process = await self.presence.confirm()
        self.check_open()
        name, key = f"{process}/{self.host.random(6).hex()}", record.key
        opening = evolve(opening, at=self.host.time(), owner=name)
        trace = self._tracing.begin(key, catalog, run.trace) if self._tracing else None
        if trace and isinstance(opening, Start):
            opening = evolve(opening, trace=trace.parent)
        child_waits = ChildWaits(Scopes(catalog, self._toolbox), self.lease_ms, options.stand_in)
        purse = Purse(self.treasury, key.namespace, name)
        broadcast = Broadcast(
            self.relay, key, is_always_on=options.streams, has_stream=options.emitter is not None
        )
        env = ExecutionEnv(
            host=self.host,
            catalog=catalog,
            namespace=key.namespace,
            run_id=key.id,
            context=Typed(run.context, run.context_types),
            deps=deps,
            child_waits=child_waits,
            draw=purse.draw,
            broadcast=broadcast,
            emitter=options.emitter,
            trace=trace,
        )
        lease = Lease(key=key, lifetime=run.lifetime, owner=name, lease_ms=self.lease_ms)
        report = partial(self._report, key, name)
        owner = Owner(self.client, env, record, lease, self.presence, report, purse)
        if self.listener:
            self.listener.watch([key.namespace])
        # The owner has a task of its own, so that closing the runtime cancels none of the user's.
        driver = self.spawn(self._drive(owner, purse, broadcast, opening, options, expired_lease))
        if trace:
            driver.add_done_callback(lambda _: trace.end(owner.record.state, _error_of(driver)))
        try:
            await driver
        except asyncio.CancelledError:
            if delivery := self._late_outcomes.tasks.get(key):
                await asyncio.wait([delivery], timeout=5)
            if (task := asyncio.current_task()) and not task.cancelling():
                raise ExAgentError(
                    f"The runtime was closed. Resume run {key.id!r} later."
                ) from None
            raise
        if purse.giving_back:
            await asyncio.wait([purse.giving_back])
        if self.listener and (owner.record.state.status != "succeeded"):
            await self.listener.collect(key)
        if owner.record.state.status == "running":  # It was drained.
            await self._late_outcomes.deliver(key)
            return (await self.client.read(owner.record))[1].state
        return owner.record.state

    async def _drive(
        self,
        owner: Owner,
        purse: Purse,
        broadcast: Broadcast,
        opening: Start | Claim,
        options: DriveOptions,
        expired_lease: int | None,
    ) -> None:
        name, self._options[owner] = owner.held_lease.lease.owner, options
        self._leases.add(owner.held_lease)
        self._owners.setdefault(owner.record.key, owner)
        # Even a claim that was never acknowledged may have landed.
        may_own, accepted = True, False
        try:
            if options.is_draining:
                owner.drain()
            await owner.drive(opening, expired_lease)
            may_own, accepted = owner.record.state.status == "running", True
        except Contended:
            may_own = False
            raise
        finally:
            self._leases.remove(name)
            broadcast.close(owner.record.state)
            del self._options[owner]
            if self._owners.get(owner.record.key) is owner:
                del self._owners[owner.record.key]
            if owner.held_lease.is_claimed or accepted:
                is_over = owner.record.state.is_over
                self.registry.remember_definition(owner.record.key, None if is_over else owner.root)
            for task in owner.leave():
                self._stragglers[task] = owner.record.key
                task.add_done_callback(self._forget_straggler)
            if may_own:
                self._late_outcomes.send(owner.record.key, Release(self.host.time(), name))
            if purse.accounts:
                giving_back = self._give_back(owner.record, sorted(purse.accounts))
                purse.giving_back = self.treasury.in_the_background(giving_back)

    async def _give_back(self, record: Record, accounts: list[str]) -> None:
        """Settle a former owner's grants, once the run's journal shows that it has left."""
        with suppress(ExAgentError):  # Whoever next finds an account short does so instead.
            if record.state.status == "running":
                await self._late_outcomes.deliver(record.key)
                _, record = await self.client.read(record)
            await self.treasury.settle(record.state, accounts)

    def _forget_straggler(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            del self._stragglers[task]

    def _report(self, key: Key, owner: str, finished: Finished) -> None:
        self._late_outcomes.send(key, Report(self.host.time(), owner, finished))

    def _toolbox(self, server: ToolServer) -> Toolbox:
        if server not in self._toolboxes:
            self._toolboxes[server] = server.open()
        return self._toolboxes[server]

    async def discover(self, catalog: Catalog) -> None:
        await catalog.discover(catalog.policy, self._toolbox)


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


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
