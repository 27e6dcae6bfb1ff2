"""The part of `reduce` that folds an event about one job into the ledger and the requests.

What the event does to the job itself is in `life_cycle`.
"""

from exagent.core import life_cycle, room, turns
from exagent.core.authority import is_approved
from exagent.core.events import (
    Checked,
    Closed,
    Decided,
    Intent,
    JobEvent,
    Late,
    Outcome,
    Raised,
    ReconcileIntent,
)
from exagent.core.ledger import ZERO, Amount
from exagent.core.results import Asked, Refused
from exagent.core.state import Job, Pending, State
from exagent.values.errors import IllegalEvent
from exagent.values.frozen import evolve
from exagent.values.runs import Request


def reduce_job(state: State, event: JobEvent, size: int) -> State:
    before = state.jobs.get(event.job)
    if before is None or not _accepts(state, before, event):
        raise IllegalEvent(f"job {event.job} of run {state.id!r} cannot accept {event}")
    left = max(0, before.room - size - room.DECISION)
    match event:
        case Outcome():
            job = life_cycle.after_outcome(state, before, event)
            state = _charge(state, job, before.intent.hold if before.intent else ZERO, event.cost)
        case Intent():
            job = life_cycle.after_intent(state, before, event)
            state = _reserve(state, job, event.hold)
            left = (before.room if job.doubts else room.CLOSE) + room.attempt(state, event.effect)
        case Checked():
            job, left = life_cycle.after_check(before, event), before.room
        case Late():
            job = life_cycle.after_late(state, before, event)
            state = _charge(state, job, ZERO, event.cost)
        case Closed():
            job = life_cycle.after_close(before, event)
        case Raised():
            job = life_cycle.after_raise(before, event)
            state = _raise(state, job, event)
            if event.kind == "approval":
                left = (before.room if job.doubts else room.CLOSE) + room.request(state)
        case Decided():
            job = life_cycle.after_decision(before, state.pending[event.request].raised, event)
            state = _end_request(state, event.request, event)
    if before.request and before.request != job.request and before.request in state.pending:
        state = _end_request(state, before.request, None)
    if type(job.last) is Refused and job.last.why == "impossible":
        state = turns.with_evidence(state, job)
    return _store(state, before, job, left, size)


def _accepts(state: State, job: Job, event: JobEvent) -> bool:
    match event:
        case Outcome():
            return job.intent is not None and job.intent.attempt == event.attempt
        case Intent():
            return _admits(state, job, event)
        case Checked() | Closed():
            return not job.done and job.intent is None
        case Late():
            return any(d.attempt == event.attempt and d.ended_at is None for d in job.doubts)
        case Raised():
            return event.request not in state.pending and event.request not in state.decided
        case Decided():
            pending = state.pending.get(event.request)
            return pending is not None and pending.raised.job == job.id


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


def _store(state: State, before: Job, job: Job, left: int, size: int) -> State:
    if job.intent is None and left:
        left = min(left, room.still_needed(state, job))
    if left != job.room:
        job = evolve(job, room=left)
    finished = job.done and not before.done
    retired = before.done and not (job.intent or job.doubts)
    if retired and job.id not in state.nodes[job.node].jobs:
        jobs = state.jobs.remove(job.id)
    else:
        jobs = state.jobs.insert(job.id, job)
    state = evolve(
        state,
        jobs=jobs,
        bytes=state.bytes + size,
        room=state.room + left - before.room,
        crashes=0 if finished else state.crashes,
    )
    return turns.after_job(state, job) if finished else state


def _reserve(state: State, job: Job, hold: Amount) -> State:
    nodes = state.nodes
    for node in state.lineage(nodes[job.node]):
        nodes = nodes.insert(node.id, evolve(node, held=node.held.plus(hold)))
    return evolve(state, nodes=nodes)


def _charge(state: State, job: Job, hold: Amount, cost: Amount) -> State:
    """Release a reservation and record the cost, in the job's node and in every ancestor."""
    nodes = state.nodes
    for node in state.lineage(nodes[job.node]):
        node = evolve(node, held=node.held.minus(hold), spent=node.spent.plus(cost))
        if cost.steps and node.id == job.node:
            # A reported count is a far tighter bound for the next request than counting bytes.
            reported = 0 if cost.estimated or cost.unknown else cost.input_tokens
            tokens = reported or node.history_tokens
            node = evolve(node, steps=node.steps + cost.steps, history_tokens=tokens)
        nodes = nodes.insert(node.id, node)
    return evolve(state, nodes=nodes)


def _raise(state: State, job: Job, event: Raised) -> State:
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
    return evolve(state, pending=state.pending.insert(event.request, pending))


def _end_request(state: State, request: str, decision: Decided | None) -> State:
    decided = state.decided.insert(request, decision)
    return evolve(state, pending=state.pending.remove(request), decided=decided)
