"""A model's answer is only a proposal, until it fits the output type and passes every check."""

from exagent.core.decide import endings
from exagent.core.decide.admission import compute, emit_or_stall
from exagent.core.decide.agent import checks
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools import overdue
from exagent.core.types.events import Computed
from exagent.core.types.job import VerifyJob
from exagent.core.types.node import ROOT, AgentNode
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Accepted, Omitted, Refused
from exagent.core.types.work import Parse


def advance(draft: Draft, node: AgentNode, job: VerifyJob, policy: NodePolicy) -> None:
    call, result = node.output_call, node.sequel and node.sequel.answer
    if job.guard:
        checks.advance(draft, node, job, policy)
    elif isinstance(result, Omitted):
        detail = (
            f"The final call succeeded, but its result was not stored. {result.marker['omitted']}"
        )
        endings.fail(draft, node, "result_omitted", detail)
    elif not (call or result or node.proposal.strip() or policy.is_one_request):
        objection = "Your reply was empty. Call a tool or give your answer."
        checks.send_back(draft, node, policy, objection)
    elif node.output_contract and not node.computed:
        compute(draft, Parse(node.definition, node.id, job.id, result or call or node.proposal))
    elif (
        node.hooked.answers
        and not job.attempts
        and (due := checks.output_guard_due(node, draft.policy))
    ):
        emit_or_stall(draft, due)
    elif job.done or not (policy.verifies or job.attempts):
        # The next turn of a conversation could not wait for what this one has left running.
        ends_turn = draft.state.parent and node.id == ROOT and draft.state.doubted
        if not (ends_turn and overdue.must_wait(draft, node, job)):
            endings.succeed(draft, node)
    else:
        checks.advance(draft, node, job, policy)


def record_output(
    draft: Draft, node: AgentNode, policy: NodePolicy, output: Accepted | Refused
) -> None:
    """Record the answer to `Parse`."""
    if node.computed:
        return
    if not isinstance(output, Refused):
        computed = Computed(node.id, output.value, output.recipe, types=output.types)
        endings.store_computed(draft, node, computed)
    elif output.why == "retry":
        checks.send_back(draft, node, policy, output.error)
    else:
        endings.fail_for_computation(draft, node, output, "invalid_output")
