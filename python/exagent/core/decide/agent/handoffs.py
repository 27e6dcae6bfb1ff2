"""A handoff: the node goes on under another agent's definition, with its history and its ledger.

The call that asks for it is an ordinary one, so permissions, approvals and hooks apply to that.
"""

from collections.abc import Sequence

from exagent._native import measure
from exagent.core.decide import endings
from exagent.core.decide.admission import compute, emit_if_fits, emit_or_stall
from exagent.core.decide.agent import compaction
from exagent.core.decide.draft import Draft
from exagent.core.decide.limits import lowered_to
from exagent.core.rules import byte_budget
from exagent.core.rules.left_out import calls_that_wrote, condensed, note_about
from exagent.core.rules.long_results import shortened, whole
from exagent.core.rules.tokens import message_bound, token_bound
from exagent.core.types.events import Event, HandedOff
from exagent.core.types.node import AgentNode
from exagent.core.types.policy import NodePolicy
from exagent.core.types.results import Refused
from exagent.core.types.work import Filter
from exagent.values.messages import Message, ToolResult
from exagent.values.normalise import Json
from exagent.values.transcripts import messages_in

GO_ON = ["user", "(The conversation has been handed to you. Go on from here.)", None]
"""Follows what a filter has left, unless that ends with something to answer."""


def hand_off(draft: Draft, node: AgentNode, policy: NodePolicy, to: str) -> None:
    if policy.handoffs.get(to):
        messages = [*map(whole, compaction.shown(node, policy, with_writes=False))]
        compute(draft, Filter(node.definition, node.id, node.jobs[0], to, messages))
    else:
        # What the previous model's provider has counted says nothing of the next one's tokens.
        tokens = sum(map(message_bound, compaction.shown(node, policy)))
        emit_or_stall(draft, *events_for(draft, node, to, tokens))


def record_filtered(draft: Draft, node: AgentNode, to: str, rows: list[Json] | Refused) -> None:
    """The next agent learns of the writes that a filter drops, but not of their arguments."""
    if isinstance(rows, Refused):
        endings.fail_for_computation(draft, node, rows, "hook_error")
        return
    if (size := measure(rows)) > (room := byte_budget.largest_value(draft.state)):
        detail = f"The filter's messages take {size} bytes, and the run has room for {room}."
        endings.fail(draft, node, "hook_error", detail)
        return

    shown = compaction.shown(node, draft.policy[node.definition])
    wrote = {result.call_id: result for _, result in calls_that_wrote(shown)}
    rows = [[*row, True] if row[0] == "tool" and wrote.pop(row[1], None) else row for row in rows]
    rows += [GO_ON] if not rows or rows[-1][0] == "assistant" else []
    if rows[0][0] != "user":  # A window may come to begin after the task, which must be a user's.
        rows.insert(0, ["user", compaction.LEFT_OUT.content, None])
    earlier = ([name, status, "", count] for name, status, _, count in node.left_out)
    writes = condensed([*earlier, *([it.name, it.status, "", 1] for it in wrote.values())])

    tokens = token_bound(note_about(writes)) + _bound(messages_in(rows))
    emit_if_fits(draft, *events_for(draft, node, to, tokens, rows, writes or None))


def events_for(
    draft: Draft,
    node: AgentNode,
    to: str,
    tokens: int | None,
    messages: list[Json] | None = None,
    writes: Json = None,
) -> list[Event]:
    """The next agent's own limits can only lower the node's."""
    next = draft.policy["agent", node.scope + to]
    handed = HandedOff(node.id, to, next.rules, next.output, tokens, messages, writes)
    return [handed, *lowered_to(draft.state, node, next)]


def _bound(messages: Sequence[Message]) -> int:
    shown = (shortened(each, None) if type(each) is ToolResult else each for each in messages)
    return sum(map(message_bound, shown))
