"""What an operator may do to a run, and when. A refusal raises, and then nothing is committed."""

from exagent._native import canonical, measure
from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.read.advice import about_starting_again, next_step
from exagent.core.rules import byte_budget
from exagent.core.rules.authority import is_approved, is_edit
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.rules.waits import MAX_SIGNALS
from exagent.core.types.events import (
    Decided,
    Delivered,
    Halted,
    Retried,
    Sealed,
    Signalled,
    Steered,
    Stopped,
    Voted,
)
from exagent.core.types.job import ToolJob
from exagent.core.types.node import ROOT
from exagent.core.types.observations import Cancel, Decide, Retry, Signal, Steer
from exagent.core.types.state import Pending, State
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded, Verdict
from exagent.values.errors import (
    AlreadyDecided,
    InvalidInput,
    MayStillLand,
    NotAuthorized,
    NotFound,
    QueueFull,
)
from exagent.values.runs import FINAL, moment
from exagent.values.text import clip, is_among

VERDICTS = {
    "approval": ((Approve, Deny), "approve or deny"),
    "question": ((Answer,), "answer"),
    "diverged": ((Answer,), "answer"),
    "uncertain": ((Landed, NotLanded), "resolve"),
}
PAST = {
    Approve: "approved",
    Deny: "denied",
    Answer: "answered",
    Landed: "resolved as done",
    NotLanded: "resolved as NOT_DONE",
}


def decide(draft: Draft, observation: Decide) -> None:
    state, id, verdict = draft.state, observation.request, observation.verdict
    pending = state.pending.get(id)
    if pending is None:
        _check_repeat(state, id, verdict, observation.by)
        return
    allowed, verb = VERDICTS[pending.raised.kind]
    if not isinstance(verdict, allowed):
        raise InvalidInput(f"Request {id} is of kind {pending.raised.kind}: {verb} it.")
    if isinstance(verdict, NotLanded) and not (pending.after_end or verdict.force):
        _refuse_not_done(pending)
    if pending.raised.kind == "diverged" and isinstance(verdict, Answer):
        options = pending.request.question.options if pending.request.question else []
        if verdict.value not in options:
            raise InvalidInput(f"Answer request {id} with {' or '.join(map(repr, options))}.")
    if isinstance(verdict, Approve) and not _ends_request(draft, pending, verdict, observation.by):
        return
    types, is_deep = observation.types, isinstance(verdict, Approve) and verdict.args is not None
    decided = Decided(
        pending.raised.job, id, verdict, by=observation.by, types=types, deep=is_deep or None
    )
    size = measure(verdict) + (measure(types) if types else 0)
    is_reserved_for = size <= byte_budget.for_verdict(state.slot)
    if size > state.slot or not (is_reserved_for or byte_budget.fits(state, decided)):
        raise InvalidInput(
            f"The decision takes {size} bytes, more than run {state.id!r} can store."
        )
    draft.emit(decided)
    if isinstance(verdict, Deny) and verdict.stop:
        halt(draft, "denied", f"{observation.by} denied a call. {verdict.reason}", observation.by)


def _ends_request(draft: Draft, pending: Pending, verdict: Approve, by: str) -> bool:
    """An edit does, and so does the last approval that is needed. Any other is a vote."""
    state, request = draft.state, pending.request
    if request.expires_ms is not None and state.now >= request.expires_ms:
        when = f"{moment(request.expires_ms):%F %T} UTC"
        raise AlreadyDecided(f"Request {request.id} expired at {when}, which denies the call.")
    if is_among(by, request.excluded):
        raise NotAuthorized(f"The policy of {request.tool} does not let {by} approve this call.")
    if is_edit(pending, verdict.args):
        return True
    is_new = not is_among(by, request.votes)
    if len(request.votes) + is_new >= request.approvers:
        return True
    if is_new and not emit_if_fits(draft, Voted(pending.raised.job, request.id, by)):
        raise InvalidInput(f"Run {state.id!r} has no bytes left for a vote: extend them first.")
    return False


def cancel(draft: Draft, observation: Cancel) -> None:
    """A run that has failed stays failed, but nobody can retry it after its cancel."""
    state, sealed = draft.state, Sealed(observation.by, clip(observation.reason, DETAIL_TEXT))
    if state.may_retry:  # The bytes for one cancel are always reserved.
        draft.emit(sealed)
    elif state.status == "failed" and not (state.sealed and state.sealed.by):
        emit_if_fits(draft, sealed)
    halt(draft, "cancelled", f"Cancelled by {observation.by}. {observation.reason}", observation.by)


def seal(draft: Draft) -> None:
    if draft.state.may_retry:
        draft.emit(Sealed(by=None))


def deliver(draft: Draft) -> None:
    """The run has ended, so this takes bytes that were reserved for a cancel."""
    if draft.state.owes_outcome and draft.state.is_over:
        draft.emit(Delivered())


def retry(draft: Draft, observation: Retry) -> None:
    """Sending a retry again is harmless, while the run has not ended."""
    state, before = draft.state, draft.before
    if state.retries and state.status not in FINAL:
        return
    if not state.may_retry:
        what = f"is {state.status}" + (f" ({state.reason})" if state.reason else "")
        raise InvalidInput(
            f"Run {state.id!r} {what}, and cannot be retried. {next_step(before)}".strip()
        )
    if state.deadline is not None and state.now >= state.deadline:
        raise InvalidInput(f"Run {state.id!r} is past its deadline. {about_starting_again(before)}")
    draft.emit(Retried(observation.by))
    draft.emit(Stopped("ready", alarm=state.deadline))
    if not byte_budget.has_free(state):
        least = byte_budget.least_limit(state, 4 * byte_budget.SMALL_EVENT)
        raise InvalidInput(f"Run {state.id!r} is out of bytes: extend them to {least} or more.")


def steer(draft: Draft, observation: Steer) -> None:
    """Pass a message to the root, or drop it if it is too late or too large.

    A conversation keeps a dropped message queued, and starts its next turn with it.
    """
    state, root = draft.state, draft.state.agent(ROOT)
    is_known = observation.id in (*root.heard, *(message.id for message in root.inbox))
    is_open = root.status == "open" and state.status not in FINAL and not state.halt
    if is_open and not is_known:
        emit_if_fits(draft, Steered(node=ROOT, id=observation.id, content=observation.content))


def signal(draft: Draft, observation: Signal) -> None:
    """Sending a signal again is harmless, even after the run has ended."""
    state, name = draft.state, observation.name
    if (name, observation.id) in state.signal_ids:
        return
    if state.is_over or state.halt:
        status = state.halt.status if state.halt else state.status
        raise InvalidInput(f"Run {state.id!r} is {status}, so nothing will read {name!r}.")
    if sum(map(len, state.signals.values())) >= MAX_SIGNALS:
        raise QueueFull(
            f"Run {state.id!r} has {MAX_SIGNALS} signals that it has not read, which is its limit."
        )
    event = Signalled(name, observation.id, observation.value, observation.types, observation.by)
    if (size := measure(event)) > state.slot or not emit_if_fits(draft, event):
        raise InvalidInput(f"The signal takes {size} bytes, more than run {state.id!r} can store.")


def halt(draft: Draft, reason: str, detail: str, by: str | None = None) -> None:
    state = draft.state
    if state.status not in FINAL and not (state.halt and state.halt.status == "cancelled"):
        detail = clip(detail.strip(), DETAIL_TEXT)
        draft.emit(Halted(status="cancelled", reason=reason, detail=detail, by=by))


def _check_repeat(state: State, id: str, verdict: Verdict, by: str) -> None:
    """Sending a decision again is harmless. Contradicting one is an error."""
    if id not in state.decided:
        raise NotFound(f"There is no request {id}.")
    earlier = state.decided[id]
    if earlier is None:
        raise AlreadyDecided(
            f"Request {id} no longer applies: run {state.id!r} has moved on. "
            "List the pending requests to see whether another has replaced it."
        )
    if earlier.expired and not isinstance(verdict, Deny):
        raise AlreadyDecided(f"Request {id} has expired, which denied the call.")
    if _is_edit_under_review(state, earlier) and (verdict != earlier.verdict or by != earlier.by):
        raise AlreadyDecided(
            f"Request {id} was ended by an edit of {earlier.by}. If the edited call needs more "
            f"approvals, it gets a new request when run {state.id!r} is resumed."
        )
    if type(earlier.verdict) is not type(verdict) or _gist(earlier.verdict) != _gist(verdict):
        differently = ", differently" if type(earlier.verdict) is type(verdict) else ""
        past = PAST[type(earlier.verdict)]
        raise AlreadyDecided(
            f"Request {id} was already {past} by {earlier.by or 'its expiry'}{differently}."
        )


def _is_edit_under_review(state: State, earlier: Decided) -> bool:
    """Whether a policy has yet to pass this edit, so that to repeat it would look like a vote."""
    job, is_edited = state.jobs.get(earlier.job), getattr(earlier.verdict, "args", None) is not None
    return (
        is_edited and isinstance(job, ToolJob) and bool(job.terms) and not is_approved(state, job)
    )


def _gist(verdict: Verdict) -> bytes:
    """The part of a verdict that must be the same for it to count as sent again."""
    match verdict:
        case Approve(value) | Answer(value) | Landed(value) | Deny(stop=value):
            return canonical(value)
        case NotLanded():
            return b""


def _refuse_not_done(pending: Pending) -> None:
    if pending.raised.disputed is None:
        request = pending.request
        raise MayStillLand(
            f"The attempt behind request {request.id} of run {request.run_id!r} may still be "
            "running, so finding nothing proves nothing. When it has ended, a new request replaces "
            "this one: look again then. If you know that it cannot land, resolve with force."
        )
