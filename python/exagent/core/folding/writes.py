"""Keeps track of what calls have done outside, for the rules against repeating a write."""

from exagent.core.folding.builder import StateBuilder
from exagent.core.rules.repeats import calls_above, has_unknown_below
from exagent.core.types.events import Decided, Late
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.results import SUCCESSES, inconclusive
from exagent.core.types.verdicts import Landed
from exagent.values.messages import Effect


def after_write(builder: StateBuilder, job: ToolJob, effect: Effect) -> None:
    """An attempt that is no read has succeeded, or may have. Mark the job and all above it."""
    after_news(builder, job)
    if job.checked and job.checked.alone:
        builder.state.alone_at = builder.state.changes
    once = effect == "write" and not (job.checked and job.checked.repeatable)
    state, node = builder.state, builder.node(job.node)
    job.wrote, job.wrote_once, node.has_written = True, job.wrote_once or once, True
    if node.kind == "tool" and once:
        node.last_write = job.as_write
    while node.parent is not None:
        if node.job is not None and node.job in state.jobs:
            above = builder.parent_job(node.job)
            above.wrote, above.wrote_once = True, above.wrote_once or once
        node = builder.node(node.parent)
        node.has_written = True


def after_models_call(builder: StateBuilder, node: Node) -> None:
    """A child of `ctx.run` that carried out a model's call is about to end."""
    call = builder.state.tool_job(node.jobs[0])
    node.note = call.note
    if node.job is not None and node.job in builder.state.jobs:
        loop = builder.tool_job(node.job)
        if call.wrote:
            loop.last_write, loop.warned_in = call.as_write, None
        elif call.was_repeat and loop.warned_in is None:
            loop.warned_in = node.response


def after_news(builder: StateBuilder, job: Job) -> None:
    """The world may have changed. That is no reason to judge this very job again."""
    state = builder.state
    if isinstance(job, ToolJob) and job.judged_at == state.changes:
        job.judged_at += 1
    state.changes += 1


def after_finding_out(builder: StateBuilder, job: Job, event: Late | Decided) -> None:
    """Note what became of a call that had ended as unknown, for a conversation's later turns."""
    state = builder.state
    if not (isinstance(job, ToolJob) and job.result and job.result.status == "unknown"):
        return
    if job.unknown or (type(event) is Late and inconclusive(event.result)):
        return
    news = event.result if isinstance(event, Late) else event.verdict
    landed = isinstance(news, (Landed, *SUCCESSES))
    if isinstance(state.nodes[job.node], AgentNode):
        node = builder.agent(job.node)
        node.found_out = node.found_out.insert(job.call.id, landed)
    for id, call in calls_above(state, job):
        node = builder.agent(id)
        if landed or not (call.id in node.found_out_below or has_unknown_below(state, id, call)):
            node.found_out_below = node.found_out_below.insert(call.id, landed)
