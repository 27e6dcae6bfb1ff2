"""Values that the journal already holds, and that events therefore refer to by a `Source`."""

from exagent.core.types.events import Source
from exagent.core.types.node import Node
from exagent.core.types.results import UNEXPECTED
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.normalise import Json
from exagent.values.type_notes import TEXT, Types, of_part, of_parts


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


def types_from(state: State, node: Node, source: Source, job: int | None = None) -> Types:
    """The types of the value that `value_from` gives."""
    match source:
        case "input":
            return node.input_types
        case "item":
            return of_part(node.input_types, len(node.children))
        case "previous":
            return state.nodes[node.children[-1]].output_types
        case "computed":
            return node.computed and node.computed.types
        case "argument":
            call = state.tool_job(job or 0)
            # A step that waits at a gate passes on its own input.
            return node.input_types if node.kind == "gate" else call.checked and call.checked.types
        case "outputs" | "outcomes":
            children = [state.nodes[id] for id in node.children]
            notes = [child.output_types for child in children]
            if source == "outcomes":
                notes = [*map(_types_of_outcome, children)]
            keys = range(len(notes)) if node.kind == "map" else [c.key for c in children]
            return of_parts(zip(keys, notes, strict=True))


def _outcome(node: Node) -> Json:
    if node.status == "succeeded":
        return {"status": "succeeded", "output": node.output}
    return {
        "status": node.status,
        "reason": node.reason,
        "error": UNEXPECTED if node.unexpected else node.detail,
    }


def _types_of_outcome(node: Node) -> Types:
    """The user's code reads an unexpected error, although a model does not."""
    error = {TEXT: node.detail} if node.unexpected else None
    return of_parts([("output", node.output_types), ("error", error)])
