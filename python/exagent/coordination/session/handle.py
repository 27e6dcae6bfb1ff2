"""`AsyncSession`: the single writer of a state that people and agents share."""

from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any, Generic, TypeAlias, TypeVar, Unpack

from exagent.coordination import turn_runs
from exagent.coordination.record_handle import RecordHandle
from exagent.coordination.session.participants import Participant, as_participant
from exagent.coordination.session.policies import RoundRobin, Table, TurnPolicy
from exagent.coordination.session.shared_state import SharedState, sized
from exagent.coordination.turn_runs import SharedOptions
from exagent.core import State
from exagent.core.multi_run.session import (
    Acted,
    Left,
    Passed,
    Said,
    SessionCreated,
    SessionEvent,
    SessionState,
    Switched,
    TurnRunAssigned,
    Updated,
    check_turn,
)
from exagent.core.multi_run.shared_budget import consumed, run_id
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import AgentOrFlow
from exagent.journal.kinds import SESSION
from exagent.journal.store import Key
from exagent.runtime.api.inputs import check_keys, checked_context, checked_input, new_lifetime
from exagent.runtime.engine import DriveOptions
from exagent.runtime.host.machine import invoke
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionChanged, InvalidInput, NotFound, OutOfTurn, RunConflict
from exagent.values.runs import FINAL, Run
from exagent.values.sessions import Member, SessionInfo, SessionStatus
from exagent.values.text import name

S = TypeVar("S")

Who: TypeAlias = Participant | str | AgentOrFlow[Any]
Change: TypeAlias = Callable[[S], Any] | S

MAX_PARTICIPANTS = 1000
NO_STATE: Any = MappingProxyType({})


class SessionOptions(SharedOptions, total=False):
    participants: Iterable[Who]
    """They join when it is created. Later, these only supply the agents' code."""
    policy: TurnPolicy
    """Round robin by default."""


class SessionRecord(RecordHandle[SessionState]):
    kind = SESSION


class AsyncSession(Generic[S]):
    """A handle, which stores nothing until it is used. `rt.session` makes one.

    Each method gives the session as it then is. An action with a known `id` is not done again.
    """

    def __init__(self, book: SessionRecord, state: S, **options: Unpack[SessionOptions]) -> None:
        check_keys("A session", options, SessionOptions.__optional_keys__)
        self._book, self._terms, self._engine, self.id = book, options, book.engine, book.key.id
        self._shared, self._policy = SharedState(state), options.get("policy", RoundRobin())
        if not isinstance(self._policy, TurnPolicy) or isinstance(self._policy, type):
            raise InvalidInput(f"The policy is such as RoundRobin(), not {self._policy!r}.")
        self._first = [*map(as_participant, options.get("participants", ()))]
        self._participants = {each.joined.name: each for each in self._first}
        if not len(self._first) == len(self._participants) <= MAX_PARTICIPANTS:
            raise InvalidInput(f"There may be {MAX_PARTICIPANTS} participants, with a name each.")
        self._is_described = state is not NO_STATE or "participants" in options
        self._context = checked_context(options.get("context"))
        self._funds = turn_runs.funds_of(options)

    async def get(self) -> SessionInfo[S]:
        """A handle that was given no participants and no state only looks."""
        return self._info(await self._open(may_create=self._is_described))

    async def take_turn(
        self, by: str, change: Change[S] | None = None, *, say: Any = None, id: str | None = None
    ) -> SessionInfo[S]:
        """Change the state, say something, or both, and end the turn, in one commit."""
        return await self._act(by, id, change, say, self._next)

    async def update_state(
        self, by: str, change: Change[S], *, id: str | None = None
    ) -> SessionInfo[S]:
        """`change` is the new state, or a function of a copy of the old. It is called only once."""
        return await self._act(by, id, change, None, lambda _: [])

    async def end_turn(self, by: str, *, id: str | None = None) -> SessionInfo[S]:
        return await self._act(by, id, None, None, self._next)

    async def handoff(
        self, by: str, to: str, *, say: Any = None, id: str | None = None
    ) -> SessionInfo[S]:
        """End the turn, and give the next to `to`, whatever the policy would say."""
        return await self._act(by, id, None, say, lambda state: _handoff(state, to))

    async def join(self, who: Who) -> SessionInfo[S]:
        """The present turn goes on. Joining again changes nothing."""
        joined = (participant := as_participant(who)).joined

        def decide(state: SessionState) -> list[SessionEvent]:
            if member := state.member(joined.name):
                if (member.agent, member.initiative) != (joined.agent, joined.initiative):
                    raise RunConflict(f"Session {self.id!r} has another {joined.name}.")
                return []
            if len(state.members) >= MAX_PARTICIPANTS:
                raise InvalidInput(f"A session may have {MAX_PARTICIPANTS} participants.")
            return [joined] if state.current else _then(state, [joined], self._next)

        info = await self._manage(decide)
        self._participants[joined.name] = participant
        return info

    async def leave(self, who: str) -> SessionInfo[S]:
        """If it is their turn, the next begins, and an agent's run is cancelled."""
        left = Left(name("A participant", who))

        def decide(state: SessionState) -> list[SessionEvent]:
            if not (member := state.member(left.name)):
                return []
            return _then(state, [left], self._next) if member == state.current else [left]

        return await self._manage(decide)

    async def pause(self, *, by: str = "user") -> SessionInfo[S]:
        """Nobody may act. An agent's run goes on, and its result waits."""
        return await self._switch("paused", by)

    async def resume(self, *, by: str = "user") -> SessionInfo[S]:
        return await self._switch("open", by)

    async def close(self, *, by: str = "user") -> SessionInfo[S]:
        """For good. An agent's run is cancelled."""
        return await self._switch("closed", by)

    async def extend(
        self, budget: Budget | None = None, *, turn_budget: Budget | None = None, by: str
    ) -> SessionInfo[S]:
        """Raise limits to new totals, for an agent's open run too."""
        await self._manage(lambda _: [])
        await turn_runs.extend(self._book, {"budget": budget, "turn_budget": turn_budget}, by)
        return self._info(self._book.state)

    async def run_agents(self, *, max_turns: int = 50) -> list[Run[Any]]:
        """Take agents' turns until a person's comes. Gives their runs.

        It also stops at a run that has not succeeded. That agent keeps the turn: the next call goes
        on with a run that waits, and starts another after one that failed.
        """
        runs: list[Run[Any]] = []
        async with self._book.driving:
            while len(runs) < max_turns and all(run.status == "succeeded" for run in runs[-1:]):
                await self._bury(await self._open())
                state = await self._book.change(_cue)
                if state.cued is None or state.status != "open":
                    break
                if not state.has_orphan:
                    participant = self._agent(state.cued[0])
                    run = await self._drive(state, participant)
                    await self._conclude(participant, run)
                    runs.append(self._engine.registry.view(run))
        return runs

    async def _open(self, *, may_create: bool = True) -> SessionState:
        def decide(state: SessionState) -> list[SessionEvent]:
            if state.lifetime:
                more = turn_runs.agree(state, self._terms, self._funds)
                return [] if state.status == "closed" else [*more]
            if not may_create:
                raise NotFound(f"There is no session {self.id!r}.")
            about = (new_lifetime(self._engine.host), _label(self._policy), self._context)
            events: list[SessionEvent] = [
                SessionCreated(self.id, *about, self._shared.first),
                self._funds,
            ]
            events += (each.joined for each in self._first)
            return _then(state, events, self._next) if self._first else events

        return await self._book.change(decide)

    async def _act(
        self,
        by: str,
        id: str | None,
        change: Change[S] | None,
        say: object,
        ending: Callable[[SessionState], list[SessionEvent]],
    ) -> SessionInfo[S]:
        acted = Acted(name("A participant", by), None if id is None else name("An id", id))
        said = [] if say is None else [Said(acted.by, sized("A remark", say))]
        seen = await self._open()
        if (acted.by, acted.id) in seen.actions:
            return self._info(seen)
        check_turn(seen, acted.by)
        events: list[SessionEvent] = [acted, *said]
        if change is not None:
            events.append(Updated(acted.by, await self._shared.changed(seen.state, change)))

        def decide(state: SessionState) -> list[SessionEvent]:
            if (acted.by, acted.id) in state.actions:
                return []
            check_turn(state, acted.by)
            if (state.turn, state.version) != (seen.turn, seen.version):
                raise OutOfTurn(
                    f"{acted.by} has acted in session {self.id!r} meanwhile. Look again."
                )
            return _then(state, events, ending)

        return self._info(await self._bury(await self._book.change(decide)))

    async def _manage(self, decide: Callable[[SessionState], list[SessionEvent]]) -> SessionInfo[S]:
        def unless_closed(state: SessionState) -> list[SessionEvent]:
            if (events := decide(state)) and state.status == "closed":
                raise OutOfTurn(f"Session {self.id!r} is closed.")
            return events

        await self._open()
        return self._info(await self._bury(await self._book.change(unless_closed)))

    async def _switch(self, status: SessionStatus, by: str) -> SessionInfo[S]:
        event = Switched(status, name("by", by))
        return await self._manage(lambda state: [] if state.status == status else [event])

    def _next(self, state: SessionState) -> list[SessionEvent]:
        if _label(self._policy) != state.policy:
            raise DefinitionChanged(f"Session {self.id!r} needs the policy {state.policy}.")
        if not state.members:
            return [Passed(None)]
        table = Table(state.members, state.current, state.previous, self._shared.load(state.state))
        if not state.member(chosen := self._policy.next(table)):
            raise InvalidInput(f"The policy chose {chosen!r}, who is not in session {self.id!r}.")
        return [Passed(chosen)]

    def _agent(self, member: Member) -> Participant:
        known = self._participants.get(member.name)
        if known is None or known.joined.agent != member.agent:
            raise DefinitionChanged(
                f"Session {self.id!r} needs the agent {member.agent!r} as {member.name}. "
                "Give it among the participants."
            )
        return known

    async def _drive(self, state: SessionState, participant: Participant) -> State:
        engine, key = self._engine, Key(self._book.key.namespace, state.run or "")
        agent, caller = participant.who, DriveOptions(wait=True)
        catalog = Catalog(None if isinstance(agent, str) else agent)

        async def same(_: State) -> Catalog:
            return catalog

        if isinstance(agent, AgentOrFlow):
            engine.registry.meet(agent)
            if await engine.journal.head(key) is None:
                input = checked_input(agent, await invoke(participant.prompt, self._info(state)))
                # Created apart, since another process may be first, and with another prompt.
                await engine.submit(
                    key, turn_runs.start_of(engine, state, agent.definition, input), catalog.policy
                )
        return await engine.resume(key, same, caller)

    async def _conclude(self, participant: Participant, run: State) -> None:
        """The result, the change that it makes and the end of the turn are one commit."""
        if run.status not in FINAL:
            await turn_runs.park(self._book, run)
            return
        seen, by, to = await self._book.refresh(), participant.joined.name, None
        events: list[SessionEvent] = []
        if run.status == "succeeded" and seen.run == run.id and not seen.has_orphan:
            if seen.status == "paused":
                return
            output, events = self._engine.registry.view(run).output, [Said(by, run.root.output)]
            if participant.apply:
                events.append(
                    Updated(by, await self._shared.changed(seen.state, participant.apply, output))
                )
            to = await invoke(participant.handoff, output) if participant.handoff else None

        def decide(state: SessionState) -> list[SessionEvent]:
            if state.run != run.id:
                return []
            if state.has_orphan or not events:
                return [consumed(run)]
            if state.status == "paused" or state.version != seen.version:
                return []
            # A model may name somebody who is not there, and then the policy chooses.
            is_there = isinstance(to, str) and state.member(to.strip())
            ending = (lambda now: _handoff(now, to)) if to and is_there else self._next
            return _then(state, [consumed(run), *events], ending)

        await self._book.change(decide)

    async def _bury(self, state: SessionState) -> SessionState:
        """Cancel a run whose turn has passed, and count what it cost."""
        if not (state.cued and state.has_orphan):
            return state
        start = turn_runs.start_of(self._engine, state, ("agent", state.cued[0].agent or ""), "")
        key = Key(self._book.key.namespace, start.id)
        run = await turn_runs.stop(self._engine, key, start, "session", "Its turn has passed.")
        return await self._book.change(lambda now: [consumed(run)] if now.run == run.id else [])

    def _info(self, state: SessionState) -> SessionInfo[S]:
        shared, current = (
            self._shared.load(state.state),
            state.current.name if state.current else None,
        )
        rest = (state.turn, state.members, state.remarks, state.run, state.budget.usage)
        return SessionInfo(self.id, state.status, shared, current, *rest)


def _then(
    state: SessionState,
    events: Sequence[SessionEvent],
    ending: Callable[[SessionState], list[SessionEvent]],
) -> list[SessionEvent]:
    return [*events, *ending(SESSION.fold(state, events))]


def _handoff(state: SessionState, to: str) -> list[SessionEvent]:
    if not state.member(to := name("A participant", to)):
        raise InvalidInput(f"{to} is not in session {state.id!r}.")
    return [Passed(to, handoff=True)]


def _cue(state: SessionState) -> list[SessionEvent]:
    is_due = state.status == "open" and state.run is None and state.current and state.current.agent
    return [TurnRunAssigned(run_id(state.id, state.lifetime, state.count + 1))] if is_due else []


def _label(policy: TurnPolicy) -> str:
    return type(policy).__name__
