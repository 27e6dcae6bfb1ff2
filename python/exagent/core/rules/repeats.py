"""Whether a call would repeat a write, or could overtake one that still runs."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from exagent._native import canonical
from exagent.core.rules.call_results import as_said, open_results
from exagent.core.rules.left_out import calls_that_wrote
from exagent.core.rules.model_calls import call_of, calls_before, loop_of
from exagent.core.types.job import Job, ToolJob, Write
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.policy import NodePolicy, Policy, ToolPolicy, with_its_tools
from exagent.core.types.state import State
from exagent.values.messages import ToolCall, ToolResult

MAY_HAVE_LANDED = "An identical call may have taken effect"
MASKED = b'"**********"'


class Repeat(NamedTuple):
    """A finding that a model's call is identical to an earlier write."""

    standing: Literal[
        "unfinished",  # That is the write before it in its batch, and has yet to end.
        "done",  # That is the model's previous write, and has succeeded.
        "insisted",  # So it is, and the model has already been told so.
        "unknown",
        "partly",  # That is the model's previous write, which failed after a child of it wrote.
    ]
    earlier: Write


def find_repeat(state: State, node: Node, job: ToolJob, policies: Policy) -> Repeat | None:
    """A call that has begun is never a repeat. Nor is one whose tool says that it may be one."""
    policy = policies[with_its_tools(policies, node.definition, node.id)]
    tool = policy.tools[job.call.name]
    if job.attempts or tool.repeatable:
        return None
    of_earlier_runs = policies[state.root.definition].unknown_writes
    if isinstance(node, AgentNode):
        repeat = _of_an_agent(state, node, job, policy)
    elif loop := loop_of(state, node):
        repeat = _of_a_loop(state, node, job, loop, tool)
    else:  # A step repeats itself if a session tries its flow again.
        return None if state.root.kind == "agent" else _among(of_earlier_runs, job, tool)
    if repeat is None and (state.doubted or of_earlier_runs):
        return _among([*of_earlier_runs, *unknown_writes(state)], job, tool)
    return repeat


def _of_an_agent(state: State, node: AgentNode, job: ToolJob, policy: NodePolicy) -> Repeat | None:
    tool = policy.tools[job.call.name]
    # Whether a call's children write is known only once its twin has ended.
    for id in reversed(range(node.jobs.start, job.id)) if tool.starts_writes else ():
        if not (twin := state.tool_job(id)).done and is_identical(twin, job):
            return Repeat("unfinished", twin.as_write)
    is_named_alike = node.last_write and node.last_write.call.name == job.call.name
    may_write = tool.effect == "write" or tool.starts_writes or is_named_alike
    earlier = _previous_write(state, node, job, policy) if may_write else None
    return earlier and _of(earlier, job, is_warned=node.is_warned and earlier.job not in node.jobs)


def _of_a_loop(
    state: State, node: Node, job: ToolJob, loop: ToolJob, tool: ToolPolicy
) -> Repeat | None:
    """As for an agent, where each call of the model is a child of the call that runs its loop."""
    unfinished = [call_of(state, each) for each in calls_before(state, node)]
    for twin in unfinished if tool.effect == "write" or tool.starts_writes else ():
        if is_identical(twin, job):
            return Repeat("unfinished", twin.as_write)
    if not all(each.is_shared for each in unfinished):  # One of those may yet be the last write.
        return None
    is_warned = loop.warned_in is not None and loop.warned_in != node.response
    return loop.last_write and _of(loop.last_write, job, is_warned=is_warned)


def _of(earlier: Write, job: ToolJob, *, is_warned: bool) -> Repeat | None:
    """Whether the call repeats the model's previous write."""
    if not is_identical(earlier, job):
        return None
    if earlier.result is None:
        return Repeat("unfinished", earlier)
    if earlier.once and earlier.result.status == "succeeded":
        return Repeat("insisted" if is_warned else "done", earlier)
    return Repeat("partly", earlier) if earlier.once and earlier.has_children else None


def _among(writes: Iterable[Write], job: ToolJob, tool: ToolPolicy) -> Repeat | None:
    for earlier in writes:
        may_write = tool.effect == "write" or (tool.starts_writes and earlier.once)
        if may_write and is_identical(earlier, job):
            return Repeat("unknown", earlier)
    return None


def unknown_writes(state: State) -> list[Write]:
    """The calls that are unknown. For one that code made, also the model's call that led to it."""
    found = []
    for job in (state.jobs[id] for id in sorted(state.doubted)):
        if isinstance(job, ToolJob) and job.unknown:
            found.append(job.as_write)
            if not isinstance(state.nodes[job.node], AgentNode):
                for _, call in calls_above(state, job)[:1]:
                    found.append(Write(0, call, call.args, None, once=True, request=job.request))
    return found


def calls_above(state: State, job: Job) -> list[tuple[int, ToolCall]]:
    """The calls of models that this job works for, nearest first, each after its agent's id."""
    lineage = state.lineage(state.nodes[job.node])
    return [(parent.id, node.call) for node, parent in pairwise(lineage) if node.call]


def has_unknown_below(state: State, agent: int, call: ToolCall) -> bool:
    unknown = (job for id in state.doubted if (job := state.jobs[id]).unknown)
    return any((agent, call) in calls_above(state, job) for job in unknown)


def all_writes(run: State) -> list[Write]:
    """Every call of a run's models and steps that wrote, or may have."""
    found = []
    for node in (run.nodes[id] for id in range(len(run.nodes))):
        if isinstance(node, AgentNode):
            for call, result in _own_writes(run, node):
                found.append(Write(job=0, call=call, args=call.args, result=result, once=True))
        elif node.last_write and run.root.kind != "agent":
            found.append(node.last_write)
    return found


def writes_made(run: State) -> list[ToolCall]:
    """Every call that wrote or may have, by a model or by code, in the order of their nodes."""
    found: list[ToolCall] = []
    for node in (run.nodes[id] for id in range(len(run.nodes)) if run.nodes[id].has_written):
        if isinstance(node, AgentNode):
            found += (call for call, _ in _own_writes(run, node))
        elif node.kind == "tool":
            found.append(
                node.last_write.call if node.last_write else ToolCall(node.name, node.input)
            )
    return found


def _own_writes(run: State, node: AgentNode) -> Iterator[tuple[ToolCall, ToolResult]]:
    return calls_that_wrote(as_said(node, [*node.history, *open_results(run, node)]))


def doubted_before(state: State, node: Node, job: Job) -> Iterator[Job]:
    """The other jobs that this one follows, and of which an attempt may still be running.

    The branches of a fan are in no order, so they do not follow each other.
    """
    own = {each.id for each in state.lineage(node)}
    for id in sorted(state.doubted.discard(job.id)):
        lineage = state.lineage(state.nodes[state.jobs[id].node])
        if not next(each for each in lineage if each.id in own).width:
            yield state.jobs[id]


def _previous_write(
    state: State, node: AgentNode, job: ToolJob, policy: NodePolicy
) -> Write | None:
    for id in reversed(range(node.jobs.start, job.id)):
        earlier = state.tool_job(id)
        tool = policy.tools.get(earlier.call.name)
        if earlier.wrote or (not earlier.done and tool and tool.effect != "read"):
            return earlier.as_write
    return node.last_write


def is_identical(one: Write | ToolJob, other: ToolJob) -> bool:
    """Validation may add a default that differs each time, so the model's own words count too."""
    if one.call.name != other.call.name:
        return False
    if one.call.args == other.call.args and canonical(one.call.args) == canonical(other.call.args):
        return True
    # Secrets all look the same once they are validated.
    return (
        one.args == other.args
        and MASKED not in (text := canonical(one.args))
        and text == canonical(other.args)
    )
