"""Advances an agent or a tool node as far as it can go without waiting."""

from exagent.core.decide import attempts, hooks
from exagent.core.decide.admission import admit_bytes
from exagent.core.decide.agent import compaction, final_answer, model_request
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.batch import advance_calls
from exagent.core.rules import byte_budget
from exagent.core.types.events import Heard
from exagent.core.types.observations import Evaluated
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Omitted
from exagent.core.types.state import Node


def advance(draft: Draft, node: Node, policy: NodePolicy) -> None:
    state = draft.state
    if node.hooked != policy.hooked and not any(job.awaits_hooks for job in state.batch(node)):
        if not hooks.follow_policy(draft, node, policy):
            return
        node = state.nodes[node.id]
    while node.status == "open":
        batch = node.jobs
        first = state.jobs[batch[0]]
        if node.kind == "tool":
            _advance_tool_node(draft, node, policy)
        elif first.kind == "tool":
            advance_calls(draft, node, policy)
        elif first.awaits_hooks:
            hooks.inspect_held(draft, node, [first])
        elif node.inbox and not (first.intent or first.doubts or first.request or first.done):
            if admit_bytes(draft, byte_budget.CLOSE):
                draft.emit(Heard(node.id))
        elif first.kind == "model":
            model_request.advance(draft, node, first, policy)
        else:
            final_answer.advance(draft, node, first, policy)
        node = state.nodes[node.id]
        if node.jobs is batch:
            return


def record_evaluation(draft: Draft, evaluated: Evaluated) -> None:
    """The answer to `Parse` or `Keep`, unless the agent has moved on."""
    state = draft.state
    node = state.nodes[evaluated.node]
    if node.status == "open" and evaluated.token in node.jobs and not state.halt:
        draft.visited, job = node.id, state.jobs[evaluated.token]
        policy = draft.policy[node.definition]
        if job.kind == "verify":
            final_answer.record_output(draft, node, policy, evaluated.value)
        elif not (job.intent or job.done):
            compaction.record_kept(draft, node, policy, evaluated.value)


def _advance_tool_node(draft: Draft, node: Node, policy: NodePolicy) -> None:
    state, id = draft.state, node.jobs[0]
    if not state.jobs[id].done:
        advance_calls(draft, node, policy)
    job = state.jobs.get(id)
    if job is None or job.result is None or state.nodes[node.id].status != "open":
        return
    if job.result.status != "succeeded":
        attempts.fail(draft, node, job.result.status, str(job.result.content))
    elif isinstance(job.last, Omitted):
        detail = f"The call succeeded, but its result was not stored. {job.last.marker['omitted']}"
        attempts.fail(draft, node, "result_omitted", detail)
    else:
        attempts.succeed(draft, node)
