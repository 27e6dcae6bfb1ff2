"""The definitions in a tree, and what makes a tree of them valid."""

from typing import cast

from exagent.core import Definition
from exagent.core.rules.limits import MAX_DEPTH
from exagent.definitions.delegation import AgentOrFlow, Delegation, Runnable
from exagent.definitions.tools import FunctionTool
from exagent.values.errors import DefinitionError


def identify(runnable: Runnable) -> Definition:
    return (
        runnable.definition if isinstance(runnable, AgentOrFlow) else ("tool", runnable.spec.name)
    )


def definitions_in(
    root: Runnable, *, is_child: bool = False, follows_handoffs: bool = True
) -> dict[Definition, Runnable]:
    """A stored node finds its code by name, so within a tree one name means one thing."""
    if not (is_child or _children(root) or has_handoffs(root)):
        return {identify(root): root}
    found: dict[Definition, Runnable] = {}
    named: dict[tuple[bool, str], Runnable] = {}
    heights: dict[Definition, int] = {}

    def walk_team(runnable: Runnable, path: list[str]) -> int:
        is_team = follows_handoffs and isinstance(runnable, AgentOrFlow)
        team = cast(AgentOrFlow, runnable).team if is_team else [runnable]
        return max(walk(member, path) for member in team)

    def walk(runnable: Runnable, path: list[str]) -> int:
        kind, name = key = identify(runnable)
        route = " -> ".join([*path, name])
        if kind != "tool" and name in path:
            raise DefinitionError(f"There is a cycle of names: {route}.")
        if not _is_same(named.setdefault((kind == "tool", name), runnable), runnable):
            raise DefinitionError(
                f"Two different definitions are named {name!r}; one is at {route}."
            )
        if (runnable is not root or is_child) and _sets_bytes(runnable):
            raise DefinitionError(f"{route} limits bytes or the slot, which only the root can.")
        if key not in found:
            found[key] = runnable
            below = [*path, name] if kind != "tool" else path
            children = _children(runnable)
            heights[key] = 1 + max((walk_team(child, below) for child in children), default=0)
        if len(path) + heights[key] > MAX_DEPTH:
            raise DefinitionError(f"A tree may be {MAX_DEPTH} nodes deep, and {route} goes deeper.")
        return heights[key]

    walk_team(root, [])
    return found


def has_handoffs(runnable: Runnable) -> bool:
    return bool(getattr(runnable, "handoffs", ()))


def _children(runnable: Runnable) -> list[Runnable]:
    if isinstance(runnable, AgentOrFlow):
        return runnable.children
    return [runnable.child] if isinstance(runnable, Delegation) else []


def _sets_bytes(runnable: Runnable) -> bool:
    budget = runnable.budget if isinstance(runnable, AgentOrFlow) else None
    return budget is not None and (budget.bytes, budget.slot) != (None, None)


def _is_same(one: Runnable, other: Runnable) -> bool:
    if isinstance(one, FunctionTool) and isinstance(other, FunctionTool):
        return one.is_same_as(other)
    return one is other
