"""Adds messages to an agent's history, also those that no model or tool of the run has made."""

from rpds import HashTrieMap

from exagent._native import digest
from exagent.core.folding import batches
from exagent.core.folding.builder import StateBuilder
from exagent.core.rules.long_results import shortened
from exagent.core.rules.tokens import message_bound
from exagent.core.types.events import Assigned, Compacted, HandedOff, Imported, Notified
from exagent.core.types.job import Write
from exagent.core.types.node import AgentNode
from exagent.core.types.state import State
from exagent.values.log import Log
from exagent.values.messages import Message, ModelResponse, ToolCall, ToolResult, UserMessage
from exagent.values.transcripts import messages_in

BACKGROUND_RESULT = "background_result"
"""The name of the call that a background call's outcome answers, so that it is a tool's text."""


def append(node: AgentNode, message: Message) -> None:
    node.history = node.history.plus(message)
    node.history_tokens += message_bound(message)
    if type(message) is ToolResult and message.cut:
        node.cuts = node.cuts.insert(message.call_id, message.cut)


def take_import(state: State, node: AgentNode, event: Imported) -> None:
    state.imported_digest = digest(event.messages)
    task, node.history, node.history_tokens = node.history[0], Log(), 0
    for message in messages_in(event.messages):
        _append_foreign(node, message)
    node.task = node.imported = len(node.history)
    append(node, task)


def restate(node: AgentNode, event: HandedOff) -> None:
    """Add what a filter has made of the history, and show only that from here on."""
    first, messages = len(node.history), messages_in(event.messages or ())
    node.cuts = HashTrieMap()
    for message in messages:
        _append_foreign(node, message)
    node.restated += (range(first, len(node.history)),)

    start = node.past + first
    asked = (place for place, each in enumerate(messages) if type(each) is UserMessage)
    node.task = start + max(asked)
    tokens = event.tokens or 0
    node.window = Compacted(node=node.id, start=start, end=0, clip=None, bare=0, tokens=tokens)
    node.summary, node.summarised, node.left_out = "", start, event.writes or ()


def assign(builder: StateBuilder, node: AgentNode, event: Assigned) -> None:
    node.assigned, builder.state.owes_outcome = event.call, True
    node.prepared_from = event.listed_from
    append(node, ModelResponse(event.said, (event.call,)))
    batches.begin_calls(builder, node, [event.call])


def notify(node: AgentNode, event: Notified) -> None:
    notice = UserMessage(node.history[-1].content, background_run=event.run)
    node.history = Log([*node.history[:-1], notice])
    node.inputs, about = (), {"tool": event.call.name, "call_id": event.call.id}
    call = ToolCall(BACKGROUND_RESULT, about, f"b{node.past:08}")
    result = ToolResult(call.id, call.name, event.status, event.content, wrote=event.wrote)
    _append_foreign(node, ModelResponse(calls=(call,)))
    append(node, shortened(result, event.max_result))
    if event.wrote:
        node.last_write = Write(-1, event.call, event.args, result, event.once, True)


def _append_foreign(node: AgentNode, message: Message) -> None:
    if type(message) is ModelResponse:
        node.call_ids = node.call_ids.update(call.id for call in message.calls)
    append(node, shortened(message, None) if type(message) is ToolResult else message)
