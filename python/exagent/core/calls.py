"""Advances a batch of tool calls: validation, authority, order, dispatch and reconciliation."""

from collections.abc import Iterator

from exagent._native import canonical, measure
from exagent.core import attempts, life_cycle, room
from exagent.core.admission import admit, admit_bytes, compute
from exagent.core.authority import call_digest, is_approved, permission
from exagent.core.draft import Draft
from exagent.core.events import Checked, Closed, Intent, ReconcileIntent
from exagent.core.ledger import Amount
from exagent.core.observations import Validation
from exagent.core.outcomes import halt_if_unsafe
from exagent.core.policy import NodePolicy, ToolPolicy
from exagent.core.results import NotFoundDone, Refused
from exagent.core.state import Job, Node
from exagent.core.work import CallReconciler, CallTool, Validate
from exagent.values.messages import ToolCall
from exagent.values.runs import moment

NO_TOOL = ToolPolicy(contract="")
ONE_SLOT = Amount(slots=1)


def advance_calls(draft: Draft, node: Node, policy: NodePolicy) -> None:
    jobs = [job for job in draft.state.batch(node) if not job.done]
    tools = [policy.tools.get(call_of(job).name, NO_TOOL) for job in jobs]
    standings = [
        attempts.standing(job, tool.effect, tool.retries)
        for job, tool in zip(jobs, tools, strict=True)
    ]
    if "fatal" in standings or ("failed" in standings and not policy.reports_errors):
        if "flying" not in standings:
            attempts.fail_for(draft, node, _first_failure(jobs, standings, policy), "tool_error")
        return

    unchecked = [
        (job.id, call_of(job))
        for job, tool, standing in zip(jobs, tools, standings, strict=True)
        if _needs_check(job, tool, standing)
        and permission(draft.state, node, draft.policy, call_of(job).name) != "deny"
    ]
    if unchecked:
        compute(draft, Validate((node.kind, node.name), node.id, tuple(unchecked)))
        return

    # Requests are raised for the whole batch at once. Only dispatch waits for its turn.
    cleared = {
        job.id: tool
        for job, tool, standing in zip(jobs, tools, standings, strict=True)
        if _clear(draft, node, job, tool, standing)
    }
    if cleared:
        for job in in_turn(draft.state.batch(node)):
            if job.id in cleared:
                _dispatch(draft, node, job, cleared[job.id])


def record_validation(draft: Draft, validation: Validation) -> None:
    state = draft.state
    job = state.jobs.get(validation.job)
    if job is None or job.done or job.intent or state.halt:
        return
    call, node = call_of(job), state.nodes[job.node]
    tool = draft.policy[node.kind, node.name].tools.get(call.name, NO_TOOL)
    edited = validation.given is not call.args and canonical(validation.given) != canonical(
        call.args
    )
    if edited or not _needs_check(job, tool, attempts.standing(job, tool.effect, tool.retries)):
        return
    shared = tool.concurrent or tool.effect == "read"
    event = Checked(
        job.id, validation.contract, validation.args, validation.gated, shared, validation.problem
    )
    if (size := measure(event)) > state.slot:
        problem = Refused("retry", f"The arguments take {size} bytes; the limit is {state.slot}.")
        event = Checked(job.id, validation.contract, None, False, shared, problem)
    if room.has(state, min(size, state.slot)):
        draft.emit(event)
        if event.problem:
            halt_if_unsafe(draft, event.problem)


def in_turn(batch: list[Job]) -> Iterator[Job]:
    """The unfinished jobs that wait for no earlier one."""
    first = True
    for job in batch:
        if not job.done:
            shared = job.checked is not None and job.checked.shared
            if first or shared:
                yield job
            if not shared:
                return
            first = False


def call_of(job: Job) -> ToolCall:
    assert job.call is not None  # For the type checker: every tool job has one.
    return job.call


def _first_failure(jobs: list[Job], standings: list[attempts.Standing], policy: NodePolicy) -> Job:
    """In call order. A call that was only waiting to retry counts, so timing does not choose."""
    causes = ("fatal",) if policy.reports_errors else ("fatal", "failed")
    return next(
        job
        for job, standing in zip(jobs, standings, strict=True)
        if standing in causes or (standing == "due" and job.failures and "failed" in causes)
    )


def _needs_check(job: Job, tool: ToolPolicy, standing: attempts.Standing) -> bool:
    if job.checked is None:
        return standing == "due"
    waiting = standing == "due" or (standing == "invalid" and job.last is job.checked.problem)
    return waiting and job.checked.contract != tool.contract


def _clear(
    draft: Draft, node: Node, job: Job, tool: ToolPolicy, standing: attempts.Standing
) -> bool:
    """Do what needs no turn, and say whether the call may then run."""
    match standing:
        case "due":
            return _authorise(draft, node, job, tool)
        case "flying":
            pass
        case "unknown":
            _reconcile(draft, node, job, tool)
        case "asking":
            attempts.ask(draft, job)
        case "invalid" if _outdated_by_new_code(job):
            problem = life_cycle.error_of(job.last)
            _ask_approval(draft, job, tool, f"The tool has changed; edit or deny. {problem}")
        case "invalid" | "failed" | "fatal" | "unavailable":
            attempts.abandon(draft, [job], "")
    return False


def _authorise(draft: Draft, node: Node, job: Job, tool: ToolPolicy) -> bool:
    ruling = permission(draft.state, node, draft.policy, call_of(job).name)
    if ruling == "deny":
        if job.unknown:
            _reconcile(draft, node, job, tool)
        else:
            draft.emit(Closed(job.id, "denied", "This agent's permissions deny the tool."))
        return False
    if (job.gated or ruling == "ask") and not is_approved(draft.state, job):
        again = job.approval or job.request
        detail = "The tool or its arguments have changed since the last request." if again else ""
        _ask_approval(draft, job, tool, detail)
        return False
    if job.request:  # An idempotent call that a person was already asked about.
        attempts.stay_uncertain(draft, job)
    return job.request is None


def _outdated_by_new_code(job: Job) -> bool:
    """A gated call that today's tool cannot take. Its approver decides, rather than the model."""
    checked, approval = job.checked, job.approval
    if not job.gated or checked is None or job.last is not checked.problem:
        return False
    return approval is None or approval.contract != checked.contract


def _ask_approval(draft: Draft, job: Job, tool: ToolPolicy, detail: str) -> None:
    state = draft.state
    digest = call_digest(state, job)
    shown = state.pending[job.request].raised if job.request else None
    if shown and shown.kind == "uncertain":
        attempts.stay_uncertain(draft, job)
        return
    if shown is None or shown.digest != digest:
        raised = draft.request(job, "approval", detail, digest, tool.schema)
        if not admit_bytes(draft, measure(raised) + room.request(state) + room.CLOSE):
            return
        draft.emit(raised)
    draft.stall("needs_human", "approval", f"{call_of(job).name} waits for approval.")


def _dispatch(draft: Draft, node: Node, job: Job, tool: ToolPolicy) -> None:
    hold = Amount(1, 0, 1, int(tool.effect != "read"), picodollars=tool.max_picodollars)
    if attempts.may_start(draft, node, job, hold, tool.effect):
        attempt, key = job.attempts + 1, draft.state.key(job)
        draft.emit(Intent(job.id, attempt, tool.effect, hold))
        definition = (node.kind, node.name)
        draft.work.append(
            CallTool(definition, job.id, attempt, tool.effect, key, call_of(job), job.args)
        )


def _reconcile(draft: Draft, node: Node, job: Job, tool: ToolPolicy) -> None:
    """Ask the reconciler, once for each owner and once more when `NOT_DONE` comes to count."""
    state = draft.state
    if tool.settle_ms is None:
        attempts.stay_uncertain(draft, job)
        return
    ended = life_cycle.ended_at(job)
    # Both times are rounded down, so a wait takes one millisecond more.
    settled = None if ended is None else ended + tool.settle_ms + (tool.settle_ms > 0)
    trusted = settled is not None and state.now >= settled
    if job.consulted != (state.fence, trusted):
        if admit(draft, node, ONE_SLOT, "read"):
            attempt, key = job.attempts + 1, state.key(job)
            draft.emit(ReconcileIntent(job.id, attempt, "read", ONE_SLOT, trusted))
            definition = (node.kind, node.name)
            draft.work.append(
                CallReconciler(definition, job.id, attempt, "read", key, call_of(job), job.args)
            )
            return
        if state.root.held.slots:
            return
    finding = life_cycle.error_of(job.finding)
    finding = finding and f"The reconciler could not tell: {finding}"
    if isinstance(job.finding, NotFoundDone):
        finding = "The reconciler found nothing, but the write could still land."
    if settled is not None and not trusted:
        finding += f" Resuming after {moment(settled + 999):%Y-%m-%d %H:%M:%S} UTC asks it again."
        draft.wake_at(settled)
    attempts.stay_uncertain(draft, job, finding.strip())
