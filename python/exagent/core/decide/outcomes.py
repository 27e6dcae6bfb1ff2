"""Records what attempts came to, and what they cost, whether the news is on time or late."""

from attrs import evolve

from exagent._native import measure
from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.rules.oversize import within_room
from exagent.core.rules.reentry import divergence, owed
from exagent.core.types.events import Halted, Intent, Late, Outcome
from exagent.core.types.job import Doubt, Job, ParentJob
from exagent.core.types.ledger import ZERO, Amount
from exagent.core.types.node import ROOT
from exagent.core.types.observations import Finished
from exagent.core.types.results import (
    SUCCESSES,
    Asked,
    Crashed,
    Diverged,
    Lost,
    NotStarted,
    Omitted,
    Refused,
    Result,
    Returned,
    Suspended,
    Unavailable,
    error_of,
    has_ended,
    inconclusive,
    is_refused,
)
from exagent.core.types.state import State
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import Suspend
from exagent.values.patches import keys_in
from exagent.values.runs import FINAL
from exagent.values.text import clip


def record_outcome(draft: Draft, finished: Finished, owner: str) -> int | None:
    """Record an attempt that `owner` started, unless it is settled.

    Returns the id of its node, or None if any node may have waited for it.
    """
    state = draft.state
    job = state.jobs.get(finished.job)
    if job is None:
        return ROOT
    has_children = isinstance(job, ParentJob) and bool(job.children)
    result = within_room(state, finished.result, has_slot=not has_children)
    if (intent := job.intent) and intent.attempt == finished.attempt and job.started_by == owner:
        if intent.attempt > 1 and isinstance(job, ParentJob) and isinstance(result, SUCCESSES):
            is_tool = type(intent) is Intent
            if is_tool and (children := owed(state, job, finished.asked, draft.policy)):
                result = divergence(state, children, instead=None)
        if state.patches > finished.patches_seen and _is_overtaken(state, intent, finished):
            result = Suspended(overtaken=True)
        outcome = _outcome(job, intent, result, finished.used)
        if causes := [*finished.causes]:
            has_room = measure(result) + measure(causes) <= state.slot
            outcome = evolve(outcome, causes=causes if has_room else causes[:1], told=finished.told)
        # A tool that ends while it waits in `ctx.run` has no bytes reserved for its result. Such
        # a tool is no write, so it can safely be entered again when there is room.
        if job.waiting and not byte_budget.fits(state, outcome):
            result = Suspended(wants_bytes=byte_budget.needed_for(state, outcome))
            outcome = _outcome(job, intent, result, finished.used)
        node = None if job.done else job.node
        draft.emit(outcome)
    elif (doubt := job.doubt(finished.attempt)) and (doubt.owner, doubt.ended_at) == (owner, None):
        if not has_ended(result):
            return job.node
        extra = max(0, finished.used.picodollars - doubt.charged) if finished.used else 0
        late = Late(
            job=job.id, attempt=doubt.attempt, result=result, cost=Amount(picodollars=extra)
        )
        if has_children and not byte_budget.fits(state, late):
            late = evolve(late, result=(result := Suspended()))
        _record_late(draft, doubt, late)
        node = job.node if doubt.overdue_since is None else None
    else:
        return job.node
    if type(result) is Refused:
        halt_if_unsafe(draft, result)
    return node


def record_lost_attempts(draft: Draft, dead: frozenset[str]) -> None:
    """The owner is gone, so record that nothing is known of what it had in flight."""
    for job in draft.state.all_jobs():
        if job.intent:
            draft.emit(_outcome(job, job.intent, Lost(ended=job.started_by in dead)))


def record_dead_owners(draft: Draft, dead: frozenset[str]) -> None:
    """Record that the unknown attempts of these owners have ended with their processes."""
    for job in draft.state.all_jobs():
        for doubt in job.doubts:
            if doubt.ended_at is None and doubt.owner in dead:
                late = Late(job=job.id, attempt=doubt.attempt, result=Lost(ended=True), cost=ZERO)
                _record_late(draft, doubt, late)


def suspend(draft: Draft, job: Job, why: Suspended | Diverged | None = None) -> None:
    """End the attempt of a tool that is in `ctx.run`."""
    if intent := job.intent:
        draft.emit(_outcome(job, intent, why or Suspended()))
        draft.work.append(Suspend(job=job.id, attempt=intent.attempt))


def halt_if_unsafe(draft: Draft, refusal: Refused) -> None:
    if refusal.why == "unsafe" and not draft.state.halt and draft.state.status not in FINAL:
        draft.emit(Halted("failed", "safety_violation", clip(refusal.error, DETAIL_TEXT)))


def ask_about_doubts(draft: Draft, job: Job, finding: str = "") -> None:
    """Ask a person about the unknown attempts, unless the open request already says it all."""
    ended = job.unknown_ended_at is not None
    shown = draft.state.pending[job.request] if job.request else None
    if shown and shown.raised.kind == "uncertain" and shown.after_end == ended:
        return
    parts = [
        "The outcome is unknown" + ("." if ended else ", and the attempt may still be running."),
        finding,
        error_of(job.last),
    ]
    raised = draft.request(job, WaitReason.UNKNOWN_OUTCOME, " ".join(filter(None, parts)))
    owners = (doubt.owner for doubt in job.unknown if doubt.ended_at is None)
    draft.emit(evolve(raised, owner=next(owners, None)))


def _is_overtaken(state: State, intent: Intent, finished: Finished) -> bool:
    """Whether a read has changed a part of `ctx.state` that was changed after it had looked.

    It is then run again, alone. Any other call cannot be, so its change is merged.
    """
    changes = finished.result.changes if isinstance(finished.result, Returned | Omitted) else None
    if not (changes and type(intent) is Intent and intent.effect == "read"):
        return False
    return any(state.patched_at.get(key, 0) > finished.patches_seen for key in keys_in(changes))


def _record_late(draft: Draft, doubt: Doubt, late: Late) -> None:
    """Emit late news, and tell a person if it contradicts or changes what they were asked."""
    draft.emit(late)
    after = draft.state.jobs.get(late.job)
    if after is None:
        return
    if (same := after.doubt(doubt.attempt)) and same.resolution == "disputed":
        truth = (
            "NOT_DONE, but it landed" if doubt.resolution == "not_landed" else "done, but it failed"
        )
        detail = f"Attempt {doubt.attempt} was resolved as {truth}. Check the outside world."
        draft.emit(draft.request(after, WaitReason.UNKNOWN_OUTCOME, detail, disputed=doubt.attempt))
    elif after.request and draft.state.pending[after.request].raised.kind == "uncertain":
        ask_about_doubts(draft, after)


def _outcome(job: Job, intent: Intent, result: Result, used: Amount | None = None) -> Outcome:
    cost = _cost(job, intent.hold, result, used)
    if type(result) is Crashed and not result.ended and intent.effect != "read":
        return Outcome(job.id, intent.attempt, result, cost, overdue=True)
    return Outcome(job.id, intent.attempt, result, cost)


def _cost(job: Job, hold: Amount, result: Result, used: Amount | None) -> Amount:
    """What to charge. An attempt that may have cost something is charged all that it reserved."""
    if used and job.kind == "model":
        return hold._replace(slots=0, unknown=1) if used.unknown else used
    if isinstance(result, (NotStarted, Unavailable)) and not inconclusive(result):
        return ZERO
    if job.kind == "model":
        return ZERO if type(result) is Refused else hold._replace(slots=0, unknown=1)
    if is_refused(result, "outdated"):
        return ZERO
    price = hold.picodollars
    if used:
        price = max(used.picodollars, price if inconclusive(result) else 0)
    elif price and isinstance(result, Refused | Asked):
        price = 0
    return Amount(tool_calls=hold.tool_calls, effects=hold.effects, picodollars=price)
