"""Takes a batch of tool calls as far as it can go: validation, authority, order and dispatch."""

from functools import partial
from typing import TypeAlias

from exagent.core.decide import attempts, endings, hooks
from exagent.core.decide.attempts import NextAction
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools import overdue, ready_calls, served, validation
from exagent.core.decide.tools.approval import (
    ask_approval,
    check_authority,
    is_outdated_by_new_code,
)
from exagent.core.decide.tools.reconcile import reconcile
from exagent.core.decide.tree import ctx_run
from exagent.core.decide.tree.open_node import start_child
from exagent.core.rules.authority import approvers_of
from exagent.core.rules.blocked import in_turn
from exagent.core.rules.limits import why_no_child
from exagent.core.rules.model_calls import loop_of, waits_its_turn
from exagent.core.types.events import Closed, Intent
from exagent.core.types.job import ToolJob
from exagent.core.types.ledger import Amount
from exagent.core.types.node import Node
from exagent.core.types.policy import NO_TOOL, NodePolicy, ToolPolicy
from exagent.core.types.results import Omitted, Suspended, error_of
from exagent.core.types.work import CallTool
from exagent.values.text import clip

OpenCall: TypeAlias = tuple[ToolJob, ToolPolicy, NextAction]
"""An unfinished call, with what today's code says of its tool."""


def advance_tool(draft: Draft, node: Node, policy: NodePolicy) -> None:
    """Advance a tool or a workflow, which has one call. The node ends when that call does."""
    state, job = draft.state, draft.state.tool_job(node.jobs[0])
    if job.phase == "awaiting_children":
        ctx_run.attend(draft, node, job)
        return
    if not (job.done or job.intent):
        advance_calls(draft, node, policy)
    if state.nodes[node.id].status == "open":
        _end_if_done(draft, node, state.tool_job(job.id))
    if node.response is not None and state.nodes[node.id].status != "open":
        loop = loop_of(state, node)  # The model's later calls may have waited for this one.
        draft.fresh += sorted(id for id in loop.open_children if id > node.id) if loop else ()


def _end_if_done(draft: Draft, node: Node, job: ToolJob) -> None:
    if job.result is None:
        return
    if job.result.status != "succeeded":
        endings.fail(draft, node, job.result.status, str(job.result.content))
    elif isinstance(job.last, Omitted):
        detail = f"The call succeeded, but its result was not stored. {job.last.marker['omitted']}"
        endings.fail(draft, node, "result_omitted", detail)
    else:
        endings.succeed(draft, node)


def advance_calls(draft: Draft, node: Node, policy: NodePolicy) -> None:
    if node.id in draft.agenda.ready_calls and ready_calls.start_next(
        draft, node, partial(_offer, draft, node, policy)
    ):
        return
    jobs, emitted = draft.state.calls(node), len(draft.events)
    if node.hooked.results and hooks.inspect(draft, node, jobs):
        return
    all_checked = validation.check_batch(draft, node, jobs, policy)
    if len(draft.events) > emitted:
        jobs = draft.state.calls(draft.state.nodes[node.id])
    calls, is_failing = [], False
    for job in jobs:
        if not job.done:
            tool = policy.tools.get(job.call.name, NO_TOOL)
            action = attempts.next_action(job, tool.effect, tool.retries)
            calls.append((job, tool, action))
            is_failing |= action == "fail_node" or (
                action == "give_up" and not policy.reports_errors
            )
    if is_failing:
        _fail(draft, node, calls, policy)
    if is_failing or not all_checked:
        return

    # Approvals are asked for the whole batch at once. Only dispatch waits for its turn.
    authorised, emitted = {}, len(draft.events)
    for job, tool, action in calls:
        if action == "attempt":
            if check_authority(draft, node, job, tool):
                authorised[job.id] = tool
        elif action != "wait":
            _handle_not_due(draft, node, job, tool, action)
    if len(draft.events) > emitted:
        jobs = draft.state.calls(draft.state.nodes[node.id])
        if node.hooked.results and hooks.inspect(draft, node, jobs):
            return
    if authorised:
        for job in in_turn(jobs):
            if job.id in authorised and not _dispatch(draft, node, job, authorised[job.id]):
                break
    if node.unfinished > 1:
        ready_calls.remember(draft, draft.state.nodes[node.id], authorised)


def _offer(draft: Draft, node: Node, policy: NodePolicy, job: ToolJob) -> bool:
    """Dispatch a ready call. It is authorised again, so that no promise rests on that cache."""
    tool = policy.tools.get(job.call.name, NO_TOOL)
    if tool.delegate or tool.background or job.last or not validation.is_current(job, tool):
        return False
    if is_authorised := check_authority(draft, node, job, tool):
        _dispatch(draft, node, job, tool)
    return is_authorised


def _fail(draft: Draft, node: Node, calls: list[OpenCall], policy: NodePolicy) -> None:
    """Fail the node for its first failed call, once none of the others is in flight."""

    def has_failed(job: ToolJob, action: NextAction) -> bool:
        # A call that only waits for its retry counts, so that timing does not choose the cause.
        has_error = action == "give_up" or (action == "attempt" and job.failures > 0)
        return action == "fail_node" or (has_error and not policy.reports_errors)

    cause = next(job for job, _, action in calls if has_failed(job, action))
    if endings.wind_down(draft, node) and all(action != "wait" for _, _, action in calls):
        endings.fail_for_job(draft, node, cause, _reason_for_failure(draft, node, cause))


def _reason_for_failure(draft: Draft, node: Node, job: ToolJob) -> str:
    """A workflow fails as a flow does: for its child's reason, or else for an error of its own."""
    if node.kind != "workflow":
        return "tool_error"
    return (job.causes and draft.state.nodes[job.causes[0]].reason) or "flow_error"


def _handle_not_due(
    draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy, action: NextAction
) -> None:
    """Deal with a call that is neither in flight nor due to run."""
    if action == "wait_for_children":
        if job.waiting:
            ctx_run.attend(draft, node, job)
    elif action == "find_out":
        reconcile(draft, node, job, tool)
    elif action == "ask":
        attempts.ask(draft, job)
    elif action == "tell_model" and is_outdated_by_new_code(job):
        ask_approval(draft, job, tool, f"The tool has changed; edit or deny. {error_of(job.last)}")
    else:
        attempts.abandon(draft, [job], "")


def _dispatch(draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy) -> bool:
    """Start an authorised call, as an attempt or as a delegate, if the budget admits it.

    Returns False if the calls beside it must wait for another visit, as when it is judged again.
    """
    if node.response is not None and waits_its_turn(draft.state, node):
        return True
    if tool.background and served.is_for_the_background(draft, node, job):
        if served.send_to_the_background(draft, node, job, tool):
            draft.fresh.append(node.id)  # The next call has its turn.
        return False
    if draft.state.doubted and tool.effect != "read" and overdue.must_wait(draft, node, job):
        return True
    if tool.judges and tool.runs_alone and validation.must_queue(draft, node):
        return True
    is_stale = tool.judges and validation.is_stale(draft.state, job, tool)
    if tool.delegate and is_stale:
        validation.judge_again(draft, node, job)
        return False
    if tool.delegate:
        if limit := why_no_child(draft.state, node):
            draft.emit(Closed(job.id, "failed", clip(limit, 100)))
            if node.hooked.results:
                draft.fresh.append(node.id)
        else:
            start_child(draft, node, tool.delegate, "argument", job=job.id)
        return True
    if job.open_children and ctx_run.stall_for_children(draft, job):
        return True
    reservation = tool.reservation
    # A workflow is no call of a tool, and entering a tool again is not another one.
    if type(job.last) is Suspended or node.kind == "workflow":
        reservation = Amount(slots=1, picodollars=reservation.picodollars)
    intent = Intent(job.id, job.attempts + 1, tool.effect, reservation)
    is_last_try = job.failures == tool.retries and not job.causes
    if not attempts.may_begin(draft, node, job, intent, least_wait=tool.last_wait_ms * is_last_try):
        return True
    if is_stale:
        validation.judge_again(draft, node, job)
        return False
    draft.emit(intent)
    key, call = draft.state.key(job), job.given_call
    draft.work.append(
        CallTool(
            draft.definition_of(node),
            job.id,
            intent.attempt,
            tool.effect,
            key,
            call,
            job.args,
            job.given_types,
            approvers_of(draft.state, job) if job.approvals else (),
        )
    )
    return True
