"""Advances a flow. The kinds differ only in which child they open next, and on what.

A flow's `helper` is its selector, its merge or its test for the last round. A function is a
computation, whose result is `node.computed` until the next child opens. An agent or a tool is one
more child.
"""

from exagent._native import canonical
from exagent.core.decide import endings
from exagent.core.decide.admission import compute, emit_if_fits
from exagent.core.decide.draft import Draft
from exagent.core.decide.tree.open_node import start_child
from exagent.core.rules.byte_budget import fits
from exagent.core.rules.limits import MAX_NODES, why_no_child
from exagent.core.rules.sources import types_from, value_from
from exagent.core.types.events import Computed, Draining, Source
from exagent.core.types.node import Node
from exagent.core.types.observations import Evaluated
from exagent.core.types.policy import FlowPolicy, StepPolicy
from exagent.core.types.results import Refused
from exagent.core.types.work import Evaluate
from exagent.values.log import Log
from exagent.values.normalise import as_text
from exagent.values.text import clip


def advance(draft: Draft, node: Node, flow: FlowPolicy) -> None:
    if node.failed_child and not flow.collects:
        _fail_for_child(draft, node, node.failed_child)
        _drain_ancestors(draft, draft.state.nodes[node.id])
    elif node.kind in ("parallel", "map"):
        _fan(draft, node, flow)
    elif node.remaps:
        _evaluate(draft, _before_its_last_step(node), "input", "outputs")
    elif not node.open_children:
        _SEQUENCES[node.kind](draft, node, flow)


def record_flow_evaluation(draft: Draft, evaluated: Evaluated) -> None:
    state, value = draft.state, evaluated.value
    node = state.nodes[evaluated.node]
    if (
        node.status != "open"
        or node.computed
        or len(node.children) - node.remaps != evaluated.token
        or state.halt
    ):
        return
    if isinstance(value, Refused):
        endings.fail_for_computation(draft, node, value, "flow_error")
    elif node.remaps:
        _remap(draft, node, Computed(node.id, value, types=evaluated.types))
    else:
        endings.store_computed(draft, node, Computed(node.id, value, types=evaluated.types))


def _remap(draft: Draft, node: Node, computed: Computed) -> None:
    """After a retry, a step whose input comes out otherwise is replaced by a new one."""
    step = draft.state.nodes[node.children[-1]]
    if canonical(computed.value) == canonical(step.input):
        if emit_if_fits(draft, Computed(node.id, None)):
            draft.fresh += (each.id for each in draft.state.open_subtree(step))
    elif fits(draft.state, computed):
        endings.fail(draft, step, "cancelled", "A retry has given this step another input.")
        endings.store_computed(draft, node, computed)
    else:
        endings.fail(draft, node, "result_omitted", "The run has no room for a computed value.")


def _before_its_last_step(node: Node) -> Node:
    earlier = node.thaw()
    earlier.children = Log(node.children[:-1])
    return earlier


def _pipeline(draft: Draft, node: Node, flow: FlowPolicy) -> None:
    done = len(node.children)
    if done == len(flow.steps):
        endings.succeed(draft, node, "previous")
    elif not flow.steps[done].maps:
        _start(draft, node, flow.steps[done], "previous" if done else "input")
    elif node.computed:
        _start(draft, node, flow.steps[done], "computed")
    else:
        _evaluate(draft, node, "input", "outputs")


def _loop(draft: Draft, node: Node, flow: FlowPolicy) -> None:
    done = len(node.children)
    if done and flow.helper and not node.computed:
        _evaluate(draft, node, "previous")
    elif (node.computed and node.computed.value) or (done >= flow.rounds and not flow.helper):
        endings.succeed(draft, node, "previous")
    elif done >= flow.rounds:
        endings.fail(draft, node, "max_rounds", f"`until` was still false after {done} rounds.")
    else:
        _start(draft, node, flow.steps[0], "previous" if done else "input", str(done + 1))


def _router(draft: Draft, node: Node, flow: FlowPolicy) -> None:
    selector = flow.helper if isinstance(flow.helper, StepPolicy) else None
    if len(node.children) > bool(selector):
        endings.succeed(draft, node, "previous")
    elif selector and not node.children:
        _start(draft, node, selector, "input")
    elif not (selector or node.computed):
        _evaluate(draft, node, "input")
    else:
        choice = as_text(value_from(draft.state, node, "previous" if selector else "computed"))
        for step in flow.steps:
            if step.key.casefold() == choice.strip().casefold():
                _start(draft, node, step, "input")
                return
        known = ", ".join(step.key for step in flow.steps)
        detail = f"The selector chose {clip(choice, 200)!r}, and the branches are: {known}."
        endings.fail(draft, node, "flow_error", detail)


def _fan(draft: Draft, node: Node, flow: FlowPolicy) -> None:
    is_map = node.kind == "map"
    if is_map and not (isinstance(node.input, list) and len(node.input) < MAX_NODES):
        got = f"{len(node.input)} items" if isinstance(node.input, list) else as_text(node.input)
        detail = f"A Map takes a list of under {MAX_NODES} items, not: {clip(got, 200)}"
        endings.fail(draft, node, "flow_error", detail)
        return
    count = len(node.input) if is_map else len(flow.steps)
    index = len(node.children)
    if index >= count and not node.open_children:
        _merge(draft, node, flow, merged=index > count)
    elif index < count and _has_free_place(draft, node):
        # A visit opens one child. The next is opened once that child has reserved its share.
        step, key = (flow.steps[0], str(index)) if is_map else (flow.steps[index], None)
        _start(draft, node, step, "item" if is_map else "input", key)


def _has_free_place(draft: Draft, node: Node) -> bool:
    if node.draining:
        return False
    unpaused = node.open_children - node.paused_children
    return max(unpaused, node.busy_children) < node.width and node.id not in draft.agenda.queues


def _merge(draft: Draft, node: Node, flow: FlowPolicy, *, merged: bool) -> None:
    """End a fan whose branches have all ended. `merged` says that its merge node has ended too."""
    gathered: Source = "outcomes" if flow.collects else "outputs"
    if merged and draft.state.nodes[node.children[-1]].status == "failed":
        _fail_for_child(draft, node, node.children[-1])
    elif merged or node.computed or not flow.helper:
        endings.succeed(
            draft, node, "previous" if merged else "computed" if flow.helper else gathered
        )
    elif isinstance(flow.helper, StepPolicy):
        _start(draft, node, flow.helper, gathered)
    else:
        _evaluate(draft, node, gathered)


def _start(
    draft: Draft, node: Node, step: StepPolicy, source: Source, key: str | None = None
) -> None:
    if limit := why_no_child(draft.state, node):
        endings.fail(draft, node, "flow_error", limit)
    else:
        start_child(draft, node, step.definition, source, key=key or step.key)


def _evaluate(draft: Draft, node: Node, *sources: Source) -> None:
    evaluate = Evaluate(
        definition=node.definition,
        node=node.id,
        token=len(node.children),
        args=tuple(value_from(draft.state, node, source) for source in sources),
        types=tuple(types_from(draft.state, node, source) for source in sources),
    )
    compute(draft, evaluate)


def _fail_for_child(draft: Draft, node: Node, child_id: int) -> None:
    child = draft.state.nodes[child_id]
    detail = f"{child.label}: {child.detail}"
    endings.fail(draft, node, child.reason or "flow_error", detail, child.unexpected)


def _drain_ancestors(draft: Draft, node: Node) -> None:
    """While a failing flow winds down, the flows that will fail with it must start nothing."""
    for above in draft.state.lineage(node)[1:] if node.status == "open" else ():
        flow = draft.policy[above.definition].flow
        if flow is None or flow.collects:
            return
        if not above.draining:
            draft.emit(Draining(above.id))


_SEQUENCES = {"pipeline": _pipeline, "router": _router, "loop": _loop}
