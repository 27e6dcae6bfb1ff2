"""Folds signals, and the waits that take them."""

from exagent.core.folding.builder import StateBuilder
from exagent.core.types.events import Signalled
from exagent.core.types.node import Arrival, WaitNode
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent


def receive(state: State, event: Signalled) -> None:
    if event.id is not None:
        if (event.name, event.id) in state.signal_ids:
            raise IllegalEvent(f"run {state.id!r} has had the signal {event.id!r} before")
        state.signal_ids = state.signal_ids.insert((event.name, event.id))
    arrival = Arrival(state.now, state.decisions, event)
    _keep(state, event.name, (*state.signals.get(event.name, ()), arrival))


def succeed(state: State, node: WaitNode) -> None:
    """A wait for a signal takes the oldest one of its name as its output."""
    if node.signal is None:
        return
    if node.signal not in state.signals:
        raise IllegalEvent(f"node {node.id} of run {state.id!r} has no signal to take")
    taken, *others = state.signals[node.signal]
    node.taken, node.output, node.output_types = taken, taken.signal.value, taken.signal.types
    _keep(state, node.signal, tuple(others))


def put_back(builder: StateBuilder, id: int) -> None:
    state = builder.state
    node = builder.node(id) if id in state.nodes else None
    if not (isinstance(node, WaitNode) and (taken := node.taken)):
        raise IllegalEvent(f"node {id} of run {state.id!r} has taken no signal")
    kept = (taken, *state.signals.get(taken.signal.name, ()))
    _keep(state, taken.signal.name, tuple(sorted(kept, key=lambda each: each.decision)))
    node.taken = node.output = node.output_types = None
    node.status, node.reason = "failed", "cancelled"


def _keep(state: State, name: str, arrivals: tuple[Arrival, ...]) -> None:
    others = state.signals.discard(name)
    state.signals = others.insert(name, arrivals) if arrivals else others
