"""Records what attempts came to: at their cost, within their slot, on time or late."""

from attrs import evolve

from exagent._native import digest, measure
from exagent.core.decide.draft import Draft
from exagent.core.folding import job as life_cycle
from exagent.core.rules import byte_budget
from exagent.core.types.events import Halted, Late, Outcome
from exagent.core.types.ledger import ZERO, Amount
from exagent.core.types.observations import Finished
from exagent.core.types.results import (
    Asked,
    Lost,
    NotStarted,
    Omitted,
    Refused,
    Responded,
    Result,
    Returned,
    Suspended,
    Unavailable,
    has_ended,
    inconclusive,
)
from exagent.core.types.state import ROOT, Doubt, Job
from exagent.core.types.work import Suspend
from exagent.values.files import MARK
from exagent.values.normalise import Json, as_text
from exagent.values.runs import FINAL
from exagent.values.text import clip

MAX_CALLS = 1000
"""In one response."""
MAX_MARKERS = 100
"""In one result."""


def record(draft: Draft, finished: Finished, owner: str) -> int:
    """Record an attempt that `owner` started, unless it is settled already. Gives its node."""
    job = draft.state.jobs.get(finished.job)
    if job is None:
        return ROOT
    result = within(draft.state.slot, finished.result)
    if job.intent and job.intent.attempt == finished.attempt and job.started_by == owner:
        if job.waiting and not byte_budget.has(
            draft.state, size := measure(result) + byte_budget.CLOSE
        ):
            result = Suspended(size)  # It ended without its slot, and is safe to run again.
        cost = _cost(job, job.intent.hold, result, finished.used)
        draft.emit(Outcome(job.id, finished.attempt, result, cost))
    elif (doubt := job.doubt(finished.attempt)) and (doubt.owner, doubt.ended_at) == (owner, None):
        if not has_ended(result):
            return job.node
        if job.children and not byte_budget.has(draft.state, measure(result) + byte_budget.CLOSE):
            result = Suspended()
        extra = max(0, finished.used.picodollars - doubt.charged) if finished.used else 0
        _record_late(draft, job, doubt, result, Amount(picodollars=extra))
    else:
        return job.node
    if type(result) is Refused:
        halt_if_unsafe(draft, result)
    return job.node


def lose_flights(draft: Draft, dead: frozenset[str]) -> None:
    """The owner is gone, and nothing is known of what it had in flight."""
    for job in draft.state.all_jobs():
        if job.intent:
            lost = Lost(ended=job.started_by in dead)
            cost = _cost(job, job.intent.hold, lost, None)
            draft.emit(Outcome(job.id, job.intent.attempt, lost, cost))


def suspend(draft: Draft, job: Job, wants_bytes: int = 0) -> None:
    """End the attempt of a tool that is in `ctx.run`."""
    if intent := job.intent:
        result = Suspended(wants_bytes)
        draft.emit(Outcome(job.id, intent.attempt, result, _cost(job, intent.hold, result, None)))
        draft.work.append(Suspend(job.id, intent.attempt))


def bury(draft: Draft, dead: frozenset[str]) -> None:
    for job in draft.state.all_jobs():
        for doubt in job.doubts:
            if doubt.ended_at is None and doubt.owner in dead:
                _record_late(draft, job, doubt, Lost(ended=True), ZERO)


def halt_if_unsafe(draft: Draft, refusal: Refused) -> None:
    if refusal.why == "unsafe" and not draft.state.halt and draft.state.status not in FINAL:
        draft.emit(
            Halted("failed", "safety_violation", clip(refusal.error, byte_budget.DETAIL_TEXT))
        )


def raise_doubt(draft: Draft, job: Job, finding: str = "") -> None:
    """Ask a person about the unknown attempts, unless the open request already says it all."""
    ended = life_cycle.ended_at(job) is not None
    shown = draft.state.pending[job.request] if job.request else None
    if shown and shown.raised.kind == "uncertain" and shown.after_end == ended:
        return
    parts = [
        "The outcome is unknown" + ("." if ended else ", and the attempt may still be running."),
        finding,
        life_cycle.error_of(job.last),
    ]
    draft.emit(draft.request(job, "uncertain", " ".join(filter(None, parts))))


def _record_late(draft: Draft, job: Job, doubt: Doubt, result: Result, cost: Amount) -> None:
    draft.emit(Late(job.id, doubt.attempt, result, cost))
    after = draft.state.jobs.get(job.id)
    if after is None:
        return
    if (same := after.doubt(doubt.attempt)) and same.ruling == "disputed":
        truth = "NOT_DONE, but it landed" if doubt.ruling == "not_landed" else "done, but it failed"
        detail = f"Attempt {doubt.attempt} was resolved as {truth}. Check the outside world."
        draft.emit(draft.request(after, "uncertain", detail, disputed=doubt.attempt))
    elif after.request and draft.state.pending[after.request].raised.kind == "uncertain":
        raise_doubt(draft, after)


def _cost(job: Job, hold: Amount, result: Result, used: Amount | None) -> Amount:
    if job.kind == "model" and used:
        return hold._replace(slots=0, unknown=1) if used.unknown else used
    if isinstance(result, (NotStarted, Unavailable)) and not inconclusive(result):
        return ZERO
    if job.kind == "model":
        return ZERO if type(result) is Refused else hold._replace(slots=0, unknown=1)
    if type(result) is Refused and result.why == "outdated":
        return ZERO
    price = hold.picodollars
    if used:
        price = max(used.picodollars, price if inconclusive(result) else 0)
    elif price and isinstance(result, Refused | Asked):
        price = 0
    return Amount(0, 0, hold.tool_calls, hold.effects, 0, 0, 0, 0, price)


def within(slot: int, result: Result) -> Result:
    """The result, or what stands for it if it is too large to store."""
    size = measure(result.value if type(result) is Returned else result)
    if type(result) is Responded:
        calls = len(result.response.calls)
        if calls > MAX_CALLS:
            return Refused("failed", f"The response has {calls} calls; the limit is {MAX_CALLS}.")
        size += calls * byte_budget.CLOSE
    if size <= slot:
        return result
    if isinstance(result, Returned):
        return Omitted(_small_fields(result.value, slot) or _marker(result.value, size, slot))
    if isinstance(result, Refused):
        return evolve(result, evidence=_marker(result.evidence, size, slot))
    return Refused("failed", f"The reply takes {size} bytes to store, and the slot is {slot}.")


def _small_fields(value: Json, slot: int) -> Json:
    """A marker that keeps an object's smaller fields, such as a receipt, if that is any use."""
    if type(value) is not dict or "omitted" in value or MARK in value:
        return None
    sizes = {key: measure(item) for key, item in value.items()}
    large = [key for key, size in sizes.items() if size > slot // 8]
    if not 0 < len(large) < min(len(value), MAX_MARKERS):
        return None
    kept = value | {key: _marker(value[key], sizes[key], slot) for key in large}
    kept["omitted"] = f"Its large fields are left out, since only {slot} bytes can be stored."
    return kept if measure(kept) <= slot else None


def _marker(value: Json, size: int, slot: int) -> Json:
    text, shown = as_text(value), min(slot // 32, 1000)
    return {
        "omitted": f"The value is larger than the {slot} bytes that can be stored.",
        "size": size,
        "digest": digest(value),
        "head": text[:shown],
        "tail": text[-shown:],
    }
