"""Advances a batch of tool calls: authority, order and dispatch."""

from functools import partial
from typing import TypeAlias

from exagent._native import measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import admit_bytes
from exagent.core.decide.attempts import Standing
from exagent.core.decide.draft import Draft
from exagent.core.decide.hooks import inspect_held
from exagent.core.decide.tools import ready_calls
from exagent.core.decide.tools import validation as checks
from exagent.core.decide.tools.reconcile import reconcile
from exagent.core.decide.tree.ctx_run import resume_if_ready
from exagent.core.decide.tree.open_node import limit_reached, start_child
from exagent.core.folding import job as life_cycle
from exagent.core.folding.job import effective
from exagent.core.rules import byte_budget
from exagent.core.rules.authority import call_digest, is_approved, permission
from exagent.core.rules.blocked import in_turn, requests_ahead, stop_for
from exagent.core.types.events import Closed, Intent
from exagent.core.types.ledger import ONE_SLOT
from exagent.core.types.policy import NO_TOOL, NodePolicy, ToolPolicy
from exagent.core.types.results import Suspended
from exagent.core.types.state import Job, Node
from exagent.core.types.work import CallTool
from exagent.values.messages import ToolCall
from exagent.values.text import clip

OpenCall: TypeAlias = tuple[Job, ToolCall, ToolPolicy, Standing]


def advance_calls(draft: Draft, node: Node, policy: NodePolicy) -> None:
    if node.id in draft.agenda.lines and ready_calls.move(
        draft, node, partial(_offer, draft, node, policy)
    ):
        return
    jobs, batch, emitted = draft.state.batch(node), [], len(draft.events)
    if node.hooked.results and inspect_held(draft, node, jobs):
        return
    all_checked = checks.check_batch(draft, node, jobs, policy)
    if len(draft.events) > emitted:
        jobs = draft.state.batch(node)
    failing = flying = False
    for job in jobs:
        if job.call and not job.done:
            tool = policy.tools.get(job.call.name, NO_TOOL)
            standing = attempts.standing(job, tool.effect, tool.retries)
            batch.append((job, job.call, tool, standing))
            flying |= standing == "flying"
            failing |= standing == "fatal" or (standing == "failed" and not policy.reports_errors)
    if failing:
        cause = _first_failure(batch, policy)
        if attempts.drain(draft, node) and not flying:
            attempts.fail_for(draft, node, cause, "tool_error")
    if failing or not all_checked:
        return

    # Requests are raised for the whole batch at once. Only dispatch waits for its turn.
    cleared, emitted = {}, len(draft.events)
    for job, call, tool, standing in batch:
        if standing == "due":
            if _authorise(draft, node, job, call, tool):
                cleared[job.id] = call, tool
        elif standing != "flying":
            _settle(draft, node, job, call, tool, standing)
    if len(draft.events) > emitted:
        jobs = draft.state.batch(draft.state.nodes[node.id])
        if node.hooked.results and inspect_held(draft, node, jobs):
            return
    if cleared:
        for job in in_turn(jobs):
            if job.id in cleared:
                _dispatch(draft, node, job, *cleared[job.id])
    if node.unfinished > 1:
        ready_calls.form(draft, draft.state.nodes[node.id], cleared)


def _offer(draft: Draft, node: Node, policy: NodePolicy, job: Job) -> bool:
    """A call from the line is authorised again, so that no promise rests on that cache."""
    if (call := job.call) is None:
        return False
    tool = policy.tools.get(call.name, NO_TOOL)
    if tool.delegate or not checks.is_current(job, tool):
        return False
    if is_cleared := _authorise(draft, node, job, call, tool):
        _dispatch(draft, node, job, call, tool)
    return is_cleared


def _first_failure(batch: list[OpenCall], policy: NodePolicy) -> Job:
    """In call order. A call that was only waiting to retry counts, so timing does not choose."""
    causes = ("fatal",) if policy.reports_errors else ("fatal", "failed")
    return next(
        job
        for job, _, _, standing in batch
        if standing in causes or (standing == "due" and job.failures and "failed" in causes)
    )


def _settle(
    draft: Draft, node: Node, job: Job, call: ToolCall, tool: ToolPolicy, standing: Standing
) -> None:
    """Deal with a call that is not due to run."""
    if standing == "waiting":
        if job.waiting:
            resume_if_ready(draft, node, job)
    elif standing == "unknown":
        reconcile(draft, node, job, call, tool)
    elif standing == "asking":
        attempts.ask(draft, job)
    elif standing == "invalid" and _outdated_by_new_code(job):
        problem = life_cycle.error_of(job.last)
        _ask_approval(draft, job, call, tool, f"The tool has changed; edit or deny. {problem}")
    else:
        attempts.abandon(draft, [job], "")


def _authorise(draft: Draft, node: Node, job: Job, call: ToolCall, tool: ToolPolicy) -> bool:
    ruling = permission(draft.state, node, draft.policy, call.name)
    if job.request and draft.state.pending[job.request].raised.kind == "uncertain":
        reconcile(draft, node, job, call, tool)  # Idempotent, but a person is already looking.
    elif ruling == "deny" and job.unknown:
        reconcile(draft, node, job, call, tool)
    elif ruling == "deny":
        draft.emit(Closed(job.id, "denied", "This agent's permissions deny the tool."))
    elif not (job.attempts or _was_offered(draft, node, call)):
        draft.emit(Closed(job.id, "denied", "This tool was not offered for this step."))
    elif (job.gated or ruling == "ask") and not is_approved(draft.state, job):
        again = job.approval or job.request
        detail = "The tool or its arguments have changed since the last request." if again else ""
        _ask_approval(draft, job, call, tool, detail)
    else:
        return True
    return False


def _was_offered(draft: Draft, node: Node, call: ToolCall) -> bool:
    prepared = node.prepared
    if prepared is None or prepared.tools is None:
        return True
    return call.name in prepared.tools or not draft.policy[node.definition].prepares_requests


def _outdated_by_new_code(job: Job) -> bool:
    """A gated call that today's tool cannot take. Its approver decides, rather than the model."""
    checked, approval = job.checked, job.approval
    if not job.gated or checked is None or job.last is not checked.problem:
        return False
    return approval is None or approval.contract != checked.contract


def _ask_approval(draft: Draft, job: Job, call: ToolCall, tool: ToolPolicy, detail: str) -> None:
    state = draft.state
    digest = call_digest(state, job)
    if job.request is None or state.pending[job.request].raised.digest != digest:
        raised = draft.request(job, "approval", detail, digest, tool.schema)
        if not admit_bytes(draft, measure(raised) + byte_budget.request(state) + byte_budget.CLOSE):
            return
        draft.emit(raised)
    draft.stall("needs_human", "approval", f"{call.name} waits for approval.")


def _dispatch(draft: Draft, node: Node, job: Job, call: ToolCall, tool: ToolPolicy) -> None:
    if tool.delegate:
        if limit := limit_reached(draft.state, node):
            draft.emit(Closed(job.id, "failed", clip(limit, 100)))
            if node.hooked.results:
                draft.fresh.append(node.id)
        else:
            start_child(draft, node, tool.delegate, "argument", job=job.id)
        return
    if job.open_children and _children_wait_for_people(draft, job):
        return
    hold = tool.hold
    if type(job.last) is Suspended:  # Going on is not another call.
        hold = ONE_SLOT._replace(picodollars=hold.picodollars)
    if attempts.may_start(draft, node, job, hold, tool.effect):
        attempt, key = job.attempts + 1, draft.state.key(job)
        draft.emit(Intent(job.id, attempt, tool.effect, hold))
        draft.work.append(
            CallTool(
                node.definition, job.id, attempt, tool.effect, key, effective(job, call), job.args
            )
        )


def _children_wait_for_people(draft: Draft, job: Job) -> bool:
    """Then entering the tool again would only suspend it again."""
    state = draft.state
    children = (state.nodes[id] for id in job.children.values())
    waits = [requests_ahead(state, child) for child in children if child.status == "open"]
    if all(waits):
        stop = stop_for(set().union(*waits))
        draft.stall(stop.status, stop.reason or "", "A child of `ctx.run` waits for a person.")
    return all(waits)
