"""The part of `reduce` that takes a node from one batch of jobs to the next.

An agent goes from a model request to that response's calls and back, until a response has no
calls. That one is a proposed answer, which a last job verifies. A tool node has its one call.
"""

from collections.abc import Sequence
from typing import Literal

from attrs import evolve

from exagent._native import canonical, measure
from exagent.core import room
from exagent.core.edit import Edit
from exagent.core.editable import thawed
from exagent.core.results import Omitted, Responded, Returned
from exagent.core.state import Job, Node, State
from exagent.values.errors import IllegalEvent
from exagent.values.messages import ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.normalise import Json, as_text

MESSAGE_TOKENS = 16
"""What a provider may add around a message or a call."""

_NewJob = thawed(Job)


def token_bound(value: Json) -> int:
    """No tokenizer makes more tokens of a text than it has bytes."""
    return MESSAGE_TOKENS + (measure(value) if type(value) is str else len(canonical(value)))


def begin(edit: Edit, node: Node, parameter: str | None) -> None:
    edit.state.room += room.NODE
    if node.kind == "tool":
        args = node.input if parameter is None else {parameter: node.input} if parameter else {}
        _next_batch(edit, node, [], "tool", [ToolCall(node.name, args)])
    elif node.kind == "agent":
        tell(edit, node, as_text(node.input))


def tell(edit: Edit, node: Node, text: str) -> None:
    node.history = node.history.plus(UserMessage(text))
    node.history_tokens += token_bound(text)
    _next_batch(edit, node, edit.state.batch(node), "model", [None])


def after_job(edit: Edit, job: Job) -> None:
    """Move on if this job, which has just finished, completes its batch."""
    node, last = edit.node(job.node), job.last
    node.unfinished -= 1
    if type(last) is Responded and last.response.finish == "stop":
        _take_response(edit, node, job, last.response)
    elif job.kind == "tool" and node.kind == "agent" and not node.unfinished:
        _take_results(edit, node, edit.state.batch(node))


def output(state: State, node: Node) -> Json:
    """Of an agent or a tool. An agent also keeps its verifier's evidence."""
    job = state.jobs[node.jobs[0]] if node.jobs else None
    if job and job.kind == "verify":
        if isinstance(job.last, Returned | Omitted):
            node.evidence = job.last.value if isinstance(job.last, Returned) else job.last.marker
        return node.history[-1].content
    if job and node.kind == "tool" and isinstance(job.last, Returned):
        return job.last.value
    raise IllegalEvent(f"node {node.id} of run {state.id!r} has no output")


def close(edit: Edit, node: Node) -> None:
    edit.state.room -= room.NODE
    _next_batch(edit, node, edit.state.batch(node), "tool", [])


def _take_response(edit: Edit, node: Node, job: Job, response: ModelResponse) -> None:
    calls: list[ToolCall] = []
    for call in response.calls:
        number = edit.state.job_count + len(calls)
        # Providers refuse a history with an empty or repeated id, even one of their own.
        while not call.id or call.id in node.call_ids:
            call = ToolCall(call.name, call.args, f"x{number:08}")  # Mistral wants nine characters.
            number += 1
        calls.append(call)
        node.call_ids = node.call_ids.insert(call.id)
        node.history_tokens += token_bound(call.args) + len(call.name) + len(call.id)
    if tuple(calls) != response.calls:
        response = evolve(response, calls=tuple(calls))
    node.history = node.history.plus(response)
    node.history_tokens += token_bound(response.content)
    node.responses += 1
    node.briefed = False
    _next_batch(edit, node, [job], "tool" if calls else "verify", calls or [None])


def _take_results(edit: Edit, node: Node, batch: list[Job]) -> None:
    turn, strikes = [], bool(node.strikes)
    for job in batch:
        if (result := job.result) and job.call:
            node.history = node.history.plus(result)
            node.history_tokens += token_bound(result.content) + len(result.call_id)
            turn.append((result.name, job.call.args, result.status, result.content))
            strikes = strikes or result.status == "validation_error"
    if strikes:
        node.strikes = _count_strikes(node.strikes, [job.result for job in batch if job.result])
    node.repeats = node.repeats + 1 if turn == node.last_turn else 1
    node.last_turn = turn
    _next_batch(edit, node, batch, "model", [None])


def _count_strikes(strikes: dict[str, int], results: list[ToolResult]) -> dict[str, int]:
    """One for each turn, since within a turn the model has had no chance to correct itself."""
    wrong = {r.name: strikes.get(r.name, 0) + 1 for r in results if r.status == "validation_error"}
    right = {result.name for result in results if result.status != "validation_error"}
    return {name: count for name, count in (strikes | wrong).items() if name not in right}


def _next_batch(
    edit: Edit,
    node: Node,
    batch: list[Job],
    kind: Literal["model", "tool", "verify"],
    calls: Sequence[ToolCall | None],
) -> None:
    state = edit.state
    for old in batch:
        if not old.done and (old.intent or old.doubts or old.request or old.call):
            raise IllegalEvent(f"job {old.id} of run {state.id!r} is still open")
        if not (old.intent or old.doubts):
            edit.remove_job(old)
    first, closing = state.job_count, room.CLOSE if kind == "tool" else 0
    for call in calls:
        edit.add_job(_NewJob(state.job_count, node.id, kind, call, closing))
        state.job_count += 1
        state.room += closing
    node.jobs, node.unfinished = range(first, state.job_count), len(calls)
