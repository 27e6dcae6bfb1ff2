"""Inside a run, calling a tool as a function must not get round its approval, cost or effect."""

from collections.abc import Callable
from typing import Any

from exagent.core.rules.authority import permission
from exagent.core.types.node import ROOT
from exagent.core.types.state import State
from exagent.core.types.work import Attempt, CallTool, Computation, EffectWork
from exagent.definitions.catalog import Catalog
from exagent.definitions.tools import FunctionTool
from exagent.values.errors import DefinitionError


def check_direct_call(
    work: EffectWork | Computation,
    catalog: Catalog,
    state: Callable[[], State],
    callee: FunctionTool[..., Any],
) -> None:
    """Raise unless the code that does this work may call the tool. Only a tool's code may write."""
    name, caller, effect = callee.spec.name, "A hook or another function of a run", "read"
    if isinstance(work, CallTool):
        running = catalog.tools[work.definition][work.call.name]
        if isinstance(running, FunctionTool) and running.wraps(callee):
            return
        caller, effect = f"The tool {work.call.name}", work.effect
    if callee.approval:
        why = "needs approval"
    elif callee.max_picodollars:
        why = "costs money"
    elif effect == "read" and callee.effect != "read":
        why = "is no read"
    elif _is_restricted(work, catalog, state(), name):
        why = "is restricted by a permission"
    else:
        return
    raise DefinitionError(
        f"{caller} cannot call {name} directly, because {name} {why}. Use `await ctx.run({name}, "
        "{...})` in a read or an idempotent tool, or make it a step. To wrap it, use "
        "`functools.wraps` or `partial`. To share its code, move that to a plain function."
    )


def _is_restricted(
    work: EffectWork | Computation, catalog: Catalog, state: State, name: str
) -> bool:
    """Rules count only for a tool that the run has. Any other is merely a helper."""
    job = state.jobs.get(work.job) if isinstance(work, Attempt) else None
    node = state.nodes[job.node if job else getattr(work, "node", ROOT)]
    if not any(name in tools for tools in list(catalog.tools.values())):
        return False
    return permission(state, node, catalog.policy, name) != "allow"
