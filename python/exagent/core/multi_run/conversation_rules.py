"""What may happen next in a conversation. Each function gives the events for it, or raises."""

from attrs import evolve

from exagent._native import digest, measure
from exagent.core.multi_run.conversation import (
    ConversationEvent,
    ConversationState,
    Due,
    Queued,
    TurnOpened,
    reduce,
)
from exagent.core.multi_run.errands import (
    Allotted,
    detached_by,
)
from exagent.core.multi_run.shared_budget import (
    Consumed,
    run_id,
)
from exagent.core.rules.byte_budget import DEFAULT_BYTES
from exagent.core.rules.limits import raised_limits
from exagent.core.types.ledger import Limits, in_units
from exagent.core.types.node import ROOT
from exagent.core.types.state import State
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import InvalidInput, QueueFull, RunConflict
from exagent.values.patches import difference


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
    imported = measure(state.imported) if state.imported and not state.turns else 0
    if (size := measure(message.content) + measure(state.context) + imported) > most:
        what = "The message with its history" if imported else "The message"
        raise InvalidInput(f"{what} takes {size} bytes, and a turn has room for {most}.")
    if to_answer and state.may_open_turn and not state.queue:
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
    return [*events, _turned(state, state.queue[0])] if state.may_open_turn and state.queue else []


def consume(state: ConversationState, event: Consumed, run: State) -> list[ConversationEvent]:
    """The events that take a final run's result, or none if somebody else has taken it.

    If the run heard a message that this state lacks, the state is old and its commit will fail.
    """
    if event.run != state.run:
        return []
    root = run.agent(ROOT)
    event = evolve(
        event,
        heard=[id for id in event.heard if id in state.seen],
        agent=root.holder if root.has_moved else None,
        changes=difference(run.first_user_state, run.user_state) or None if run.patches else None,
    )
    return [event, *detached_by(run)] if root.detours and not state.resets else [event]


def allot(state: ConversationState, run: str, totals: Limits) -> list[ConversationEvent]:
    """The event that gives an errand the share with which it can be extended to these totals."""
    share, left = state.budget.held.get(run), state.budget.left
    if share is None or not (raised := raised_limits(share, totals)):
        return []
    if state.run:
        raise InvalidInput(
            f"The open turn of {state.id!r} has all that is left of its budget. Extend this run "
            "when that turn has ended."
        )
    for name, total in raised.items():
        if total - share[name] > left[name]:
            raise InvalidInput(
                f"{state.id!r} has only {name}={in_units(name, left[name])} left. Extend its "
                "budget first."
            )
    return [Allotted(run, share | raised)]


def _turned(state: ConversationState, message: Queued) -> TurnOpened:
    return TurnOpened(message.id, run_id(state.id, state.lifetime, state.count + 1))
