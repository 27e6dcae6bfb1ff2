"""Creates, drives and concludes the runs of a conversation's background calls.

`core/multi_run/errands.py` has the steps. Each is safe to race for, and to crash after.
"""

import asyncio
import logging
from contextlib import aclosing, suppress
from typing import Any

from attrs import evolve

from exagent.coordination.turn_runs import TurnRecord
from exagent.core import Cancel, Deliver, Limit, Limits, NodePolicy, Seal, Start, State
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.conversation_rules import allot
from exagent.core.multi_run.errands import Detached, Launched, reported
from exagent.core.rules.limits import lowered_limits, lowest
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.typed_values import Typed
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.owners import DriveOptions
from exagent.values.errors import ExAgentError, NotFound, Pruned, RunBusy
from exagent.values.runs import FINAL
from exagent.values.stream import ToolStarted

logger = logging.getLogger("exagent")


class Errands:
    """The background calls of one conversation."""

    def __init__(self, record: TurnRecord[ConversationState]) -> None:
        self._record, self._engine = record, record.engine
        self._tasks: dict[str, asyncio.Task[None]] = {}
        """Those that this process drives for a caller who has not waited."""

    async def attend(self, agent: object, options: DriveOptions, *, waits: bool = False) -> None:
        """Create the runs that are missing, and move on those that can move.

        Unless it `waits` until they stop, it returns once each has begun its call. A worker only
        creates them, since it takes each as it does any other run.
        """
        if not (self._record.state.errands and isinstance(agent, Agent)):
            return
        while True:
            await self._launch(agent)
            ids = [*self._record.state.errands] if options.draining is None else []
            await asyncio.gather(*(self._move(agent, id, options, waits) for id in ids))
            if not self._record.state.unlaunched:  # The end of one may have let another begin.
                return

    async def take_outcome(self, run: State) -> State:
        """Give the conversation the outcome of a run that has ended, and then note that in the run.

        One that has failed is sealed first, since a retry would make the outcome untrue.
        """
        engine, key = self._engine, self._record.run_key(run.id)
        if run.may_retry:
            run = await engine.commit_as_guest(await engine.load(key), [Seal(engine.host.time())])
        if not run.is_over:
            return run

        def report(now: ConversationState) -> list[object]:
            errand = now.errands.get(run.id)
            return [reported(run, errand.detached)] if errand else []

        with suppress(Pruned):
            await self._record.change(report)
        return await engine.commit_as_guest(await engine.load(key), [Deliver(engine.host.time())])

    async def cancel(self, state: ConversationState, by: str, reason: str) -> None:
        """Cancel those that are open in this state, and wait for what they have in flight."""

        async def cancel(errand: Detached) -> None:
            with suppress(Pruned):
                start = self._start(state, errand)
                await self.take_outcome(await self._record.cancel_turn(start, by=by, reason=reason))

        await asyncio.gather(*(cancel(each.detached) for each in state.errands.values()))

    async def allot(self, run: str, totals: Limits) -> None:
        await self._record.change(lambda now: allot(now, run, totals))

    async def narrow(self, state: ConversationState, by: str) -> None:
        """Hold each run to its share, after the conversation's limits have changed."""
        for id, share in state.budget.held.items():
            with suppress(NotFound):  # It will be created with that share.
                record = await self._engine.load(self._record.run_key(id))
                lower = lowered_limits(record.state.root.limits, share)
                if lower and not record.state.is_over:
                    limit = Limit(self._engine.host.time(), lower, by=by)
                    await self._engine.commit_as_guest(record, [limit])

    async def _launch(self, agent: Agent[Any]) -> None:
        engine, state = self._engine, self._record.state
        for errand in state.unlaunched:
            start, key = self._start(state, errand), self._record.run_key(errand.run)
            policy = Catalog(agent).policy
            if errand.is_cancelled or ("agent", errand.agent) not in policy:
                why = "Its turn was stopped." if errand.is_cancelled else "Its agent is gone."
                cancel = Cancel(engine.host.time(), by="its conversation", reason=why)
                bare = evolve(start, limits={}, accounts=())
                await engine.submit(key, bare, {agent.definition: NodePolicy()}, cancel)
            else:
                await engine.submit(key, start, policy)
            engine.registry.remember_definition(key, agent)
        if launched := {each.run for each in state.unlaunched}:
            await self._record.change(
                lambda now: [Launched(it.run) for it in now.unlaunched if it.run in launched]
            )

    def _start(self, state: ConversationState, errand: Detached) -> Start:
        """The run is one of the conversation's own agent, so that all its safeguards apply."""
        task = Typed(f"(A background call of {errand.assignment.call.name}.)", None)
        most = lowest(state.budget.next_limits | errand.limits, state.budget.funds.turn_limits)
        return evolve(
            self._record.start_of(state, ("agent", state.agent), task),
            id=errand.run,
            limits=most | state.budget.held[errand.run],
            state=state.user_state,
            holder=errand.agent,
            then=(errand.assignment,),
        )

    async def _move(self, agent: Agent[Any], id: str, options: DriveOptions, waits: bool) -> None:
        if await self._can_move(id) and id not in self._tasks:
            emitter = StreamEmitter()
            how = DriveOptions(wait=waits, emitter=emitter, retry=False, deps=options.deps)
            self._tasks[id] = task = self._engine.spawn(self._drive(agent, id, how))
            task.add_done_callback(lambda _: emitter.feed.end())
            async with aclosing(aiter(emitter.feed)) as events:
                async for event in events:
                    if isinstance(event, ToolStarted):
                        break
        if waits and id in self._tasks:
            await asyncio.wait([self._tasks[id]])

    async def _can_move(self, id: str) -> bool:
        if (head := await self._engine.head(self._record.run_key(id))) is None:
            return False
        alarm, now = head.listing.alarm, self._engine.host.time().wall
        return head.listing.status in ("ready", "running", *FINAL) or (alarm or now + 1) <= now

    async def _drive(self, agent: Agent[Any], id: str, how: DriveOptions) -> None:
        async def catalog(_: State) -> Catalog:
            return Catalog(agent)

        self._engine.unattended.add(key := self._record.run_key(id))
        try:
            run = await self._engine.resume(key, catalog, how)
            if run.status in FINAL:
                await self.take_outcome(run)
        except RunBusy:
            pass
        except Exception as error:  # It stays due, and the conversation need not wait for it.
            trace = None if isinstance(error, ExAgentError) else error
            logger.error("The background call %r is left for now: %s", id, error, exc_info=trace)
        finally:
            self._engine.unattended.discard(key)
            self._tasks.pop(id, None)
