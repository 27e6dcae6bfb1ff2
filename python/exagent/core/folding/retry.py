"""Folds `Retried`: reopens the nodes whose failures ended the run, and those that they cancelled.

It goes down from the root, and follows only failures that were passed upwards. One that was caught,
collected or told to a model stands. A job keeps its id, and so its idempotency key, its approvals
and its doubts.
"""

from exagent.core.folding import job as jobs
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.job_events import after_change
from exagent.core.rules.byte_budget import NODE_RESERVE, SMALL_EVENT, for_request
from exagent.core.types.job import Doubt, Job, ModelJob, ParentJob, ToolJob
from exagent.core.types.node import ROOT, AgentNode, Node, Rewind, WaitNode
from exagent.core.types.policy import COLLECTS
from exagent.core.types.results import Asked, Crashed, Omitted, Refused, Responded, Unavailable
from exagent.core.types.state import State
from exagent.values.log import Log
from exagent.values.runs import Question

LOST_RESULT = "The call succeeded, but its result was not stored. What is to stand for that?"


def undo_failure(builder: StateBuilder) -> None:
    state = builder.state
    state.status, state.reason, state.detail = "ready", None, ""
    state.retries, state.crashes, state.crashes_in_looking = state.retries + 1, 0, 0
    _reopen(builder, ROOT)


def _reopen(builder: StateBuilder, id: int) -> None:
    state, node = builder.state, builder.node(id)
    rewind, node.rewind, reason = node.rewind, None, node.reason
    node.status, node.reason, node.detail, node.unexpected = "open", None, "", False
    node.evidence, node.draining, node.failed_child = None, False, None
    state.reserved_bytes += NODE_RESERVE
    if node.parent is not None:
        builder.node(node.parent).open_children += 1
    if isinstance(node, WaitNode):
        state.open_waits += 1
        if reason == "timeout":
            node.begin(state.now)
    elif rewind and rewind.batch:
        _restore_batch(builder, node, rewind)
    else:
        _restore_flow(builder, node, has_failed_by_itself=reason == "flow_error")


def after_remapping(builder: StateBuilder, flow: Node) -> None:
    """The last step goes on if its input is as before. Otherwise it has just been cancelled."""
    flow.remaps = False
    if flow.open_children:
        flow.computed = None
    else:
        flow.children, flow.failed_child = Log(flow.children[:-1]), None


def _restore_flow(builder: StateBuilder, flow: Node, has_failed_by_itself: bool) -> None:
    """What gave a step its input may have been at fault, so that is asked again if it is safe."""
    state, flow.computed = builder.state, None
    steps = _steps_to_reopen(state, flow)
    flow.remaps = any(each.source == "computed" and not each.has_written for each in steps)
    if flow.kind == "router" and has_failed_by_itself and not (steps or flow.has_written):
        flow.children = Log()  # Its selector has named no branch.
    for step in steps:
        _reopen(builder, step.id)


def _steps_to_reopen(state: State, flow: Node) -> list[Node]:
    """A flow that collects failures can still fail for its merge, or be cancelled."""
    failed = [state.nodes[id] for id in flow.children if state.nodes[id].status == "failed"]
    if COLLECTS not in state.shapes[flow.definition[1]]:
        return failed
    return [each for each in failed if each.reason == "cancelled" or each.source == "outcomes"]


def _restore_batch(builder: StateBuilder, node: Node, rewind: Rewind) -> None:
    if isinstance(node, AgentNode):
        node.history, node.history_tokens = rewind.history, rewind.history_tokens
        node.last_write, node.is_warned = rewind.last_write, rewind.is_warned
        node.strikes, node.objections, node.overflows, node.repeats = {}, 0, 0, 0
        node.is_prepared, node.sequel = False, rewind.sequel
    for job in rewind.jobs.values():
        builder.add_job(job.thaw())
    batch = [builder.job(id) for id in rewind.batch]
    undone = [job for job in batch if _is_undone(node, job, rewind)]
    for job in batch:
        job.veto = None
    for job in undone:
        _undo(builder, node, job)
    node.jobs = rewind.batch
    node.unfinished = sum(job.phase != "done" for job in batch)
    for job in undone:
        if (found := job.found) is not None:
            job.found = None
            jobs.succeed(job, found)
        may_ask = job.doubts or job.last
        reserve = SMALL_EVENT + (2 * for_request(builder.state.slot) if may_ask else 0)
        after_change(builder, job, max(reserve, job.reserved_bytes), was_done=False)


def _is_undone(node: Node, job: Job, rewind: Rewind) -> bool:
    if not isinstance(job, ToolJob):
        return not job.done or job.closed_in > 0
    if isinstance(node, AgentNode):
        return job.was_given_up and job.closed_in == rewind.decision
    return not (job.result and job.result.status == "succeeded") or type(job.last) is Omitted


def _undo(builder: StateBuilder, node: Node, job: Job) -> None:
    """Make the job unfinished, with all its retries."""
    last = job.last
    job.done, job.awaits_hooks, job.closed_in, job.failures = False, False, 0, 0
    has_failed = isinstance(last, Refused | Crashed | Unavailable | Omitted | Responded)
    if has_failed and not (type(last) is Crashed and job.unknown):  # That error explains a doubt.
        job.last = None
    if isinstance(job, ModelJob):
        _undo_request(builder.state, job, was_cut_off=type(last) is Responded)
    elif isinstance(job, ToolJob):
        _undo_call(builder, node, job)
        if type(last) is Omitted and job.wrote and not job.children:
            job.last = Asked(Question(LOST_RESULT))
    elif isinstance(job, ParentJob):
        _reopen_children(builder, job)


def _undo_request(state: State, job: ModelJob, *, was_cut_off: bool) -> None:
    """A model's own tools may have acted before it was cut off, so a person must say."""
    intent, job.last_intent, job.overflows = job.last_intent, None, 0
    if was_cut_off and intent and intent.effect == "write":
        doubt = Doubt(
            attempt=intent.attempt,
            effect="write",
            owner=job.started_by,
            charged=0,
            ended_at=state.now,
        )
        job.doubts += (doubt,)


def _undo_call(builder: StateBuilder, node: Node, job: ToolJob) -> None:
    job.result, job.times_not_landed = None, 0
    # Today's hooks and validators may make other arguments of it.
    if (job.checked and job.checked.problem) or not (job.wrote or job.children or job.last):
        job.checked = None
    if job.unknown:  # Today's code may have a reconciler for it.
        job.consulted = (0, False)
    if isinstance(node, AgentNode):
        node.found_out = node.found_out.discard(job.call.id)
        node.found_out_below = node.found_out_below.discard(job.call.id)
    _reopen_children(builder, job)


def _reopen_children(builder: StateBuilder, job: ParentJob) -> None:
    state = builder.state
    untold = () if job.told is None else (each.node for each in job.ended[job.told :])
    causes, job.causes, job.told = {*job.causes, *untold}, (), None
    for child in (state.nodes[id] for id in sorted(job.children.values())):
        has_ended_it = child.key is None or child.id in causes
        if child.status == "failed" and (has_ended_it or child.reason == "cancelled"):
            job.open_children = job.open_children.insert(child.id)
            _reopen(builder, child.id)
    job.ended = Log(each for each in job.ended if each.node not in job.open_children)
