"""An agent's model request: the choice of model, what the request shows, and its reservation."""

from collections.abc import Sequence
from typing import TypeAlias, cast

from exagent._native import measure
from exagent.core.decide import attempts, endings
from exagent.core.decide.admission import compute, emit_if_fits
from exagent.core.decide.agent import compaction
from exagent.core.decide.agent.output_cap import choose_cap, least_cap, wanted_cap
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.served import offers_reader
from exagent.core.rules.limits import absence, has_cost_limit
from exagent.core.rules.long_results import READER_TOKENS
from exagent.core.rules.tokens import MAX_OVERFLOWS, token_bound
from exagent.core.types.events import ModelIntent, RequestPrepared
from exagent.core.types.job import ModelJob
from exagent.core.types.node import AgentNode
from exagent.core.types.observations import Instructed
from exagent.core.types.policy import DEFAULT_CAP, NO_TOOL, ModelPolicy, NodePolicy
from exagent.core.types.results import Crashed, Refused, Responded, Unavailable, error_of
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import CallModel, Instruct
from exagent.values.errors import DefinitionError
from exagent.values.messages import Message

MAX_SAME_MISTAKES = 3
CUT_OFF = {
    "length": "The response reached the output limit. Raise `max_tokens` in the agent's settings.",
    "filter": "The provider's content filter stopped the response.",
    "dropped": "The response ended early.",
}


Choice: TypeAlias = tuple[ModelPolicy, int, bool]
"""A request's model, its place among the fallbacks from 0, and whether it is a summariser."""


def advance(draft: Draft, node: AgentNode, job: ModelJob, policy: NodePolicy) -> None:
    if policy.model is None:
        raise DefinitionError(f"the policy of agent {node.name!r} has no model")
    summarisers = policy.compaction.summarisers if policy.compaction else ()
    summarises = bool(summarisers and node.window and node.summarised < node.window.start)
    models = summarisers if summarises else (policy.model, *policy.fallbacks)
    tried, last = job.last_intent, job.last
    place = min(tried.choice, len(models) - 1) if tried and tried.summarises == summarises else 0
    model = models[place]
    choice = (model, place, summarises)
    action = attempts.next_action(job, model.effect, model.retries)
    if action == "attempt":
        _request(draft, node, job, policy, choice)
    elif action == "wait":
        pass
    elif action == "find_out":
        attempts.stay_uncertain(draft, job)
    elif isinstance(last, Unavailable | Crashed) and place + 1 < len(models):
        _request(draft, node, job, policy, (models[place + 1], place + 1, summarises))
    elif isinstance(last, Unavailable):
        wait = max(last.retry_after_ms, absence(attempts.LONGEST_WAIT_MS, job.outages))
        if draft.state.now >= job.failed_at + wait:
            _request(draft, node, job, policy, (models[0], 0, summarises), anew=True)
        else:
            draft.wake_at(job.failed_at + wait)
            draft.stall(WaitReason.MODEL_UNAVAILABLE, error_of(last))
    elif isinstance(last, Responded) and _may_get_a_larger_cap(node, job, model):
        _request(draft, node, job, policy, choice)
    elif isinstance(last, Responded):
        is_shown = last.response.finish == "filter" and not node.hooked.responses
        text = last.response.content if is_shown else ""
        endings.fail(draft, node, "cut_off", f"{CUT_OFF[last.response.finish]} {text}".strip())
    elif not (isinstance(last, Refused) and last.why in ("overflow", "stale")):
        endings.fail_for_job(draft, node, job, "model_error")
    elif summarises and job.overflows < MAX_OVERFLOWS and last.why == "overflow":
        _request(draft, node, job, policy, choice)  # It will show less of each message.
    elif compaction.recover(draft, node, policy, last, may_shrink=not summarises):
        state = draft.state
        advance(draft, state.agent(node.id), cast(ModelJob, state.jobs[job.id]), policy)


def record_instructions(draft: Draft, instructed: Instructed) -> None:
    """Record the answer to `Instruct`, unless the agent has moved on since it asked."""
    state, text = draft.state, instructed.instructions
    node = state.agent(instructed.node)
    if node.status != "open" or node.is_prepared or state.halt:
        return
    if isinstance(text, Refused):
        endings.fail_for_computation(draft, node, text, "hook_error")
        return
    is_new = node.prepared is None or text != node.prepared.instructions
    prepared = RequestPrepared(
        node=node.id,
        instructions=text if is_new else None,
        tools=instructed.tools,
        settings=instructed.settings,
        tokens=instructed.tokens,
    )
    if (size := measure(prepared)) > state.slot:
        detail = f"The instructions take {size} bytes, and the slot is {state.slot}."
        endings.fail(draft, node, "hook_error", detail)
    else:
        emit_if_fits(draft, prepared)


def _may_get_a_larger_cap(node: AgentNode, job: ModelJob, model: ModelPolicy) -> bool:
    """Whether to ask again, with a larger cap, for a reply that was cut off.

    A model that writes is not asked again, since its own tools may have acted.
    """
    return 0 < job.spent_cap < wanted_cap(node, model) and model.effect != "write"


def _stop_if_stuck(draft: Draft, node: AgentNode, policy: NodePolicy) -> bool:
    """Fail or stall an agent that repeats itself or has used its steps. Returns whether it did."""
    for tool, strikes in node.strikes.items():
        retries = policy.tools.get(tool, NO_TOOL).model_retries
        if strikes.same >= MAX_SAME_MISTAKES if retries is None else strikes.steps > retries:
            error = next((result for name, _, _, result in node.last_calls if name == tool), "")
            detail = f"{tool} was called wrongly {strikes.steps} times in a row: {error}"
            endings.fail(draft, node, "validation_error", detail)
            return True
    if policy.no_progress and node.repeats >= policy.no_progress:
        detail = f"The same calls gave the same results {node.repeats} turns running."
        draft.stall(WaitReason.NO_PROGRESS, detail)
        return True
    if node.steps >= draft.state.steps_allowed(node):
        detail = f"{draft.state.path(node)} has used {node.steps} steps, which is its max_steps."
        draft.stall(WaitReason.STEPS, detail)
        return True
    return False


def _request(
    draft: Draft,
    node: AgentNode,
    job: ModelJob,
    policy: NodePolicy,
    choice: Choice,
    *,
    anew: bool = False,
) -> None:
    """Start the request, or first ask for the compaction or the instructions that it needs."""
    if _stop_if_stuck(draft, node, policy):
        return
    state, prepared, (model, place, summarises) = draft.state, None, choice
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
                instruct = Instruct(
                    definition=node.definition, node=node.id, messages=messages, step=node.responses
                )
                compute(draft, instruct)
                return
            bound += token_bound(prepared.instructions) + token_bound(prepared.settings)
            bound += prepared.tokens or 0
    has_cuts = (
        bool(node.cuts or policy.past_cuts) and not summarises and offers_reader(node, policy)
    )
    bound += model.preamble_tokens + READER_TOKENS * has_cuts
    if prepared and prepared.settings and model.with_settings:
        model = model.with_settings(prepared.settings)
        if model.rates is None and has_cost_limit(state, node):
            detail = f"The hook's settings leave {model.name} with no price. {model.why_unpriced}"
            endings.fail(draft, node, "hook_error", detail)
            return
    cap, lowered_for = choose_cap(state, node, job, model, bound)
    intent = ModelIntent(
        job=job.id,
        attempt=job.attempts + 1,
        effect=model.effect,
        hold=model.reservation(bound, cap or DEFAULT_CAP),
        model=model.name,
        price=model.rates.version if model.rates else None,
        cap=cap,
        lowered_for=lowered_for,
        choice=place,
        summarises=summarises,
        anew=anew or None,
        account=model.account,
    )
    falls_back = job.last_intent is not None and place > job.last_intent.choice
    least = None
    if state.accounts or model.account:
        least = model.reservation(bound, least_cap(job, cap or DEFAULT_CAP))
    if attempts.may_begin(draft, node, job, intent, at_once=falls_back or anew, least_hold=least):
        draft.emit(intent)
        work = CallModel(
            definition=draft.definition_of(node) if policy.lists_tools else node.definition,
            job=job.id,
            attempt=intent.attempt,
            effect=intent.effect,
            key=state.key(job),
            messages=messages,
            step=node.responses,
            prepared=prepared,
            cap=cap,
            input_bound=bound,
            choice=place,
            summarises=summarises,
            has_cuts=has_cuts,
            is_held=node.hooked.answers,
        )
        draft.work.append(work)
