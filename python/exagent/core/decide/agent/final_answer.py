"""A model's answer is only a proposal, until it fits the output type and passes the verifier."""

from exagent.core.decide import attempts, endings
from exagent.core.decide.admission import compute, emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools import overdue
from exagent.core.types.events import Computed, Intent, Objected
from exagent.core.types.job import VerifyJob
from exagent.core.types.ledger import ONE_IN_FLIGHT
from exagent.core.types.node import ROOT, AgentNode
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Accepted, Refused, error_of
from exagent.core.types.work import CallVerifier, Parse
from exagent.values.normalise import Json

VERIFIER_RETRIES = 2


def advance(draft: Draft, node: AgentNode, job: VerifyJob, policy: NodePolicy) -> None:
    call, text = node.output_call, node.history[-1].content
    if not (call or text.strip() or policy.is_one_request):
        _send_back(draft, node, policy, "Your reply was empty. Call a tool or give your answer.")
    elif node.output_contract and not node.computed:
        parse = Parse(definition=node.definition, node=node.id, token=job.id, answer=call or text)
        compute(draft, parse)
    elif job.done or not (policy.verifies or job.attempts):
        # The next turn of a conversation could not wait for what this one has left running.
        ends_turn = draft.state.parent and node.id == ROOT and draft.state.doubted
        if not (ends_turn and overdue.must_wait(draft, node, job)):
            endings.succeed(draft, node)
    else:
        _verify(draft, node, job, policy, node.computed.value if node.computed else text)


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
        _send_back(draft, node, policy, output.error)
    else:
        endings.fail_for_computation(draft, node, output, "invalid_output")


def _verify(
    draft: Draft, node: AgentNode, job: VerifyJob, policy: NodePolicy, output: Json
) -> None:
    match attempts.next_action(job, "read", VERIFIER_RETRIES):
        case "attempt":
            intent = Intent(job=job.id, attempt=job.attempts + 1, effect="read", hold=ONE_IN_FLIGHT)
            if attempts.begin(draft, node, job, intent):
                work = CallVerifier(
                    definition=node.definition,
                    job=job.id,
                    attempt=intent.attempt,
                    effect=intent.effect,
                    key=draft.state.key(job),
                    output=output,
                    recipe=node.recipe,
                    answers=tuple(answer for answer, _ in job.answers),
                    answer_types=tuple(types for _, types in job.answers),
                )
                draft.work.append(work)
        case "wait":
            pass
        case "ask":
            attempts.ask(draft, job)
        case "tell_model":
            _send_back(draft, node, policy, error_of(job.last))
        case _:
            endings.fail_for_job(draft, node, job, "verify_error")


def _send_back(draft: Draft, node: AgentNode, policy: NodePolicy, objection: str) -> None:
    if node.objections >= policy.output_retries:
        endings.fail(draft, node, "invalid_output", objection)
    else:
        emit_or_stall(draft, Objected(node.id, objection))
