"""`AsyncConversation`: one agent's history, queue and usage, across runs and processes."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import AbstractContextManager, aclosing, nullcontext
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, TypeVar, Unpack, cast

from attrs import evolve

from exagent._native import digest, measure
from exagent.coordination.conversation.record import ConversationRecord
from exagent.coordination.conversation.watching import Watcher
from exagent.coordination.options import SharedOptions, agree, funds_of, tags_of
from exagent.core import ROOT, State
from exagent.core.multi_run.conversation import (
    ConversationCreated,
    ConversationEvent,
    ConversationState,
    Queued,
    Reset,
    StateChanged,
    Transferred,
    reduce,
)
from exagent.core.multi_run.conversation_rules import due, enqueue
from exagent.core.multi_run.history import messages_of
from exagent.core.multi_run.shared_budget import consumed, tagged
from exagent.core.rules.call_results import as_said
from exagent.definitions.agent import Agent
from exagent.definitions.user_state import checked_state
from exagent.runtime.api.authorizer import Authorizer
from exagent.runtime.api.inputs import (
    check_keys,
    checked_context,
    checked_first_state,
    checked_history,
    checked_input,
    checked_start,
)
from exagent.runtime.api.streams import one_by_one, open_stream
from exagent.runtime.execute.stream_events import StreamEmitter
from exagent.runtime.owners import DriveOptions
from exagent.values.budget import MAX_SLOT, Budget
from exagent.values.errors import InvalidInput, NotFound, RunConflict
from exagent.values.feed import Feed
from exagent.values.messages import Message, UserMessage
from exagent.values.normalise import copy_json
from exagent.values.patches import difference
from exagent.values.runs import Run
from exagent.values.sessions import ConversationInfo
from exagent.values.stream import ConversationSeen, Progress, StreamEvent
from exagent.values.text import name
from exagent.values.transcripts import messages_in

T = TypeVar("T")

MAX_QUEUE = 10_000


class ConversationOptions(SharedOptions, total=False):
    """The options of `Runtime.conversation`."""

    queue: int
    """How many messages may wait. The default is 100."""
    history: Iterable[Message | Mapping[str, Any]] | None
    """The messages that it begins with. If they are given again, they must be the same."""
    state: Mapping[str, Any] | None
    """What `ctx.state` begins as. A conversation that exists keeps its own."""
    deps: object
    """What stands in place of the runtime's `deps` when this handle drives a turn."""


class AsyncConversation(Generic[T]):
    """A handle on a conversation, which `rt.conversation` makes. It stores nothing until used."""

    def __init__(
        self,
        record: ConversationRecord,
        authorizer: Authorizer,
        agent: Agent[T] | None,
        **options: Unpack[ConversationOptions],
    ) -> None:
        check_keys("A conversation", options, ConversationOptions.__optional_keys__)
        if not isinstance(agent, Agent | None):
            raise InvalidInput(f"A conversation is with an Agent, not with {agent!r}.")
        self._capacity = options.get("queue", 100)
        if not (type(self._capacity) is int and 0 <= self._capacity <= MAX_QUEUE):
            raise InvalidInput(f"queue must be from 0 to {MAX_QUEUE}, not {self._capacity!r}.")
        self._record, self._engine, self._authorizer = record, record.engine, authorizer
        self._given, self._options = agent, options
        self._context = checked_context(options.get("context"))
        self._history = checked_history(options.get("history"))
        self._history_digest = self._history and digest(self._history)
        self._first_state = checked_first_state(options.get("state"))
        if self._history and (size := measure(self._history)) > MAX_SLOT // 2:
            raise InvalidInput(f"The history takes {size} bytes, and the limit is {MAX_SLOT // 2}.")
        self._funds, self._tags = funds_of(options), tags_of(options)
        self._has_limits_to_pass_on = bool(
            self._funds.limits or self._funds.turn_limits or self._tags.accounts
        )
        self.id = record.key.id
        if agent:
            record.engine.registry.learn_output_type(agent)

    @property
    def _agent(self) -> Agent[T]:
        if self._given is None:
            raise InvalidInput(f"For that, give conversation {self.id!r} its agent.")
        return self._given

    async def chat(self, message: Any, *, id: str | None = None, deps: object = None) -> Run[T]:
        """Queue a message, answer those before it, and then give its own run.

        If an earlier turn has to wait, that turn's run is given, and the message stays queued. A
        known `id` is not taken again, and gives the same run.
        """
        return await self._chat(self._message(message, id), deps, None)

    async def stream(
        self, message: Any = None, *, id: str | None = None, deps: object = None
    ) -> AsyncGenerator[StreamEvent[T]]:
        """As `chat`, or with no message as `resume`, with events as they happen."""
        async with aclosing(aiter(await self._open_stream(message, id, deps))) as events:
            async for event in events:
                yield event

    def watch(self) -> AsyncGenerator[Progress | ConversationSeen]:
        """Where it stands, and then the events of all its turns, whoever drives them.

        This drives and stores nothing, and goes on until the caller leaves.
        """
        return one_by_one(self._watch())

    async def send(
        self, message: Any, *, id: str | None = None, at: datetime | timedelta | None = None
    ) -> str:
        """Only queue a message, for a worker, `resume` or a later `chat`. Gives its id.

        With `at`, it joins the queue at that time, or after that long.
        """
        at_ms = checked_start(at, self._engine.host.time().wall)
        queued = evolve(self._message(message, id), at=at_ms)
        await self._enqueue(queued, to_answer=False)
        return queued.id

    async def steer(self, message: Any, *, id: str | None = None) -> str:
        """Add a message to the open turn.

        If it comes too late for that, it starts the next turn.
        """
        queued = evolve(self._message(message, id), steers=True)
        await self._record.deliver(self._agent, await self._enqueue(queued, to_answer=False))
        return queued.id

    async def resume(self, *, deps: object = None) -> Run[T] | None:
        """Go on with the open turn and the background calls, and answer all that is queued.

        Gives the last turn's run, if any.
        """
        return await self._resume(deps, None)

    async def transfer(self, agent: Agent[Any] | str, *, by: str) -> None:
        """Have the next turn begin with a handoff to an agent that handoffs can lead to."""
        to, team = getattr(agent, "name", agent), [each.name for each in self._agent.team]
        if to not in team:
            raise InvalidInput(
                f"No handoff of {self.id!r} leads to {to!r}. Its agents are: {', '.join(team)}."
            )
        event = Transferred(str(to), name("by", by))
        await self._create_for(by, "transfer")
        await self._record.change(lambda now: [] if now.transfer == to else [event])

    async def update_state(self, changes: Mapping[str, Any], *, by: str) -> None:
        """Set these keys of `ctx.state`, for the turns that have yet to begin."""
        given, by = checked_state(changes, "The change"), name("by", by)

        def decide(now: ConversationState) -> list[ConversationEvent]:
            patch = difference(now.user_state, checked_state(now.user_state | given, "The state"))
            return [StateChanged(patch, by)] if patch else []

        await self._create_for(by, "update_state")
        await self._record.change(decide)

    async def abort(self, *, by: str = "user", reason: str = "") -> Run[T] | None:
        """Cancel the open turn and the background calls, and wait for what they have in flight.

        The queue is kept. Gives the run of that turn, if there was one.
        """
        state = await self._open_for(by, "abort")
        run = await self._stop(state, name("by", by), str(reason))
        return None if run is None else self._view(run)

    async def reset(self, *, by: str = "user") -> None:
        """Abort, and start the history and the state afresh. The queue and the usage are kept."""
        event = Reset(name("by", by))
        await (self._create_for if self._history else self._open_for)(by, "reset")
        state = await self._record.change(lambda now: [event] if now.has_a_past else [])
        await self._stop(state, event.by, "The conversation was reset.")

    async def extend(
        self, budget: Budget | None = None, *, turn_budget: Budget | None = None, by: str
    ) -> None:
        """Raise limits to new totals or add them, for the open turn too."""
        await self._open_for(by, "extend", must_exist=True)
        await self._record.extend({"budget": budget, "turn_budget": turn_budget}, by)
        await self._record.errands.narrow(self._record.state, by)  # A limit may be new.

    async def limit(
        self, budget: Budget | None = None, *, turn_budget: Budget | None = None, by: str
    ) -> None:
        """Lower limits or add them, for the open turn too."""
        await self._open_for(by, "limit", must_exist=True)
        await self._record.limit({"budget": budget, "turn_budget": turn_budget}, by)
        await self._record.errands.narrow(self._record.state, by)

    async def history(self) -> list[Message]:
        """The messages since the last reset, including those of the open turn so far."""
        state = await self._refresh()
        past, run = (await self._record.history(state)).said, await self._record.open_run(state)
        if run:
            return [*past, *as_said(run.state.agent(ROOT), messages_of(run.state))]
        imported = state.imported if state.lifetime else self._history
        messages = [*past] if state.turns else messages_in(imported or ())
        if asked := state.asked:
            errand = asked.id if asked.id in state.outcomes else None
            messages.append(UserMessage(asked.content, background_run=errand))
        return messages

    async def get(self) -> ConversationInfo:
        """Its status, queue and total usage. This creates it, so that it can be followed."""
        await self._check_accounts()
        state = await self._pass_on_limits(
            await self._record.change(self._opening, read_first=True)
        )
        run = await self._record.open_run(state)
        usage = (state.budget.after(consumed(run.state)) if run else state.budget).usage
        queued = tuple(each.id for each in (*state.queue, *state.later))
        holders = filter(None, [state.transfer, run and run.state.root.holder, state.holder])
        return ConversationInfo(
            id=self.id,
            status=state.status,
            run_id=state.run,
            queued=queued,
            turns=state.count,
            usage=usage,
            agent=next(filter(self._is_in_team, holders), state.agent),
            state=copy_json(run.state.user_state if run else state.user_state),
            background=tuple(state.errands),
        )

    def _watch(self) -> AsyncGenerator[list[Any]]:
        return Watcher(self._record, self._history, self._first_state).batches()

    def _is_in_team(self, agent: str) -> bool:
        """A handle with no agent cannot tell whether a deploy has removed one."""
        return self._given is None or any(each.name == agent for each in self._given.team)

    def _view(self, run: State) -> Run[T]:
        return self._engine.view(self._record.key.namespace, run)

    def _driving(self, deps: object, emitter: StreamEmitter | None = None) -> DriveOptions:
        deps = self._options.get("deps") if deps is None else deps
        return DriveOptions(wait=True, emitter=emitter, deps=deps)

    async def _stop(self, state: ConversationState, by: str, reason: str) -> State | None:
        run = await self._record.abort(state, by, reason)
        await self._record.errands.cancel(self._record.state, by, reason)
        return run

    def _message(self, message: object, id: str | None) -> Queued:
        id = self._engine.host.random(12).hex() if id is None else name("A message id", id)
        return Queued(id, checked_input(self._agent, message).json, steers=False)

    def _opening(self, state: ConversationState) -> list[ConversationEvent]:
        """The events that create the conversation, or bring it in line with this handle."""
        if not (state.lifetime or self._given):
            raise NotFound(f"There is no conversation {self.id!r}.")
        if not state.lifetime:
            lifetime = self._engine.host.new_lifetime()
            return [
                ConversationCreated(
                    id=self.id,
                    lifetime=lifetime,
                    agent=self._agent.name,
                    context=self._context.json,
                    context_types=self._context.types,
                    capacity=self._capacity,
                    history=self._history,
                    state=self._first_state,
                ),
                self._funds,
                *tagged(state.tags, self._tags),
            ]
        if self._history and self._history_digest != state.imported_digest:
            raise RunConflict(
                f"Conversation {self.id!r} has already begun with another history. Give history= "
                "only when you move a chat here, or give the same each time."
            )
        if self._given:
            if state.agent != self._given.name:
                raise RunConflict(f"Conversation {self.id!r} is with another agent, {state.agent}.")
            self._engine.registry.remember_definition(self._record.key, self._given)
        return [*agree(state, self._options, self._funds, self._tags)]

    async def _check_accounts(self) -> None:
        """A mistyped name is refused before it is stored, since no handle could take it away."""
        if self._tags.accounts:
            await self._engine.treasury.check(self._tags.accounts, {})

    async def _refresh(self) -> ConversationState:
        """Read the conversation without creating it. This handle's limits take effect."""
        await self._check_accounts()
        if self._opening(state := await self._record.refresh()) and state.lifetime:
            state = await self._pass_on_limits(await self._record.change(self._opening))
        return state

    async def _open_for(
        self, by: str, action: str, *, must_exist: bool = False
    ) -> ConversationState:
        """Read the conversation for an operator's action, if that is authorised."""
        if (state := await self._refresh()).lifetime:
            await self._authorizer.check(by, action, self._record.key, state)
        elif must_exist:
            raise NotFound(f"There is no conversation {self.id!r}.")
        return state

    async def _create_for(self, by: str, action: str) -> None:
        """As `_open_for`, for an action that may come before the first message."""
        await self._check_accounts()
        state = await self._record.change(self._opening, read_first=True)
        await self._authorizer.check(by, action, self._record.key, state)

    async def _pass_on_limits(self, state: ConversationState) -> ConversationState:
        """A turn that was open before this handle gave its limits must keep to them too."""
        if self._has_limits_to_pass_on:
            await self._record.narrow_open_run(state, self._funds)
            await self._record.errands.narrow(state, "its conversation")
            self._has_limits_to_pass_on = False
        return state

    async def _enqueue(
        self, message: Queued, *, to_answer: bool, deps: object = None
    ) -> ConversationState:
        def decide(state: ConversationState) -> list[ConversationEvent]:
            opening = [*self._opening(state), *due(state, self._engine.host.time().wall)]
            for event in opening:
                state = reduce(state, event)
            if "queue" in self._options and self._capacity < state.capacity:
                state = evolve(state, capacity=self._capacity)
            return [*opening, *enqueue(state, message, to_answer=to_answer)]

        await self._check_accounts()
        if to_answer and not self._record.state.lifetime and self._agent.has_background_tools:
            await self._record.refresh()
        if to_answer and self._record.state.errands:  # The model first hears of any that has ended.
            await self._record.errands.attend(self._agent, self._driving(deps))
        state = await self._record.change(decide)
        return state if state.asked is message else await self._pass_on_limits(state)

    def _expecting_turns(self, emitter: StreamEmitter | None) -> AbstractContextManager[object]:
        if emitter is None:
            return nullcontext()
        emitter.pieces = pieces = self._engine.relay.expect_turns(self._record.key)
        return pieces

    async def _chat(self, message: Queued, deps: object, emitter: StreamEmitter | None) -> Run[T]:
        record, is_new = self._record, message.id not in self._record.state.seen
        with self._expecting_turns(emitter):
            state = await self._enqueue(message, to_answer=True, deps=deps)
            if emitter:
                emitter.is_from_start = any(it is message for it in (state.asked, *state.queue))
            run = await record.answer(
                self._agent,
                self._driving(deps, emitter),
                until=message.id,
                is_new=is_new and state.asked is message,
            )
        return self._view(cast(State, run))

    async def _resume(self, deps: object, emitter: StreamEmitter | None) -> Run[T] | None:
        await self._check_accounts()
        state = await self._record.change(lambda now: self._opening(now) if now.lifetime else [])
        await self._pass_on_limits(state)
        with self._expecting_turns(emitter):
            run = await self._record.answer_all(self._agent, self._driving(deps, emitter))
        return None if run is None else self._view(run)

    async def _open_stream(
        self, message: object, id: str | None, deps: object
    ) -> Feed[StreamEvent[Any]]:
        if message is None:
            return open_stream(self._engine, partial(self._resume, deps))
        queued = self._message(message, id)
        return open_stream(self._engine, partial(self._chat, queued, deps))
