"""A conversation: a queue of messages, and the runs that have answered them, one at a time.

    queued -> turn (a run's id is committed) -> the run is created and driven -> consumed

The messages of a turn stay in its run. This record has no owner: any process may take the next
step, and each step is safe to race for, since the journal's CAS lets one win.
"""

from typing import TypeAlias

from attrs import Factory, evolve, field, frozen
from rpds import HashTrieMap

from exagent._native import digest
from exagent.core.multi_run.errands import (
    MAX_OPEN,
    MAX_UNPROMPTED,
    Allotted,
    Detached,
    Errand,
    Launched,
    Reported,
    shared_out,
)
from exagent.core.multi_run.shared_budget import (
    NO_TAGS,
    Consumed,
    Funded,
    Parked,
    SharedBudget,
    Tagged,
)
from exagent.core.types.copy_on_write import Editable, editable
from exagent.core.types.events import Tick
from exagent.core.types.job import Write
from exagent.core.types.policy import Background
from exagent.values.errors import IllegalEvent
from exagent.values.log import Log
from exagent.values.normalise import Json
from exagent.values.patches import patched
from exagent.values.type_notes import Types


@frozen
class ConversationCreated:
    """The conversation begins."""

    id: str
    lifetime: str
    agent: str
    context: Json
    capacity: int
    """How many messages may wait in its queue."""
    context_types: Types = field(default=None, kw_only=True)
    history: list[Json] | None = field(default=None, kw_only=True)
    """The messages that it was begun with. Its first turn takes them into its own run."""
    state: Json = field(default=None, kw_only=True)
    """What `ctx.state` begins as, unless that is empty."""


@frozen
class Queued:
    """A message is accepted."""

    id: str
    content: Json
    steers: bool
    """Whether the message is to join the open turn, or else the next one, instead of starting its
    own. If that turn ends before reading it, it starts the turn after."""
    at: int | None = field(default=None, kw_only=True)
    """The time until which it is kept out of the queue."""


@frozen
class Due:
    """The time of the earliest message that was sent for later has come, so it joins the queue."""

    message: str


@frozen
class TurnOpened:
    """The first message of the queue becomes the open turn, which this run is to answer."""

    message: str
    run: str


@frozen
class Reset:
    """The history starts afresh, after any open turn. The queue and what was spent remain."""

    by: str


@frozen
class Transferred:
    """The next turn is to begin with a handoff to this agent."""

    to: str
    by: str


@frozen
class StateChanged:
    """Code outside the turns has changed `ctx.state` by this patch."""

    changes: Json
    by: str


ConversationEvent: TypeAlias = (
    Tick
    | ConversationCreated
    | Funded
    | Tagged
    | Queued
    | Due
    | TurnOpened
    | Parked
    | Consumed
    | Reset
    | Transferred
    | StateChanged
    | Detached
    | Launched
    | Allotted
    | Reported
)


@frozen
class Turn:
    """A finished turn, whose run holds its messages."""

    run: str
    start: int
    """The position of its first message in the history."""
    message: str
    """The id of the message that it has answered."""


@editable
class ConversationState(Editable):
    """The fold of the journal of a conversation."""

    id: str = ""
    lifetime: str = ""
    agent: str = ""
    context: Json = None
    context_types: Types = None
    capacity: int = 0
    budget: SharedBudget = SharedBudget()
    tags: Tagged = NO_TAGS
    queue: tuple[Queued, ...] = ()
    later: tuple[Queued, ...] = ()
    """The messages whose time has yet to come, earliest first."""
    asked: Queued | None = None
    """The message that the open turn answers."""
    run: str | None = None
    """The id of the run of the open turn. That run may not have been created yet."""
    parked: Parked | None = None
    resets: bool = False
    """Whether the history is to start afresh when the open turn ends."""
    count: int = 0
    """How many turns it has ever opened."""
    turns: Log[Turn] = Log()
    """The turns that make up the history."""
    length: int = 0
    """How many messages the history has."""
    seen: "HashTrieMap[str, tuple[str, str | None]]" = HashTrieMap()
    """For each message ever taken: its digest, and the run that it went to."""
    doubtful: tuple[str, ...] = ()
    """The runs that had a write unknown when the last turn ended. A reset does not forget them."""

    # What it was begun with
    imported: list[Json] | None = None
    """The messages that come before its turns, until a reset."""
    imported_digest: str = ""
    first_user_state: Json = Factory(dict)
    user_state: Json = Factory(dict)

    # Who has it
    holder: str | None = None
    """The agent that a handoff has left it with."""
    transfer: str | None = None
    """The agent that the next turn is to go to."""
    open_transfer: str | None = None
    """The same for the open turn."""

    # Its background calls
    errands: dict[str, Errand] = Factory(dict)
    outcomes: dict[str, Reported] = Factory(dict)
    """Those that are queued, or that the open turn tells of."""
    unprompted: int = 0
    """How many turns in a row have told of one."""

    @property
    def status(self) -> str:
        if self.run:
            return "busy"
        if self.queue or (self.errands and self.unlaunched):
            return "ready"
        return "waiting" if self.later or self.errands else "idle"

    @property
    def has_a_past(self) -> bool:
        """Whether a reset would change anything."""
        is_changed = self.user_state != self.first_user_state
        return bool(self.turns or self.run or self.imported or self.transfer or is_changed)

    @property
    def unlaunched(self) -> list[Detached]:
        """No turn opens while there are any, so that the conversation stays due for a worker.

        One that is judged by what others did does not count until those before it have ended.
        """
        alone = [id for id, each in self.errands.items() if each.detached.needs.is_alone]
        ready = (each for id, each in self.errands.items() if id not in alone[1:])
        return [each.detached for each in ready if not each.is_launched]

    @property
    def may_open_turn(self) -> bool:
        return not (self.run or (self.errands and self.unlaunched))

    @property
    def background(self) -> Background:
        if not (self.errands or self.outcomes):
            return Background((), MAX_OPEN)
        unread = [(it.detached.assignment.call, it.detached.args) for it in self.errands.values()]
        unread += ((it.call, it.args) for id, it in self.outcomes.items() if not self.run_of(id))
        calls = [Write(0, call, args, None, once=True) for call, args in unread]
        room = MAX_OPEN - len(calls) if self.unprompted < MAX_UNPROMPTED else 0
        return Background(calls, room)

    @property
    def alarm(self) -> int | None:
        return self.later[0].at if self.later and self.status == "waiting" else None

    @property
    def runs(self) -> list[str]:
        """The runs that the conversation still needs, which must not be pruned."""
        return [*(turn.run for turn in self.turns), *filter(None, [self.run]), *self.errands]

    def run_of(self, message: str) -> str | None:
        return self.seen[message][1]


def reduce(state: ConversationState, event: ConversationEvent) -> ConversationState:
    match event:
        case Tick():
            return state
        case ConversationCreated(id, lifetime, agent, context, capacity) if not state.lifetime:
            return ConversationState(
                id=id,
                lifetime=lifetime,
                agent=agent,
                context=context,
                context_types=event.context_types,
                capacity=capacity,
                imported=event.history,
                imported_digest=digest(event.history),
                first_user_state=event.state or {},
                user_state=event.state or {},
            )
        case _ if not state.lifetime:
            pass
        case Funded():
            return state.changed(
                budget=shared_out(state.budget.after_funding(event), state.errands.values())
            )
        case Tagged():
            return state.changed(tags=event)
        case Queued() if event.id not in state.seen:
            seen = state.seen.insert(event.id, (digest(event.content), None))
            if event.at is not None:
                later = sorted((*state.later, event), key=lambda each: each.at or 0)
                return state.changed(later=tuple(later), seen=seen)
            place = _place_of_steer(state) if event.steers else len(state.queue)
            queue = (*state.queue[:place], event, *state.queue[place:])
            return state.changed(queue=queue, seen=seen)
        case Due(message) if state.later and state.later[0].id == message:
            return state.changed(queue=(*state.queue, state.later[0]), later=state.later[1:])
        case TurnOpened(message) if state.may_open_turn and _is_first(state, message):
            return _open(state, event)
        case Parked() if event.run == state.run:
            return state.changed(parked=event)
        case Consumed() if event.run == state.run and all(id in state.seen for id in event.heard):
            after = _consume(state, event)
            return _forget(after) if state.resets else after
        case Reset():
            return state.changed(resets=True) if state.run else _forget(state)
        case StateChanged(changes):
            return state.changed(user_state=patched(state.user_state, changes))
        case Transferred(to):
            return state.changed(transfer=to)
        case Detached(run) if not (state.run or run in state.errands or run in state.seen):
            errands = state.errands | {run: Errand(event)}
            return state.changed(errands=errands, budget=shared_out(state.budget, errands.values()))
        case Launched(run) if run in state.errands:
            launched = evolve(state.errands[run], is_launched=True)
            return state.changed(errands=state.errands | {run: launched})
        case Allotted(run) if run in state.errands:
            return state.changed(budget=state.budget.holding(run, event.limits))
        case Reported(run) if run in state.errands:
            return _report(state, event)
        case _:
            pass
    raise IllegalEvent(f"conversation {state.id!r} cannot accept {event}")


def _is_first(state: ConversationState, message: str) -> bool:
    return bool(state.queue) and state.queue[0].id == message


def _open(state: ConversationState, event: TurnOpened) -> ConversationState:
    return state.changed(
        asked=state.queue[0],
        run=event.run,
        queue=state.queue[1:],
        count=state.count + 1,
        seen=state.seen.insert(event.message, (state.seen[event.message][0], event.run)),
        transfer=None,
        open_transfer=state.transfer,
        unprompted=state.unprompted + 1 if event.message in state.outcomes else 0,
    )


def _report(state: ConversationState, event: Reported) -> ConversationState:
    """An outcome is queued even if the queue is full, since it could not be sent again."""
    errands = {id: each for id, each in state.errands.items() if id != event.run}
    after = state.changed(
        errands=errands,
        budget=state.budget.after(event).holding(event.run, None),
        doubtful=(*state.doubtful, event.run) if event.is_doubtful else state.doubtful,
    )
    if state.errands[event.run].is_forgotten:
        return after
    return after.changed(
        user_state=patched(state.user_state, event.changes or []),
        outcomes=state.outcomes | {event.run: event},
        queue=(*state.queue, Queued(event.run, event.notice, steers=False)),
        seen=state.seen.insert(event.run, ("", None)),
    )


def _place_of_steer(state: ConversationState) -> int:
    """A steering message goes before all that wait, except the one that opens the next turn."""
    first = 0 if state.run else 1
    others = (n for n, each in enumerate(state.queue[first:], first) if not each.steers)
    return next(others, len(state.queue))


def _forget(state: ConversationState) -> ConversationState:
    return state.changed(
        turns=Log(),
        length=0,
        resets=False,
        imported=None,
        user_state=state.first_user_state,
        holder=None,
        transfer=None,
        errands={id: evolve(each, is_forgotten=True) for id, each in state.errands.items()},
        outcomes={},
        queue=tuple(each for each in state.queue if each.id not in state.outcomes),
    )


def _consume(state: ConversationState, event: Consumed) -> ConversationState:
    seen = state.seen
    for id in event.heard:
        seen = seen.insert(id, (seen[id][0], event.run))
    # A turn that was stopped before its handoff leaves that to the next one.
    unmade = (
        None
        if event.agent or state.open_transfer == (state.holder or state.agent)
        else state.open_transfer
    )
    asked = state.asked.id if state.asked else ""
    return state.changed(
        budget=state.budget.after(event),
        queue=tuple(each for each in state.queue if each.id not in event.heard),
        asked=None,
        run=None,
        parked=None,
        turns=state.turns.plus(Turn(event.run, state.length, asked)),
        length=state.length + event.messages,
        seen=seen,
        doubtful=tuple(event.doubtful or ()),
        user_state=patched(state.user_state, event.changes) if event.changes else state.user_state,
        holder=event.agent or state.holder,
        transfer=state.transfer or unmade,
        open_transfer=None,
        outcomes={id: each for id, each in state.outcomes.items() if id != asked},
    )
