"""A session: participants who take turns on one shared state.

This file has its events and their fold, and `session_rules.py` decides which to commit. Who comes
next is chosen by a policy and then stored, so the journal folds without that policy.
"""

from typing import TypeAlias

from attrs import evolve, field, frozen
from rpds import HashTrieSet

from exagent.core.multi_run.shared_budget import (
    NO_TAGS,
    Consumed,
    Funded,
    Parked,
    SharedBudget,
    Tagged,
)
from exagent.core.types.events import Tick
from exagent.values.errors import IllegalEvent
from exagent.values.log import Log
from exagent.values.normalise import Json
from exagent.values.sessions import Member, Remark, SessionStatus
from exagent.values.type_notes import Types


@frozen
class SessionCreated:
    """The session begins, with this shared state."""

    id: str
    lifetime: str
    policy: str
    context: Json
    state: Json
    context_types: Types = field(default=None, kw_only=True)
    types: Types = field(default=None, kw_only=True)


@frozen
class Joined:
    """A participant joins. `agent` is None for a person."""

    name: str
    agent: str | None
    initiative: float


@frozen
class Left:
    """A participant leaves."""

    name: str


@frozen
class Acted:
    """The current participant acts. An `id` makes it harmless to send the action again."""

    by: str
    id: str | None


@frozen
class Updated:
    """The shared state is replaced."""

    by: str
    state: Json
    types: Types = field(default=None, kw_only=True)


@frozen
class Said:
    """A participant makes a remark."""

    by: str
    content: Json


@frozen
class Passed:
    """A new turn begins. `to` is None only if the session has no participants."""

    to: str | None
    handoff: bool = False


@frozen
class TurnRunAssigned:
    """The current participant is an agent, and this run is to take its turn."""

    run: str


@frozen
class Switched:
    """The session is paused, resumed or closed."""

    status: SessionStatus
    by: str


SessionEvent: TypeAlias = (
    Tick
    | SessionCreated
    | Funded
    | Tagged
    | Joined
    | Left
    | Acted
    | Updated
    | Said
    | Passed
    | TurnRunAssigned
    | Parked
    | Consumed
    | Switched
)


@frozen
class SessionState:
    """The fold of the journal of a session."""

    id: str = ""
    lifetime: str = ""
    policy: str = ""
    context: Json = None
    context_types: Types = None
    state: Json = None
    types: Types = None
    version: int = 0
    """How often the shared state has changed."""
    status: SessionStatus = "open"
    budget: SharedBudget = SharedBudget()
    tags: Tagged = NO_TAGS
    members: tuple[Member, ...] = ()
    seats: int = 0
    """How many participants have ever joined."""
    turn: int = 0
    current: Member | None = None
    previous: Member | None = None
    remarks: Log[Remark] = Log()
    actions: "HashTrieSet[tuple[str, str | None]]" = HashTrieSet()
    run: str | None = None
    """The id of the run that is taking an agent's turn."""
    assigned: tuple[Member, int] | None = None
    """The participant and the turn that `run` is for."""
    parked: Parked | None = None
    count: int = 0
    """How many runs the session has ever had."""
    doubtful: tuple[str, ...] = ()
    """The runs that ended with a write unknown."""
    failed: tuple[str, ...] = ()
    """The runs of the present turn that may have written, and have ended without success."""

    def member(self, name: str) -> Member | None:
        return next((each for each in self.members if each.name == name), None)

    @property
    def runs(self) -> list[str]:
        """The runs that the session still needs, which must not be pruned."""
        return [self.run] if self.run else []

    @property
    def has_orphan(self) -> bool:
        """Whether `run` is for a turn that has passed, so that its result must change nothing."""
        return self.assigned is not None and (
            self.assigned[1] != self.turn or self.status == "closed"
        )


def reduce(state: SessionState, event: SessionEvent) -> SessionState:
    match event:
        case Tick():
            return state
        case SessionCreated(id, lifetime, policy, context, shared) if not state.lifetime:
            return SessionState(
                id=id,
                lifetime=lifetime,
                policy=policy,
                context=context,
                context_types=event.context_types,
                state=shared,
                types=event.types,
            )
        case Consumed() if event.run == state.run:
            in_vain = event.cost.effects and event.status != "succeeded" and not state.has_orphan
            return evolve(
                state,
                budget=state.budget.after(event),
                run=None,
                assigned=None,
                parked=None,
                doubtful=tuple(event.doubtful or ()),
                failed=(*state.failed, event.run) if in_vain else state.failed,
            )
        case Parked() if event.run == state.run:
            return evolve(state, parked=event)
        case _ if not state.lifetime or state.status == "closed":
            pass
        case Funded():
            return evolve(state, budget=state.budget.after_funding(event))
        case Tagged():
            return evolve(state, tags=event)
        case Joined(name, agent, initiative) if not state.member(name):
            members = (
                *state.members,
                Member(name=name, agent=agent, initiative=initiative, seat=state.seats),
            )
            return evolve(state, members=members, seats=state.seats + 1)
        case Left(name) if state.member(name):
            return evolve(state, members=tuple(each for each in state.members if each.name != name))
        case Passed(to) if state.member(to) if to else not state.members:
            current, previous = state.member(to or ""), state.current or state.previous
            return evolve(state, current=current, previous=previous, turn=state.turn + 1, failed=())
        case Switched(status):
            return evolve(state, status=status)
        case _ if state.status != "open" or state.current not in state.members:
            pass
        case TurnRunAssigned(run) if state.run is None and state.current and state.current.agent:
            return evolve(
                state, run=run, assigned=(state.current, state.turn), count=state.count + 1
            )
        case Acted(by) | Updated(by) | Said(by) if state.current and by == state.current.name:
            return _act(state, event)
        case _:
            pass
    raise IllegalEvent(f"session {state.id!r} cannot accept {event}")


def _act(state: SessionState, event: Acted | Updated | Said) -> SessionState:
    match event:
        case Acted(by, id):
            return state if id is None else evolve(state, actions=state.actions.insert((by, id)))
        case Updated():
            return evolve(state, state=event.state, types=event.types, version=state.version + 1)
        case Said(by, content):
            return evolve(state, remarks=state.remarks.plus(Remark(by, state.turn, content)))
