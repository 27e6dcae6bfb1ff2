"""Answers a conversation's messages, a turn at a time. Any number of processes may try at once."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from attrs import evolve

from exagent.coordination.conversation.errands import Errands
from exagent.coordination.conversation.history import HistoryCache, load_history
from exagent.coordination.turn_runs import TurnRecord
from exagent.core import ROOT, Start, State, Steer
from exagent.core.multi_run.conversation import ConversationEvent, ConversationState
from exagent.core.multi_run.conversation_rules import consume, open_turn
from exagent.core.multi_run.history import messages_of, recalls
from exagent.core.multi_run.shared_budget import consumed, run_id
from exagent.core.rules.repeats import unknown_writes
from exagent.core.types.events import Notified, Referred
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import Catalog
from exagent.definitions.typed_values import Typed
from exagent.journal.kinds import CONVERSATION
from exagent.journal.store import Key
from exagent.runtime.engine import Engine
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.follower import Follower
from exagent.runtime.owners import DriveOptions
from exagent.values.messages import Message
from exagent.values.runs import FINAL


class ConversationRecord(TurnRecord[ConversationState]):
    """This process's copy of one conversation, with its history."""

    kind = CONVERSATION

    def __init__(self, engine: Engine, key: Key) -> None:
        super().__init__(engine, key)
        self.errands = Errands(self)
        self._cache: HistoryCache | None = None
        self._loading = asyncio.Lock()

    async def answer(
        self,
        agent: Agent[Any],
        options: DriveOptions,
        *,
        until: str | None = None,
        is_new: bool = False,
        once: bool = False,
    ) -> State | None:
        """Drive turns until the message `until` is answered, none is left, or one has to wait.

        Returns the last run. `is_new` guesses that the open turn has no run yet. `once`
        stops after one turn.
        """
        run, first = None, self.state.count
        told = first - bool(self.state.run)
        while not options.is_draining:
            if self.state.errands and not is_new:
                await self.errands.attend(agent, options)
            # A stream does not queue behind whoever drives the turn here, but follows it.
            async with nullcontext() if options.emitter else self.driving:
                state = self.state
                if until and (answered := state.run_of(until)) not in (None, state.run):
                    return await self._answered(self.run_key(answered), options.emitter)
                if state.run is None:
                    now = self.engine.host.time().wall
                    state, is_new = await self.change(partial(open_turn, now=now)), True
                    if until and state.run_of(until) not in (None, state.run):
                        continue
                    if state.run is None and state.unlaunched:
                        is_new = False
                        continue
                if options.emitter and until is None:
                    numbers, told = range(told + 1, state.count + 1), state.count
                    run = await self._tell_of_turns(state, numbers, first, options.emitter) or run
                if state.run is None:
                    break
                is_told = until is None or state.run_of(until) == state.run
                how = options if is_told else evolve(options, emitter=None)
                run = await self._drive(agent, state, how, is_new)
            if once or run.status not in FINAL or (until and self.state.run_of(until) == run.id):
                if self.state.errands:
                    await self.errands.attend(agent, options)
                break
            is_new = False
        return run

    async def answer_all(self, agent: Agent[Any], options: DriveOptions) -> State | None:
        """As `answer`, and then wait for the background calls and answer their outcomes too."""
        last = await self.answer(agent, options)
        while self.state.errands or (self.state.outcomes and not self.state.run):
            await self.errands.attend(agent, options, waits=True)
            if self.state.run or not self.state.queue:
                break
            last = await self.answer(agent, options) or last
        return last

    async def conclude(self, run: State) -> State:
        return await self.conclude_turn(run, self._take_result)

    async def _take_result(self, run: State) -> None:
        event = consumed(run, len(messages := messages_of(run)))
        earlier = await self.writes_of(self.state.doubtful)

        def decide(now: ConversationState) -> list[ConversationEvent]:
            doubtful = [id for id in now.doubtful if earlier.get(id, True)]
            doubtful += [run.id] if unknown_writes(run) else []
            return consume(now, evolve(event, doubtful=doubtful or None), run)

        turns = (await self.change(decide)).turns
        cache = self._cache
        is_next = cache and turns and (cache.end, turns[-1].run) == (len(turns) - 1, run.id)
        if cache and is_next and not self._loading.locked() and cache.continues(turns):
            cache.add(run, messages)

    async def abort(self, state: ConversationState, by: str, reason: str) -> State | None:
        """Cancel the turn that is open in this state, and no later one."""
        if state.run is None:
            return None
        engine, key = self.engine, self.run_key(state.run)
        past: Sequence[Message] = ()
        start = self._bare_start(state)
        if not state.resets and await engine.client.head(key) is None:
            start = await self._start(state, summarises=False)
            past = (await self._load_history(state, summarises=False)).messages
        run = await self.cancel_turn(start, by=by, reason=reason, past=past)
        await self._take_result(run)
        return run

    async def deliver(self, agent: Agent[Any], state: ConversationState) -> None:
        """Hand the steering messages to the open run, creating it if need be. Twice is harmless."""
        engine, key = self.engine, self.run_key(state.run)
        steers = [Steer(engine.host.time(), m.id, m.content) for m in state.queue if m.steers]
        if steers and state.run:
            if await engine.client.head(key) is None:
                start = await self._start(state, summarises=_summarises(agent))
                await engine.submit(key, start, (await self.catalog(agent, state)).policy)
            await engine.commit_as_guest(await engine.load(key), steers)

    async def history(self, state: ConversationState) -> HistoryCache:
        return await self._load_history(state, summarises=None)

    async def catalog(self, agent: Agent[Any], state: ConversationState) -> Catalog:
        """The agent's definitions, with the earlier messages that the open turn follows."""
        cache = await self._load_history(state, summarises=_summarises(agent))
        catalog = Catalog(agent)
        unknown = await self.writes_of(dict.fromkeys([*state.doubtful, *cache.doubtful]))
        writes = [job for jobs in unknown.values() for job in jobs]
        catalog.recall(
            cache.call_ids,
            past=cache.guarded_messages if _guards_input(agent) else cache.messages,
            past_cuts=cache.cuts,
            unknown_writes=writes,
            background=state.background,
        )
        return catalog

    async def _tell_of_turns(
        self, state: ConversationState, numbers: range, first: int, emitter: StreamEmitter
    ) -> State | None:
        """Tell a stream of those of these turns that others have finished, and return the last.

        The stream came when the conversation had opened `first` turns.
        """
        run = None
        for number in numbers:
            emitter.is_from_start = number > first
            if (id := run_id(state.id, state.lifetime, number)) != state.run:
                run = await self._answered(self.run_key(id), emitter)
        return run

    async def _answered(self, key: Key, emitter: StreamEmitter | None) -> State:
        """A turn that has ended. A stream that was there before it began still hears all of it."""
        record = await self.engine.load(key)
        if emitter:
            with Follower(self.engine.client, self.engine.host, key, emitter) as follower:
                await follower.catch_up(record)
        return record.state

    async def _drive(
        self, agent: Agent[Any], state: ConversationState, options: DriveOptions, is_new: bool
    ) -> State:
        await self.deliver(agent, state)
        return await self.drive_turn(
            state,
            make_start=partial(self._start, state, summarises=_summarises(agent)),
            catalog=await self.catalog(agent, state),
            options=options,
            take_result=self._take_result,
            is_new=is_new,
        )

    async def _start(self, state: ConversationState, *, summarises: bool) -> Start:
        cache = await self._load_history(state, summarises=summarises)
        events = recalls(cache.last, cache.messages) if cache.last else ()
        return evolve(self._bare_start(state), recalls=events)

    def _bare_start(self, state: ConversationState) -> Start:
        """The start of the open turn, without the events that link it to the history."""
        content = state.asked and state.asked.content
        start = self.start_of(state, ("agent", state.agent), Typed(content, None))
        outcome = state.outcomes.get(state.asked.id) if state.asked else None
        then: list[Referred | Notified] = [outcome.for_the_turn] if outcome else []
        then += [Referred(ROOT, state.open_transfer)] if state.open_transfer else []
        history = None if state.turns else state.imported
        if not (then or history or state.holder or state.user_state):
            return start
        return evolve(
            start, state=state.user_state, history=history, holder=state.holder, then=tuple(then)
        )

    async def _load_history(
        self, state: ConversationState, *, summarises: bool | None
    ) -> HistoryCache:
        async with self._loading:
            if self._cache and (then := self._cache.doubtful):
                now = await self.writes_of(then)
                if any(len(now[id]) != count for id, count in then.items()):
                    self._cache = None  # The history must now say what became of a write.
            self._cache = await load_history(
                self.engine, self.key.namespace, state, self._cache, summarises=summarises
            )
            return self._cache


def _summarises(agent: Agent[Any]) -> bool:
    return any(each.summarisers for each in agent.team)


def _guards_input(agent: Agent[Any]) -> bool:
    return any(each.input_guard is not None for each in agent.team)
