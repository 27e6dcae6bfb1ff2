"""What an approver is told of a call, from the state alone."""

from collections.abc import Sequence
from itertools import islice, takewhile

from exagent.core.types.job import ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.policy import ToolPolicy
from exagent.core.types.state import State
from exagent.core.types.terms import Briefing
from exagent.values.log import Concatenated
from exagent.values.messages import Message, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import as_text, text_of
from exagent.values.text import clip

TEXT_BYTES = 1000
LOOKS_BACK = 1000
"""How many messages, or steps of another framework's loop, are searched for an identical call."""


def briefing(state: State, job: ToolJob, tool: ToolPolicy, past: Sequence[Message]) -> Briefing:
    """`past` has the earlier messages of the conversation, if the run is a turn of one."""
    node, said, earlier = state.nodes[job.node], "", ""
    if isinstance(node, AgentNode):
        # A turn does not load the earlier turns that compaction has left out.
        first = min(node.past, node.window.start if node.window else 0)
        said, earlier = _in_history(Concatenated(past, node.past, node.history), first, job)
        earlier = earlier or _among_left_out(node, job)
    elif node.response is not None and node.parent is not None:
        said, earlier = _among_steps(state, state.nodes[node.parent], node)
    return Briefing(
        description=clip(tool.description, TEXT_BYTES),
        effect=None if tool.delegate or tool.starts_writes else tool.effect,
        max_picodollars=tool.max_picodollars,
        said=clip(said, TEXT_BYTES),
        earlier_call=clip(earlier, TEXT_BYTES),
    )


def _in_history(history: Sequence[Message], first: int, job: ToolJob) -> tuple[str, str]:
    """The last message is the response that has the call. None before `first` is read."""
    said, results = history[-1].text, dict[str, ToolResult]()
    calls = history[-1].calls if isinstance(history[-1], ModelResponse) else ()
    before = takewhile(lambda call: call.id != job.call.id, calls)
    if any(_is_same(call, job) for call in before):
        return said, "in the same response"
    for message in islice(reversed(history), 1, min(LOOKS_BACK, len(history) - first)):
        if isinstance(message, ToolResult):
            results[message.call_id] = message
        for call in reversed(message.calls) if isinstance(message, ModelResponse) else ():
            if _is_same(call, job) and (result := results.get(call.id)):
                return said, f"{result.status}: {result.text}"
    return said, ""


def _among_left_out(node: AgentNode, job: ToolJob) -> str:
    call = [job.call.name, as_text(job.call.args)]
    statuses = (status for name, status, args, _ in reversed(node.left_out) if [name, args] == call)
    return next(statuses, "")


def _is_same(call: ToolCall, job: ToolJob) -> bool:
    return call.name == job.call.name and call.args in (job.call.args, job.args)


def _among_steps(state: State, loop: Node, own: Node) -> tuple[str, str]:
    said = earlier = None
    for id in islice(reversed(loop.children), LOOKS_BACK):
        step = state.nodes[id]
        if id > own.id or step.status == "open":
            continue
        if said is None and isinstance(step, AgentNode):
            said = step.history[-1].text
        elif earlier is None and (step.name, step.input) == (own.name, own.input):
            earlier = f"{step.reason or step.status}: {step.detail or text_of(step.output)}"
    return said or "", earlier or ""
