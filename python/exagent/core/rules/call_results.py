"""The results of an agent's latest calls, before they have joined its history."""

from collections.abc import Iterable, Sequence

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
HELD_BACK = "(This is withheld, because the output guard has not passed it.)"
REFUSED_INPUT = "(This is withheld, because the input guard has not passed it.)"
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
    """What a delegate comes to is its call's result, which the hooks above may replace."""
    return any(each.hooked.results for each in state.lineage(state.nodes[node])[1:])


def screened_history(state: State, node: AgentNode) -> Sequence[Message]:
    """The history, without the content of an answer that a guard has yet to pass."""
    job = state.jobs[node.jobs[0]] if node.hooked.answers and node.jobs else None
    if not isinstance(job, VerifyJob) or (job.guard and job.guard.subject == "input"):
        return node.history
    messages = [*node.history]
    last = max(place for place, each in enumerate(messages) if type(each) is ModelResponse)
    for place, message in enumerate(messages[last:], last):
        if type(message) is ToolResult:
            messages[place] = with_other_content(message, HELD_BACK)
        elif type(message) is ModelResponse and not node.sequel:
            calls = tuple(ToolCall(call.name, {}, call.id) for call in message.calls)
            messages[place] = ModelResponse(HELD_BACK, calls)
    return messages


def without_refused_input(node: AgentNode) -> list[Message]:
    """The history of an agent that an input guard has failed, without what that was asked about."""
    refused = node.inputs[node.inputs_passed.get(node.guarding, 0) :]
    return [
        UserMessage(REFUSED_INPUT)
        if place >= node.imported and type(each) is UserMessage and each.content in refused
        else each
        for place, each in enumerate(node.history)
    ]


def as_said(node: AgentNode, messages: Iterable[Message]) -> list[Message]:
    """A node's messages as people read them: whole, and without what filters have restated."""
    if node.restated:
        hidden = {place for part in node.restated for place in part}
        messages = (each for place, each in enumerate(messages) if place not in hidden)
    return [whole(each) if type(each) is ToolResult and each.cut else each for each in messages]
