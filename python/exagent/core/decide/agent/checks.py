"""The calls of an agent's guards and of its verifier, each of which is a job of its own.

After a handoff, the first agent's guards apply as well as the present one's.
"""

from exagent.core.decide import attempts, endings
from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.agent import compaction
from exagent.core.decide.draft import Draft
from exagent.core.decide.tree import ctx_run
from exagent.core.types.events import Guarding, Intent, Objected
from exagent.core.types.job import VerifyJob
from exagent.core.types.ledger import ONE_IN_FLIGHT
from exagent.core.types.node import AgentNode
from exagent.core.types.policy import NodePolicy, Policy
from exagent.core.types.results import error_of
from exagent.core.types.work import CallVerifier

RETRIES = 2


def input_guard_due(node: AgentNode, policy: Policy) -> Guarding | None:
    for agent in (node.name, node.holder):
        has_news = node.inputs_passed.get(agent, 0) < len(node.inputs)
        if has_news and policy["agent", node.scope + agent].guards_input:
            return Guarding(node.id, agent, "input")
    return None


def output_guard_due(node: AgentNode, policy: Policy) -> Guarding | None:
    for agent in (node.name, node.holder):
        if agent not in node.answer_passed and policy["agent", node.scope + agent].hooked.answers:
            return Guarding(node.id, agent, "output")
    return None


def advance(draft: Draft, node: AgentNode, job: VerifyJob, policy: NodePolicy) -> None:
    subject = job.guard and job.guard.subject
    match attempts.next_action(job, "read", RETRIES):
        case "attempt":
            if not (job.open_children and ctx_run.stall_for_children(draft, job)):
                _attempt(draft, node, job)
        case "wait":
            pass
        case "wait_for_children":
            ctx_run.attend(draft, node, job)
        case "ask":
            attempts.ask(draft, job)
        case "tell_model" if subject != "input":
            send_back(draft, node, policy, error_of(job.last))
        case _:
            endings.fail_for_job(
                draft, node, job, f"{subject}_guard" if subject else "verify_error"
            )


def send_back(draft: Draft, node: AgentNode, policy: NodePolicy, objection: str) -> None:
    if node.objections >= policy.output_retries:
        endings.fail(draft, node, "invalid_output", objection)
    elif not node.open_children or endings.wind_down(draft, node):
        emit_or_stall(draft, Objected(node.id, objection))


def _attempt(draft: Draft, node: AgentNode, job: VerifyJob) -> None:
    intent, guard = Intent(job.id, job.attempts + 1, "read", ONE_IN_FLIGHT), job.guard
    if not attempts.begin(draft, node, job, intent):
        return
    output = node.computed.value if node.computed else node.proposal
    if guard and guard.subject == "input":
        output = [*node.inputs[node.inputs_passed.get(guard.agent, 0) :]]
    work = CallVerifier(
        definition=("agent", node.scope + guard.agent) if guard else node.definition,
        job=job.id,
        attempt=intent.attempt,
        effect=intent.effect,
        key=draft.state.key(job),
        output=output,
        recipe=node.recipe,
        answers=tuple(answer for answer, _ in job.answers),
        answer_types=tuple(types for _, types in job.answers),
        guard=guard.subject if guard else None,
        holder=node.definition,
        messages=compaction.shown(node, draft.policy[node.definition]) if guard else (),
    )
    draft.work.append(work)
