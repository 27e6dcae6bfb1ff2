"""Takes an agent from one batch of jobs to the next, and folds the events about its history.

An agent goes from a model request to that response's calls and back, until a response has no
calls, or calls the output tool. That response is a proposed answer, which a last job verifies.
"""

from typing import cast

from attrs import evolve

from exagent._native import digest
from exagent.core.folding import batches, history
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.history import append
from exagent.core.rules.call_results import (
    NOT_ACCEPTED,
    open_results,
    output_results,
    places_of_answer,
    screened_history,
)
from exagent.core.rules.left_out import condensed
from exagent.core.rules.long_results import shortened, whole
from exagent.core.rules.tokens import message_bound, token_bound
from exagent.core.types.events import (
    AgentEvent,
    Assigned,
    Compacted,
    Guarding,
    HandedOff,
    Heard,
    Hooked,
    Hooking,
    Imported,
    Notified,
    Objected,
    Outcome,
    Recalled,
    Referred,
    RequestPrepared,
    Steered,
)
from exagent.core.types.job import Job, ModelJob, ToolJob, VerifyJob
from exagent.core.types.node import AgentNode, Sequel, Strikes
from exagent.core.types.results import Omitted, Refused, Responded, Returned
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.files import MARK
from exagent.values.log import Log
from exagent.values.messages import (
    CONTEXT_TOKENS,
    CallStatus,
    ModelResponse,
    ToolCall,
    UserMessage,
)
from exagent.values.normalise import Json, as_text

REMEMBERED_MISTAKES = 20


def reduce_agent(builder: StateBuilder, node: AgentNode, event: AgentEvent) -> None:
    state = builder.state
    match event:
        case RequestPrepared(instructions=text):
            before = node.prepared.instructions if node.prepared else ""
            node.prepared = evolve(event, instructions=before) if text is None else event
            node.is_prepared, node.prepared_from = True, state.user_state
        case Hooked():
            node.hooked = Hooking(
                event.responses, event.results, bool(event.all_statuses), bool(event.answers)
            )
        case Compacted() if isinstance(job := builder.job(node.jobs[0]), ModelJob):
            if type(job.last) is Refused:  # That refusal was of a request with the old window.
                node.overflows += job.last.why == "overflow"
                job.last, job.overflows = None, 0
            node.window, node.counted_tokens = event, 0
            if event.writes:
                node.left_out = condensed([*node.left_out, *event.writes])
            node.history_tokens = event.tokens + token_bound(node.summary)
        case Recalled() if len(node.history) == 1 and not node.past:
            node.past, node.summary, node.summarised = event.past, event.summary, event.summarised
            node.history_tokens = event.tokens + message_bound(node.history[0])
            node.counted_tokens, node.task = event.counted_tokens, event.past
        case Imported() if len(node.history) == 1 and not node.past:
            history.take_import(state, node, event)
        case Assigned() if len(node.history) == 1:
            history.assign(builder, node, event)
        case Notified() if len(node.history) == node.imported + 1:
            history.notify(node, event)
        case Referred():
            node.sequel = Sequel(hands_to=event.to)
        case HandedOff() if _is_between_calls(state, node):
            _hand_off(node, event)
        case Guarding() if _is_between_calls(state, node):
            batches.begin_one(builder, node, VerifyJob)
            cast(VerifyJob, builder.job(node.jobs[0])).guard = event
        case Steered():
            node.inbox += (event,)
        case Heard() if node.inbox:
            _hear(builder, node)
        case Objected():
            _send_back(builder, node, event.objection)
        case _:
            raise IllegalEvent(f"node {node.id} of run {state.id!r} cannot accept {event}")


def begin(builder: StateBuilder, node: AgentNode) -> None:
    text = as_text(node.input)
    append(node, UserMessage(node.input if MARK in text else text))
    node.inputs = (node.history[0].content,)
    _ask_model(builder, node)


def after_request(node: AgentNode, job: ModelJob, outcome: Outcome) -> None:
    """Learn from a model request how large the history is, and how large a reply can get."""
    cost = outcome.cost
    # A provider's count is a far tighter bound for the next request than counting bytes is.
    if cost.steps and cost.input_tokens and not (cost.estimated or cost.unknown or job.summarises):
        native = outcome.result.response.native if type(outcome.result) is Responded else None
        counted = native.get(CONTEXT_TOKENS) if type(native) is dict else None
        node.history_tokens = counted if type(counted) is int else cost.input_tokens
        node.counted_tokens = node.history_tokens
    if job.spent_cap > node.spent_cap:
        node.spent_cap = job.spent_cap


def after_job(builder: StateBuilder, job: Job) -> None:
    """Count a job as finished. If that completes an agent's batch, begin the next."""
    node, last = builder.node(job.node), job.last
    node.unfinished -= 1
    if not isinstance(node, AgentNode):
        return
    if isinstance(job, ModelJob) and type(last) is Responded and last.response.is_whole:
        if job.summarises:
            _take_summary(builder, node, last.response.content)
        else:
            _take_response(builder, node, last.response)
    elif isinstance(job, ToolJob):
        if job.checked and job.checked.handling:
            _note_sequel(node, job)
        if node.unfinished:
            return
        # An agent closes its calls just before it fails, and a retry must find them again.
        state = builder.state
        if job.closed_in and any(
            each.closed_in == state.decisions and each.was_given_up for each in state.calls(node)
        ):
            batches.remember(state, node)
        _take_results(builder, node)
    elif isinstance(job, VerifyJob) and job.guard and type(last) is Returned:
        _pass_guard(builder, node, job.guard)


def accept_answer(state: State, node: AgentNode) -> Json:
    """Return the answer that has passed its checks, and keep the verifier's evidence."""
    if node.assigned:
        return whole(node.history[-1]).content
    if isinstance(job := state.jobs[node.jobs[0]], VerifyJob):
        if isinstance(job.last, Returned | Omitted):
            node.evidence = job.last.value if isinstance(job.last, Returned) else job.last.marker
        if not node.output_contract:
            return node.proposal
        if node.computed:
            _answer_output_call(node, "succeeded", "Accepted.")
            return node.computed.value
    raise IllegalEvent(f"node {node.id} of run {state.id!r} has no output")


def end_history(state: State, node: AgentNode) -> None:
    """Give every call a result, so that a conversation can go on from this history."""
    if node.status == "failed" and (shown := screened_history(state, node)) is not node.history:
        changed = (new for new, old in zip(shown, node.history, strict=True) if new is not old)
        node.history_tokens += sum(map(message_bound, changed))
        node.history = Log(shown)
    for result in open_results(state, node):
        append(node, result)
    _answer_output_call(node, "not_executed", NOT_ACCEPTED)


def _send_back(builder: StateBuilder, node: AgentNode, objection: str) -> None:
    _note_unpassed(builder.state, node)
    node.objections, node.computed = node.objections + 1, None
    node.sequel = None
    if node.output_call is None:
        append(node, UserMessage(objection, is_objection=True))
    else:
        _answer_output_call(node, "validation_error", objection)
    _ask_model(builder, node)


def _hear(builder: StateBuilder, node: AgentNode) -> None:
    _note_unpassed(builder.state, node)
    _answer_output_call(node, "not_executed", "Not accepted, because the user has said more.")
    for message in node.inbox:
        append(node, UserMessage(message.content))
    node.heard += tuple(message.id for message in node.inbox)
    node.inputs += tuple(message.content for message in node.inbox)
    node.inbox, node.sequel = (), None
    node.computed, node.is_prepared, node.repeats = None, False, 0
    node.last_write, node.is_warned = None, False
    _ask_model(builder, node)


def _note_unpassed(state: State, node: AgentNode) -> None:
    job = state.jobs[node.jobs[0]]
    is_answer = isinstance(job, VerifyJob) and not (job.guard and job.guard.subject == "input")
    if node.hooked.answers and is_answer:
        node.unpassed += tuple(places_of_answer(node))


def _is_between_calls(state: State, node: AgentNode) -> bool:
    job = state.jobs[node.jobs[0]]
    return not (isinstance(job, ToolJob) or job.intent or job.doubts)


def _note_sequel(node: AgentNode, job: ToolJob) -> None:
    handling, last = job.handling, job.last
    if (handling.is_final or handling.hands_to) and isinstance(last, Returned | Omitted):
        node.sequel = Sequel(handling.hands_to, last if handling.is_final else None)


def _hand_off(node: AgentNode, event: HandedOff) -> None:
    """The node forgets what it had learnt of the previous agent's model and tools."""
    node.responses_of = node.responses_of | {node.holder: node.responses}
    node.responses = node.responses_of.get(event.to, 0)
    node.definition, node.later_rules = ("agent", node.scope + event.to), event.rules
    node.output_contract, node.sequel, node.rewind = event.output, None, None
    node.prepared, node.is_prepared, node.strikes, node.spent_cap = None, False, {}, 0
    node.prepared_from = None
    if event.messages is not None:
        history.restate(node, event)
    if event.tokens is not None:
        node.history_tokens, node.counted_tokens, node.has_moved = event.tokens, 0, True


def _pass_guard(builder: StateBuilder, node: AgentNode, guard: Guarding) -> None:
    if guard.subject == "input":
        node.inputs_passed = node.inputs_passed | {guard.agent: len(node.inputs)}
        _ask_model(builder, node)
    else:
        node.answer_passed += (guard.agent,)
        batches.begin_one(builder, node, VerifyJob)


def _take_summary(builder: StateBuilder, node: AgentNode, summary: str) -> None:
    if node.window is None:
        raise IllegalEvent(f"node {node.id} of run {builder.state.id!r} has nothing to summarise")
    node.summary, node.summarised = summary.strip() or node.summary, node.window.start
    node.history_tokens = node.window.tokens + token_bound(node.summary)
    _ask_model(builder, node)


def _take_response(builder: StateBuilder, node: AgentNode, response: ModelResponse) -> None:
    calls: list[ToolCall] = []
    for call in response.calls:
        number = node.past + len(node.history) + len(calls)
        # Providers refuse a history with an empty or repeated id, even one of their own.
        while not call.id or call.id in node.call_ids:
            call = evolve(call, id=f"x{number:08}")  # Mistral wants nine characters.
            number += 1
        calls.append(call)
        node.call_ids = node.call_ids.insert(call.id)
    if tuple(calls) != response.calls:
        response = evolve(response, calls=tuple(calls))
    append(node, response)
    node.responses += 1
    node.is_prepared, node.overflows, node.answer_passed = False, 0, ()
    if calls and not node.output_call:
        batches.begin_calls(builder, node, calls)
    elif response.finish == "pause" and not calls:
        _ask_model(builder, node)
    else:
        batches.begin_one(builder, node, VerifyJob)


def _take_results(builder: StateBuilder, node: AgentNode) -> None:
    calls, has_strikes = [], bool(node.strikes)
    for job in builder.state.calls(node):
        if result := job.result:
            append(node, shortened(result, job.handling.max_result))
            calls.append((result.name, job.call.args, result.status, result.content))
            has_strikes = has_strikes or result.status == "validation_error"
        if job.wrote:
            node.last_write, node.is_warned = job.as_write, False
        elif job.was_repeat:
            node.is_warned = True
    node.repeats = node.repeats + 1 if calls == node.last_calls else 1
    node.last_calls = calls
    if has_strikes:
        _count_strikes(node)
    if node.sequel and node.sequel.answer:
        batches.begin_one(builder, node, VerifyJob)
    else:
        _ask_model(builder, node)


def _count_strikes(node: AgentNode) -> None:
    """A step counts once, since within one response the model had no chance to correct itself."""
    wrong: dict[str, dict[str, None]] = {}
    for name, args, status, _ in node.last_calls:
        if status == "validation_error":
            wrong.setdefault(name, {})[digest(args)[:16]] = None
    strikes = dict(node.strikes)
    for name, mistakes in wrong.items():
        before = strikes.get(name, Strikes(0, (), 0))
        same = 1 + max(map(before.recent.count, mistakes))
        recent = (*before.recent[-REMEMBERED_MISTAKES:], *mistakes)
        strikes[name] = Strikes(before.steps + 1, recent, same)
    right = {name for name, _, status, _ in node.last_calls if status != "validation_error"}
    node.strikes = {name: each for name, each in strikes.items() if name not in right}


def _answer_output_call(node: AgentNode, status: CallStatus, text: str) -> None:
    for result in output_results(node, status, text):
        append(node, result)


def _ask_model(builder: StateBuilder, node: AgentNode) -> None:
    batches.begin_one(builder, node, ModelJob)
