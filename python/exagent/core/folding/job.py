"""What each event makes of the job that it is about. `types/phases.py` has the overview.

An attempt that is not a read, and whose outcome is unknown, becomes a doubt. A doubt ends with a
late outcome, a later success, a reconciler's finding or a person's decision. Until then, only an
idempotent job is attempted again.
"""

from attrs import evolve

from exagent._native import canonical
from exagent.core.rules.authority import with_changes
from exagent.core.rules.model_calls import loop_of
from exagent.core.rules.reentry import SAME
from exagent.core.rules.votes import stricter
from exagent.core.types.events import (
    Checked,
    Closed,
    Decided,
    Handling,
    Intent,
    ModelIntent,
    Outcome,
    Raised,
    ReconcileIntent,
    Replaced,
    Reviewed,
    Served,
    Voted,
)
from exagent.core.types.job import Doubt, Job, ModelJob, ParentJob, ToolJob, VerifyJob, Vote
from exagent.core.types.ledger import Amount
from exagent.core.types.results import (
    SUCCESSES,
    UNEXPECTED,
    Crashed,
    Diverged,
    Lost,
    NotFoundDone,
    NotStarted,
    Omitted,
    Refused,
    Responded,
    Result,
    Returned,
    Success,
    Suspended,
    Unavailable,
    error_of,
    has_ended,
    inconclusive,
    is_refused,
)
from exagent.core.types.state import Pending, State
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded
from exagent.values.messages import CallStatus, ModelResponse, ToolResult
from exagent.values.normalise import Json, as_text
from exagent.values.text import clip
from exagent.values.type_notes import FROM_MODEL, RETURNS, Types, overlaid

EXPIRED = "This call was not approved before its request expired, so it is denied."
FIRST_RESULT = 10_000
"""The most bytes of a result that a model is shown again when it repeats the call."""


def after_check(state: State, job: ToolJob, event: Checked) -> None:
    if event.problem or job.failed_validation:
        job.last = event.problem
    job.checked, job.gated, job.judged_at = event, job.gated or event.gated, state.changes
    if event.terms or job.terms:
        job.terms = stricter(job.terms, event.terms)
    if event.stale:
        job.judged_at = -1


def after_intent(state: State, job: Job, intent: Intent) -> None:
    job.intent, job.attempts, job.started_by = intent, intent.attempt, state.owner
    if type(intent) is ModelIntent and isinstance(job, ModelJob):
        if intent.anew or (job.last_intent and job.last_intent.choice != intent.choice):
            job.failures = 0  # A fallback has its own retries.
        job.last_intent, job.outages = intent, job.outages + bool(intent.anew)
    elif type(intent) is ReconcileIntent and isinstance(job, ToolJob):
        job.consulted = (state.fence, intent.trusted)
    elif intent.attempt > 1 and isinstance(job, ParentJob):
        job.caught_up = not job.children
    elif isinstance(job, ParentJob):
        job.began_at = state.now
    if isinstance(job, ToolJob) and job.checked and job.checked.alone and type(intent) is Intent:
        state.alone = job.id


def after_outcome(state: State, job: Job, intent: Intent, outcome: Outcome) -> None:
    job.intent, job.waiting, result = None, False, outcome.result
    if job.done and outcome.overdue:  # A late result had finished the job beside this retry.
        job.doubts += (evolve(_doubt(state, job, intent, outcome), resolution="superseded"),)
    if job.done or type(result) is NotStarted:
        return
    if type(intent) is ReconcileIntent and isinstance(job, ToolJob):
        _reconciled(state, job, intent, result)
    elif type(result) is Responded and isinstance(job, ModelJob) and not result.response.is_whole:
        _cut_off(job, result, outcome.cost)
    elif isinstance(result, SUCCESSES):
        succeed(job, result)
    elif isinstance(job, ToolJob) and job.gated and is_refused(result, "outdated"):
        job.checked, job.approvals = None, ()  # The call is validated, and shown, again.
    else:
        _failed(state, job, intent, outcome)


def after_late(state: State, job: Job, doubt: Doubt, result: Result) -> None:
    landed = result if isinstance(result, SUCCESSES) else None
    if inconclusive(result):
        _replace(job, doubt, evolve(doubt, ended_at=state.now))
    elif doubt.resolution == ("not_landed" if landed else "landed"):
        _replace(job, doubt, evolve(doubt, ended_at=state.now, resolution="disputed"))
        # If the call has not been attempted again yet, there is still time to prevent that.
        if landed and not (job.intent or job.unknown):
            succeed(job, landed)
    else:
        _replace(job, doubt, None)
        if doubt.resolution == "open" and landed:
            succeed(job, landed)
        elif doubt.resolution == "open" and not job.unknown:
            job.request = None
            if not job.done and (doubt.effect == "write" or doubt.attempt == job.attempts):
                job.last = _problem_of(job) if isinstance(result, NotStarted) else result


def after_close(state: State, job: Job, event: Closed) -> None:
    more = UNEXPECTED if event.quiet else error_of(job.last)
    if event.repeats is not None and isinstance(job, ToolJob):
        node = state.nodes[job.node]
        loop = loop_of(state, node) or node
        first = state.tool_job(event.repeats) if event.repeats in node.jobs else loop.last_write
        if first and first.result:
            job.was_repeat, more = True, clip(first.result.text, FIRST_RESULT)
    job.closed_in = state.decisions
    _finish(job, event.status, " ".join(filter(None, [event.why, more])))


def after_replacement(job: ToolJob, event: Replaced) -> None:
    job.asked_for, job.call = job.call.name, evolve(event.call, id=job.call.id)
    job.checked, job.last, job.note = None, None, f"The call went to {job.call.name} instead."


def after_serving(job: ToolJob, event: Served) -> None:
    """The result is short enough as it is, and asks nothing of the agent."""
    job.was_served = True
    job.checked = Checked(job.id, "", None, False, False, handling=Handling(max_result=0))
    succeed(job, Returned(event.value))


def after_review(job: Job, event: Reviewed) -> None:
    instead = event.instead
    job.awaits_hooks = type(instead) is Refused
    if type(instead) is Refused:
        job.veto = instead
    elif type(instead) is Responded:
        job.last = instead
    elif type(instead) is Returned and isinstance(job, ToolJob) and job.result:
        job.result = evolve(job.result, content=instead.value)
        if event.rejected or job.handling.is_final:
            job.last = None if event.rejected else instead


def after_raise(job: Job, event: Raised) -> None:
    if not event.disputed:
        job.request = event.request
    if event.kind == "approval" and isinstance(job, ToolJob):
        job.gated, job.expires_at = True, event.expires_at
        if event.repeats:  # Whoever approved it without that warning has not approved a repeat.
            job.approvals = tuple(each for each in job.approvals if each.repeats)
        job.shown = job.checked.contract if job.checked else "", event.parts


def after_vote(job: ToolJob, asked: Pending, event: Voted) -> None:
    vote = Vote(
        by=event.by,
        digest=asked.raised.digest or "",
        contract=job.shown[0] if job.shown else "",
        edited=None,
        repeats=bool(asked.raised.repeats),
    )
    job.approvals += (vote,)


def after_decision(job: Job, asked: Pending, event: Decided) -> None:
    raised = asked.raised
    if raised.disputed:
        job.doubts = tuple(doubt for doubt in job.doubts if doubt.attempt != raised.disputed)
        return
    job.request = None
    if raised.kind == "uncertain":  # The person has also decided that nothing need wait for it.
        job.doubts = tuple(evolve(doubt, overdue_since=None) for doubt in job.doubts)
    match event.verdict:
        case Approve(args):
            if isinstance(job, ToolJob):
                _approve(job, asked, args, event)
        case Deny(reason):
            why = f"{event.by} denied this call" + (f": {reason}" if reason else ".")
            why = EXPIRED if event.expired else why
            if isinstance(job, ToolJob):
                job.approvals = ()
            if job.unknown:
                job.last = Refused("failed", why)
            else:
                _finish(job, "denied", why)
        case Answer(value) if isinstance(job, ParentJob) and type(job.last) is Diverged:
            shown = job.last.new if value == SAME else None
            job.rulings, job.last = job.rulings.insert(job.last.old, shown), Suspended()
        case Answer(value) if isinstance(job, VerifyJob):
            job.last, job.answers = None, (*job.answers, (value, event.types))
        case Answer(value):
            succeed(job, _given_by_a_person(job, value, event.types))
        case Landed(value):
            _resolve(job, landed=True)
            succeed(job, _given_by_a_person(job, value, event.types))
        case NotLanded():
            _resolve(job, landed=False)


def succeed(job: Job, result: Success) -> None:
    job.request = None
    if job.doubts:
        for doubt in job.unknown:
            _replace(job, doubt, evolve(doubt, resolution="superseded"))
    if job.done:
        job.found = result if job.closed_in else None
        return
    job.last = result
    if isinstance(result, Responded):
        job.done = result.response.is_whole
        return
    value = result.value if isinstance(result, Returned) else result.marker
    if isinstance(job, ModelJob):  # A person has said what an unknown request came to.
        succeed(job, Responded(ModelResponse(as_text(value))))
    else:
        _finish(job, "succeeded", value)


def _given_by_a_person(job: Job, value: Json, types: Types) -> Returned:
    """A person may have only JSON to give, so the tool's return type says what that stands for."""
    if not types and isinstance(job, ToolJob) and job.types is not None:
        types = {RETURNS: job.call.name}
    return Returned(value, types=types)


def _failed(state: State, job: Job, intent: Intent, outcome: Outcome) -> None:
    job.last = result = outcome.result
    job.failed_at = state.now
    job.failures += isinstance(result, Crashed | Unavailable)
    if isinstance(job, ModelJob):
        job.overflows += is_refused(result, "overflow")
    elif isinstance(job, ParentJob):
        job.causes, job.told = tuple(outcome.causes or ()), outcome.told
    if intent.effect != "read" and inconclusive(result):
        job.doubts += (_doubt(state, job, intent, outcome),)
        if isinstance(job, ToolJob):
            job.consulted, job.finding, job.findings = None, None, 0


def _doubt(state: State, job: Job, intent: Intent, outcome: Outcome) -> Doubt:
    return Doubt(
        attempt=intent.attempt,
        effect=intent.effect,
        owner=job.started_by,
        charged=outcome.cost.picodollars,
        ended_at=state.now if has_ended(outcome.result) else None,
        overdue_since=state.now if outcome.overdue else None,
    )


def _cut_off(job: ModelJob, result: Responded, cost: Amount) -> None:
    """Note the cap if that is what cut the reply off, so that the next request can have more."""
    job.last, job.spent_cap = result, 0
    intent, response = job.last_intent, result.response
    if response.finish != "length" or intent is None or not intent.cap:
        return
    if intent.lowered_for:
        job.last, job.spent_cap = None, intent.cap
    # A reply far below its cap has met another limit, unless it is all uncounted reasoning.
    elif 2 * cost.output_tokens >= intent.cap or not (response.content.strip() or response.calls):
        job.spent_cap = intent.cap


def _approve(job: ToolJob, asked: Pending, changes: Json, event: Decided) -> None:
    """It is of what was shown, even if another version of the tool has validated the call since."""
    raised, edited = asked.raised, None
    contract, args = job.shown[0] if job.shown else "", asked.request.args
    if changes is not None and not event.deep:  # An edit of format 1 was of the call as it was.
        contract, args = job.checked.contract if job.checked else "", job.args
    if changes is not None:
        shown = args if event.deep else None
        expected = with_changes(args, changes, raised.schema, shown)
        if canonical(expected) != canonical(args):
            # The changes go into the model's own arguments, which are then validated again. Those
            # that were shown will not do, because a validator may have masked or scaled them.
            edited, given = expected, with_changes(job.call.args, changes, raised.schema, shown)
            job.call, job.checked, job.last = evolve(job.call, args=given), None, None
            job.approvals = ()
            if event.types:
                job.types = overlaid(
                    {FROM_MODEL: True} if job.types is None else job.types, event.types
                )
            told = given if event.deep else expected  # A hook may have added a secret.
            what = f"of {job.call.name}, to which it went instead" if job.asked_for else ""
            what = what or f"of this call to {as_text(told)}"
            job.note = f"{event.by} changed the arguments {what}."
    approval = Vote(
        by=event.by,
        digest=raised.digest or "",
        contract=contract,
        edited=edited,
        repeats=bool(raised.repeats),
        is_deep=bool(event.deep),
    )
    job.approvals += (approval,)


def _reconciled(state: State, job: ToolJob, intent: ReconcileIntent, result: Result) -> None:
    if type(result) is not Lost:
        state.crashes, state.crashes_in_looking = state.crashes - state.crashes_in_looking, 0
    if isinstance(result, Returned | Omitted):
        _resolve(job, landed=True)
        succeed(job, result)
    elif isinstance(result, NotFoundDone) and intent.trusted and job.unknown:
        job.times_not_landed += job.failures > 0
        _resolve(job, landed=False)
    else:
        job.finding, job.found_at, job.findings = result, state.now, job.findings + 1


def _resolve(job: Job, *, landed: bool) -> None:
    """Settle every unknown attempt of the job."""
    for doubt in job.unknown:
        # That an idempotent call landed says nothing about any one of its attempts.
        ruled = evolve(doubt, resolution="landed" if landed else "not_landed")
        is_vague = landed and doubt.effect == "idempotent"
        _replace(job, doubt, evolve(doubt, resolution="superseded") if is_vague else ruled)
    job.request, job.failures = None, 0
    if not job.done:
        job.last = _problem_of(job)


def _problem_of(job: Job) -> Refused | None:
    """A call may be found invalid while an attempt of it is unknown. That outlasts the doubt."""
    return job.checked.problem if isinstance(job, ToolJob) and job.checked else None


def _replace(job: Job, old: Doubt, new: Doubt | None) -> None:
    """Replace or drop a doubt. One that is both resolved and ended is dropped too."""
    if new and new.ended_at is not None and new.resolution not in ("open", "disputed"):
        new = None
    if new and new.resolution == "superseded" and new.overdue_since is None:
        new = None
    job.doubts = tuple(filter(None, (new if doubt == old else doubt for doubt in job.doubts)))


def _finish(job: Job, status: CallStatus, content: Json) -> None:
    if isinstance(job, ToolJob):
        if content is None and job.handling.hands_to:
            content = (
                f"The conversation is handed to {job.handling.hands_to}, which goes on from here."
            )
        if job.note and isinstance(content, str):
            content = f"{job.note}\n{content}"
        elif job.note:
            content = {"note": job.note, "result": content}
        name = job.asked_for or job.call.name
        job.result = ToolResult(job.call.id, name, status, content, wrote=job.wrote)
    job.done = True
    if status != "unknown":
        job.request = None
