"""The results of an agent's latest calls, before they have joined its history."""

from exagent.core.rules.left_out import with_other_content
from exagent.core.types.job import ToolJob
from exagent.core.types.node import AgentNode
from exagent.core.types.state import State
from exagent.values.messages import OUTPUT_TOOL, CallStatus, ModelResponse, ToolResult
from exagent.values.runs import FINAL

WITHHELD = "The result is withheld, because the agent's hooks have not passed it."
NOT_ACCEPTED = "The run ended before this was accepted."


def shown_result(job: ToolJob) -> ToolResult | None:
    """The call's result, without its content if the hooks have yet to pass that."""
    return (
        with_other_content(job.result, WITHHELD) if job.result and job.awaits_hooks else job.result
    )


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
