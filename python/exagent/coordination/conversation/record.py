"""Answers a conversation's messages, a turn at a time. Any number of processes may try at once."""

import asyncio
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from exagent.coordination import turn_runs
from exagent.coordination.conversation.history import HistoryCache, recollect
from exagent.coordination.record_handle import RecordHandle
from exagent.core import State
from exagent.core.multi_run.conversation import ConversationState, consume, open_turn
from exagent.core.multi_run.history import messages_of, recalls
from exagent.core.multi_run.shared_budget import consumed
from exagent.core.types.observations import Start, Steer
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.journal.kinds import CONVERSATION
from exagent.journal.store import Key
from exagent.runtime.engine import DriveOptions, Engine
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.values.messages import Message
from exagent.values.runs import FINAL


class ConversationRecord(RecordHandle[ConversationState]):
    kind = CONVERSATION

    def __init__(self, engine: Engine, key: Key) -> None:
        super().__init__(engine, key)
        self.emitters: dict[str, StreamEmitter] = {}
        """By message, so that its stream hears its turn whoever here comes to drive that."""
        self._memory: HistoryCache | None = None
        self._recalling = asyncio.Lock()

    def run_key(self, run: str | None) -> Key:
        return Key(self.key.namespace, run or "")

    async def answer(
        self,
        agent: Agent[Any],
        caller: DriveOptions,
        *,
        until: str | None = None,
        is_new: bool = False,
    ) -> State | None:
        """Drive turns until that message is answered, none is left, or one has to wait.

        Gives the last run. `is_new` says that the open turn's run was probably never created.
        """
        run = None
        while not (caller.draining and caller.draining.is_set()):
            async with self.driving:
                state = self.state
                if until and (answered := state.run_of(until)) not in (None, state.run):
                    return (await self.engine.load(self.run_key(answered))).state
                if state.run is None:
                    state, is_new = await self.change(open_turn), True
                    if until and state.run_of(until) not in (None, state.run):
                        continue
                    if state.run is None:
                        break
                run = await self._drive(agent, state, caller, is_new)
                await self.conclude(run)
            if run.status not in FINAL or (until and self.state.run_of(until) == run.id):
                break
            is_new = False
        return run

    async def conclude(self, run: State) -> None:
        """Take a final run's result, unless somebody else has."""
        if run.status not in FINAL:
            await turn_runs.park(self, run)
            return
        event = consumed(run, len(messages := messages_of(run)))
        turns = (await self.change(lambda now: consume(now, event))).turns
        memory = self._memory
        is_next = memory and turns and (memory.end, turns[-1].run) == (len(turns) - 1, run.id)
        if memory and is_next and not self._recalling.locked() and memory.continues(turns):
            memory.add(run, messages)

    async def abort(self, state: ConversationState, by: str, reason: str) -> State | None:
        """Of the turn that is open in this state, and no later one."""
        if state.run is None:
            return None
        engine, key = self.engine, self.run_key(state.run)
        past: Sequence[Message] = ()
        start = self._bare_start(state)
        if not state.resets and await engine.journal.head(key) is None:
            start, memory = await self._start(state, summarises=False)
            past = memory.messages
        run = await turn_runs.stop(engine, key, start, by, reason, past)
        await self.conclude(run)
        return run

    async def deliver(self, agent: Agent[Any], state: ConversationState) -> None:
        """Hand the steering messages to the open run, made if need be. Twice is harmless."""
        engine, key = self.engine, self.run_key(state.run)
        steers = [Steer(engine.host.time(), m.id, m.content) for m in state.queue if m.steers]
        if steers and state.run:
            if await engine.journal.head(key) is None:
                start, catalog = await self._prepare(agent, state)
                await engine.submit(key, start, catalog.policy)
            await engine.visit(await engine.load(key), steers)

    async def history(self, state: ConversationState) -> Sequence[Message]:
        return (await self._recollect(state, summarises=None)).as_said()

    async def catalog(self, agent: Agent[Any], state: ConversationState) -> Catalog:
        memory, catalog = (
            await self._recollect(state, summarises=bool(agent.summarisers)),
            Catalog(agent),
        )
        catalog.recall(agent.definition, memory.messages, memory.call_ids)
        return catalog

    async def _drive(
        self, agent: Agent[Any], state: ConversationState, caller: DriveOptions, is_new: bool
    ) -> State:
        await self.deliver(agent, state)
        start, catalog = await self._prepare(agent, state)
        if state.asked and state.asked.id in self.emitters:
            caller = evolve(caller, emitter=self.emitters[state.asked.id])
        return await self.engine.start(
            self.run_key(state.run), start, catalog, caller, is_new=is_new
        )

    async def _prepare(self, agent: Agent[Any], state: ConversationState) -> tuple[Start, Catalog]:
        start, _ = await self._start(state, summarises=bool(agent.summarisers))
        return start, await self.catalog(agent, state)

    async def _start(
        self, state: ConversationState, *, summarises: bool
    ) -> tuple[Start, HistoryCache]:
        memory = await self._recollect(state, summarises=summarises)
        events = recalls(memory.last, memory.messages) if memory.last else ()
        return evolve(self._bare_start(state), recalls=events), memory

    def _bare_start(self, state: ConversationState) -> Start:
        content = state.asked and state.asked.content
        return turn_runs.start_of(self.engine, state, ("agent", state.agent), content)

    async def _recollect(
        self, state: ConversationState, *, summarises: bool | None
    ) -> HistoryCache:
        async with self._recalling:
            self._memory = await recollect(
                self.engine, self.key.namespace, state, self._memory, summarises=summarises
            )
            return self._memory
