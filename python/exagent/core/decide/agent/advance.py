"""Takes an agent as far as it can go without waiting."""

from exagent.core.decide import hooks
from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.agent import compaction, final_answer, model_request
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.batch import advance_calls
from exagent.core.types.events import Heard
from exagent.core.types.job import ModelJob, ToolJob, VerifyJob
from exagent.core.types.node import AgentNode
from exagent.core.types.observations import Evaluated
from exagent.core.types.policy import NodePolicy


def advance_agent(draft: Draft, node: AgentNode, policy: NodePolicy) -> None:
    state = draft.state
    if node.hooked != policy.hooked and not any(job.awaits_hooks for job in state.batch(node)):
        if not hooks.follow_policy(draft, node, policy):
            return
        node = state.agent(node.id)
    while node.status == "open":
        batch = node.jobs
        first = state.jobs[batch[0]]
        if isinstance(first, ToolJob):
            advance_calls(draft, node, policy)
        elif first.awaits_hooks:
            hooks.inspect(draft, node, [first])
        elif node.inbox and first.phase == "idle" and not first.doubts:
            emit_or_stall(draft, Heard(node.id))
        elif isinstance(first, ModelJob):
            model_request.advance(draft, node, first, policy)
        elif isinstance(first, VerifyJob):
            final_answer.advance(draft, node, first, policy)
        if state.nodes[node.id].jobs == batch:
            return
        node = state.agent(node.id)


def record_agent_evaluation(draft: Draft, node: AgentNode, evaluated: Evaluated) -> None:
    """Record the answer to `Parse` or `Keep`, unless the agent has moved on since it asked."""
    state = draft.state
    if node.status == "open" and evaluated.token in node.jobs and not state.halt:
        draft.visited, job = node.id, state.jobs[evaluated.token]
        policy = draft.policy[node.definition]
        if isinstance(job, VerifyJob):
            final_answer.record_output(draft, node, policy, evaluated.value)
        elif not (job.intent or job.done):
            compaction.record_kept(draft, node, policy, evaluated.value)
