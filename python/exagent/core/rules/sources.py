"""Values that the journal already holds, and that events therefore refer to by a `Source`."""

from exagent.core.types.events import Source
from exagent.core.types.node import Node
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.normalise import Json


def value_from(state: State, node: Node, source: Source, job: int | None = None) -> Json:
    """The value that `source` names, as seen from a flow or from the node of a delegating job."""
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
            return next(iter(state.tool_job(job).args.values()))
        case "outputs" | "outcomes":
            children = [state.nodes[id] for id in node.children]
            values = [c.output if source == "outputs" else _outcome(c) for c in children]
            keys = [child.key for child in children]
            return values if node.kind == "map" else dict(zip(keys, values, strict=True))
        case _:
            raise IllegalEvent(f"node {node.id} of run {state.id!r} has no {source} value")


def _outcome(node: Node) -> Json:
    if node.status == "succeeded":
        return {"status": "succeeded", "output": node.output}
    return {"status": node.status, "reason": node.reason, "error": node.detail}
