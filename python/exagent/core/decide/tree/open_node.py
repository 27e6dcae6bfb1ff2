"""Opens a node. Roots, flows' steps, delegates and children of `ctx.run` all come through here."""

from collections.abc import Iterator

from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.rules.sources import value_from
from exagent.core.types.events import Event, Opened, Shaped, Source
from exagent.core.types.ledger import Limits
from exagent.core.types.node import Node
from exagent.core.types.policy import Definition, NodePolicy, Policy
from exagent.core.types.state import State
from exagent.values.normalise import Json


def opening(
    draft: Draft,
    definition: Definition,
    *,
    parent: Node | None = None,
    input: Json = None,
    source: Source | None = None,
    key: str | None = None,
    job: int | None = None,
    scope: str = "",
    limits: Limits | None = None,
) -> list[Event]:
    """The events that open the next node: the shapes of any new flows in it, and then `Opened`.

    Its input is either `input` or the stored value `source`. `limits` replace its definition's.
    """
    state, (kind, name) = draft.state, definition
    prefix = scope or (parent.scope if parent else "")
    policy, parameter = draft.policy[kind, prefix + name], None
    if kind == "tool" and parent:
        parameter = _parameter_for(
            policy, value_from(state, parent, source, job) if source else input
        )
    opened = Opened(
        node=len(state.nodes),
        parent=parent.id if parent else None,
        kind=kind,
        name=name,
        input=input,
        limits=policy.limits if limits is None else limits,
        max_steps=policy.max_steps,
        rules=policy.rules,
        width=policy.flow.width if policy.flow else 0,
        key=key,
        job=job,
        source=source,
        parameter=parameter,
        scope=scope,
        output=policy.output,
    )
    return [*_new_shapes(state, draft.policy, definition, prefix), opened]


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


def _parameter_for(policy: NodePolicy, input: Json) -> str | None:
    """How a tool takes its input. See `Opened.parameter`."""
    (tool,) = policy.tools.values()
    schema = tool.schema or {}
    names, required = schema.get("properties", {}), schema.get("required", ())
    if isinstance(input, dict) and input.keys() <= names.keys() and (input or not required):
        return None
    sole = required if len(required) == 1 else names
    return next(iter(sole), "") if len(sole) <= 1 else None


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
