"""Starts the owners of this process, and clears up after each."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from attrs import evolve, frozen

from exagent.core import (
    Claim,
    Finished,
    Release,
    Report,
    Start,
    State,
)
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Runnable
from exagent.definitions.tool_protocols import Toolbox, ToolServer
from exagent.definitions.typed_values import Typed
from exagent.journal.record import Record
from exagent.journal.store import Key, Lease
from exagent.runtime.accounts.purse import Purse
from exagent.runtime.closing import Closable
from exagent.runtime.deps import make_deps
from exagent.runtime.execute.ctx_run import ChildWaits
from exagent.runtime.execute.env import ExecutionEnv, Tracing
from exagent.runtime.execute.relay import Broadcast
from exagent.runtime.execute.scopes import Scopes
from exagent.runtime.execute.stand_in import StandIn
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.host.machine import Host
from exagent.runtime.ownership.leases import Leases
from exagent.runtime.ownership.owner import Contended, Owner
from exagent.runtime.registry import DefinitionRegistry
from exagent.runtime.storage.client import StoreClient
from exagent.values.errors import (
    ExAgentError,
)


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


class Owners(Closable):
    """The base of the engine, with the runs that are driven here and their leases."""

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

    def root_of(self, key: Key, state: State) -> Runnable | None:
        """Today's definition of the run's root, if this runtime has one."""
        owner = self._owners.get(key)
        return (owner and owner.root) or self.registry.root(key, state.root.origin)

    def is_making_progress(self, key: Key) -> bool:
        """Whether the run is driven here, and has finished a call since its last owner died."""
        owner = self._owners.get(key)
        return owner is not None and owner.held_lease.is_claimed and not owner.record.state.crashes

    def drain(self, flag: asyncio.Event) -> None:
        """Drain the owners whose `DriveOptions.draining` is this flag."""
        for owner, options in list(self._options.items()):
            if options.draining is flag:
                owner.drain()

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
