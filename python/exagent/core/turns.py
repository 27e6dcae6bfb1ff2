"""The part of `reduce` that takes a node from one batch of jobs to the next.

An agent goes from a model request to that response's calls and back, until a response has no
calls. That one is a proposed answer, which a last job verifies. A tool node has its one call.
"""

from collections.abc import Sequence
from typing import Literal

from rpds import HashTrieSet

from exagent._native import canonical, measure
from exagent.core import room
from exagent.core.results import Omitted, Refused, Responded, Returned
from exagent.core.state import Job, Node, State
from exagent.values.errors import IllegalEvent
from exagent.values.frozen import evolve
from exagent.values.messages import ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.normalise import Json

MESSAGE_TOKENS = 16
"""What a provider may add around a message or a call."""


def token_bound(value: Json) -> int:
    """No tokenizer makes more tokens of a text than it has bytes."""
    return MESSAGE_TOKENS + (measure(value) if type(value) is str else len(canonical(value)))


def begin(state: State, node: Node) -> State:
    if node.kind == "tool":
        return _next_batch(state, node, "tool", [ToolCall(node.name, node.input)])
    return _tell(state, node, node.input)


def object_to_answer(state: State, node: Node, objection: str) -> State:
    return _tell(state, evolve(node, objections=node.objections + 1), objection)


def after_job(state: State, job: Job) -> State:
    """Move on if this job, which has just finished, completes its batch."""
    node = state.nodes[job.node]
    if (
        job.kind == "model"
        and isinstance(job.last, Responded)
        and job.last.response.finish == "stop"
    ):
        return _take_response(state, node, job.last.response)
    if job.kind == "tool" and node.kind == "agent":
        batch = state.batch(node)
        results = [each.result for each in batch if each.result]
        if len(results) == len(batch):
            return _take_results(state, node, batch, results)
    return state


def succeed(state: State, node: Node) -> State:
    last = state.jobs[node.jobs[0]]
    if last.kind == "verify":
        output, evidence = node.history[-1].content, _evidence(last)
    elif node.kind == "tool" and isinstance(last.last, Returned):
        output, evidence = last.last.value, None
    else:
        raise IllegalEvent(f"node {node.id} of run {state.id!r} has no output")
    return _close(state, evolve(node, status="succeeded", output=output, evidence=evidence))


def fail(state: State, node: Node, reason: str, detail: str) -> State:
    return _close(state, evolve(node, status="failed", reason=reason, detail=detail))


def with_evidence(state: State, job: Job) -> State:
    """Keep what an `Impossible` carried: the job will be gone when the node has failed."""
    node = state.nodes[job.node]
    if node.evidence is not None:
        return state
    return evolve(state, nodes=state.nodes.insert(node.id, evolve(node, evidence=_evidence(job))))


def _evidence(job: Job) -> Json:
    match job.last:
        case Returned(value) | Omitted(value) | Refused(evidence=value):
            return value
        case _:
            return None


def _close(state: State, node: Node) -> State:
    state = evolve(state, room=state.room - room.NODE)
    return _next_batch(state, evolve(node, closed_at=state.active), "tool", [])


def _tell(state: State, node: Node, text: str) -> State:
    history = node.history.plus(UserMessage(text))
    node = evolve(node, history=history, history_tokens=node.history_tokens + token_bound(text))
    return _next_batch(state, node, "model", [None])


def _take_response(state: State, node: Node, response: ModelResponse) -> State:
    calls, call_ids = _with_unique_ids(response.calls, node.call_ids, state.job_count)
    tokens = node.history_tokens + token_bound(response.content)
    for call in calls:
        tokens += token_bound(call.args) + len(call.name) + len(call.id)
    node = evolve(
        node,
        history=node.history.plus(evolve(response, calls=calls)),
        history_tokens=tokens,
        call_ids=call_ids,
        responses=node.responses + 1,
        briefed=False,
    )
    return _next_batch(state, node, "tool" if calls else "verify", calls or [None])


def _with_unique_ids(
    calls: Sequence[ToolCall], used: "HashTrieSet[str]", first_job: int
) -> tuple[tuple[ToolCall, ...], "HashTrieSet[str]"]:
    """Keep the provider's ids, but replace empty and repeated ones, which providers refuse."""
    unique = []
    for number, call in enumerate(calls, first_job):
        while not call.id or call.id in used:
            call = evolve(call, id=f"x{number:08}")  # Mistral wants nine letters or digits.
            number += 1
        used = used.insert(call.id)
        unique.append(call)
    return tuple(unique), used


def _take_results(state: State, node: Node, batch: list[Job], results: list[ToolResult]) -> State:
    history, tokens, turn = node.history, node.history_tokens, []
    wrong, right = set[str](), set[str]()
    for job, result in zip(batch, results, strict=True):
        history = history.plus(result)
        tokens += token_bound(result.content) + len(result.call_id)
        turn.append((result.name, job.call and job.call.args, result.status, result.content))
        (wrong if result.status == "validation_error" else right).add(result.name)
    strikes = node.strikes
    if wrong or strikes:
        strikes = strikes | {name: strikes.get(name, 0) + 1 for name in sorted(wrong)}
        strikes = {name: count for name, count in strikes.items() if name not in right}
    node = evolve(
        node,
        history=history,
        history_tokens=tokens,
        strikes=strikes,
        last_turn=turn,
        repeats=node.repeats + 1 if turn == node.last_turn else 1,
    )
    return _next_batch(state, node, "model", [None])


def _next_batch(
    state: State,
    node: Node,
    kind: Literal["model", "tool", "verify"],
    calls: Sequence[ToolCall | None],
) -> State:
    jobs, reserved, first = state.jobs, state.room, state.job_count
    for old in state.batch(node):
        if not old.done and (old.intent or old.doubts or old.request or old.kind == "tool"):
            raise IllegalEvent(f"job {old.id} of run {state.id!r} is still open")
        if not (old.intent or old.doubts):
            jobs, reserved = jobs.remove(old.id), reserved - old.room
    each = room.CLOSE if kind == "tool" else 0
    for number, call in enumerate(calls, first):
        jobs = jobs.insert(number, Job(number, node.id, kind, call, each))
    count = first + len(calls)
    return evolve(
        state,
        jobs=jobs,
        job_count=count,
        nodes=state.nodes.insert(node.id, evolve(node, jobs=tuple(range(first, count)))),
        room=reserved + each * len(calls),
    )
