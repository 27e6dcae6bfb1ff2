"""When a wait is over: its signal has come in time, or its time has passed."""

from collections.abc import Iterable

from exagent.core.types.node import Arrival, Node, WaitNode
from exagent.core.types.state import State
from exagent.core.types.waits import WaitReason

MAX_SIGNALS = 1000
"""The most signals that a run keeps for waits to come."""
LONGEST_WAIT_MS = 100 * 366 * 86_400_000


def signal_for(state: State, node: WaitNode) -> Arrival | None:
    """The signal that the wait would take. One that came after its timeout is left for the next."""
    kept = state.signals.get(node.signal, ()) if node.signal else ()
    return kept[0] if kept and (node.until is None or kept[0].at <= node.until) else None


def is_over(state: State, node: WaitNode) -> bool:
    return bool(signal_for(state, node)) or (node.until is not None and node.until <= state.now)


def those_over(state: State, nodes: Iterable[Node]) -> list[WaitNode]:
    """The open waits among these nodes that are over, in the order in which they became so.

    So a race between two waits has the same winner however late an owner comes to look.
    """

    def moment(node: WaitNode) -> tuple[int, int, int]:
        if arrival := signal_for(state, node):
            return arrival.at, arrival.decision, node.id
        return node.until or 0, state.decisions, node.id

    waits = (each for each in nodes if isinstance(each, WaitNode) and each.status == "open")
    return sorted((each for each in waits if is_over(state, each)), key=moment)


def reason_of(node: WaitNode) -> WaitReason:
    return WaitReason.SLEEP if node.signal is None else WaitReason.SIGNAL
