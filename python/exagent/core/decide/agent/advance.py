"""Takes an agent as far as it can go without waiting."""

from typing import cast

from exagent.core.decide import attempts, endings, hooks
from exagent.core.decide.admission import compute, emit_or_stall
from exagent.core.decide.agent import checks, compaction, final_answer, handoffs, model_request
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.batch import advance_calls
from exagent.core.types.events import Guarding, Heard
from exagent.core.types.job import Job, ModelJob, ToolJob, VerifyJob
from exagent.core.types.node import AgentNode
from exagent.core.types.observations import Evaluated
from exagent.core.types.policy import NodePolicy
from exagent.core.types.work import Relist
from exagent.values.messages import ToolResult


def advance_agent(draft: Draft, node: AgentNode, policy: NodePolicy) -> None:
    state, hooked = draft.state, policy.hooked
    if policy.lists_tools:
        policy = draft.policy_of(node)
    if node.later_rules is not None and draft.policy[node.origin].hooked.answers:
        hooked = hooked._replace(answers=True)
    if node.hooked != hooked and not any(job.awaits_hooks for job in state.batch(node)):
        if not hooks.follow_policy(draft, node, hooked):
            return
        node = state.agent(node.id)

    while node.status == "open":
        batch, definition = node.jobs, node.definition
        first = state.jobs[batch[0]]
        if policy.lists_tools and _must_relist(draft, node, first):
            then = state.user_state if node.prepared_from is None else node.prepared_from
            compute(draft, Relist(definition, node.id, first.id, then))
        elif isinstance(first, ToolJob):
            (_close_later_calls if node.sequel else advance_calls)(draft, node, policy)
        elif first.awaits_hooks:
            hooks.inspect(draft, node, [first])
        else:
            _advance_between_calls(draft, node, first, policy)

        if (after := state.nodes[node.id]).definition is not definition:
            advance_agent(draft, state.agent(node.id), draft.policy[after.definition])
            return
        if after.jobs == batch:
            return
        node = state.agent(node.id)


def record_agent_evaluation(draft: Draft, node: AgentNode, evaluated: Evaluated) -> None:
    """Record the answer to a computation, unless the agent has moved on since it asked."""
    state, value = draft.state, evaluated.value
    if node.status != "open" or evaluated.token not in node.jobs or state.halt or value is None:
        return
    draft.visited, job = node.id, state.jobs[evaluated.token]
    policy = draft.policy[node.definition]
    if policy.lists_tools and _must_relist(draft, node, job):
        endings.fail_for_computation(draft, node, value, "hook_error")
    elif isinstance(job, VerifyJob):
        final_answer.record_output(draft, node, policy, value)
    elif node.sequel and node.sequel.hands_to:
        handoffs.record_filtered(draft, node, node.sequel.hands_to, value)
    elif not (job.intent or job.done):
        compaction.record_kept(draft, node, policy, value)


def _advance_between_calls(draft: Draft, node: AgentNode, job: Job, policy: NodePolicy) -> None:
    if node.assigned:
        _end_assignment(draft, node)
    elif node.sequel and node.sequel.hands_to:
        handoffs.hand_off(draft, node, policy, node.sequel.hands_to)
    elif node.inbox and job.phase == "idle" and not (job.doubts or node.open_children):
        emit_or_stall(draft, Heard(node.id))
    elif isinstance(job, VerifyJob):
        final_answer.advance(draft, node, job, policy)
    elif (policy.guards_input or node.later_rules is not None) and (
        guard := _input_guard(draft, node, job)
    ):
        emit_or_stall(draft, guard)
    elif isinstance(job, ModelJob):
        model_request.advance(draft, node, job, policy)


def _input_guard(draft: Draft, node: AgentNode, job: Job) -> Guarding | None:
    return None if job.attempts else checks.input_guard_due(node, draft.policy)


def _must_relist(draft: Draft, node: AgentNode, job: Job) -> bool:
    """Whether an earlier owner was given the tools that the present step needs."""
    needs_tools = isinstance(job, ToolJob) or (isinstance(job, ModelJob) and node.is_prepared)
    return needs_tools and draft.definition_of(node) == node.definition


def _close_later_calls(draft: Draft, node: AgentNode, policy: NodePolicy) -> None:
    why = "Not run, because an earlier call has ended this agent's work."
    attempts.abandon(draft, draft.state.calls(node), why)
    hooks.inspect(draft, node, draft.state.calls(draft.state.nodes[node.id]))


def _end_assignment(draft: Draft, node: AgentNode) -> None:
    """A background call's run ends as its one call has."""
    result = cast(ToolResult, node.history[-1])
    if result.status == "succeeded":
        endings.succeed(draft, node)
    else:
        endings.fail(draft, node, result.status, result.text)
