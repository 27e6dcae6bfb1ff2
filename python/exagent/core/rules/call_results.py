"""The results of an agent's latest calls, before they have joined its history."""

from collections.abc import Container, Sequence

from exagent.core.rules.left_out import with_other_content
from exagent.core.rules.long_results import shortened, whole
from exagent.core.types.job import ToolJob, VerifyJob
from exagent.core.types.node import AgentNode
from exagent.core.types.state import State
from exagent.values.messages import (
    OUTPUT_TOOL,
    CallStatus,
    Message,
    ModelResponse,
    ToolCall,
    ToolResult,
    UserMessage,
)
from exagent.values.runs import FINAL

WITHHELD = "The result is withheld, because the agent's hooks have not passed it."
HELD_BACK = "(This is withheld, because a guard has not passed it.)"
NOT_ACCEPTED = "The run ended before this was accepted."


def shown_result(job: ToolJob) -> ToolResult | None:
    """The call's result as a model gets it. Its content is withheld until the hooks pass it."""
    if job.result and job.awaits_hooks:
        return with_other_content(job.result, WITHHELD)
    return job.result and shortened(job.result, job.handling.max_result)


def open_results(state: State, node: AgentNode) -> list[ToolResult]:
    """What the latest calls have come to. These join the history when their batch is complete."""
    if node.jobs and node.output_call and state.status in FINAL:
        return output_results(node, "not_executed", NOT_ACCEPTED)
    return [*filter(None, map(shown_result, state.calls(node)))]


def output_results(node: AgentNode, status: CallStatus, text: str) -> list[ToolResult]:
    """Results for a response that gave a typed answer. Any other calls in it are never run."""
    answer, response = node.output_call, node.history[-1]
    if answer is None or type(response) is not ModelResponse:
        return []
    skipped = f"Not run, because the same response called {OUTPUT_TOOL}."
    return [
        ToolResult(call_id=call.id, name=call.name, status=status, content=text)
        if call.id == answer.id
        else ToolResult(call_id=call.id, name=call.name, status="not_executed", content=skipped)
        for call in response.calls
    ]


def works_for_hooked_call(state: State, node: int) -> bool:
    """What a delegate comes to is its call's result, which the hooks above may replace.

    A guard's children count too, since they are given what it has yet to pass.
    """
    own, *above = state.lineage(state.nodes[node])
    return own.works_for_guard or any(each.hooked.results for each in above)


def screened_history(state: State, node: AgentNode) -> Sequence[Message]:
    """The history, without an answer that a guard has yet to pass, or a message that none will."""
    job = state.jobs[node.jobs[0]] if node.jobs else None
    if not isinstance(job, VerifyJob):
        return node.history
    if job.guard and job.guard.subject == "input":
        has_ended = node.status == "failed" or state.status in FINAL
        refused = node.inputs[node.inputs_passed.get(job.guard.agent, 0) :] if has_ended else ()
        places = (
            n for n, it in enumerate(node.history) if it.role == "user" and it.content in refused
        )
        return _withheld(node.history, {place for place in places if place >= node.imported})
    return _withheld(node.history, places_of_answer(node)) if node.hooked.answers else node.history


def places_of_answer(node: AgentNode) -> range:
    """Where the history has the proposed answer: a response, or a final tool's result."""
    end = len(node.history)
    response = next(place for place in reversed(range(end)) if node.history[place].role != "tool")
    return range(response + bool(node.sequel), end)


def as_said(node: AgentNode, messages: Sequence[Message]) -> list[Message]:
    """A node's messages as people read them: whole, and without what only its models may see."""
    hidden = {place for part in node.restated for place in part}
    shown = _withheld(messages, {*node.unpassed}) if node.unpassed else messages
    if hidden:
        shown = [each for place, each in enumerate(shown) if place not in hidden]
    return [whole(each) if type(each) is ToolResult and each.cut else each for each in shown]


def _withheld(messages: Sequence[Message], places: Container[int]) -> list[Message]:
    return [_without_content(it) if place in places else it for place, it in enumerate(messages)]


def _without_content(message: Message) -> Message:
    if isinstance(message, ToolResult):
        return with_other_content(message, HELD_BACK)
    if isinstance(message, UserMessage):
        return UserMessage(HELD_BACK)
    return ModelResponse(HELD_BACK, tuple(ToolCall(it.name, {}, it.id) for it in message.calls))
