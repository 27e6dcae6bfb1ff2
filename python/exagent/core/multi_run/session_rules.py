"""The rules of a session: which events follow from what a participant or an operator does.

Each function returns the events to commit, or none if there is nothing to do, or raises. They are
pure, so whoever loses a race for the commit simply asks again.
"""

from collections.abc import Callable, Sequence

from attrs import evolve, frozen

from exagent.core.multi_run.session import (
    Acted,
    Joined,
    Left,
    Passed,
    Said,
    SessionCreated,
    SessionEvent,
    SessionState,
    Switched,
    TurnRunAssigned,
    Updated,
    reduce,
)
from exagent.core.multi_run.shared_budget import Consumed, Funded, consumed, run_id
from exagent.core.rules.repeats import unknown_writes
from exagent.core.types.state import State
from exagent.values.errors import DefinitionChanged, InvalidInput, OutOfTurn, RunConflict

MAX_PARTICIPANTS = 1000


@frozen(kw_only=True)
class TurnOrder:
    """Today's turn policy."""

    name: str
    choose: Callable[[SessionState], str]
    """Returns the name of the next participant. The session has at least one."""


@frozen(kw_only=True)
class Action:
    """What the current participant does, in one commit."""

    acted: Acted
    changes: Sequence[Said | Updated]
    ends_turn: bool
    to: str | None = None
    """Who is to have the next turn, if the policy is not to choose."""


def create(
    state: SessionState,
    created: SessionCreated,
    funds: Funded,
    members: Sequence[Joined],
    order: TurnOrder,
) -> list[SessionEvent]:
    events: list[SessionEvent] = [created, funds, *members]
    return _and_pass_turn(state, events, order) if members else events


def join(state: SessionState, joined: Joined, order: TurnOrder) -> list[SessionEvent]:
    if member := state.member(joined.name):
        if (member.agent, member.initiative) != (joined.agent, joined.initiative):
            raise RunConflict(f"Session {state.id!r} has another {joined.name}.")
        return []
    if len(state.members) >= MAX_PARTICIPANTS:
        raise InvalidInput(f"A session may have {MAX_PARTICIPANTS} participants.")
    _check_not_closed(state)
    return [joined] if state.current else _and_pass_turn(state, [joined], order)


def leave(state: SessionState, left: Left, order: TurnOrder) -> list[SessionEvent]:
    if not (member := state.member(left.name)):
        return []
    _check_not_closed(state)
    return _and_pass_turn(state, [left], order) if member == state.current else [left]


def switch(state: SessionState, switched: Switched) -> list[SessionEvent]:
    if state.status == switched.status:
        return []
    _check_not_closed(state)
    return [switched]


def may_act(state: SessionState, acted: Acted) -> bool:
    """False if the action has been done before. Raises if it is not this participant's turn."""
    if (acted.by, acted.id) in state.actions:
        return False
    if state.status != "open":
        raise OutOfTurn(f"Session {state.id!r} is {state.status}.")
    if state.member(acted.by) is None:
        raise OutOfTurn(f"{acted.by} is not in session {state.id!r}.")
    if state.current is None or state.current.name != acted.by:
        whose = state.current.name if state.current else "nobody"
        raise OutOfTurn(f"In session {state.id!r} it is the turn of {whose}, not of {acted.by}.")
    return True


def act(
    state: SessionState, seen: SessionState, action: Action, order: TurnOrder
) -> list[SessionEvent]:
    """Carry out an action, unless the session has changed since it was `seen`."""
    if not may_act(state, action.acted):
        return []
    if (state.turn, state.version) != (seen.turn, seen.version):
        by = action.acted.by
        raise OutOfTurn(f"{by} has acted in session {state.id!r} meanwhile. Look again.")
    if action.to is not None and not state.member(action.to):
        raise InvalidInput(f"{action.to} is not in session {state.id!r}.")
    events: list[SessionEvent] = [action.acted, *action.changes]
    return _and_pass_turn(state, events, order, action.to) if action.ends_turn else events


def assign_run(state: SessionState) -> list[SessionEvent]:
    """Give the present turn a run, if it is an agent's and has none."""
    is_due = state.status == "open" and state.run is None and state.current and state.current.agent
    return [TurnRunAssigned(run_id(state.id, state.lifetime, state.count + 1))] if is_due else []


def takes_effect(state: SessionState, run: State) -> bool:
    """Whether this final run's output is to change the session and end the turn."""
    return run.status == "succeeded" and state.run == run.id and not state.has_orphan


def discard(state: SessionState, run: State) -> list[SessionEvent]:
    """Count what a final run has cost, and take nothing else from it."""
    return [_consumed(state, run)] if state.run == run.id else []


def conclude(
    state: SessionState,
    seen: SessionState,
    run: State,
    changes: Sequence[Said | Updated],
    to: str | None,
    order: TurnOrder,
) -> list[SessionEvent]:
    """Take a successful run's result, make its changes and end the turn, in one commit.

    If the session is paused, or its shared state is no longer as `seen`, the result waits.
    """
    if not takes_effect(state, run):
        return discard(state, run)
    if state.status == "paused" or state.version != seen.version:
        return []
    # A model may name somebody who is not there, and then the policy chooses.
    to = to if to and state.member(to) else None
    return _and_pass_turn(state, [_consumed(state, run), *changes], order, to)


def _consumed(state: SessionState, run: State) -> Consumed:
    doubtful = [*state.doubtful, *([run.id] if unknown_writes(run) else [])]
    return evolve(consumed(run), doubtful=doubtful or None)


def _check_not_closed(state: SessionState) -> None:
    if state.status == "closed":
        raise OutOfTurn(f"Session {state.id!r} is closed.")


def _and_pass_turn(
    state: SessionState, events: list[SessionEvent], order: TurnOrder, to: str | None = None
) -> list[SessionEvent]:
    """The events, followed by the one that begins the next turn."""
    if to is not None:
        return [*events, Passed(to, handoff=True)]
    for event in events:
        state = reduce(state, event)
    if order.name != state.policy:
        raise DefinitionChanged(f"Session {state.id!r} needs the policy {state.policy}.")
    if not state.members:
        return [*events, Passed(None)]
    if not state.member(chosen := order.choose(state)):
        raise InvalidInput(f"The policy chose {chosen!r}, who is not in session {state.id!r}.")
    return [*events, Passed(chosen)]
