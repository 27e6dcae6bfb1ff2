"""Folds an event about one job: checks that it is legal, and keeps the books around the job.

The books are the ledger, the job's reserved bytes and the run's requests. What the event does to
the job itself is in `job.py`.
"""

from exagent.core.folding import agent as agents
from exagent.core.folding import grants, requests, writes
from exagent.core.folding import job as jobs
from exagent.core.folding.builder import StateBuilder
from exagent.core.rules.authority import awaits_needless_approval, is_approved
from exagent.core.rules.byte_budget import (
    DECISION_BYTES,
    SMALL_EVENT,
    for_attempt,
    for_request,
    still_needed,
)
from exagent.core.types.events import (
    Assigned,
    Checked,
    Closed,
    Decided,
    Hooking,
    Intent,
    JobEvent,
    Late,
    ModelIntent,
    Needs,
    Outcome,
    Raised,
    ReconcileIntent,
    Replaced,
    Resumed,
    Retracted,
    Reviewed,
    Served,
    Voted,
    Waited,
)
from exagent.core.types.job import Job, ModelJob, ParentJob, ToolJob
from exagent.core.types.ledger import ONE_IN_FLIGHT, ZERO, Amount
from exagent.core.types.node import AgentNode, Detour
from exagent.core.types.phases import IN_ANY_PHASE, MOVES
from exagent.core.types.results import (
    SUCCESSES,
    Refused,
    Responded,
    Returned,
    Suspended,
    inconclusive,
)
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.normalise import Json
from exagent.values.patches import keys_in, patched

DAY_MS = 86_400_000


def reduce_job(builder: StateBuilder, event: JobEvent, size: int) -> None:
    """Fold one event about a job. `size` is the bytes that the event takes in the journal."""
    state = builder.state
    try:
        job = builder.job(event.job)
    except KeyError:
        raise _illegal(state, event) from None
    if type(event) not in MOVES[job.phase] and not isinstance(event, IN_ANY_PHASE):
        raise _illegal(state, event)
    was_done, request = job.done, job.request
    # Unless a case says otherwise, the event is paid for from the job's reserve. What a result
    # takes beyond its slot has come out of the free bytes.
    reserve = job.reserved_bytes - min(size + DECISION_BYTES, state.slot + 2 * SMALL_EVENT)
    match event:
        case Outcome():
            intent = job.intent
            if intent is None or intent.attempt != event.attempt:
                raise _illegal(state, event)
            released = intent.hold
            if job.waiting:  # It had given back its place, and the bytes for its result.
                released, reserve = released.minus(ONE_IN_FLIGHT), job.reserved_bytes - SMALL_EVENT
            _charge(builder, job, released, event.cost)
            if job.drawn:
                grants.after_outcome(state, job, intent.hold, event.cost)
            if intent.effect != "read" and isinstance(job, ToolJob):
                if isinstance(event.result, SUCCESSES) or inconclusive(event.result):
                    writes.after_write(builder, job, intent.effect)
            elif job.doubts:
                writes.after_news(builder, job)
            jobs.after_outcome(state, job, intent, event)
            if isinstance(job, ModelJob):
                agents.after_request(builder.agent(job.node), job, event)
        case Intent():
            if not _may_start(state, job, event):
                raise _illegal(state, event)
            _reserve_in_ledger(builder, job, event.hold)
            jobs.after_intent(state, job, event)
            if state.accounts or (type(event) is ModelIntent and event.account):
                grants.after_intent(state, job, event)
            reserve = _kept_reserve(job) + for_attempt(state.slot, event.effect)
        case Checked() if isinstance(job, ToolJob):
            jobs.after_check(state, job, event)
            reserve = job.reserved_bytes
        case Replaced() if isinstance(job, ToolJob) and job.may_be_replaced:
            jobs.after_replacement(job, event)
            reserve = job.reserved_bytes
        case Served() if isinstance(job, ToolJob) and not job.attempts:
            if event.needs is not None:
                _note_detour(builder.agent(job.node), job, event.needs)
            jobs.after_serving(job, event)
        # The bytes for a tool's result are given back while it waits. A tool may wait any number
        # of times, so each wait reserves the bytes for the event that ends it.
        case Waited() if isinstance(job, ParentJob):
            _charge(builder, job, ONE_IN_FLIGHT, ZERO)
            job.waiting, reserve = True, job.reserved_bytes - state.slot + SMALL_EVENT
        case Resumed() if not state.halt:
            _reserve_in_ledger(builder, job, ONE_IN_FLIGHT)
            job.waiting, reserve = False, job.reserved_bytes + state.slot - SMALL_EVENT
        case Closed():
            jobs.after_close(state, job, event)
        case Reviewed():
            wrong_kind = Returned if isinstance(job, ModelJob) else Responded
            if job.veto or type(event.instead) is wrong_kind:
                raise _illegal(state, event)
            jobs.after_review(job, event)
            if not job.awaits_hooks:
                agents.after_job(builder, job)
            return
        case Late() if (doubt := job.doubt(event.attempt)) and doubt.ended_at is None:
            _charge(builder, job, ZERO, event.cost)
            jobs.after_late(state, job, doubt, event.result)
            writes.after_news(builder, job)
            writes.after_finding_out(builder, job, event)
            if doubt.overdue_since is not None:
                _withdraw_about_attempt(state, job, doubt.attempt)
        case Raised() if event.request not in state.pending and event.request not in state.decided:
            jobs.after_raise(job, event)
            requests.add(state, job, event)
            if event.kind == "approval":
                reserve = _kept_reserve(job) + for_request(state.slot)
        case Voted() if isinstance(job, ToolJob) and event.request == job.request:
            jobs.after_vote(job, state.pending[event.request], event)
            requests.add_vote(state, state.pending[event.request], event)
            reserve = job.reserved_bytes
        case Decided() if (
            asked := state.pending.get(event.request)
        ) and asked.raised.job == job.id:
            jobs.after_decision(job, asked, event)
            requests.end(state, event.request, event)
            if asked.raised.kind == "uncertain" and not asked.raised.disputed:
                writes.after_news(builder, job)
                writes.after_finding_out(builder, job, event)
        case Retracted() if isinstance(job, ToolJob) and awaits_needless_approval(state, job):
            job.request, reserve = None, job.reserved_bytes
        case _:
            raise _illegal(state, event)

    if request and request != job.request and request in state.pending:
        requests.end(state, request, None)
    if type(job.last) is Refused and job.last.evidence is not None:
        builder.node(job.node).evidence = job.last.evidence
    after_change(builder, job, reserve, was_done=was_done)


def after_change(builder: StateBuilder, job: Job, reserve: int, *, was_done: bool) -> None:
    """Keep as much of `reserve` as the job needs, and move its node on if it has just finished."""
    state = builder.state
    reserve = still_needed(state, job, reserve)
    state.reserved_bytes += reserve - job.reserved_bytes
    job.reserved_bytes = reserve
    if job.doubts or (job.done and job.intent):
        state.doubted = state.doubted.insert(job.id)
    elif state.doubted:
        state.doubted = state.doubted.discard(job.id)
    if job.done and not was_done:
        state.crashes = state.crashes_in_looking = 0
        if changes := getattr(job.last, "changes", None):
            _change_user_state(state, changes)
        hooked = state.nodes[job.node].hooked
        if (hooked.responses or hooked.results) and _is_for_hooks(hooked, job):
            job.awaits_hooks = True
        else:
            agents.after_job(builder, job)
    elif job.done and not (job.intent or job.doubts or job.id in state.nodes[job.node].jobs):
        builder.remove_job(job)


def forget_divergence(builder: StateBuilder, job: Job) -> None:
    """Let a tool that has diverged be entered again, since its code may have been mended."""
    if job.request:
        requests.end(builder.state, job.request, None)
    job.last, job.request = Suspended(), None


def _change_user_state(state: State, changes: Json) -> None:
    """Predicates and hooks may read it, so they are asked again as after a write."""
    state.user_state = patched(state.user_state, changes)
    state.patches, state.changes = state.patches + 1, state.changes + 1
    state.patched_at = state.patched_at.update(dict.fromkeys(keys_in(changes), state.patches))


def _note_detour(node: AgentNode, job: ToolJob, needs: Needs) -> None:
    listed_from = node.prepared_from if needs.is_listed else None
    assignment = Assigned(node.id, job.call, node.history[-1].text, listed_from)
    node.detours += (Detour(job.id, node.holder, assignment, job.args, needs),)


def _withdraw_about_attempt(state: State, job: Job, attempt: int) -> None:
    for id, pending in state.pending.items():
        if (pending.raised.job, pending.raised.disputed) == (job.id, attempt):
            requests.end(state, id, None)


def _kept_reserve(job: Job) -> int:
    """What a job keeps when it reserves afresh: enough for its doubts, or to close."""
    return job.reserved_bytes if job.doubts else SMALL_EVENT


def _is_for_hooks(hooked: Hooking, job: Job) -> bool:
    if isinstance(job, ModelJob):
        return hooked.responses and type(job.last) is Responded and not job.summarises
    result = job.result if isinstance(job, ToolJob) and not job.was_served else None
    status = result and result.status
    is_seen = hooked.all_statuses or status in ("succeeded", "failed", "validation_error")
    return hooked.results and status is not None and is_seen


def _illegal(state: State, event: JobEvent) -> IllegalEvent:
    return IllegalEvent(f"job {event.job} of run {state.id!r} cannot accept {event}")


def _may_start(state: State, job: Job, intent: Intent) -> bool:
    """`transition` has checked all this. It is checked again so that no journal can break it."""
    if state.status != "running" or state.halt or intent.attempt != job.attempts + 1:
        return False
    if type(intent) is ReconcileIntent:
        return True
    if job.request or (job.doubts and not job.may_repeat(intent.effect)):
        return False
    if not isinstance(job, ToolJob):
        return True
    if job.checked is None or job.checked.problem:
        return False
    return not job.gated or is_approved(state, job)


def _reserve_in_ledger(builder: StateBuilder, job: Job, amount: Amount) -> None:
    """Add a reservation to the job's node and to every ancestor."""
    node = builder.node(job.node)
    while True:
        was_idle, node.reserved = not node.in_flight, node.reserved.plus(amount)
        if was_idle:
            node.busy_since = builder.state.active_ms
        if node.paused:
            builder.set_paused(node, False)
        if node.parent is None:
            return
        node = builder.node(node.parent)
        node.busy_children += was_idle


def _charge(builder: StateBuilder, job: Job, released: Amount, cost: Amount) -> None:
    """Release a reservation and record a cost, in the job's node and in every ancestor."""
    node = builder.node(job.node)
    if cost.steps or cost.tool_calls or cost.picodollars:
        _count_usage(builder.state, job, cost)
    if cost.steps and isinstance(node, AgentNode):
        node.steps += cost.steps
    while True:
        node.reserved, node.spent = node.reserved.minus(released), node.spent.plus(cost)
        if node.parent is None:
            return
        if fell_idle := released.slots and not node.in_flight:
            node.busy_ms += builder.state.active_ms - node.busy_since
        node = builder.node(node.parent)
        node.busy_children -= fell_idle


def _count_usage(state: State, job: Job, cost: Amount) -> None:
    model = job.last_intent.model if isinstance(job, ModelJob) and job.last_intent else ""
    key = state.now // DAY_MS, model
    state.charges = {**state.charges, key: state.charges.get(key, ZERO).plus(cost)}
    if state.status != "running":
        state.tallied = state.charges
