"""An agent's model request: compaction, briefing, the choice of model, and the reservation."""

from collections.abc import Sequence

from exagent._native import measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import DEFAULT_CAP, compute, output_cap, wanted_cap
from exagent.core.decide.agent import compaction
from exagent.core.decide.draft import Draft
from exagent.core.folding.job import error_of
from exagent.core.rules import byte_budget
from exagent.core.rules.tokens import token_bound
from exagent.core.types.events import ModelIntent, RequestPrepared
from exagent.core.types.observations import Instructed
from exagent.core.types.policy import ModelPolicy, NodePolicy
from exagent.core.types.results import Crashed, Refused, Responded, Unavailable
from exagent.core.types.state import Job, Node
from exagent.core.types.work import CallModel, Instruct
from exagent.values.errors import DefinitionError
from exagent.values.messages import Message

MAX_STRIKES = 3
CUT_OFF = {
    "length": "The response reached the output limit. Raise `max_tokens` in the agent's settings.",
    "filter": "The provider's content filter stopped the response.",
    "dropped": "The response ended early.",
}


def advance(draft: Draft, node: Node, job: Job, policy: NodePolicy) -> None:
    if policy.model is None:
        raise DefinitionError(f"the policy of agent {node.name!r} has no model")
    summarisers = policy.compaction.summarisers if policy.compaction else ()
    summarises = bool(summarisers and node.window and node.summarised < node.window.start)
    models = summarisers if summarises else (policy.model, *policy.fallbacks)
    tried, last = job.prompt, job.last
    choice = min(tried.choice, len(models) - 1) if tried and tried.summarises == summarises else 0
    standing = attempts.standing(job, models[choice].effect, models[choice].retries)
    if standing == "due":
        _request(draft, node, job, policy, models, choice, summarises)
    elif standing == "flying":
        pass
    elif standing == "unknown":
        attempts.stay_uncertain(draft, job)
    elif isinstance(last, Unavailable | Crashed) and choice + 1 < len(models):
        _request(draft, node, job, policy, models, choice + 1, summarises)
    elif isinstance(last, Unavailable):
        wait = max(last.retry_after_ms, attempts.LONGEST_WAIT_MS)
        if job.had_outage and job.last_at + wait > draft.state.now:
            draft.wake_at(job.last_at + wait)
        draft.stall("needs_human", "model_unavailable", error_of(last))
    elif isinstance(last, Responded) and _may_get_a_larger_cap(node, job, models[choice]):
        _request(draft, node, job, policy, models, choice, summarises)
    elif isinstance(last, Responded):
        is_shown = last.response.finish == "filter" and not node.hooked.responses
        said = last.response.content if is_shown else ""
        attempts.fail(draft, node, "cut_off", f"{CUT_OFF[last.response.finish]} {said}".strip())
    elif not (isinstance(last, Refused) and last.why in ("overflow", "stale")):
        attempts.fail_for(draft, node, job, "model_error")
    elif summarises and job.overflows < compaction.MAX_OVERFLOWS and last.why == "overflow":
        # With less of each message.
        _request(draft, node, job, policy, models, choice, summarises)
    elif compaction.recover(draft, node, policy, last, may_shrink=not summarises):
        advance(draft, draft.state.nodes[node.id], draft.state.jobs[job.id], policy)


def record_instructions(draft: Draft, instructed: Instructed) -> None:
    state, text = draft.state, instructed.instructions
    node = state.nodes[instructed.node]
    if node.status != "open" or node.is_prepared or state.halt:
        return
    if isinstance(text, Refused):
        attempts.fail_with(draft, node, text, "hook_error")
        return
    is_new = node.prepared is None or text != node.prepared.instructions
    prepared = RequestPrepared(
        node.id, text if is_new else None, instructed.tools, instructed.settings
    )
    if (size := measure(prepared)) > state.slot:
        detail = f"The instructions take {size} bytes, and the slot is {state.slot}."
        attempts.fail(draft, node, "hook_error", detail)
    elif byte_budget.has(state, size + byte_budget.CLOSE):
        draft.emit(prepared)


def _may_get_a_larger_cap(node: Node, job: Job, model: ModelPolicy) -> bool:
    """A model that writes is not asked again unbidden, since its tools may have acted."""
    return 0 < job.cut < wanted_cap(node, model) and model.effect != "write"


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


def _request(
    draft: Draft,
    node: Node,
    job: Job,
    policy: NodePolicy,
    models: Sequence[ModelPolicy],
    choice: int,
    summarises: bool,
) -> None:
    if _gone_astray(draft, node, policy):
        return
    state, model, prepared = draft.state, models[choice], None
    messages: Sequence[Message]
    if summarises:
        messages = [compaction.transcript(node, policy, job.overflows)]
        bound = token_bound(messages[0].content)
    elif policy.compaction and compaction.ask_if_due(draft, node, job, policy):
        return
    else:
        messages, bound = compaction.shown(node, policy), node.history_tokens
        if policy.prepares_requests:
            if not (node.is_prepared and (prepared := node.prepared)):
                compute(draft, Instruct(node.definition, node.id, messages, node.responses))
                return
            bound += token_bound(prepared.instructions) + token_bound(prepared.settings)
    bound += model.preamble_tokens
    if prepared and prepared.settings and model.with_settings:
        model = model.with_settings(prepared.settings)
        if model.rates is None and any("usd" in each.limits for each in state.lineage(node)):
            detail = f"The hook's settings leave {model.name} with no price. {model.why_unpriced}"
            attempts.fail(draft, node, "hook_error", detail)
            return
    cap, lowered_for = output_cap(state, node, job, model, bound)
    hold, rates, effect = model.reservation(bound, cap or DEFAULT_CAP), model.rates, model.effect
    falls_back = job.prompt is not None and choice > job.prompt.choice
    if attempts.may_start(draft, node, job, hold, effect, at_once=falls_back):
        attempt, version, who = (
            job.attempts + 1,
            rates.version if rates else None,
            (choice, summarises),
        )
        draft.emit(
            ModelIntent(job.id, attempt, effect, hold, model.name, version, cap, lowered_for, *who)
        )
        request = (messages, node.responses, prepared, cap, bound, *who)
        draft.work.append(
            CallModel(node.definition, job.id, attempt, effect, state.key(job), *request)
        )
