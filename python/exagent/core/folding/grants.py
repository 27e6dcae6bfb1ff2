"""Folds a run's grants, and charges its attempts to them."""

from exagent.core.rules.byte_budget import SMALL_EVENT
from exagent.core.rules.grants import GRANT_MS, accounts_of
from exagent.core.rules.limits import absence
from exagent.core.types.events import Declined, Granted, GrantEvent, Intent
from exagent.core.types.job import Job
from exagent.core.types.ledger import Amount, Use
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent

FIRST_ABSENCE_MS = 15_000
"""A run that an account has declined asks again after this long, in case grants have come back."""


def reduce_grant(state: State, event: GrantEvent) -> None:
    is_known = isinstance(event, Granted) and event.id in state.grants
    if state.status != "running" or is_known:
        raise IllegalEvent(f"run {state.id!r} cannot accept {event}")
    close_grant(state)
    if isinstance(event, Granted):
        state.grant, state.declines = event, 0
        state.lapses_at = min(state.now + GRANT_MS, event.until or state.now + GRANT_MS)
        state.grants = state.grants.insert(event.id, dict.fromkeys(event.shares, Use()))
        state.reserved_bytes += SMALL_EVENT
        for node, (declined, ask_again_at) in state.declined.items():
            if declined.account in event.shares and ask_again_at <= state.now:
                state.declined = state.declined.remove(node)
    elif isinstance(event, Declined):
        state.declines += not any(again for _, again in state.declined.values())
        again = state.now + absence(FIRST_ABSENCE_MS, max(state.declines - 1, 0))
        again = min(again, event.resets_at or again)
        state.declined = state.declined.insert(event.node, (event, again))


def close_grant(state: State) -> None:
    if state.grant:
        state.grant, state.reserved_bytes = None, state.reserved_bytes - SMALL_EVENT


def after_intent(state: State, job: Job, intent: Intent) -> None:
    if not (accounts := accounts_of(state, intent)):
        return
    grant = state.grant
    if grant is None or not grant.shares.keys() >= {*accounts}:
        raise IllegalEvent(f"job {job.id} of run {state.id!r} has no grant to draw on")
    uses, job.drawn = {**state.grants[grant.id]}, (grant.id, accounts)
    for account in accounts:
        spent, held = uses[account]
        uses[account] = Use(spent, held.plus(intent.hold))
    state.grants = state.grants.insert(grant.id, uses)


def after_outcome(state: State, job: Job, hold: Amount, cost: Amount) -> None:
    """The cost goes to the grant that admitted the attempt, and so to that one's period."""
    if job.drawn:
        (id, accounts), job.drawn = job.drawn, None
        uses = {**state.grants[id]}
        for account in accounts:
            spent, held = uses[account]
            uses[account] = Use(spent.plus(cost), held.minus(hold))
        state.grants = state.grants.insert(id, uses)
