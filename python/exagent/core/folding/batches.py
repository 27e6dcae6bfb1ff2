"""Replaces the batch of jobs that a node has with its next one."""

from collections.abc import Sequence

from exagent.core.folding.builder import StateBuilder
from exagent.core.rules.byte_budget import SMALL_EVENT
from exagent.core.types.job import ModelJob, ToolJob, VerifyJob
from exagent.core.types.node import AgentNode, Node, Rewind
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.log import Log
from exagent.values.messages import ToolCall


def begin_one(builder: StateBuilder, node: Node, kind: type[ModelJob | VerifyJob]) -> None:
    """Begin a batch that is one model request, or one verification."""
    id = _begin(builder, node, size=1)[0]
    builder.add_job(kind.Thawed(id, node.id))


def begin_calls(builder: StateBuilder, node: Node, calls: Sequence[ToolCall]) -> None:
    """Each call reserves the bytes with which it can be closed, should it never run."""
    for id, call in enumerate(calls, _begin(builder, node, size=len(calls)).start):
        builder.add_job(ToolJob.Thawed(id, node.id, SMALL_EVENT, call=call))
        builder.state.reserved_bytes += SMALL_EVENT


def remember(state: State, node: Node) -> None:
    """Note where the node stands, since its batch is about to be given up."""
    agent = node if isinstance(node, AgentNode) else None
    node.rewind = Rewind(
        decision=state.decisions,
        batch=node.jobs,
        history=agent.history if agent else Log(),
        history_tokens=agent.history_tokens if agent else 0,
        last_write=node.last_write,
        is_warned=bool(agent and agent.is_warned),
        sequel=agent.sequel if agent else None,
    )


def end(builder: StateBuilder, node: Node) -> None:
    _begin(builder, node, size=0)


def _begin(builder: StateBuilder, node: Node, size: int) -> range:
    """Drop the old batch, and return the ids for the jobs of the new one."""
    state = builder.state
    for id in node.jobs:
        old = state.jobs[id]
        if not old.done and (old.intent or old.doubts or old.request or isinstance(old, ToolJob)):
            raise IllegalEvent(f"job {old.id} of run {state.id!r} is still open")
        if not (old.intent or old.doubts):  # Otherwise there may yet be news of it.
            builder.remove_job(old)
    node.jobs, node.unfinished = range(state.job_count, state.job_count + size), size
    state.job_count += size
    return node.jobs
