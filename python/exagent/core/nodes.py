"""Advances an agent or a tool node as far as it can go without waiting."""

from exagent._native import measure
from exagent.core import attempts, room
from exagent.core.admission import DEFAULT_CAP, admit_bytes, compute, output_cap
from exagent.core.calls import advance_calls
from exagent.core.draft import Draft
from exagent.core.events import Briefed, Intent, ModelIntent, Objected
from exagent.core.ledger import ONE_SLOT, Amount
from exagent.core.life_cycle import error_of
from exagent.core.observations import Instructed
from exagent.core.outcomes import halt_if_unsafe
from exagent.core.policy import ModelPolicy, NodePolicy
from exagent.core.results import Omitted, Refused, Responded, Unavailable
from exagent.core.state import Job, Node
from exagent.core.turns import token_bound
from exagent.core.work import CallModel, CallVerifier, Instruct
from exagent.values.errors import DefinitionError

MAX_STRIKES = 3
VERIFIER_RETRIES = 2
CUT_OFF = {
    "length": "The response reached the output limit. Raise `max_tokens` in the agent's settings.",
    "filter": "The provider's content filter stopped the response.",
    "dropped": "The response ended early.",
}


def advance(draft: Draft, node: Node, policy: NodePolicy) -> None:
    state = draft.state
    while node.status == "open":
        batch = node.jobs
        first = state.jobs[batch[0]]
        if node.kind == "tool":
            _advance_tool_node(draft, node, policy)
        elif first.kind == "tool":
            advance_calls(draft, node, policy)
        elif first.kind == "model":
            _advance_request(draft, node, first, policy)
        else:
            _advance_answer(draft, node, first, policy)
        node = state.nodes[node.id]
        if node.jobs is batch:
            return


def record_instructions(draft: Draft, instructed: Instructed) -> None:
    state, text = draft.state, instructed.instructions
    node = state.nodes[instructed.node]
    if node.status != "open" or node.briefed or state.halt:
        return
    if isinstance(text, Refused):
        halt_if_unsafe(draft, text)
        attempts.fail(draft, node, "instructions_error", text.error)
    elif (size := measure(text)) > state.slot:
        detail = f"The instructions take {size} bytes, and the slot is {state.slot}."
        attempts.fail(draft, node, "instructions_error", detail)
    elif room.has(state, size + room.CLOSE):
        draft.emit(Briefed(node.id, None if text == node.instructions else text))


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


def _advance_request(draft: Draft, node: Node, job: Job, policy: NodePolicy) -> None:
    model = policy.model
    if model is None:
        raise DefinitionError(f"the policy of agent {node.name!r} has no model")
    match attempts.standing(job, model.effect, model.retries):
        case "due":
            if not _gone_astray(draft, node, policy):
                _request(draft, node, job, policy, model)
        case "flying":
            pass
        case "unknown":
            attempts.stay_uncertain(draft, job)
        case "unavailable":
            if isinstance(job.last, Unavailable) and job.last.transient:
                wait = max(job.last.retry_after_ms, attempts.LONGEST_WAIT_MS)
                if job.last_at + wait > draft.state.now:
                    draft.wake_at(job.last_at + wait)
            draft.stall("needs_human", "model_unavailable", error_of(job.last))
        case _ if isinstance(job.last, Responded):
            attempts.fail(draft, node, "cut_off", CUT_OFF[job.last.response.finish])
        case _:
            attempts.fail_for(draft, node, job, "model_error")


def _gone_astray(draft: Draft, node: Node, policy: NodePolicy) -> bool:
    for tool, strikes in node.strikes.items():
        if strikes >= MAX_STRIKES:
            last = next(each[3] for each in node.last_turn if each[0] == tool)
            detail = f"{tool} was called wrongly {strikes} times in a row: {last}"
            attempts.fail(draft, node, "validation_error", detail)
            return True
    if policy.no_progress and node.repeats >= policy.no_progress:
        detail = f"The same calls gave the same results {node.repeats} turns running."
        draft.stall("needs_human", "no_progress", detail)
        return True
    if node.max_steps is not None and node.steps >= max(node.max_steps, draft.state.step_floor):
        detail = f"{draft.state.path(node)} has used {node.steps} steps, which is its max_steps."
        draft.stall("exhausted", "step_budget", detail)
        return True
    return False


def _request(draft: Draft, node: Node, job: Job, policy: NodePolicy, model: ModelPolicy) -> None:
    state, definition, rates = draft.state, node.definition, model.rates
    bound, instructions = model.preamble_tokens + node.history_tokens, None
    if policy.computes_instructions:
        if not node.briefed:
            compute(draft, Instruct(definition, node.id))
            return
        instructions = node.instructions
        bound += token_bound(instructions)
    cap, lowered_for = output_cap(state, node, job, model, bound)
    output = cap or DEFAULT_CAP
    price = bound * rates.input + output * rates.output if rates else 0
    hold = Amount(1, 1, 0, 0, bound, output, 0, 0, price, 0, 0, 0 if rates else 1)
    if attempts.may_start(draft, node, job, hold, model.effect):
        attempt, effect, version = job.attempts + 1, model.effect, rates.version if rates else None
        draft.emit(
            ModelIntent(job.id, attempt, effect, hold, model.name, version, cap, lowered_for)
        )
        request = (node.history, node.responses, instructions, cap, bound)
        draft.work.append(CallModel(definition, job.id, attempt, effect, state.key(job), *request))


def _advance_answer(draft: Draft, node: Node, job: Job, policy: NodePolicy) -> None:
    """A model's answer is only a proposal until it is checked."""
    output = node.history[-1].content
    if not output.strip():
        _object(draft, node, policy, "Your reply was empty. Call a tool or give your answer.")
        return
    if job.done or not (policy.verifies or job.attempts):
        attempts.succeed(draft, node)
        return
    match attempts.standing(job, "read", VERIFIER_RETRIES):
        case "due":
            if attempts.may_start(draft, node, job, ONE_SLOT, "read"):
                attempt, key = job.attempts + 1, draft.state.key(job)
                draft.emit(Intent(job.id, attempt, "read", ONE_SLOT))
                draft.work.append(
                    CallVerifier(node.definition, job.id, attempt, "read", key, output, job.answers)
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
    elif admit_bytes(draft, measure(objection) + room.CLOSE):
        draft.emit(Objected(node.id, objection))
