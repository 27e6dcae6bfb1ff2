"""The pure core: no IO, clock, randomness or asyncio, so any runtime can drive it.

    transition(state, observation, policy) -> Decision    what to commit, and what to start then
    reduce(state, event) -> State                         the fold of the journal

A driver commits a decision's events, and only then invokes its effects. What they come to is the
next observation. `terminal.verdict` is the order in which a run stops.
"""

from exagent.core.read.view import view
from exagent.core.reduce import fold, reduce
from exagent.core.transition import transition
from exagent.core.types.state import EMPTY, State
from exagent.core.types.work import Decision

__all__ = ["EMPTY", "Decision", "State", "fold", "reduce", "transition", "view"]
