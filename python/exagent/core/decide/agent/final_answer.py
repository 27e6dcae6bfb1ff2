"""A model's answer is only a proposal, until it fits the output type and passes the verifier."""

from exagent._native import measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import admit_bytes, compute
from exagent.core.decide.draft import Draft
from exagent.core.folding.agent import output_call
from exagent.core.folding.job import error_of
from exagent.core.rules import byte_budget
from exagent.core.types.events import Intent, Objected
from exagent.core.types.ledger import ONE_SLOT
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Accepted, Refused
from exagent.core.types.state import Job, Node
from exagent.core.types.work import CallVerifier, Parse
from exagent.values.normalise import Json

VERIFIER_RETRIES = 2


def advance(draft: Draft, node: Node, job: Job, policy: NodePolicy) -> None:
    call, text = output_call(node), node.history[-1].content
    if not (call or text.strip()):
        _object(draft, node, policy, "Your reply was empty. Call a tool or give your answer.")
    elif node.output_contract and not node.computed:
        compute(draft, Parse(node.definition, node.id, job.id, call or text))
    elif job.done or not (policy.verifies or job.attempts):
        attempts.succeed(draft, node)
    else:
        _verify(draft, node, job, policy, node.computed.value if node.computed else text)


def record_output(draft: Draft, node: Node, policy: NodePolicy, output: Accepted | Refused) -> None:
    if node.computed:
        return
    if not isinstance(output, Refused):
        attempts.store_computed(draft, node, output.value, output.recipe)
    elif output.why == "retry":
        _object(draft, node, policy, output.error)
    else:
        attempts.fail_with(draft, node, output, "invalid_output")


def _verify(draft: Draft, node: Node, job: Job, policy: NodePolicy, output: Json) -> None:
    match attempts.standing(job, "read", VERIFIER_RETRIES):
        case "due":
            if attempts.may_start(draft, node, job, ONE_SLOT, "read"):
                attempt, key = job.attempts + 1, draft.state.key(job)
                draft.emit(Intent(job.id, attempt, "read", ONE_SLOT))
                about = (output, node.recipe, job.answers)
                draft.work.append(
                    CallVerifier(node.definition, job.id, attempt, "read", key, *about)
                )
        case "flying":
            pass
        case "asking":
            attempts.ask(draft, job)
        case "invalid":
            _object(draft, node, policy, error_of(job.last))
        case _:
            attempts.fail_for(draft, node, job, "verify_error")


def _object(draft: Draft, node: Node, policy: NodePolicy, objection: str) -> None:
    if node.objections >= policy.output_retries:
        attempts.fail(draft, node, "invalid_output", objection)
    elif admit_bytes(draft, measure(objection) + byte_budget.CLOSE):
        draft.emit(Objected(node.id, objection))
