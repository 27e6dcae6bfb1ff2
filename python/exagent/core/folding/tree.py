"""The part of `reduce` that ties a node to its parent: its input, its output and its counts."""

from exagent.core.folding import agent as turns
from exagent.core.folding import job as life_cycle
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.job_events import after_change
from exagent.core.types.copy_on_write import thawed
from exagent.core.types.events import Opened, Source
from exagent.core.types.results import Refused, Returned
from exagent.core.types.state import ROOT, Node, State
from exagent.values.errors import IllegalEvent
from exagent.values.normalise import Json

_NewNode = thawed(Node)


def value_from(state: State, node: Node, source: Source, job: int | None = None) -> Json:
    """A value that the journal already holds, and that is therefore not stored again."""
    match source:
        case "input":
            return node.input
        case "item":
            return node.input[len(node.children)]
        case "previous":
            return state.nodes[node.children[-1]].output
        case "computed" if node.computed:
            return node.computed.value
        case "argument" if job is not None:
            return next(iter(state.jobs[job].args.values()))
        case "outputs" | "outcomes":
            children = [state.nodes[id] for id in node.children]
            values = [c.output if source == "outputs" else _outcome(c) for c in children]
            keys = [child.key for child in children]
            return values if node.kind == "map" else dict(zip(keys, values, strict=True))
        case _:
            raise IllegalEvent(f"node {node.id} of run {state.id!r} has no {source} value")


def open_node(builder: StateBuilder, event: Opened) -> None:
    state, input, scope = builder.state, event.input, event.scope
    parent = None if event.parent is None else state.nodes.get(event.parent)
    in_place = parent.status == "open" and not state.halt if parent else event.node == ROOT
    if event.node != len(state.nodes) or not in_place:
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is out of place")
    if parent:
        if event.source:
            input = value_from(state, parent, event.source, event.job)
        scope, parent = scope or parent.scope, builder.node(parent.id)
        parent.children, parent.computed = parent.children.plus(event.node), None
        parent.open_children += 1
    if event.job is not None:
        job = builder.job(event.job)
        job.children = job.children.insert(event.key, event.node)
        job.open_children += 1
    node = _NewNode(
        event.node,
        event.parent,
        event.kind,
        event.name,
        input,
        event.limits,
        event.max_steps,
        event.rules,
        event.key,
        event.job,
        scope,
        event.width,
        event.output,
    )
    turns.begin(builder, builder.add_node(node), event.parameter)


def close_node(builder: StateBuilder, node: Node) -> None:
    """The node has its status, and its output or its error."""
    if node.open_children:
        raise IllegalEvent(f"node {node.id} of run {builder.state.id!r} has open children")
    turns.close(builder, node)
    if node.paused:
        builder.set_paused(node, False)
    if node.parent is None:
        return
    parent = builder.node(node.parent)
    parent.open_children -= 1
    parent.draining = parent.draining and parent.open_children > 0
    if node.status == "failed":  # Ids rise in definition order.
        parent.failed_child = min(node.id, parent.failed_child or node.id)
    if node.job is not None and node.job in builder.state.jobs:
        job = builder.job(node.job)
        job.open_children -= 1
        if node.key is None and not job.done:
            if node.status == "succeeded":
                life_cycle.succeed(job, Returned(node.output))
            else:
                job.last = Refused("failed", node.detail)
            after_change(builder, job, False, job.reserved_bytes)


def _outcome(node: Node) -> Json:
    if node.status == "succeeded":
        return {"status": "succeeded", "output": node.output}
    return {"status": node.status, "reason": node.reason, "error": node.detail}
