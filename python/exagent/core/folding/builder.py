"""Builds the next state from private copies, so that the original is never touched."""

from exagent.core.types.job import Job, ParentJob, ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.state import State


class StateBuilder:
    """A state that is being changed.

    Read it through `state`. To change a node or a job, first take a copy with `node` or `job`.
    """

    __slots__ = ("_jobs", "_nodes", "state")

    def __init__(self, state: State) -> None:
        self.state = state.thaw()
        self._nodes: dict[int, Node] = {}
        self._jobs: dict[int, Job] = {}

    def node(self, id: int) -> Node:
        return self._nodes.get(id) or self.add_node(self.state.nodes[id].thaw())

    def agent(self, id: int) -> AgentNode:
        node = self.node(id)
        return node if isinstance(node, AgentNode) else self.state.agent(id)  # That raises.

    def job(self, id: int) -> Job:
        return self._jobs.get(id) or self.add_job(self.state.jobs[id].thaw())

    def tool_job(self, id: int) -> ToolJob:
        self.job(id)
        return self.state.tool_job(id)

    def parent_job(self, id: int) -> ParentJob:
        self.job(id)
        return self.state.parent_job(id)

    def add_node(self, node: Node) -> Node:
        self._nodes[node.id] = node
        self.state.nodes = self.state.nodes.insert(node.id, node)
        return node

    def add_job(self, job: Job) -> Job:
        self._jobs[job.id] = job
        self.state.jobs = self.state.jobs.insert(job.id, job)
        return job

    def remove_job(self, job: Job) -> None:
        self._jobs.pop(job.id, None)
        self.state.jobs = self.state.jobs.remove(job.id)
        self.state.reserved_bytes -= job.reserved_bytes
        if (rewind := self.state.nodes[job.node].rewind) and job.id in rewind.batch:
            kept = job.thaw()
            kept.reserved_bytes, kept.__class__ = 0, job.Frozen
            self.node(job.node).rewind = rewind._replace(jobs=rewind.jobs.insert(job.id, kept))

    def set_paused(self, node: Node, paused: bool) -> None:
        """Pause or unpause a node, and keep the counts of its ancestors true."""
        node.paused, change = paused, 1 if paused else -1
        while True:
            node.pauses += change
            if node.parent is None:
                return
            parent = self.node(node.parent)
            if node.pauses == int(paused):  # This was the branch's first pause, or its last.
                parent.paused_children += change
            node = parent

    def finish(self) -> State:
        for copy in (self.state, *self._nodes.values(), *self._jobs.values()):
            copy.__class__ = copy.Frozen
        return self.state
