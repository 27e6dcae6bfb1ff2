"""Checks that today's code can drive a stored run. They raise before anything is committed."""

from itertools import zip_longest

from exagent.core.rules.limits import has_cost_limit
from exagent.core.types.events import Guarding
from exagent.core.types.job import ToolJob, VerifyJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.policy import Definition, NodePolicy, Policy
from exagent.core.types.state import State
from exagent.values.errors import DefinitionChanged, UnknownPrice


def check_definitions(state: State, policy: Policy) -> None:
    """Raise unless the policy has all that the run's open nodes need.

    A child of `ctx.run` is checked later, when its tool asks for it again.
    """
    check_shapes(state, policy, "")
    priced = set()
    for node in reversed(state.open_subtree(state.root)):  # So that a missing root is named.
        if node.scope or node.kind == "wait":
            continue
        if missing := _missing(state, node, policy):
            raise DefinitionChanged(
                f"Run {state.id!r} needs {missing}. Restore it, or cancel the run."
            )
        check_output(state, node, policy[node.definition])
        if node.definition not in priced and has_cost_limit(state, node):
            priced.add(node.definition)
            check_prices(state, policy, node.definition, "", capped=True)
    if state.root.status == "open":
        check_prices(state, policy, state.root.origin, "", capped=False)


def check_output(state: State, node: Node, defined: NodePolicy) -> None:
    if node.output_contract != defined.output:
        raise DefinitionChanged(
            f"The output type of {node.holder!r} is not the one that run {state.id!r} began with. "
            "Restore it, or cancel the run."
        )


def check_shapes(state: State, policy: Policy, scope: str) -> None:
    for (_, name), defined in policy.items():
        if defined.flow and name.startswith(scope) and (stored := state.shapes.get(name)):
            for was, now in zip_longest(stored, defined.flow.shape, fillvalue="nothing"):
                if was != now:
                    raise DefinitionChanged(
                        f"The flow {name.removeprefix(scope)!r} of run {state.id!r} had {was}, "
                        f"where it now has {now}. Restore it, or cancel the run."
                    )


def check_prices(
    state: State, policy: Policy, root: Definition, scope: str, *, capped: bool
) -> None:
    """Raise unless every model that could run under a `usd` limit has a price.

    `capped` says that such a limit already applies above `root`.
    """
    seen, todo = set(), [(root, capped)]
    while todo:
        (kind, name), capped = entry = todo.pop()
        if entry in seen:
            continue
        seen.add(entry)
        defined = policy[kind, scope + name]
        capped = capped or "usd" in defined.limits
        for model in defined.models if capped else ():
            if model.rates is None:
                raise UnknownPrice(
                    f"Run {state.id!r} has a usd budget, but the price of {model.name!r} is "
                    f"not known. {model.why_unpriced}"
                )
        todo += ((child, capped) for child in defined.definitions)


def _missing(state: State, node: Node, policy: Policy) -> str | None:
    """What the node needs and the policy lacks, if anything."""
    defined = policy.get(node.definition)
    if node.origin not in policy:
        return f"the {node.kind} {node.name!r}, which is not among this runtime's `agents`"
    if defined is None:
        return f"the agent {node.holder!r}, to which no handoff of {node.name!r} leads now"
    to = node.sequel.hands_to if isinstance(node, AgentNode) and node.sequel else None
    if to and ("agent", to) not in policy:
        return f"the agent {to!r}, to which {node.holder!r} is handing off"
    if isinstance(node, AgentNode) and len(defined.past) < node.past:
        return f"the earlier messages of the conversation {state.parent!r}"
    for job in state.batch(node):
        if job.done:
            continue
        if isinstance(job, ToolJob) and job.checked and job.checked.contract:
            if job.call.name not in defined.tools and not defined.lists_tools:
                return (
                    f"the tool {job.call.name!r} for a pending call, and {node.holder!r} has none"
                )
        elif isinstance(job, VerifyJob) and job.attempts and not (job.guard or defined.verifies):
            return f"the verifier of {node.name!r}, which has not yet accepted the answer"
        elif isinstance(job, VerifyJob) and job.guard and not has_guard(policy, node, job.guard):
            return f"the {job.guard.subject} guard of {job.guard.agent!r}, which is at work"
    return None


def has_guard(policy: Policy, node: Node, guard: Guarding) -> bool:
    defined = policy["agent", node.scope + guard.agent]
    return defined.guards_input if guard.subject == "input" else defined.hooked.answers
