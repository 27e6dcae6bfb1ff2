"""A conversation: a queue of messages, and the runs that have answered them, one at a time.

    queued -> turn (a run's id is committed) -> the run is created and driven -> consumed

The messages of a turn stay in its run. This record has no owner: any process may take the next
step, and each step is safe to race for, since the journal's CAS lets one win.
"""

from typing import TypeAlias

from attrs import evolve, field, frozen
from rpds import HashTrieMap

from exagent._native import digest, measure
from exagent.core.multi_run.shared_budget import (
    NO_TAGS,
    Consumed,
    Funded,
    Parked,
    SharedBudget,
    Tagged,
    run_id,
)
from exagent.core.rules.byte_budget import DEFAULT_BYTES
from exagent.core.types.events import Tick
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import IllegalEvent, InvalidInput, QueueFull, RunConflict
from exagent.values.log import Log
from exagent.values.normalise import Json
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
)


@frozen
class Turn:
    """A finished turn, whose run holds its messages."""

    run: str
    start: int
    """The position of its first message in the history."""


@frozen
class ConversationState:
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

    @property
    def status(self) -> str:
        return (
            "busy" if self.run else "ready" if self.queue else "waiting" if self.later else "idle"
        )

    @property
    def alarm(self) -> int | None:
        return self.later[0].at if self.status == "waiting" else None

    @property
    def runs(self) -> list[str]:
        """The runs that the conversation still needs, which must not be pruned."""
        return [*(turn.run for turn in self.turns), *filter(None, [self.run])]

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
            )
        case _ if not state.lifetime:
            pass
        case Funded():
            return evolve(state, budget=state.budget.after_funding(event))
        case Tagged():
            return evolve(state, tags=event)
        case Queued() if event.id not in state.seen:
            seen = state.seen.insert(event.id, (digest(event.content), None))
            if event.at is not None:
                later = sorted((*state.later, event), key=lambda each: each.at or 0)
                return evolve(state, later=tuple(later), seen=seen)
            place = _place_of_steer(state) if event.steers else len(state.queue)
            queue = (*state.queue[:place], event, *state.queue[place:])
            return evolve(state, queue=queue, seen=seen)
        case Due(message) if state.later and state.later[0].id == message:
            return evolve(state, queue=(*state.queue, state.later[0]), later=state.later[1:])
        case TurnOpened(message, run) if state.status == "ready" and state.queue[0].id == message:
            seen = state.seen.insert(message, (state.seen[message][0], run))
            asked, queue, count = state.queue[0], state.queue[1:], state.count + 1
            return evolve(state, asked=asked, run=run, queue=queue, count=count, seen=seen)
        case Parked() if event.run == state.run:
            return evolve(state, parked=event)
        case Consumed() if event.run == state.run and all(id in state.seen for id in event.heard):
            after = _consume(state, event)
            return _forget(after) if state.resets else after
        case Reset():
            return evolve(state, resets=True) if state.run else _forget(state)
        case _:
            pass
    raise IllegalEvent(f"conversation {state.id!r} cannot accept {event}")


def enqueue(
    state: ConversationState, message: Queued, *, to_answer: bool
) -> list[ConversationEvent]:
    """The events that accept a message, or none if it has been accepted before.

    If the sender is going `to_answer` it and nothing is ahead of it, they also open its turn.
    """
    if message.id in state.seen:
        if state.seen[message.id][0] != digest(message.content):
            raise RunConflict(f"Conversation {state.id!r} has another message {message.id!r}.")
        if to_answer and any(each.id == message.id for each in state.later):
            raise RunConflict(f"Conversation {state.id!r} keeps {message.id!r} for a later time.")
        return []
    most = min(MAX_SLOT, state.budget.funds.turn_limits.get("bytes", DEFAULT_BYTES) // 2)
    if (size := measure(message.content) + measure(state.context)) > most:
        raise InvalidInput(f"The message takes {size} bytes, and a turn has room for {most}.")
    if to_answer and not (state.run or state.queue):
        return [message, _turned(state, message)]
    if (count := len(state.queue) + len(state.later)) >= state.capacity:
        raise QueueFull(
            f"Conversation {state.id!r} has {count} messages waiting, which is its "
            f"limit ({QueueFull.reason}). Send this one again when some have been answered."
        )
    return [message]


def due(state: ConversationState, now: int) -> list[ConversationEvent]:
    return [Due(each.id) for each in state.later if (each.at or 0) <= now]


def open_turn(state: ConversationState, now: int) -> list[ConversationEvent]:
    for event in (events := due(state, now)):
        state = reduce(state, event)
    return [*events, _turned(state, state.queue[0])] if state.status == "ready" else []


def consume(state: ConversationState, event: Consumed) -> list[ConversationEvent]:
    """The event that takes a final run's result, or none if somebody else has taken it.

    If the run heard a message that this state lacks, the state is old and its commit will fail.
    """
    heard = [id for id in event.heard if id in state.seen]
    return [evolve(event, heard=heard)] if event.run == state.run else []


def _place_of_steer(state: ConversationState) -> int:
    """A steering message goes before all that wait, except the one that opens the next turn."""
    first = 0 if state.run else 1
    others = (n for n, each in enumerate(state.queue[first:], first) if not each.steers)
    return next(others, len(state.queue))


def _forget(state: ConversationState) -> ConversationState:
    return evolve(state, turns=Log(), length=0, resets=False)


def _turned(state: ConversationState, message: Queued) -> TurnOpened:
    return TurnOpened(message.id, run_id(state.id, state.lifetime, state.count + 1))


def _consume(state: ConversationState, event: Consumed) -> ConversationState:
    seen = state.seen
    for id in event.heard:
        seen = seen.insert(id, (seen[id][0], event.run))
    return evolve(
        state,
        budget=state.budget.after(event),
        queue=tuple(each for each in state.queue if each.id not in event.heard),
        asked=None,
        run=None,
        parked=None,
        turns=state.turns.plus(Turn(event.run, state.length)),
        length=state.length + event.messages,
        seen=seen,
        doubtful=tuple(event.doubtful or ()),
    )
