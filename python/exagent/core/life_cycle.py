"""The life cycle of a job: what each event makes of it.

    intent -> outcome -> done
                      -> nothing happened: tried again, asked about, or closed
                      -> unknown, if it was no read: a doubt

A doubt ends with a late outcome, a later success, a reconciler's finding or a person's ruling.
Until then only an idempotent call is attempted again.
"""

from collections.abc import Iterable

from exagent._native import canonical
from exagent.core.events import (
    Checked,
    Closed,
    Decided,
    Intent,
    Late,
    ModelIntent,
    Outcome,
    Raised,
    ReconcileIntent,
)
from exagent.core.results import (
    Answer,
    Approve,
    Crashed,
    Deny,
    Landed,
    Lost,
    NotFoundDone,
    NotLanded,
    NotStarted,
    Omitted,
    Refused,
    Responded,
    Result,
    Returned,
    Success,
    Unavailable,
    has_ended,
    inconclusive,
)
from exagent.core.state import Approval, Doubt, Job, State
from exagent.values.frozen import evolve
from exagent.values.messages import CallStatus, Effect, ModelResponse, ToolResult
from exagent.values.normalise import Json, as_text


def may_repeat(job: Job, effect: Effect) -> bool:
    """Whether another attempt is safe, whatever the unknown ones did."""
    return all(effect == doubt.effect == "idempotent" for doubt in job.unknown)


def ended_at(job: Job) -> int | None:
    """When the last unknown attempt was seen to have ended, or None if one can still act."""
    times = [doubt.ended_at for doubt in job.unknown]
    return None if None in times else max(filter(None, times), default=0)


def error_of(result: Result | None) -> str:
    if isinstance(result, Refused | Crashed | Unavailable):
        return result.error
    return "It was interrupted before it returned." if isinstance(result, Lost) else ""


def after_check(job: Job, event: Checked) -> Job:
    outdated = job.checked and job.last is job.checked.problem
    last = event.problem or (None if outdated else job.last)
    return evolve(job, checked=event, gated=job.gated or event.gated, last=last)


def after_intent(state: State, job: Job, intent: Intent) -> Job:
    if type(intent) is ReconcileIntent:
        job = evolve(job, consulted=(state.fence, intent.trusted))
    return evolve(job, intent=intent, attempts=intent.attempt, started_by=state.owner)


def after_outcome(state: State, job: Job, outcome: Outcome) -> Job:
    intent, result = job.intent, outcome.result
    assert intent is not None  # For the type checker: `reduce_job` has refused the opposite.
    job = evolve(job, intent=None)
    if type(intent) is ReconcileIntent:
        return _reconciled(job, intent, result)
    if job.done or type(result) is NotStarted:
        return job
    if isinstance(result, Responded | Returned | Omitted):
        if isinstance(result, Responded) and result.response.finish != "stop":
            return _cut_off(job, intent, result)
        return _succeed(job, result)
    if intent.effect != "read" and inconclusive(result):
        ended = state.now if has_ended(result) else None
        charged = outcome.cost.picodollars
        doubt = Doubt(intent.attempt, intent.effect, job.started_by, charged, ended)
        job = evolve(job, doubts=(*job.doubts, doubt), consulted=None, finding=None)
    failed = isinstance(result, Crashed | Unavailable)
    return evolve(job, last=result, last_at=state.now, failures=job.failures + failed)


def after_late(state: State, job: Job, late: Late) -> Job:
    doubt = next(doubt for doubt in job.doubts if doubt.attempt == late.attempt)
    landed = late.result if isinstance(late.result, Responded | Returned | Omitted) else None
    if inconclusive(late.result):
        return _replace(job, doubt, evolve(doubt, ended_at=state.now))
    if doubt.ruling == ("not_landed" if landed else "landed"):
        job = _replace(job, doubt, evolve(doubt, ended_at=state.now, ruling="disputed"))
        # Where the call has not been attempted again, there is still time not to.
        untouched = not (job.done or job.intent or job.unknown)
        return _succeed(job, landed) if landed and untouched else job
    job = _replace(job, doubt, None)
    if doubt.ruling != "open":
        return job
    if landed:
        return _succeed(job, landed)
    if job.done or job.unknown:
        return job if job.unknown else evolve(job, request=None)
    if doubt.effect == "idempotent" and late.attempt != job.attempts:
        return evolve(job, request=None)
    return evolve(job, request=None, last=None if type(late.result) is NotStarted else late.result)


def after_close(job: Job, event: Closed) -> Job:
    return _finish(job, event.status, " ".join(filter(None, [event.why, error_of(job.last)])))


def after_raise(job: Job, event: Raised) -> Job:
    if event.kind == "approval":
        return evolve(job, request=event.request, gated=True, approval=None)
    return job if event.disputed else evolve(job, request=event.request)


def after_decision(job: Job, raised: Raised, event: Decided) -> Job:
    if raised.disputed:
        return evolve(job, doubts=tuple(d for d in job.doubts if d.attempt != raised.disputed))
    job = evolve(job, request=None)
    match event.verdict:
        case Approve(args):
            return _approve(job, raised.digest or "", args, event.by)
        case Deny(reason):
            why = f"{event.by} denied this call" + (f": {reason}" if reason else ".")
            if job.unknown:
                return evolve(job, last=Refused("failed", why))
            return _finish(job, "denied", why)
        case Answer(value) if job.kind == "verify":
            return evolve(job, last=None, answers=(*job.answers, value))
        case Answer(value):
            return _succeed(job, Returned(value))
        case Landed(value):
            return _succeed(_rule(job, landed=True), Returned(value))
        case NotLanded():
            return _rule(job, landed=False)


def _approve(job: Job, digest: str, edit: Json, by: str) -> Job:
    contract = job.checked.contract if job.checked else ""
    edited = edit is not None and canonical(edit) != canonical(job.args)
    job = evolve(job, approval=Approval(digest, contract, edited))
    if not edited or job.call is None:
        return job
    note = f"{by} changed the arguments of this call to {as_text(edit)}."
    return evolve(job, call=evolve(job.call, args=edit), checked=None, last=None, note=note)


def _reconciled(job: Job, intent: ReconcileIntent, result: Result) -> Job:
    if job.done:
        return job
    if isinstance(result, Returned | Omitted):
        return _succeed(_rule(job, landed=True), result)
    if isinstance(result, NotFoundDone) and intent.trusted and job.unknown:
        return _rule(evolve(job, cleared=job.cleared + (job.failures > 0)), landed=False)
    return evolve(job, finding=result)


def _rule(job: Job, *, landed: bool) -> Job:
    """Settle every unknown attempt."""
    doubts = (
        evolve(doubt, ruling="landed" if landed else "not_landed")
        if doubt.ruling == "open"
        else doubt
        for doubt in job.doubts
        # One idempotent attempt that landed says nothing about the others.
        if not (landed and doubt.effect == "idempotent" and doubt.ruling == "open")
    )
    last = job.last if job.done else None
    return evolve(job, doubts=_remembered(doubts), request=None, last=last, failures=0)


def _replace(job: Job, old: Doubt, new: Doubt | None) -> Job:
    doubts = (new if doubt is old else doubt for doubt in job.doubts)
    return evolve(job, doubts=_remembered(filter(None, doubts)))


def _remembered(doubts: Iterable[Doubt]) -> tuple[Doubt, ...]:
    return tuple(d for d in doubts if d.ended_at is None or d.ruling in ("open", "disputed"))


def _cut_off(job: Job, intent: Intent, result: Responded) -> Job:
    if (
        isinstance(intent, ModelIntent)
        and intent.lowered_for
        and result.response.finish == "length"
    ):
        return evolve(job, last=None, cut=(intent.lowered_for, intent.cap or 0))
    return evolve(job, last=result)


def _succeed(job: Job, result: Success) -> Job:
    if job.doubts:
        job = evolve(job, doubts=tuple(d for d in job.doubts if d.ruling != "open"))
    if job.done:
        return evolve(job, request=None)
    if isinstance(result, Responded):
        return evolve(job, last=result, request=None, done=result.response.finish == "stop")
    value = result.value if isinstance(result, Returned) else result.marker
    if job.kind == "model":
        return _succeed(job, Responded(ModelResponse(as_text(value))))
    return _finish(evolve(job, last=result), "succeeded", value)


def _finish(job: Job, status: CallStatus, content: Json) -> Job:
    if job.note:
        text = isinstance(content, str)
        content = f"{job.note}\n{content}" if text else {"note": job.note, "result": content}
    result = ToolResult(job.call.id, job.call.name, status, content) if job.call else None
    return evolve(
        job, done=True, result=result, request=job.request if status == "unknown" else None
    )
