"""`AsyncSession`: the single writer of a state that people and agents share."""

from collections.abc import Callable, Iterable
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeAlias, TypeVar, Unpack, cast

from exagent.coordination.options import SharedOptions, agree, funds_of, tags_of
from exagent.coordination.session.participants import Participant, as_participant
from exagent.coordination.session.policies import RoundRobin, Table, TurnPolicy
from exagent.coordination.session.record import SessionRecord
from exagent.coordination.session.shared_state import SharedState, check_size
from exagent.core import Start, State
from exagent.core.multi_run import session_rules
from exagent.core.multi_run.session import (
    Acted,
    Left,
    Said,
    SessionCreated,
    SessionEvent,
    SessionState,
    Switched,
    Updated,
)
from exagent.core.multi_run.session_rules import MAX_PARTICIPANTS, Action, TurnOrder
from exagent.core.multi_run.shared_budget import tagged
from exagent.core.types.observations import Retry
from exagent.definitions.delegation import AgentOrFlow
from exagent.definitions.typed_values import Typed, keep
from exagent.runtime.api.authorizer import Authorizer
from exagent.runtime.api.inputs import check_keys, checked_context, checked_input
from exagent.runtime.host.machine import invoke
from exagent.runtime.owners import DriveOptions
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionChanged, InvalidInput, NotFound
from exagent.values.runs import Run
from exagent.values.sessions import Member, SessionInfo, SessionStatus
from exagent.values.text import name

S = TypeVar("S")

Who: TypeAlias = Participant | str | AgentOrFlow[Any]
Change: TypeAlias = Callable[[S], Any] | S

NO_STATE: Any = MappingProxyType({})


class SessionOptions(SharedOptions, total=False):
    """The options of `Runtime.session`."""

    participants: Iterable[Who]
    """They join when the session is created. Later, they only supply the agents' code."""
    policy: TurnPolicy
    """Chooses who has the next turn. The default is round robin."""


class AsyncSession(Generic[S]):
    """A handle on a session, which `rt.session` makes. It stores nothing until it is used.

    Each method returns the session as it then is. An action with a known `id` is not done again.
    """

    def __init__(
        self,
        record: SessionRecord,
        authorizer: Authorizer,
        state: S,
        **options: Unpack[SessionOptions],
    ) -> None:
        check_keys("A session", options, SessionOptions.__optional_keys__)
        self.id = record.key.id
        self._record, self._engine, self._options = record, record.engine, options
        self._authorizer = authorizer
        self._shared, self._policy = SharedState(state), options.get("policy", RoundRobin())
        if not isinstance(self._policy, TurnPolicy) or isinstance(self._policy, type):
            raise InvalidInput(f"The policy is such as RoundRobin(), not {self._policy!r}.")
        self._order = TurnOrder(name=type(self._policy).__name__, choose=self._choose)
        self._first = [*map(as_participant, options.get("participants", ()))]
        self._participants = {each.joined.name: each for each in self._first}
        if not len(self._first) == len(self._participants) <= MAX_PARTICIPANTS:
            raise InvalidInput(f"There may be {MAX_PARTICIPANTS} participants, with a name each.")
        self._is_described = state is not NO_STATE or "participants" in options
        self._context = checked_context(options.get("context"))
        self._funds, self._tags = funds_of(options), tags_of(options)
        self._has_limits_to_pass_on = bool(
            self._funds.limits or self._funds.turn_limits or self._tags.accounts
        )

    async def get(self) -> SessionInfo[S]:
        """The session as it is. A handle with no participants and no state does not create it."""
        return self._info(await self._open(may_create=self._is_described, read_first=True))

    async def take_turn(
        self, by: str, change: Change[S] | None = None, *, say: Any = None, id: str | None = None
    ) -> SessionInfo[S]:
        """Change the state, say something, or both, and end the turn, in one commit."""
        return await self._act(by, id, change=change, say=say)

    async def update_state(
        self, by: str, change: Change[S], *, id: str | None = None
    ) -> SessionInfo[S]:
        """`change` is the new state, or a function of a copy of the old. It is called only once."""
        return await self._act(by, id, change=change, ends_turn=False)

    async def end_turn(self, by: str, *, id: str | None = None) -> SessionInfo[S]:
        return await self._act(by, id)

    async def handoff(
        self, by: str, to: str, *, say: Any = None, id: str | None = None
    ) -> SessionInfo[S]:
        """End the turn, and give the next to `to`, whatever the policy would say."""
        return await self._act(by, id, say=say, to=name("A participant", to))

    async def join(self, who: Who) -> SessionInfo[S]:
        """Add a participant. The present turn goes on, and joining again changes nothing."""
        joined = (participant := as_participant(who)).joined
        info = await self._manage(lambda state: session_rules.join(state, joined, self._order))
        self._participants[joined.name] = participant
        return info

    async def leave(self, who: str, *, by: str | None = None) -> SessionInfo[S]:
        """Remove a participant.

        If it is their turn, the next begins and an agent's run is cancelled.
        """
        left, assigned = Left(name("A participant", who)), (await self._open()).assigned
        if by is not None or (assigned and assigned[0].name == left.name):
            await self._open_for("user" if by is None else by, "leave")
        return await self._manage(lambda state: session_rules.leave(state, left, self._order))

    async def pause(self, *, by: str | None = None) -> SessionInfo[S]:
        """Let nobody act. An agent's run goes on, and its result waits."""
        return await self._switch("paused", "pause", by)

    async def resume(self, *, by: str | None = None) -> SessionInfo[S]:
        return await self._switch("open", "resume", by)

    async def close(self, *, by: str | None = None) -> SessionInfo[S]:
        """End the session for good, and cancel any agent's run."""
        return await self._switch("closed", "close", by)

    async def extend(
        self, budget: Budget | None = None, *, turn_budget: Budget | None = None, by: str
    ) -> SessionInfo[S]:
        """Raise limits to new totals or add them, for an agent's open run too."""
        await self._open_for(by, "extend")
        await self._record.extend({"budget": budget, "turn_budget": turn_budget}, by)
        return self._info(self._record.state)

    async def limit(
        self, budget: Budget | None = None, *, turn_budget: Budget | None = None, by: str
    ) -> SessionInfo[S]:
        """Lower limits or add them, for an agent's open run too."""
        await self._open_for(by, "limit")
        await self._record.limit({"budget": budget, "turn_budget": turn_budget}, by)
        return self._info(self._record.state)

    async def run_agents(self, *, max_turns: int = 50, deps: object = None) -> list[Run[Any]]:
        """Take agents' turns until a person's comes. Gives their runs.

        It also stops at a run that has not succeeded. That agent keeps the turn: the next call goes
        on with a run that waits, and retries one that has failed.
        """
        runs: list[Run[Any]] = []
        async with self._record.driving:
            while len(runs) < max_turns and all(run.status == "succeeded" for run in runs[-1:]):
                await self._reopen_failed_run(await self._cancel_orphan_run(await self._open()))
                state = await self._record.change(session_rules.assign_run)
                if state.assigned is None or state.status != "open":
                    break
                if not state.has_orphan:
                    run = await self._drive(state, self._agent(state.assigned[0]), deps)
                    runs.append(self._engine.view(self._record.key.namespace, run))
        return runs

    async def _open(self, *, may_create: bool = True, read_first: bool = False) -> SessionState:
        def decide(state: SessionState) -> list[SessionEvent]:
            if state.lifetime:
                more = agree(state, self._options, self._funds, self._tags)
                return [] if state.status == "closed" else [*more]
            if not may_create:
                raise NotFound(f"There is no session {self.id!r}.")
            created = SessionCreated(
                id=self.id,
                lifetime=self._engine.host.new_lifetime(),
                policy=self._order.name,
                context=self._context.json,
                context_types=self._context.types,
                state=self._shared.first.json,
                types=self._shared.first.types,
            )
            members = [each.joined for each in self._first]
            events = session_rules.create(state, created, self._funds, members, self._order)
            return [*events, *tagged(state.tags, self._tags)]

        await self._engine.treasury.check(self._tags.accounts, {})
        state = await self._record.change(decide, read_first=read_first)
        if self._has_limits_to_pass_on:  # A run that is already open must keep to them too.
            await self._record.narrow_open_run(state, self._funds)
            self._has_limits_to_pass_on = False
        return state

    async def _open_for(self, by: str, action: str) -> None:
        """Open the session for an operator's action, if that is authorised."""
        state = await self._open(may_create=self._is_described)
        await self._authorizer.check(by, action, self._record.key, state)
        await self._cancel_orphan_run(state)

    async def _act(
        self,
        by: str,
        id: str | None,
        *,
        change: Change[S] | None = None,
        say: object = None,
        ends_turn: bool = True,
        to: str | None = None,
    ) -> SessionInfo[S]:
        acted = Acted(name("A participant", by), None if id is None else name("An id", id))
        changes: list[Said | Updated] = []
        if say is not None:
            changes.append(Said(acted.by, check_size("A remark", keep(say).json)))
        seen = await self._open()
        if not session_rules.may_act(seen, acted):
            return self._info(seen)
        if change is not None:
            changes.append(await self._updated(seen, acted.by, change))
        action = Action(acted=acted, changes=changes, ends_turn=ends_turn, to=to)
        return await self._change(lambda now: session_rules.act(now, seen, action, self._order))

    async def _manage(self, decide: Callable[[SessionState], list[SessionEvent]]) -> SessionInfo[S]:
        await self._open()
        return await self._change(decide)

    async def _change(self, decide: Callable[[SessionState], list[SessionEvent]]) -> SessionInfo[S]:
        return self._info(await self._cancel_orphan_run(await self._record.change(decide)))

    async def _switch(self, status: SessionStatus, action: str, by: str | None) -> SessionInfo[S]:
        """With no `by` this is the program's own act, unless it would touch an agent's run."""
        switched = Switched(status, name("by", "user" if by is None else by))
        if by is not None or (await self._open()).run:
            await self._open_for(switched.by, action)
        return await self._manage(lambda state: session_rules.switch(state, switched))

    async def _updated(self, seen: SessionState, by: str, change: object, *more: object) -> Updated:
        new = await self._shared.changed(Typed(seen.state, seen.types), change, *more)
        return Updated(by, new.json, types=new.types)

    def _choose(self, state: SessionState) -> str:
        table = Table(
            participants=state.members,
            last=state.current,
            before_last=state.previous,
            state=self._shared.load(Typed(state.state, state.types)),
        )
        return self._policy.next(table)

    def _agent(self, member: Member) -> Participant:
        """The participant that has the code for this member."""
        given = self._participants.get(member.name)
        if given is None or given.joined.agent != member.agent:
            raise DefinitionChanged(
                f"Session {self.id!r} needs the agent {member.agent!r} as {member.name}. "
                "Give it among the participants."
            )
        return given

    async def _drive(self, state: SessionState, participant: Participant, deps: object) -> State:
        agent = cast(AgentOrFlow[Any], participant.who)
        self._engine.registry.learn_output_type(agent)

        async def make_start() -> Start:
            prompt = await invoke(participant.prompt, self._info(state))
            made = await self._record.writes_of_this_turn(state)
            input = checked_input(agent, participant.told_of(made, prompt))
            return self._record.start_of(state, agent.definition, input)

        return await self._record.drive_turn(
            state,
            make_start=make_start,
            catalog=await self._record.catalog(agent, state),
            options=DriveOptions(wait=True, deps=deps),
            take_result=partial(self._take_result, participant),
        )

    async def _take_result(self, participant: Participant, run: State) -> None:
        """Call the participant's functions on a final run's output, and commit what they say."""
        seen, by = await self._record.refresh(), participant.joined.name
        if not session_rules.takes_effect(seen, run):
            await self._record.change(lambda now: session_rules.discard(now, run))
            return
        if seen.status == "paused":  # The result is taken when the session is resumed.
            return
        output = participant.output_of(run, self._engine.registry.view(run).output)
        changes: list[Said | Updated] = [Said(by, run.root.output)]
        if participant.apply:
            changes.append(await self._updated(seen, by, participant.apply, output))
        named = await invoke(participant.handoff, output) if participant.handoff else None
        to = named.strip() if isinstance(named, str) else None
        await self._record.change(
            lambda now: session_rules.conclude(now, seen, run, changes, to, self._order)
        )

    async def _reopen_failed_run(self, state: SessionState) -> None:
        """Retry the open run if it has failed, or drop it if it has been cancelled since."""
        record = await self._record.open_run(state) if state.status == "open" else None
        if record and record.state.may_retry:
            await self._engine.commit_as_guest(record, [Retry(self._engine.host.time(), "session")])
        elif record and (run := record.state).sealed:
            await self._record.change(lambda now: session_rules.discard(now, run))

    async def _cancel_orphan_run(self, state: SessionState) -> SessionState:
        """Cancel a run whose turn has passed, if there is one, and count what it cost."""
        if not (state.assigned and state.has_orphan):
            return state
        start = self._record.start_of(
            state, ("agent", state.assigned[0].agent or ""), Typed("", None)
        )
        run = await self._record.cancel_turn(start, by="session", reason="Its turn has passed.")
        return await self._record.change(lambda now: session_rules.discard(now, run))

    def _info(self, state: SessionState) -> SessionInfo[S]:
        return SessionInfo(
            id=self.id,
            status=state.status,
            state=self._shared.load(Typed(state.state, state.types)),
            current=state.current.name if state.current else None,
            turn=state.turn,
            participants=state.members,
            remarks=state.remarks,
            run_id=state.run,
            usage=state.budget.usage,
        )
