"""Folds the events that open, pause and end nodes, and passes their ends on to their parents."""

import math
from typing import Any

from exagent.core.folding import agent as agents
from exagent.core.folding import batches, waits, writes
from exagent.core.folding import job as jobs
from exagent.core.folding.builder import StateBuilder
from exagent.core.folding.job_events import after_change
from exagent.core.folding.retry import after_remapping
from exagent.core.rules.byte_budget import NODE_RESERVE
from exagent.core.rules.sources import types_from, value_from
from exagent.core.types.events import (
    AgentEvent,
    Computed,
    Draining,
    Failed,
    NodeEvent,
    Opened,
    Paused,
    PutBack,
    Source,
    Succeeded,
)
from exagent.core.types.job import Ended, ToolJob, VerifyJob
from exagent.core.types.node import ROOT, AgentNode, Node, WaitNode
from exagent.core.types.phases import MOVES
from exagent.core.types.results import Refused, Returned
from exagent.core.types.state import State
from exagent.values.errors import IllegalEvent
from exagent.values.messages import ToolCall
from exagent.values.normalise import Json
from exagent.values.type_notes import Types, of_parts

_CLASSES: dict[str, type[Node]] = {"agent": AgentNode, "wait": WaitNode}


def open_node(builder: StateBuilder, event: Opened) -> None:
    state, input, types, scope = builder.state, event.input, event.types, event.scope
    parent = None if event.parent is None else state.nodes.get(event.parent)
    in_place = parent.status == "open" and not state.halt if parent else event.node == ROOT
    if event.job is not None:
        in_place = in_place and Opened in MOVES[state.parent_job(event.job).phase]
    if event.node != len(state.nodes) or not in_place:
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is out of place")
    if parent:
        if event.source:
            input = value_from(state, parent, event.source, event.job)
            types = types_from(state, parent, event.source, event.job)
        scope, parent = scope or parent.scope, builder.node(parent.id)
        parent.children, parent.computed = parent.children.plus(event.node), None
        parent.open_children += 1
    response = call = None
    works_for_guard = bool(parent and parent.works_for_guard)
    if event.job is not None:
        job = builder.parent_job(event.job)
        job.children = job.children.insert(event.key, event.node)
        job.open_children, job.caught_up = job.open_children.insert(event.node), True
        job.requests += event.kind == "agent"
        response = job.requests if event.by_model else None
        works_for_guard |= isinstance(job, VerifyJob) and job.guard is not None
        call = job.call if isinstance(job, ToolJob) and isinstance(parent, AgentNode) else None
    declared = event.limits
    if parent is None:
        declared, state.asked = event.given or [{**declared, "bytes": state.byte_limit}] * 2
    node = _CLASSES.get(event.kind, Node).Thawed(
        id=event.node,
        parent=event.parent,
        kind=event.kind,
        name=event.name,
        definition=(event.kind, scope + event.name),
        input=input,
        input_types=types,
        opened_ms=state.now,
        call=call,
        works_for_guard=works_for_guard,
        response=response,
        key=event.key,
        job=event.job,
        source=event.source,
        scope=scope,
        limits=event.limits,
        declared=declared,
        max_steps=event.max_steps,
        rules=event.rules,
        output_contract=event.output,
        width=event.width,
    )
    builder.add_node(node)
    state.reserved_bytes += NODE_RESERVE
    if isinstance(node, AgentNode):
        if (node.max_steps or math.inf) < (state.max_steps.get(node.definition[1], 1) or math.inf):
            lower_max_steps(state, node)
        agents.begin(builder, node)
    elif isinstance(node, WaitNode):
        node.begin(state.now)
        node.in_place, state.open_waits = bool(event.in_place), state.open_waits + 1
    elif node.kind in ("tool", "gate", "workflow"):
        _begin_call(builder, node, event.parameter)


def lower_max_steps(state: State, node: Node) -> None:
    """A deploy has given this agent fewer steps, which an earlier `extend` must not lift."""
    state.max_steps = state.max_steps | {node.origin[1]: node.max_steps}
    state.unlifted |= {node.origin[1]}


def _begin_call(builder: StateBuilder, node: Node, parameter: str | None) -> None:
    args, types = node.input, node.input_types
    if parameter is not None:
        args = {parameter: args} if parameter else {}
        types = of_parts([(parameter, types)]) if parameter else None
    batches.begin_calls(builder, node, [ToolCall(node.name, args)])
    is_from_code = node.kind != "gate" and node.response is None
    if is_from_code and (builder.state.root.input_types is not None or node.kind == "workflow"):
        builder.tool_job(node.jobs[0]).types = types or {}


def reduce_node(builder: StateBuilder, event: NodeEvent | AgentEvent) -> None:
    state = builder.state
    if isinstance(event, PutBack):
        waits.put_back(builder, event.node)
        return
    node = builder.node(event.node) if event.node in state.nodes else None
    if node is None or node.status != "open":
        raise IllegalEvent(f"node {event.node} of run {state.id!r} is not open")
    match event:
        case Succeeded():
            if isinstance(node, WaitNode):
                waits.succeed(state, node)
            else:
                node.output, node.output_types = _output(state, node, event.source)
            node.status = "succeeded"
            _close(builder, node)
        case Failed():
            node.status, node.reason, node.detail = "failed", event.reason, event.detail
            node.unexpected = bool(event.unexpected)
            if not _has_just_given_up_calls(state, node):
                batches.remember(state, node)
            _close(builder, node)
        case Computed():
            node.computed = event
            if node.remaps:
                after_remapping(builder, node)
        case Paused() if not node.paused:
            builder.set_paused(node, True)
        case Draining() if node.open_children:
            node.draining = True
        case _ if isinstance(node, AgentNode) and isinstance(event, AgentEvent):
            agents.reduce_agent(builder, node, event)
        case _:
            raise IllegalEvent(f"node {node.id} of run {state.id!r} cannot accept {event}")


def _has_just_given_up_calls(state: State, node: Node) -> bool:
    """An agent that fails for too many wrong calls has taken their results in, and keeps them."""
    is_recent = node.rewind is not None and node.rewind.decision == state.decisions
    return is_recent and node.reason != "validation_error"


def _output(state: State, node: Node, source: Source | None) -> tuple[Json, Types]:
    if source:
        return value_from(state, node, source), types_from(state, node, source)
    if isinstance(node, AgentNode):
        return agents.accept_answer(state, node), node.computed and node.computed.types
    if node.jobs and isinstance(last := state.jobs[node.jobs[0]].last, Returned):
        return last.value, last.types
    raise IllegalEvent(f"node {node.id} of run {state.id!r} has no output")


def _close(builder: StateBuilder, node: Node) -> None:
    node.closed_ms = builder.state.now
    """Wind up a node that has just been given its final status."""
    state = builder.state
    if node.open_children:
        raise IllegalEvent(f"node {node.id} of run {state.id!r} has open children")
    state.reserved_bytes -= NODE_RESERVE
    if isinstance(node, AgentNode):
        agents.end_history(state, node)
    elif isinstance(node, WaitNode):
        state.open_waits -= 1
    elif node.response is not None:
        writes.after_models_call(builder, node)
    batches.end(builder, node)
    if node.paused:
        builder.set_paused(node, False)
    if node.parent is None:
        return
    parent = builder.node(node.parent)
    parent.open_children -= 1
    parent.draining = parent.draining and parent.open_children > 0
    if node.status == "failed":  # Ids rise in the order of definition.
        parent.failed_child = min(node.id, parent.failed_child or node.id)
    if node.job is not None and node.job in state.jobs:
        job = builder.parent_job(node.job)
        job.open_children = job.open_children.remove(node.id)
        job.ended = job.ended.plus(Ended(node.id, state.now))
        if node.key is None and not job.done:  # A delegate's end is the result of the call.
            if node.status == "succeeded":
                jobs.succeed(job, Returned(node.output, types=node.output_types))
            else:
                why: Any = "reported" if node.reason == "exhausted" else "failed"
                job.last = Refused(why, node.detail, unexpected=node.unexpected or None)
            after_change(builder, job, job.reserved_bytes, was_done=False)
