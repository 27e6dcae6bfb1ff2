"""Which nodes the owner visits, and in what order.

A visit takes one node as far as it can go. What happens to a node can matter only to its
ancestors, to the nodes that queue under one of their limits, and to the children that they open.
"""

from typing import cast

from exagent.core.decide import endings
from exagent.core.decide.admission import emit_if_fits, emit_or_stall
from exagent.core.decide.agent.advance import advance_agent
from exagent.core.decide.draft import Draft
from exagent.core.decide.limits import lowered_by_deploy
from exagent.core.decide.tools.batch import advance_tool
from exagent.core.decide.tree import flows, waits
from exagent.core.rules.waits import those_over
from exagent.core.types.agenda import BLANK
from exagent.core.types.events import Paused
from exagent.core.types.node import ROOT, AgentNode, Node, WaitNode


def follow_up(draft: Draft, id: int) -> None:
    """Visit the nodes that may be able to move because something has happened to this one."""
    _climb(draft, id)
    if draft.agenda is not BLANK:
        if draft.agenda.alarm is not None and draft.agenda.alarm <= draft.state.now:
            due, draft.agenda = draft.agenda.due(draft.state.now)
            over = those_over(draft.state, map(draft.state.nodes.__getitem__, due))
            for sleeper in dict.fromkeys([*(each.id for each in over), *due]):
                _climb(draft, sleeper)
        for limiter in draft.state.lineage(draft.state.nodes[id]):
            _serve(draft, limiter.id)
    if draft.fresh:
        _visit_fresh(draft)


def visit_all(draft: Draft) -> None:
    """Visit every open node, and so rebuild the agenda.

    Children come before their parents, so that a failure is known before anything new is opened.
    """
    draft.agenda, draft.stalls = draft.agenda.without_nodes(), []
    if draft.state.starts_at is not None:
        waits.stall_until_start(draft, draft.state.starts_at)
        return
    nodes = draft.state.open_subtree(draft.state.root)
    lowered = lowered_by_deploy(draft.state, nodes, draft.policy)
    if lowered and not emit_or_stall(draft, *lowered):
        return
    for node in (*those_over(draft.state, nodes), *nodes) if draft.state.open_waits else nodes:
        _visit(draft, draft.state.nodes[node.id])
    _visit_fresh(draft)


def _visit_fresh(draft: Draft) -> None:
    for id in draft.fresh:  # A visit may add to the list.
        _climb(draft, id)
    draft.fresh.clear()


def _climb(draft: Draft, id: int | None) -> None:
    """Visit the node, and then each of its ancestors."""
    while id is not None:
        node = draft.state.nodes[id]
        _visit(draft, node)
        id = node.parent


def _serve(draft: Draft, limiter: int) -> None:
    """Let the nodes that queue under this limit go on, until one of them still does not fit."""
    while limiter in draft.agenda.queues:
        stalls, node = len(draft.stalls), draft.state.nodes[draft.agenda.first(limiter)]
        # A fan opens nothing while anybody queues under it, so it leaves its own queue first.
        if has_left := node.id == limiter and node.width > 0:
            draft.agenda = draft.agenda.without_first(limiter)
        _visit(draft, node)
        if any(each.why.is_for_budget and each.node == limiter for each in draft.stalls[stalls:]):
            return
        if not has_left:
            draft.agenda = draft.agenda.without_first(limiter)
        _climb(draft, node.parent)


def _visit(draft: Draft, node: Node) -> None:
    if draft.agenda is not BLANK:
        draft.agenda = draft.agenda.visiting(node.id)
    # A child of `ctx.run` has no definition until its tool has been entered again.
    policy = draft.policy.get(node.definition)
    if node.status != "open" or not (policy or isinstance(node, WaitNode)):
        return
    draft.visited, stalls = node.id, len(draft.stalls)
    draft.draining, above = False, node
    while above.parent is not None:
        above = draft.state.nodes[above.parent]
        if above.remaps:
            return
        draft.draining = draft.draining or above.draining or _is_failing(draft, above)
    if policy is None:
        waits.advance(draft, cast(WaitNode, node))
    elif policy.flow:
        flows.advance(draft, node, policy.flow)
    elif isinstance(node, AgentNode):
        advance_agent(draft, node, policy)
    else:
        advance_tool(draft, node, policy)
    if len(draft.stalls) > stalls and node.id != ROOT:
        _report_exhaustion(draft, stalls)
        _pause(draft, stalls)


def _is_failing(draft: Draft, node: Node) -> bool:
    """Whether a child has failed a flow that has not been visited since."""
    policy = draft.policy.get(node.definition) if node.failed_child else None
    return bool(policy and policy.flow and not policy.flow.collects)


def _report_exhaustion(draft: Draft, first_stall: int) -> None:
    """End a delegate whose own limit has stopped it, if its parent's model is to be told."""
    state = draft.state
    for stall in draft.stalls[first_stall:]:
        node = state.nodes[stall.node]
        is_delegate = node.job is not None and node.key is None
        if not (stall.why.is_for_budget and is_delegate) or node.in_flight:
            continue
        job = state.tool_job(node.job or 0)
        tool = draft.policy[state.nodes[job.node].definition].tools.get(job.call.name)
        if tool and tool.reports_exhaustion:
            endings.fail(draft, node, "exhausted", f"It stopped before it finished. {stall.detail}")
            draft.stalls[first_stall:] = []
            return


def _pause(draft: Draft, first_stall: int) -> None:
    """Have a branch that waits, unless for a budget that it shares, give up its place in a fan."""
    state = draft.state
    for stall in draft.stalls[first_stall:]:
        node = state.nodes[stall.node]
        has_spent_its_own = stall.why.is_for_budget and not node.in_flight
        may_pause = node.status == "open" and not node.paused
        in_a_fan = any(each.width for each in state.lineage(node)[1:])
        if (stall.why.spares_siblings or has_spent_its_own) and may_pause and in_a_fan:
            emit_if_fits(draft, Paused(node.id))
