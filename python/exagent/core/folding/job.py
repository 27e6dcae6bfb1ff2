"""The life cycle of a job: what each event makes of it.

    intent -> outcome -> done
                      -> nothing happened: tried again, asked about, or closed
                      -> unknown, if it was no read: a doubt

A doubt ends with a late outcome, a later success, a reconciler's finding or a person's ruling.
Until then only an idempotent call is attempted again.
"""

from attrs import evolve

from exagent._native import canonical
from exagent.core.rules.authority import with_changes
from exagent.core.types.events import (
    Checked,
    Closed,
    Decided,
    Intent,
    ModelIntent,
    Outcome,
    Raised,
    ReconcileIntent,
)
from exagent.core.types.ledger import Amount
from exagent.core.types.results import (
    SUCCESSES,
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
    Suspended,
    Unavailable,
    has_ended,
    inconclusive,
)
from exagent.core.types.state import Approval, Doubt, Job, State
from exagent.values.messages import CallStatus, Effect, ModelResponse, ToolCall, ToolResult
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
    return "It was interrupted before it returned." if isinstance(result, Lost | Suspended) else ""


def effective(job: Job, call: ToolCall) -> ToolCall:
    """The call as its tool is to get it, after any hook."""
    hooked = job.checked and job.checked.given
    return call if hooked is None else evolve(call, args=hooked)


def after_check(job: Job, event: Checked) -> None:
    if event.problem or (job.checked and job.last is job.checked.problem):
        job.last = event.problem
    job.checked, job.gated = event, job.gated or event.gated


def after_intent(state: State, job: Job, intent: Intent) -> None:
    job.intent, job.attempts, job.started_by = intent, intent.attempt, state.owner
    if type(intent) is ReconcileIntent:
        job.consulted = (state.fence, intent.trusted)
    elif type(intent) is ModelIntent:
        if job.prompt and job.prompt.choice != intent.choice:
            job.failures = 0
        job.prompt = intent


def after_outcome(state: State, job: Job, intent: Intent, outcome: Outcome) -> None:
    job.intent, job.waiting, result = None, False, outcome.result
    if job.done or type(result) is NotStarted:
        return
    if type(intent) is ReconcileIntent:
        _reconciled(job, intent, result)
    elif type(result) is Responded and not result.response.is_whole:
        _cut_off(job, intent, result, outcome.cost)
    elif isinstance(result, SUCCESSES):
        succeed(job, result)
    elif type(result) is Refused and result.why == "outdated" and job.gated:
        job.checked = job.approval = None  # So it is validated, and shown, again.
    else:
        job.last, job.last_at = result, state.now
        job.failures += isinstance(result, Crashed | Unavailable)
        job.had_outage |= type(result) is Unavailable and result.transient
        job.overflows += type(result) is Refused and result.why == "overflow"
        if intent.effect != "read" and inconclusive(result):
            ended = state.now if has_ended(result) else None
            charged = outcome.cost.picodollars
            job.doubts += (Doubt(intent.attempt, intent.effect, job.started_by, charged, ended),)
            job.consulted = job.finding = None


def after_late(state: State, job: Job, doubt: Doubt, result: Result) -> None:
    landed = result if isinstance(result, SUCCESSES) else None
    if inconclusive(result):
        _replace(job, doubt, evolve(doubt, ended_at=state.now))
    elif doubt.ruling == ("not_landed" if landed else "landed"):
        _replace(job, doubt, evolve(doubt, ended_at=state.now, ruling="disputed"))
        # Where the call has not been attempted again, there is still time not to.
        if landed and not (job.done or job.intent or job.unknown):
            succeed(job, landed)
    else:
        _replace(job, doubt, None)
        if doubt.ruling == "open" and landed:
            succeed(job, landed)
        elif doubt.ruling == "open" and not job.unknown:
            job.request = None
            if not job.done and (doubt.effect == "write" or doubt.attempt == job.attempts):
                job.last = None if isinstance(result, NotStarted) else result


def after_close(job: Job, event: Closed) -> None:
    _finish(job, event.status, " ".join(filter(None, [event.why, error_of(job.last)])))


def after_review(job: Job, instead: Returned | Responded | Refused | None) -> None:
    job.awaits_hooks = type(instead) is Refused
    if type(instead) is Refused:
        job.veto = instead
    elif type(instead) is Responded:
        job.last = instead
    elif type(instead) is Returned and job.result:
        job.result = evolve(job.result, content=instead.value)


def after_raise(job: Job, event: Raised) -> None:
    if not event.disputed:
        job.request = event.request
    if event.kind == "approval":
        job.gated, job.approval = True, None


def after_decision(job: Job, raised: Raised, event: Decided) -> None:
    if raised.disputed:
        job.doubts = tuple(doubt for doubt in job.doubts if doubt.attempt != raised.disputed)
        return
    job.request = None
    match event.verdict:
        case Approve(args):
            _approve(job, raised, args, event.by)
        case Deny(reason):
            why = f"{event.by} denied this call" + (f": {reason}" if reason else ".")
            if job.unknown:
                job.last = Refused("failed", why)
            else:
                _finish(job, "denied", why)
        case Answer(value) if job.kind == "verify":
            job.last, job.answers = None, (*job.answers, value)
        case Answer(value):
            succeed(job, Returned(value))
        case Landed(value):
            _rule(job, landed=True)
            succeed(job, Returned(value))
        case NotLanded():
            _rule(job, landed=False)


def _approve(job: Job, raised: Raised, changes: Json, by: str) -> None:
    contract, edited = job.checked.contract if job.checked else "", None
    if job.call and changes is not None:
        expected = with_changes(job.args, changes, raised.schema)
        if canonical(expected) != canonical(job.args):
            # What was given, and not what was shown, which a validator may have masked or scaled.
            edited, given = expected, with_changes(job.call.args, changes, raised.schema)
            job.call, job.checked, job.last = evolve(job.call, args=given), None, None
            job.note = f"{by} changed the arguments of this call to {as_text(expected)}."
    job.approval = Approval(raised.digest or "", contract, edited)


def _reconciled(job: Job, intent: ReconcileIntent, result: Result) -> None:
    if isinstance(result, Returned | Omitted):
        _rule(job, landed=True)
        succeed(job, result)
    elif isinstance(result, NotFoundDone) and intent.trusted and job.unknown:
        job.cleared += job.failures > 0
        _rule(job, landed=False)
    else:
        job.finding = result


def _rule(job: Job, *, landed: bool) -> None:
    """Settle every unknown attempt."""
    for doubt in job.unknown:
        # That an idempotent call landed says nothing about any one of its attempts.
        vague = landed and doubt.effect == "idempotent"
        ruled = evolve(doubt, ruling="landed" if landed else "not_landed")
        _replace(job, doubt, None if vague else ruled)
    job.request, job.failures = None, 0
    if not job.done:
        job.last = None


def _replace(job: Job, old: Doubt, new: Doubt | None) -> None:
    if new and new.ended_at is not None and new.ruling in ("landed", "not_landed"):
        new = None
    job.doubts = tuple(filter(None, (new if doubt is old else doubt for doubt in job.doubts)))


def _cut_off(job: Job, intent: Intent, result: Responded, cost: Amount) -> None:
    job.last, job.cut, response = result, 0, result.response
    if response.finish != "length" or not isinstance(intent, ModelIntent) or not intent.cap:
        return
    if intent.lowered_for:
        job.last, job.cut = None, intent.cap
    # A reply far below its cap has met another limit, unless it is all uncounted reasoning.
    elif 2 * cost.output_tokens >= intent.cap or not (response.content.strip() or response.calls):
        job.cut = intent.cap


def succeed(job: Job, result: Success) -> None:
    job.request = None
    if job.doubts:
        job.doubts = tuple(doubt for doubt in job.doubts if doubt.ruling != "open")
    if job.done:
        return
    job.last = result
    if isinstance(result, Responded):
        job.done = result.response.is_whole
        return
    value = result.value if isinstance(result, Returned) else result.marker
    if job.kind == "model":
        succeed(job, Responded(ModelResponse(as_text(value))))
    else:
        _finish(job, "succeeded", value)


def _finish(job: Job, status: CallStatus, content: Json) -> None:
    if job.note:
        text = isinstance(content, str)
        content = f"{job.note}\n{content}" if text else {"note": job.note, "result": content}
    if job.call:
        job.result = ToolResult(job.call.id, job.call.name, status, content)
    job.done = True
    if status != "unknown":
        job.request = None
