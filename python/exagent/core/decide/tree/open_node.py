"""Opens a node. Roots, flows' steps, delegates and children of `ctx.run` all come through here."""

from collections.abc import Iterator

from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.rules.authority import is_restricted
from exagent.core.rules.sources import value_from
from exagent.core.types.events import Event, Opened, Shaped, Source
from exagent.core.types.node import Node
from exagent.core.types.observations import Child
from exagent.core.types.policy import Definition, NodePolicy, Policy
from exagent.core.types.state import State
from exagent.values.normalise import Json
from exagent.values.type_notes import CLASS, Types


def opening(
    draft: Draft,
    definition: Definition,
    *,
    parent: Node | None = None,
    input: Json = None,
    types: Types = None,
    source: Source | None = None,
    key: str | None = None,
    job: int | None = None,
    scope: str = "",
    by_model: bool = False,
) -> list[Event]:
    """The events that open the next node: the shapes of any new flows in it, and then `Opened`.

    Its input is either `input` or the stored value `source`.
    """
    state, (kind, name) = draft.state, definition
    prefix = scope or (parent.scope if parent else "")
    parameter = None
    if kind == "tool" and parent:
        # A dict that is given to `ctx.run` is always the arguments.
        if source or not isinstance(input, dict) or CLASS in (types or ()):
            value = value_from(state, parent, source, job) if source else input
            parameter = _parameter_for(draft.policy[kind, prefix + name], value)
    elif parent and source != "argument" and _needs_gate(draft, parent, definition, prefix):
        kind, parameter = "gate", "input"
    elif kind == "workflow":
        parameter = "input"
    policy = draft.policy[kind, prefix + name]
    opened = Opened(
        node=len(state.nodes),
        parent=parent.id if parent else None,
        kind=kind,
        name=name,
        input=input,
        limits=policy.limits,
        max_steps=policy.max_steps,
        rules=policy.rules,
        width=policy.flow.width if policy.flow else 0,
        key=key,
        job=job,
        source=source,
        parameter=parameter,
        scope=scope,
        output=policy.output,
        types=types,
        by_model=by_model or None,
    )
    if policy.flow is None:
        return [opened]
    return [*_new_shapes(state, draft.policy, (kind, name), prefix), opened]


def opening_wait(state: State, parent: Node, job: int, child: Child) -> Opened:
    """A wait has no definition, so it can end while its tool is not entered."""
    return Opened(
        node=len(state.nodes),
        parent=parent.id,
        kind="wait",
        name=child.definition[1],
        input=child.input,
        limits={},
        max_steps=None,
        rules=[],
        key=child.key,
        job=job,
        in_place=child.in_place or None,
    )


def start_child(
    draft: Draft,
    parent: Node,
    child: Definition,
    source: Source,
    *,
    key: str | None = None,
    job: int | None = None,
) -> None:
    """Open a step or a delegate on a value that is already stored, unless it must wait."""
    id = len(draft.state.nodes)
    if emit_or_stall(draft, *opening(draft, child, parent=parent, source=source, key=key, job=job)):
        draft.fresh.append(id)


def _needs_gate(draft: Draft, parent: Node, definition: Definition, scope: str) -> bool:
    kind, name = definition
    is_a_step = not draft.policy[kind, scope + name].is_one_request
    return is_a_step and is_restricted(draft.state, parent, draft.policy, name)


def _parameter_for(policy: NodePolicy, input: Json) -> str | None:
    """How a tool takes its input, which its signature decides. See `Opened.parameter`."""
    (tool,) = policy.tools.values()
    schema = tool.schema or {}
    names, required = schema.get("properties", {}), schema.get("required", ())
    if len(required) != 1:
        return next(iter(names), "") if len(names) <= 1 else None
    # An object cannot be meant for a parameter that takes none.
    is_arguments = type(input) is dict and not _takes_object(names.get(required[0]), schema)
    return None if is_arguments else required[0]


def _takes_object(schema: Json, root: Json) -> bool:
    if not isinstance(schema, dict):
        return True
    if "$ref" in schema:
        target = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2])
        return _takes_object(target, {})
    if "anyOf" in schema:
        return any(_takes_object(each, root) for each in schema["anyOf"])
    return "object" in schema.get("type", "object")


def _new_shapes(state: State, policy: Policy, root: Definition, scope: str) -> Iterator[Shaped]:
    """The shapes of this flow and of those in it, unless the run has them already."""
    seen, todo = set(), [root]
    while todo:
        kind, name = todo.pop()
        flow = policy[kind, scope + name].flow
        if flow and name not in seen and scope + name not in state.shapes:
            seen.add(name)
            todo += flow.definitions
            yield Shaped(scope + name, flow.shape)
