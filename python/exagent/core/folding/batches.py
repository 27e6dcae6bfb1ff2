"""Replaces the batch of jobs that a node has with its next one."""

from collections.abc import Sequence

from exagent.core.folding.builder import StateBuilder
from exagent.core.rules.byte_budget import SMALL_EVENT
from exagent.core.types.copy_on_write import thawed
from exagent.core.types.job import Job, ModelJob, ToolJob, VerifyJob
from exagent.core.types.node import Node
from exagent.values.errors import IllegalEvent
from exagent.values.messages import ToolCall

_NewToolJob = thawed(ToolJob)


def begin_one(builder: StateBuilder, node: Node, kind: type[ModelJob | VerifyJob]) -> None:
    """Begin a batch that is one model request, or one verification."""
    _replace(builder, node, [thawed(kind)(id=builder.state.job_count, node=node.id)])


def begin_calls(builder: StateBuilder, node: Node, calls: Sequence[ToolCall]) -> None:
    """Each call reserves the bytes with which it can be closed, should it never run."""
    jobs: list[Job] = [
        _NewToolJob(id=id, node=node.id, call=call, reserved_bytes=SMALL_EVENT)
        for id, call in enumerate(calls, builder.state.job_count)
    ]
    builder.state.reserved_bytes += SMALL_EVENT * len(jobs)
    _replace(builder, node, jobs)


def end(builder: StateBuilder, node: Node) -> None:
    _replace(builder, node, [])


def _replace(builder: StateBuilder, node: Node, jobs: list[Job]) -> None:
    state = builder.state
    for id in node.jobs:
        old = state.jobs[id]
        if not old.done and (old.intent or old.doubts or old.request or isinstance(old, ToolJob)):
            raise IllegalEvent(f"job {old.id} of run {state.id!r} is still open")
        if not (old.intent or old.doubts):  # Otherwise there may yet be news of it.
            builder.remove_job(old)
    for job in jobs:
        builder.add_job(job)
    node.jobs, node.unfinished = range(state.job_count, state.job_count + len(jobs)), len(jobs)
    state.job_count += len(jobs)
