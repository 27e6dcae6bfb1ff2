"""A state, as the plain data that users read."""

from typing import Any

from exagent.core.state import ROOT, Node, State
from exagent.values.budget import Usage
from exagent.values.money import from_pico
from exagent.values.normalise import normalise
from exagent.values.runs import NodeInfo, Request, Run


def view(state: State) -> Run[Any]:
    root = state.root
    # Results join the history when their batch is complete. Until then, show those that are in.
    results = [job.result for job in state.batch(root) if job.result and root.kind == "agent"]
    nodes = tuple(_node(state, state.nodes[id]) for id in range(len(state.nodes)))
    return Run(
        id=state.id,
        name=root.name,
        status=state.status,
        reason=state.reason,
        detail=state.detail,
        usage=nodes[ROOT].usage,
        pending=pending(state),
        context=normalise(state.context),
        messages=(*root.history, *results),
        nodes=nodes,
        output=root.output,
    )


def pending(state: State) -> tuple[Request, ...]:
    """The open requests, oldest first."""
    requests = (each.request for each in state.pending.values())
    return tuple(sorted(requests, key=lambda request: request.id))


def _node(state: State, node: Node) -> NodeInfo:
    return NodeInfo(
        path=state.path(node),
        kind=node.kind,
        status=state.status if node.status == "open" else node.status,
        usage=_usage(state, node),
        output=node.output,
        evidence=node.evidence,
        error=node.detail or None,
    )


def _usage(state: State, node: Node) -> Usage:
    spent = node.spent
    end = state.active if node.closed_at is None else node.closed_at
    return Usage(
        input_tokens=spent.input_tokens,
        output_tokens=spent.output_tokens,
        cached_tokens=spent.cached_tokens,
        cache_write_tokens=spent.cache_write_tokens,
        accuracy="unknown" if spent.unknown else "estimated" if spent.estimated else "reported",
        usd=None if spent.unpriced else from_pico(spent.picodollars),
        steps=spent.steps,
        tool_calls=spent.tool_calls,
        effects=spent.effects,
        seconds=(end - node.opened_at) / 1000,
        bytes=state.bytes if node.id == ROOT else 0,
    )
