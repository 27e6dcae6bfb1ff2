"""The part of `reduce` that takes a node from one batch of jobs to the next.

An agent goes from a model request to that response's calls and back, until a response has no
calls, or calls the output tool. That one is a proposed answer, which a last job verifies. A tool
node has its one call.
"""

from collections.abc import Sequence
from typing import Literal

from attrs import evolve

from exagent.core.folding.builder import StateBuilder
from exagent.core.rules import byte_budget
from exagent.core.rules.tokens import message_bound, token_bound
from exagent.core.types.copy_on_write import thawed
from exagent.core.types.results import Omitted, Responded, Returned
from exagent.core.types.state import Job, Node, State
from exagent.values.errors import IllegalEvent
from exagent.values.files import MARK
from exagent.values.messages import (
    OUTPUT_TOOL,
    CallStatus,
    Message,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.normalise import Json, as_text
from exagent.values.runs import FINAL

WITHHELD = "The result is withheld, because the agent's hooks have not passed it."
NOT_ACCEPTED = "The run ended before this was accepted."

_NewJob = thawed(Job)


def begin(builder: StateBuilder, node: Node, parameter: str | None) -> None:
    builder.state.reserved_bytes += byte_budget.NODE
    if node.kind == "tool":
        args = node.input if parameter is None else {parameter: node.input} if parameter else {}
        _next_batch(builder, node, [], "tool", [ToolCall(node.name, args)])
    elif node.kind == "agent":
        text = as_text(node.input)
        tell(builder, node, node.input if MARK in text else text)


def tell(builder: StateBuilder, node: Node, content: Json) -> None:
    _append(node, UserMessage(content))
    _next_batch(builder, node, builder.state.batch(node), "model", [None])


def reject(builder: StateBuilder, node: Node, objection: str) -> None:
    """Send the proposed answer back."""
    node.objections, node.computed = node.objections + 1, None
    if output_call(node) is None:
        tell(builder, node, objection)
    else:
        _answer_output_call(node, "validation_error", objection)
        _next_batch(builder, node, builder.state.batch(node), "model", [None])


def hear(builder: StateBuilder, node: Node) -> None:
    _answer_output_call(node, "not_executed", "Not accepted, because the user has said more.")
    for message in node.inbox:
        _append(node, UserMessage(message.content))
    node.heard += tuple(message.id for message in node.inbox)
    node.inbox = ()
    node.computed, node.is_prepared, node.repeats = None, False, 0
    _next_batch(builder, node, builder.state.batch(node), "model", [None])


def output_call(node: Node) -> ToolCall | None:
    """The first in the latest message, if that is a response that has one."""
    if node.output_contract and type(last := node.history[-1]) is ModelResponse:
        return next((call for call in last.calls if call.name == OUTPUT_TOOL), None)
    return None


def shown_result(job: Job) -> ToolResult | None:
    return evolve(job.result, content=WITHHELD) if job.result and job.awaits_hooks else job.result


def open_results(state: State, node: Node) -> list[ToolResult]:
    """What the latest calls have come to. These join the history when their batch is complete."""
    if node.kind != "agent" or not node.jobs:
        return []
    if output_call(node) and state.status in FINAL:
        return _output_results(node, "not_executed", NOT_ACCEPTED)
    return [*filter(None, map(shown_result, state.batch(node)))]


def after_job(builder: StateBuilder, job: Job) -> None:
    """Move on if this job, which has just finished, completes its batch."""
    node, last = builder.node(job.node), job.last
    node.unfinished -= 1
    if type(last) is Responded and last.response.is_whole:
        if job.prompt and job.prompt.summarises:
            _take_summary(builder, node, job, last.response.content)
        else:
            _take_response(builder, node, job, last.response)
    elif job.kind == "tool" and node.kind == "agent" and not node.unfinished:
        _take_results(builder, node, builder.state.batch(node))


def output(state: State, node: Node) -> Json:
    """Of an agent or a tool. An agent also keeps its verifier's evidence."""
    job = state.jobs[node.jobs[0]] if node.jobs else None
    if job and job.kind == "verify":
        if isinstance(job.last, Returned | Omitted):
            node.evidence = job.last.value if isinstance(job.last, Returned) else job.last.marker
        if not node.output_contract:
            return node.history[-1].content
        if node.computed:
            _answer_output_call(node, "succeeded", "Accepted.")
            return node.computed.value
    if job and node.kind == "tool" and isinstance(job.last, Returned):
        return job.last.value
    raise IllegalEvent(f"node {node.id} of run {state.id!r} has no output")


def close(builder: StateBuilder, node: Node) -> None:
    builder.state.reserved_bytes -= byte_budget.NODE
    if node.kind == "agent":  # Even a history that ends here pairs every call with a result.
        for result in open_results(builder.state, node):
            _append(node, result)
        _answer_output_call(node, "not_executed", NOT_ACCEPTED)
    _next_batch(builder, node, builder.state.batch(node), "tool", [])


def _append(node: Node, message: Message) -> None:
    node.history = node.history.plus(message)
    node.history_tokens += message_bound(message)


def _answer_output_call(node: Node, status: CallStatus, text: str) -> None:
    for result in _output_results(node, status, text):
        _append(node, result)


def _output_results(node: Node, status: CallStatus, text: str) -> list[ToolResult]:
    first, response = output_call(node), node.history[-1]
    if first is None or type(response) is not ModelResponse:
        return []
    skipped = f"Not run, because the same response called {OUTPUT_TOOL}."
    return [
        ToolResult(call.id, call.name, status, text)
        if call is first
        else ToolResult(call.id, call.name, "not_executed", skipped)
        for call in response.calls
    ]


def _take_summary(builder: StateBuilder, node: Node, job: Job, summary: str) -> None:
    if node.window is None:
        raise IllegalEvent(f"node {node.id} of run {builder.state.id!r} has nothing to summarise")
    node.summary, node.summarised = summary.strip() or node.summary, node.window.start
    node.history_tokens = node.window.tokens + token_bound(node.summary)
    _next_batch(builder, node, [job], "model", [None])


def _take_response(builder: StateBuilder, node: Node, job: Job, response: ModelResponse) -> None:
    calls: list[ToolCall] = []
    for call in response.calls:
        number = node.past + len(node.history) + len(calls)
        # Providers refuse a history with an empty or repeated id, even one of their own.
        while not call.id or call.id in node.call_ids:
            call = ToolCall(call.name, call.args, f"x{number:08}")  # Mistral wants nine characters.
            number += 1
        calls.append(call)
        node.call_ids = node.call_ids.insert(call.id)
    if tuple(calls) != response.calls:
        response = evolve(response, calls=tuple(calls))
    _append(node, response)
    node.responses += 1
    node.is_prepared, node.overflows = False, 0
    if calls and not output_call(node):
        _next_batch(builder, node, [job], "tool", calls)
    else:
        goes_on = response.finish == "pause" and not calls
        _next_batch(builder, node, [job], "model" if goes_on else "verify", [None])


def _take_results(builder: StateBuilder, node: Node, batch: list[Job]) -> None:
    turn, strikes = [], bool(node.strikes)
    for job in batch:
        if (result := job.result) and job.call:
            _append(node, result)
            turn.append((result.name, job.call.args, result.status, result.content))
            strikes = strikes or result.status == "validation_error"
    if strikes:
        node.strikes = _count_strikes(node.strikes, [job.result for job in batch if job.result])
    node.repeats = node.repeats + 1 if turn == node.last_turn else 1
    node.last_turn = turn
    _next_batch(builder, node, batch, "model", [None])


def _count_strikes(strikes: dict[str, int], results: list[ToolResult]) -> dict[str, int]:
    """One for each turn, since within a turn the model has had no chance to correct itself."""
    wrong = {r.name: strikes.get(r.name, 0) + 1 for r in results if r.status == "validation_error"}
    right = {result.name for result in results if result.status != "validation_error"}
    return {name: count for name, count in (strikes | wrong).items() if name not in right}


def _next_batch(
    builder: StateBuilder,
    node: Node,
    batch: list[Job],
    kind: Literal["model", "tool", "verify"],
    calls: Sequence[ToolCall | None],
) -> None:
    state = builder.state
    for old in batch:
        if not old.done and (old.intent or old.doubts or old.request or old.call):
            raise IllegalEvent(f"job {old.id} of run {state.id!r} is still open")
        if not (old.intent or old.doubts):
            builder.remove_job(old)
    first, closing = state.job_count, byte_budget.CLOSE if kind == "tool" else 0
    for call in calls:
        builder.add_job(_NewJob(state.job_count, node.id, kind, call, closing))
        state.job_count += 1
        state.reserved_bytes += closing
    node.jobs, node.unfinished = range(first, state.job_count), len(calls)
