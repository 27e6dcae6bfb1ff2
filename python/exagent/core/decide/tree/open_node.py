"""Opening a node, in `transition`. Flows, delegations and `ctx.run` all come through here."""

from collections.abc import Iterator

from exagent._native import measure
from exagent.core.decide.admission import admit_bytes
from exagent.core.decide.draft import Draft
from exagent.core.folding.tree import value_from
from exagent.core.rules import byte_budget
from exagent.core.types.events import Opened, Shaped, Source
from exagent.core.types.policy import Definition, NodePolicy, Policy
from exagent.core.types.state import Node, State
from exagent.values.normalise import Json

MAX_DEPTH = 16
MAX_NODES = 100_000
OPENING = 2048
"""More than the rest of an `Opened` can take, with its first job."""


def start_child(
    draft: Draft,
    parent: Node,
    child: Definition,
    source: Source,
    key: str | None = None,
    job: int | None = None,
) -> None:
    """Open a child on a value that is already stored, unless it must wait."""
    state, (kind, name) = draft.state, child
    policy = draft.policy[kind, parent.scope + name]
    shapes = [*new_shapes(state, draft.policy, child, parent.scope)] if policy.flow else []
    varying = measure([shapes, policy.rules]) if shapes or policy.rules else 0
    # With room for one effect to spare, so that open nodes cannot crowd out their own work.
    if not admit_bytes(
        draft, varying + OPENING + byte_budget.NODE + byte_budget.attempt(state, "write")
    ):
        return
    parameter = None
    if kind == "tool":
        parameter = parameter_for(policy, value_from(state, parent, source, job))
    width = policy.flow.width if policy.flow else 0
    opened = Opened(
        len(state.nodes),
        parent.id,
        kind,
        name,
        None,
        policy.limits,
        policy.max_steps,
        policy.rules,
        width,
        key,
        job,
        source,
        parameter,
        output=policy.output,
    )
    for shaped in shapes:
        draft.emit(shaped)
    draft.emit(opened)
    draft.fresh.append(opened.node)


def limit_reached(state: State, parent: Node) -> str | None:
    if len(state.nodes) >= MAX_NODES:
        return f"A run may have {MAX_NODES} nodes."
    if len(state.lineage(parent)) >= MAX_DEPTH:
        return f"A run may be {MAX_DEPTH} nodes deep, and {state.path(parent)} already is."
    return None


def parameter_for(policy: NodePolicy, input: Json) -> str | None:
    """How a tool takes a step's input: as its arguments (None), as one of them, or not ("")."""
    (tool,) = policy.tools.values()
    schema = tool.schema or {}
    names, required = schema.get("properties", {}), schema.get("required", ())
    if isinstance(input, dict) and input.keys() <= names.keys() and (input or not required):
        return None
    sole = required if len(required) == 1 else names
    return next(iter(sole), "") if len(sole) <= 1 else None


def new_shapes(state: State, policy: Policy, root: Definition, scope: str) -> Iterator[Shaped]:
    """The shapes of this flow and of those in it, unless the run has them already."""
    seen, todo = set(), [root]
    while todo:
        kind, name = todo.pop()
        flow = policy[kind, scope + name].flow
        if flow and name not in seen and scope + name not in state.shapes:
            seen.add(name)
            todo += flow.definitions
            yield Shaped(scope + name, flow.shape)
