"""The rule for raising limits, and the fixed limits on the size of a run's tree."""

from exagent.core.types.ledger import Limits, in_units
from exagent.core.types.node import Node
from exagent.core.types.state import State
from exagent.values.errors import InvalidInput

MAX_DEPTH = 16
MAX_NODES = 100_000


def raised_limits(limits: Limits, totals: Limits) -> Limits:
    """The totals that are above a present limit.

    What has no limit is not given one. Raising is for letting work go on, so it must never be what
    stops it.
    """
    return {name: total for name, total in totals.items() if total > limits.get(name, total)}


def refuse_lower(limits: Limits, totals: Limits, holder: str | None = None) -> None:
    """Raise if a total is below its present limit, since it was probably meant as an increment."""
    for name, total in totals.items():
        if total < limits.get(name, total):
            now = in_units(name, limits[name])
            present = f"the {now} that {holder} already has" if holder else f"the present {now}"
            raise InvalidInput(
                f"{name}={in_units(name, total)} is below {present}. "
                "Give the new total, not an increment."
            )


def limits_on(state: State, node: Node) -> Limits:
    """The node's own limits, with the run's limit on bytes."""
    return node.limits | {"bytes": state.byte_limit}


def why_no_child(state: State, parent: Node) -> str | None:
    """The fixed limit that another child of this node would break, if any."""
    if len(state.nodes) >= MAX_NODES:
        return f"A run may have {MAX_NODES} nodes."
    if len(state.lineage(parent)) >= MAX_DEPTH:
        return f"A run may be {MAX_DEPTH} nodes deep, and {state.path(parent)} already is."
    return None


def has_cost_limit(state: State, node: Node) -> bool:
    """Whether the node or an ancestor has a `usd` limit, under which models must have prices."""
    return any("usd" in each.limits for each in state.lineage(node))
