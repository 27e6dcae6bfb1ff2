"""Changes a run's limits. A limit that is given takes effect, or is refused.

A person raises one with `Extend`, and lowers one with `Limit`. Code can only lower: what a caller
or a definition gives counts if it is new, or lower than what that one gave before. So a redelivery
or a restart never undoes an extension.
"""

import re
from collections.abc import Iterable

from attrs import evolve

from exagent.core.decide.admission import emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.rules.byte_budget import DECISION_BYTES
from exagent.core.rules.limits import (
    has_spent_max_steps,
    limits_on,
    lowered_limits,
    lowest,
    raised_limits,
    refuse_higher,
    refuse_lower,
)
from exagent.core.types.events import Extended, Limited
from exagent.core.types.ledger import Limits
from exagent.core.types.node import ROOT, Node
from exagent.core.types.observations import Extend, Limit
from exagent.core.types.policy import NodePolicy, Policy
from exagent.core.types.state import State
from exagent.values.errors import InvalidInput, NotFound
from exagent.values.runs import FINAL


def extend(draft: Draft, observation: Extend) -> None:
    state, limits = draft.state, dict(observation.limits)
    if not limits or limits.pop("slot", state.slot) != state.slot:
        raise InvalidInput("Give at least one new total. The slot is fixed when a run starts.")
    changes = _changes(state, limits, observation.path)
    added = _additions(state, limits, observation.path)
    if (changes or added) and state.is_over:
        raise InvalidInput(f"Run {state.id!r} is {state.status}, so it cannot be extended.")
    for id, totals in changes.items():
        draft.emit(Extended(limits=totals, by=observation.by, node=id))
    for id, totals in added.items():
        draft.emit(Limited(node=id, limits=totals, giver="operator", by=observation.by))
    if (changes or added) and not byte_budget.has_free(state):
        least = byte_budget.least_limit(state, DECISION_BYTES)
        raise InvalidInput(f"Run {state.id!r} is out of bytes: extend them to {least} or more.")


def _changes(state: State, limits: Limits, path: str | None) -> dict[int, Limits]:
    """The new totals for each node.

    With no path, a total goes to the node whose limit stopped the run, or else to the root, and to
    any ancestors whose limits would still be in the way.
    """
    chosen = [state.root] if path is None else _open_nodes_at(state, path)
    stopper = state.nodes[state.stopped_at]
    changes: dict[int, Limits] = {}
    for field, total in limits.items():
        at_stopper = path is None and state.status == "exhausted" and field in stopper.limits
        for node in [state.root] if field == "bytes" else [stopper] if at_stopper else chosen:
            if field == "steps" and field not in node.limits:
                node = state.root  # There the total lifts every agent's `max_steps`.
            if _is_new(state, node, field, total):
                changes.setdefault(node.id, {})[field] = total
            for above in state.lineage(node)[1:] if path is None else ():
                if raised_limits(above.limits, {field: total}):
                    changes.setdefault(above.id, {})[field] = total
    return changes


def _additions(state: State, limits: Limits, path: str | None) -> dict[int, Limits]:
    """The totals for which the chosen nodes have no limit, and which therefore become one."""
    if "steps" in limits and _is_only_for_max_steps(state, limits["steps"]):
        limits = {name: total for name, total in limits.items() if name != "steps"}
    if path is not None:
        chosen = _open_nodes_at(state, path)
    else:
        chosen = [state.root]
        # Leave out a total for the child that has stopped the run, also if it is sent again.
        stopper = state.nodes[state.stopped_at].limits if state.status == "exhausted" else {}
        granted = {
            (name, total)
            for node in state.open_subtree(state.root)
            for name, total in raised_limits(node.declared, node.limits).items()
        }
        limits = {k: v for k, v in limits.items() if k not in stopper and (k, v) not in granted}
    new = ({k: v for k, v in limits.items() if k not in limits_on(state, node)} for node in chosen)
    return {node.id: totals for node, totals in zip(chosen, new, strict=True) if totals}


def _is_only_for_max_steps(state: State, total: int) -> bool:
    """A total that the tree has already spent cannot be meant as a limit on the tree."""
    if has_spent_max_steps(state):
        stopper = state.agent(state.stopped_at)
        holder = f"{state.path(stopper)} in run {state.id!r}"
        refuse_lower({"steps": stopper.steps}, {"steps": total}, holder=holder)
        return total <= state.root.spent.steps
    return total == state.step_floor


def _open_nodes_at(state: State, path: str) -> list[Node]:
    pattern = re.compile(".*".join(map(re.escape, path.split("*"))))
    nodes = [n for n in state.open_subtree(state.root) if pattern.fullmatch(state.path(n))]
    if not nodes:
        raise NotFound(f"Run {state.id!r} has no open node at {path!r}.")
    return nodes


def _is_new(state: State, node: Node, field: str, total: int) -> bool:
    limits, totals = limits_on(state, node), {field: total}
    refuse_lower(limits, totals, holder=f"{state.path(node)} in run {state.id!r}")
    is_higher = total > state.step_floor or (total == state.step_floor and bool(state.unlifted))
    lifts_max_steps = field == "steps" and node.id == ROOT and is_higher
    return lifts_max_steps or bool(raised_limits(limits, totals))


def limit(draft: Draft, observation: Limit) -> None:
    state, by, deadline = draft.state, observation.by, observation.deadline
    if observation.policy and state.status not in FINAL:
        nodes = state.open_subtree(state.root)
        emit_if_fits(draft, *lowered_by_deploy(state, nodes, observation.policy))
    present = state.asked if by is None else limits_on(state, state.root)
    if by is not None:
        if not observation.limits or observation.limits.get("slot", state.slot) != state.slot:
            raise InvalidInput("Give at least one limit. The slot is fixed when a run starts.")
        refuse_higher(present, observation.limits, holder=f"run {state.id!r}")
    lowered = lowered_limits(present, observation.limits)
    if deadline is not None and state.deadline is not None and deadline >= state.deadline:
        deadline = None
    accounts = [name for name in observation.accounts if name not in state.accounts]
    if (not (lowered or accounts) and deadline is None) or (by is None and state.is_over):
        return
    if state.is_over:
        raise InvalidInput(f"Run {state.id!r} is {state.status}, so it has no use for a limit.")
    event = Limited(
        node=ROOT,
        limits=lowered,
        giver="caller" if by is None else "operator",
        by=by,
        deadline=deadline,
        accounts=accounts or None,
        byte_limit=_byte_limit(state, lowered),
    )
    if not emit_if_fits(draft, event):
        raise InvalidInput(
            f"Run {state.id!r} has no bytes left to store a limit: extend them first."
        )


def lowered_by_deploy(state: State, nodes: Iterable[Node], policy: Policy) -> list[Limited]:
    """The events that hold these nodes to what their definitions give today."""
    known = (node for node in nodes if node.definition in policy)
    return [each for node in known for each in _lowered_for_both(state, node, policy)]


def lowered_to(state: State, node: Node, today: NodePolicy) -> list[Limited]:
    lowered = lowered_limits(node.declared, today.limits) if today.limits else {}
    max_steps = _if_lower(today.max_steps, node.max_steps)
    width = _if_lower(today.flow.width, node.width) if today.flow else None
    if not (lowered or max_steps or width):
        return []
    event = Limited(
        node=node.id,
        limits=lowered,
        giver="definition",
        max_steps=max_steps,
        width=width,
        byte_limit=_byte_limit(state, lowered),
    )
    return [event]


def _lowered_for_both(state: State, node: Node, policy: Policy) -> list[Limited]:
    """After a handoff, the limits of the first agent bind as well as those of the present one."""
    today = policy[node.definition]
    if node.later_rules is not None and (first := policy.get(node.origin)):
        max_steps = _if_lower(first.max_steps, today.max_steps) or today.max_steps
        today = evolve(today, limits=lowest(first.limits, today.limits), max_steps=max_steps)
    return lowered_to(state, node, today)


def _if_lower(today: int | None, before: int | None) -> int | None:
    return today if today is not None and (before is None or today < before) else None


def _byte_limit(state: State, lowered: Limits) -> int | None:
    """A run that is already past a new limit on bytes starts nothing more, but can still close."""
    if "bytes" not in lowered:
        return None
    least = byte_budget.least_limit(state, 4 * byte_budget.SMALL_EVENT)
    return min(state.byte_limit, max(lowered["bytes"], least))
