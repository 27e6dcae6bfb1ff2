"""The calls that get their results with no attempt: reads of long results, and background calls."""

from collections import ChainMap
from collections.abc import Mapping

from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.rules import long_results
from exagent.core.rules.long_results import READER
from exagent.core.rules.repeats import is_identical
from exagent.core.types.events import Closed, Needs, Served
from exagent.core.types.job import ToolJob, Write
from exagent.core.types.ledger import SHARED, Limits, shared_part
from exagent.core.types.node import ROOT, AgentNode, Node
from exagent.core.types.policy import NodePolicy, ToolPolicy
from exagent.values.messages import Cut

BEGUN = (
    "This call goes on in the background, and may wait for an approval. It has no outcome yet, so "
    "do not say that it is done, and do not call it again. You will be told when it has ended."
)
UNDER_WAY = "Not run: this same call is already in the background. You will be told its outcome."
NO_ROOM = "Not run: there are too many background calls. Wait for the user to say more."


def offers_reader(node: Node, policy: NodePolicy) -> bool:
    """A tool of the user's that has the reader's name is called in its place."""
    return bool(_cuts(node, policy)) and READER.name not in policy.tools


def read_long_result(draft: Draft, node: Node, job: ToolJob, policy: NodePolicy) -> bool:
    """Answer a call of the reader. Returns False if that does not fit the byte budget for now."""
    args = job.call.args if isinstance(job.call.args, dict) else {}
    cuts, id = _cuts(node, policy), str(args.get("call_id")).strip()
    try:
        if id not in cuts:
            raise ValueError("No long result has that call_id. Give the one that the result names.")
        return emit_or_stall(draft, Served(job.id, long_results.read(cuts[id], args)))
    except ValueError as error:
        return emit_or_stall(draft, Closed(job.id, "validation_error", str(error)))


def is_for_the_background(draft: Draft, node: Node, job: ToolJob) -> bool:
    """Whether a call of a background tool is made by a conversation's own agent, and is new."""
    is_in_a_turn = node.id == ROOT and draft.policy[node.definition].background is not None
    return is_in_a_turn and not (job.attempts or job.children)


def send_to_the_background(draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy) -> bool:
    """End the call, if that fits. Its own run follows the turn: see `multi_run/errands.py`."""
    known, own = draft.policy[node.definition].background, draft.state.agent(node.id).detours
    calls = [
        *(known.open if known else ()),
        *(Write(0, it.assignment.call, it.args, None, once=True) for it in own),
    ]
    if not tool.repeatable and any(is_identical(call, job) for call in calls):
        return emit_or_stall(draft, Closed(job.id, "not_executed", UNDER_WAY))
    if known and len(own) >= known.room:
        return emit_or_stall(draft, Closed(job.id, "not_executed", NO_ROOM))
    return emit_or_stall(draft, Served(job.id, BEGUN, _needs(draft, node, tool)))


def _needs(draft: Draft, node: Node, tool: ToolPolicy) -> Needs:
    limits: Limits = {}  # A tool that `starts_writes` may have children.
    attempts = 1
    if tool.delegate:
        limits = draft.policy[tool.delegate].limits
    elif not tool.starts_writes:
        limits = dict.fromkeys(SHARED, 0) | shared_part(tool.reservation)
        attempts += 0 if tool.effect == "write" and tool.settle_ms is None else tool.retries
    is_alone = tool.runs_alone or (tool.judges and tool.starts_writes and not tool.concurrent)
    return Needs(limits, attempts, is_alone, draft.policy[node.definition].lists_tools)


def _cuts(node: Node, policy: NodePolicy) -> Mapping[str, Cut]:
    """What a handoff's filter has dropped cannot be read."""
    if not isinstance(node, AgentNode):
        return {}
    return node.cuts if node.restated else ChainMap(node.cuts, policy.past_cuts)  # type: ignore[arg-type]
