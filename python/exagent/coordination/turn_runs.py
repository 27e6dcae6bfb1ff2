"""Takes one turn of a conversation or a session: create its run, drive it, and take its result.

The record has no owner, so any process may take the next step. Each is safe to race for, and to
crash after.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

from attrs import evolve

from exagent.coordination.options import SharedOptions, funds_of
from exagent.core import Cancel, Definition, Extend, NodePolicy, Start, State
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.core.multi_run.shared_budget import Funded, parked
from exagent.core.rules.repeats import unknown_writes
from exagent.core.types.job import Write
from exagent.core.types.observations import Limit, Seal
from exagent.definitions.catalog import Catalog
from exagent.definitions.typed_values import Typed
from exagent.journal.record import Record
from exagent.journal.store import Key
from exagent.runtime.engine import Engine
from exagent.runtime.owners import DriveOptions
from exagent.runtime.storage.record_handle import RecordHandle
from exagent.values.errors import InvalidInput, NotFound, RunConflict
from exagent.values.messages import Message
from exagent.values.text import name

P = TypeVar("P", ConversationState, SessionState)

TakeResult: TypeAlias = Callable[[State], Awaitable[object]]
"""Commits that a final run's result has been taken, unless somebody else has done so."""


class TurnRecord(RecordHandle[P]):
    """A record that has one open run at a time."""

    keeps_failed_turns = False
    """Whether a run that has failed stays the open one, so that it can be retried."""

    def __init__(self, engine: Engine, key: Key) -> None:
        super().__init__(engine.client, engine.host, key)
        self.engine = engine
        self.driving = asyncio.Lock()
        """Held while a turn is driven here, so that others here need not poll for its end."""

    def _check_open(self) -> None:
        self.engine.check_open()

    def run_key(self, run: str | None) -> Key:
        return Key(self.key.namespace, run or "")

    def start_of(self, state: P, definition: Definition, input: Typed) -> Start:
        """The observation that creates the open run, with its share of the budget."""
        kind, root_name = definition
        return Start(
            at=self.engine.host.time(),
            owner=None,
            id=state.run or "",
            lifetime=self.engine.host.new_lifetime(),
            kind=kind,
            name=root_name,
            input=input.json,
            input_types=input.types or {},
            context=state.context,
            context_types=state.context_types,
            limits=state.budget.next_limits,
            parent=state.id,
            accounts=tuple(state.tags.accounts),
            labels=state.tags.labels,
        )

    async def drive_turn(
        self,
        state: P,
        *,
        make_start: Callable[[], Awaitable[Start]],
        catalog: Catalog,
        options: DriveOptions,
        take_result: TakeResult,
        is_new: bool = False,
    ) -> State:
        """Create the open run unless it exists, drive it until it stops, and conclude it.

        `is_new` guesses that it does not exist, which saves looking.
        """

        async def catalog_for(run: State) -> Catalog:
            if run.parent != state.id:
                raise RunConflict(f"Run {run.id!r} already exists, and is no turn of {state.id!r}.")
            return catalog

        key, run = self.run_key(state.run), None
        if is_new or await self.engine.head(key) is None:
            run = await self.engine.create(key, await make_start(), catalog, options)
        run = run or await self.engine.resume(key, catalog_for, options)
        return await self.conclude_turn(run, take_result)

    async def conclude_turn(self, run: State, take_result: TakeResult) -> State:
        """Take the result of a run that is over, or tell the record's followers that it waits."""
        if run.may_retry and not self.keeps_failed_turns:
            # The run's own journal decides between this and a retry.
            record = await self.engine.load(self.run_key(run.id))
            run = await self.engine.commit_as_guest(record, [Seal(self.engine.host.time())])
        if run.is_over:
            await take_result(run)
        elif run.status not in ("ready", "running"):
            event = parked(run)
            await self.change(
                lambda now: [event] if now.run == run.id and now.parked != event else []
            )
        return run

    async def cancel_turn(
        self, start: Start, *, by: str, reason: str, past: Sequence[Message] = ()
    ) -> State:
        """Cancel the open run, and wait until it is final.

        If it does not exist yet it is created as cancelled, so that nobody else can create it.
        """

        async def no_code(_: State) -> Catalog:
            return Catalog(None)

        engine, key = self.engine, self.run_key(start.id)
        cancel = Cancel(engine.host.time(), by=by, reason=reason)
        bare_policy = {(start.kind, start.name): NodePolicy(past=past)}
        if created := await engine.submit(
            key, evolve(start, limits={}, accounts=()), bare_policy, cancel
        ):
            return created.state
        await engine.commit_as_guest(await engine.load(key), [cancel])
        return await engine.resume(key, no_code, DriveOptions(wait=True, retry=False))

    async def writes_of(
        self, runs: Iterable[str], find: Callable[[State], list[Write]] = unknown_writes
    ) -> dict[str, list[Write]]:
        """The calls of each of these runs that are unknown now, or that `find` gives."""
        found: dict[str, list[Write]] = {id: [] for id in runs}
        for id in found:
            with suppress(NotFound):  # It has been pruned.
                found[id] = find((await self.engine.load(self.run_key(id))).state)
        return found

    async def open_run(self, state: P) -> Record | None:
        """The record of the open run, if that has been created."""
        with suppress(NotFound):
            if state.run:
                return await self.engine.load(self.run_key(state.run))
        return None

    async def extend(self, options: SharedOptions, by: str) -> None:
        """Raise or add limits, and then the open run's. After a crash between, call it again."""
        totals, before = funds_of(options, name("by", by)), await self.open_run(self.state)
        funds = self.state.budget.funds
        state = await self.change(lambda now: now.budget.extended(totals, before and before.state))
        if (record := await self.open_run(state)) and not record.state.is_over:
            is_again = state.budget.funds == funds
            if limits := state.budget.extension_for(record.state, totals, is_again):
                extend = Extend(self.engine.host.time(), limits, by=by)
                await self.engine.commit_as_guest(record, [extend])
            await self.narrow_open_run(state, totals)

    async def limit(self, options: SharedOptions, by: str) -> None:
        """Lower or add limits, and then the open run's. After a crash between, call it again."""
        given = funds_of(options, name("by", by))
        if not (given.limits or given.turn_limits):
            raise InvalidInput("Give at least one limit.")
        state = await self.change(lambda now: now.budget.limited(given, holder=repr(self.key.id)))
        await self.narrow_open_run(state, given)

    async def narrow_open_run(self, state: P, given: Funded) -> None:
        """Hold the open run to what is left, and to the limits for a turn that were just given."""
        record = await self.open_run(state)
        if record is None or record.state.is_over:
            return
        now, by, turn = self.engine.host.time(), given.by, state.budget.funds.turn_limits
        named = {name: turn[name] for name in given.turn_limits.keys() & turn.keys()}
        lower = state.budget.lowering_for(record.state, named if by else {})
        # What a handle gives is a caller's limit, so it does not undo an extension of this run.
        limits = [Limit(now, lower, by=by or self.kind.name)] if lower else []
        limits += [] if by else [Limit(now, named, by=None, accounts=tuple(state.tags.accounts))]
        await self.engine.commit_as_guest(record, limits)
