"""The part of `reduce` that folds an event about one job into the ledger and the requests.

What the event does to the job itself is in `life_cycle`.
"""

from exagent.core.folding import agent as turns
from exagent.core.folding import job as life_cycle
from exagent.core.folding.builder import StateBuilder
from exagent.core.rules import byte_budget
from exagent.core.rules.authority import is_approved
from exagent.core.types.events import (
    NO_HOOKS,
    Checked,
    Closed,
    Decided,
    Intent,
    JobEvent,
    Late,
    Outcome,
    Raised,
    ReconcileIntent,
    Resumed,
    Reviewed,
    Waited,
)
from exagent.core.types.ledger import ONE_SLOT, ZERO, Amount
from exagent.core.types.results import Asked, Refused, Responded, Returned
from exagent.core.types.state import Job, Node, Pending, State
from exagent.values.errors import IllegalEvent
from exagent.values.messages import CONTEXT_TOKENS
from exagent.values.runs import Request


def reduce_job(builder: StateBuilder, event: JobEvent, size: int) -> None:
    state = builder.state
    try:
        job = builder.job(event.job)
    except KeyError:
        raise _illegal(state, event) from None
    was_done, request = job.done, job.request
    left = job.reserved_bytes - size - byte_budget.DECISION
    match event:
        case Outcome():
            intent = job.intent
            if intent is None or intent.attempt != event.attempt:
                raise _illegal(state, event)
            _charge(
                builder,
                job,
                intent.hold.minus(ONE_SLOT) if job.waiting else intent.hold,
                event.cost,
            )
            if job.kind == "model":
                _note_size_of_history(builder, job, event)
            if job.waiting:  # More than a few bytes were admitted: see `outcomes.record`.
                left = job.reserved_bytes - byte_budget.CLOSE
            life_cycle.after_outcome(state, job, intent, event)
            if job.cut:
                node = builder.node(job.node)
                node.spent_cap = max(node.spent_cap, job.cut)
        case Intent():
            if not _admits(state, job, event):
                raise _illegal(state, event)
            _reserve(builder, job, event.hold)
            life_cycle.after_intent(state, job, event)
            left = (job.reserved_bytes if job.doubts else byte_budget.CLOSE) + byte_budget.attempt(
                state, event.effect
            )
        case Checked():
            if job.done or job.intent:
                raise _illegal(state, event)
            life_cycle.after_check(job, event)
            left = job.reserved_bytes
        case Waited() | Resumed():
            waits = isinstance(event, Waited)
            if job.intent is None or job.waiting == waits or (state.halt and not waits):
                raise _illegal(state, event)
            if waits:
                _charge(builder, job, ONE_SLOT, ZERO)
            else:
                _reserve(builder, job, ONE_SLOT)
            # The bytes for its result go and come back with its slot. Each wait brings the room to
            # resume, since a tool may wait any number of times.
            change = byte_budget.CLOSE - state.slot
            job.waiting, left = waits, job.reserved_bytes + (change if waits else -change)
        case Closed():
            if job.done or job.intent:
                raise _illegal(state, event)
            life_cycle.after_close(job, event)
        case Reviewed():
            foreign = Returned if job.kind == "model" else Responded
            if not job.awaits_hooks or job.veto or type(event.instead) is foreign:
                raise _illegal(state, event)
            life_cycle.after_review(job, event.instead)
            if not job.awaits_hooks:
                turns.after_job(builder, job)
            return
        case Late():
            doubt = job.doubt(event.attempt)
            if doubt is None or doubt.ended_at is not None:
                raise _illegal(state, event)
            _charge(builder, job, ZERO, event.cost)
            life_cycle.after_late(state, job, doubt, event.result)
        case Raised():
            if event.request in state.pending or event.request in state.decided:
                raise _illegal(state, event)
            life_cycle.after_raise(job, event)
            _raise(state, job, event)
            if event.kind == "approval":
                left = (
                    job.reserved_bytes if job.doubts else byte_budget.CLOSE
                ) + byte_budget.request(state)
        case Decided():
            pending = state.pending.get(event.request)
            if pending is None or pending.raised.job != job.id:
                raise _illegal(state, event)
            life_cycle.after_decision(job, pending.raised, event)
            _end_request(state, event.request, event)

    if request and request != job.request and request in state.pending:
        _end_request(state, request, None)
    if type(job.last) is Refused and job.last.evidence is not None:
        builder.node(job.node).evidence = job.last.evidence
    after_change(builder, job, was_done, left)


def after_change(builder: StateBuilder, job: Job, was_done: bool, left: int) -> None:
    """Free the bytes that the job no longer needs, and move its node on if it has finished."""
    state = builder.state
    left = byte_budget.still_needed(state, job, left)
    state.reserved_bytes += left - job.reserved_bytes
    job.reserved_bytes = left
    if job.done and not was_done:
        state.crashes = 0
        node = state.nodes[job.node]
        if node.hooked is not NO_HOOKS and _is_for_hooks(node, job):
            job.awaits_hooks = True
        else:
            turns.after_job(builder, job)
    elif job.done and not (job.intent or job.doubts or job.id in state.nodes[job.node].jobs):
        builder.remove_job(job)


def _is_for_hooks(node: Node, job: Job) -> bool:
    responses, results = node.hooked
    if type(job.last) is Responded:
        return responses and not (job.prompt and job.prompt.summarises)
    has_spoken = job.result and job.result.status in ("succeeded", "failed", "validation_error")
    return results and bool(has_spoken)


def _illegal(state: State, event: JobEvent) -> IllegalEvent:
    return IllegalEvent(f"job {event.job} of run {state.id!r} cannot accept {event}")


def _admits(state: State, job: Job, intent: Intent) -> bool:
    if state.status != "running" or state.halt or job.done or job.intent:
        return False
    if intent.attempt != job.attempts + 1:
        return False
    if type(intent) is ReconcileIntent:
        return bool(job.unknown)
    if job.request or (job.doubts and not life_cycle.may_repeat(job, intent.effect)):
        return False
    if job.kind != "tool":
        return True
    if job.checked is None or job.checked.problem:
        return False
    return not job.gated or is_approved(state, job)


def _reserve(builder: StateBuilder, job: Job, hold: Amount) -> None:
    node = builder.node(job.node)
    while True:
        was_idle, node.reserved = not node.in_flight, node.reserved.plus(hold)
        if was_idle:
            node.busy_since = builder.state.active_ms
        if node.paused:
            builder.set_paused(node, False)
        if node.parent is None:
            return
        node = builder.node(node.parent)
        node.busy_children += was_idle


def _charge(builder: StateBuilder, job: Job, hold: Amount, cost: Amount) -> None:
    """Release a reservation and record the cost, in the job's node and in every ancestor."""
    node = builder.node(job.node)
    if cost.steps:
        node.steps += cost.steps
    while True:
        node.reserved, node.spent = node.reserved.minus(hold), node.spent.plus(cost)
        if node.parent is None:
            return
        if fell_idle := hold.slots and not node.in_flight:
            node.busy_ms += builder.state.active_ms - node.busy_since
        node = builder.node(node.parent)
        node.busy_children -= fell_idle


def _note_size_of_history(builder: StateBuilder, job: Job, outcome: Outcome) -> None:
    """A reported count is a far tighter bound for the next request than counting bytes."""
    cost, is_summary = outcome.cost, job.prompt and job.prompt.summarises
    if cost.steps and cost.input_tokens and not (cost.estimated or cost.unknown or is_summary):
        native = outcome.result.response.native if type(outcome.result) is Responded else None
        counted = native.get(CONTEXT_TOKENS) if type(native) is dict else None
        node = builder.node(job.node)
        node.history_tokens = counted if type(counted) is int else cost.input_tokens
        node.counted_tokens = node.history_tokens


def _raise(state: State, job: Job, event: Raised) -> None:
    asked = job.last if event.kind == "question" and isinstance(job.last, Asked) else None
    request = Request(
        id=event.request,
        kind=event.kind,
        run_id=state.id,
        path=state.path(state.nodes[job.node]),
        tool=job.call.name if job.call else None,
        args=job.args,
        context=state.context,
        created_ms=state.now,
        detail=event.detail,
        question=asked.question if asked else None,
        idempotency_key=state.key(job),
    )
    pending = Pending(event, request, after_end=life_cycle.ended_at(job) is not None)
    state.pending = state.pending.insert(event.request, pending)


def _end_request(state: State, request: str, decision: Decided | None) -> None:
    state.pending = state.pending.remove(request)
    state.decided = state.decided.insert(request, decision)
