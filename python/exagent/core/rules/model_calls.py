"""A tool may run a model's loop itself, and have children carry out that model's calls.

Those children then keep the order that an agent's batch has. `repeats.py` has the other rule that
they share with it.
"""

from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.state import State


def loop_of(state: State, node: Node) -> ToolJob | None:
    """The call that runs the loop, if this node carries out a call of that loop's model."""
    job = None if node.response is None or node.job is None else state.jobs.get(node.job)
    return job if isinstance(job, ToolJob) else None


def calls_before(state: State, node: Node) -> list[Node]:
    """The open nodes that carry out the model's earlier calls, but for any that were released."""
    if (loop := loop_of(state, node)) is None:
        return []
    earlier = (state.nodes[id] for id in sorted(loop.open_children) if id < node.id)
    return [n for n in earlier if n.response is not None and not loop.is_released(n.key or "")]


def waits_its_turn(state: State, node: Node) -> bool:
    """Whether an earlier call of the model must end before this one starts."""
    if not (earlier := calls_before(state, node)) or (job := call_of(state, node)).attempts:
        return False
    return not (job.is_shared and all(call_of(state, each).is_shared for each in earlier))


def call_of(state: State, node: Node) -> ToolJob:
    return state.tool_job(node.jobs[0])
