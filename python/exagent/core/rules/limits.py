"""The rules for raising and lowering limits, and the fixed limits on the size of a run's tree."""

import math

from exagent.core.types.ledger import Limits, in_units
from exagent.core.types.node import Node
from exagent.core.types.state import State
from exagent.core.types.waits import WaitReason
from exagent.values.errors import InvalidInput

MAX_DEPTH = 16
MAX_NODES = 100_000
MAX_CRASHES = 5
"""A run whose owners have died this often in a row starts nothing until a person resumes it."""
LONGEST_ABSENCE_MS = 900_000
"""A run that waits for something that time can mend is looked at again at least this often."""


def absence(first_ms: int, times: int) -> int:
    """How long to leave something that time can mend, when it has been left so many times."""
    return min(first_ms << min(times, 16), LONGEST_ABSENCE_MS)


def raised_limits(limits: Limits, totals: Limits) -> Limits:
    """The totals that are above a present limit."""
    return {name: total for name, total in totals.items() if total > limits.get(name, total)}


def lowered_limits(limits: Limits, given: Limits) -> Limits:
    """Those of the given limits that are new, or below a present one. The slot is no limit."""
    return {
        name: limit
        for name, limit in given.items()
        if name != "slot" and limit < limits.get(name, limit + 1)
    }


def lowest(one: Limits, other: Limits) -> Limits:
    return one | {name: min(limit, one.get(name, limit)) for name, limit in other.items()}


def refuse_higher(limits: Limits, given: Limits, holder: str) -> None:
    for name, limit in raised_limits(limits, given).items():
        raise InvalidInput(
            f"{name}={in_units(name, limit)} is above the {in_units(name, limits[name])} that "
            f"{holder} has. To raise a limit, use extend."
        )


def refuse_lower(limits: Limits, totals: Limits, holder: str | None = None) -> None:
    """Raise if a total is below its present limit, since it was probably meant as an increment."""
    for name, total in totals.items():
        if total < limits.get(name, total):
            now = in_units(name, limits[name])
            present = f"the {now} that {holder} already has" if holder else f"the present {now}"
            raise InvalidInput(
                f"{name}={in_units(name, total)} is below {present}. "
                "Give the new total, not an increment. To lower a limit, use limit."
            )


def limits_on(state: State, node: Node) -> Limits:
    """The node's own limits, with the run's limit on bytes."""
    return node.limits | {"bytes": state.byte_limit}


def has_spent_max_steps(state: State) -> bool:
    """Whether the run has stopped at an agent's `max_steps`, and not at a limit on steps."""
    is_limited = any(
        "steps" in each.limits for each in state.lineage(state.nodes[state.stopped_at])
    )
    return state.reason == WaitReason.STEPS.reason and not is_limited


def why_no_child(state: State, parent: Node) -> str | None:
    """The fixed limit that another child of this node would break, if any."""
    if len(state.nodes) >= MAX_NODES:
        return f"A run may have {MAX_NODES} nodes."
    if len(state.lineage(parent)) >= MAX_DEPTH:
        return f"A run may be {MAX_DEPTH} nodes deep, and {state.path(parent)} already is."
    return None


def time_left(state: State, node: Node) -> float:
    """The milliseconds that the node may yet work for, as of the owner's latest decision."""
    left = math.inf
    for each in state.lineage(node):
        if "seconds" in each.limits:
            left = min(left, each.limits["seconds"] - state.elapsed(each))
    return left


def has_cost_limit(state: State, node: Node) -> bool:
    """Whether the node or an ancestor has a `usd` limit, under which models must have prices."""
    return any("usd" in each.limits for each in state.lineage(node))
