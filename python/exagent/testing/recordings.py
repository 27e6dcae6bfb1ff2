"""Reads from a journal what its run was given from outside, and what its code made of that.

Everything is filed under a place that does not depend on timing, so that two runs can be compared.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from attrs import evolve

from exagent.core import (
    ROOT,
    AgentNode,
    Amount,
    Event,
    Job,
    Node,
    State,
    ToolJob,
    VerifyJob,
    events,
    reduce,
)
from exagent.core.rules.long_results import whole
from exagent.core.rules.repeats import MAY_HAVE_LANDED
from exagent.core.types import results
from exagent.core.types.job import ModelJob, ParentJob, Write
from exagent.core.types.state import EMPTY
from exagent.core.types.verdicts import Answer, Approve, Landed, Verdict
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.normalise import Json
from exagent.values.patches import difference

Place: TypeAlias = tuple[object, ...]

SAY_NOTHING = (results.NotStarted, results.Suspended, results.Diverged, results.Unavailable)


class Fact(NamedTuple):
    """One thing that the code of a run has done."""

    number: int
    """That of its event."""
    node: Place
    path: str
    what: str
    value: Json


class Given(NamedTuple):
    """What a job came to in the end, and the number of the event that says so."""

    number: int
    result: results.Result
    cost: Amount


class Recording:
    """One journal. What lies below a tool's call is left out, since that has its result stored."""

    def __init__(self, journal: Iterable[Event]) -> None:
        self.facts: dict[Place, Fact] = {}
        self.given: dict[Place, Given] = {}
        self.begun: dict[Place, int] = {}
        """The number of the event with which each job was last attempted."""
        self.verdicts: dict[Place, list[tuple[str, Verdict, Json]]] = {}
        self.parents: dict[Place, ParentJob] = {}
        self.waits: dict[Place, Node] = {}
        self.changes_below: dict[Place, list[Json]] = {}
        """What the children of each call have changed in `ctx.state`."""
        self.unknown_writes: list[Write] = []
        """The calls that earlier runs had left unknown, as far as this one has repeated them."""
        self.places = Places()
        self.state, self.events = EMPTY, [*journal]
        for number, event in enumerate(self.events):
            self._number = number
            before, self.state = self.state, reduce(self.state, event)
            self.places.follow(before, event)
            if not before.halt:
                self._read(before, event)
        if self.state.status == "succeeded":
            self._note(self.state.root, ("state",), "leaves the state", self.state.user_state)

    def end_of(self, node: Place) -> Fact | None:
        return self.facts.get((*node, "end"))

    def was_cut_short(self, node: Place) -> bool:
        """Whether a failure elsewhere has cancelled the node. How far it got was up to timing."""
        end = self.end_of(node)
        return end is not None and (end.what, end.value) == ("fails with", "cancelled")

    def _read(self, before: State, event: Event) -> None:
        state, id = self.state, getattr(event, "node", ROOT)
        if isinstance(event, events.JobEvent):
            id = before.jobs[event.job].node
            self._read_job(before, before.jobs[event.job], event)
        if id not in state.nodes:
            return
        node = state.nodes[id]
        if state.patches > before.patches and self.places.is_below_a_tool(node):
            top = [*filter(self.places.is_below_a_tool, state.lineage(node))][-1]
            place = self.places.of_job(before, before.jobs[top.job or 0])
            patch = difference(before.user_state, state.user_state)
            self.changes_below.setdefault(place, []).extend(patch)
        match event:
            case events.Opened() if node.kind == "wait":
                self._note(node, ("start",), "waits for", node.input["signal"] or "a time")
            case events.Opened():
                self._note(node, ("start",), "starts on", node.input)
            case events.HandedOff():
                self._note(node, ("to", len(before.agent(id).history)), "hands off to", event.to)
            case events.Succeeded():
                self._note(node, ("end",), "ends with", node.output)
                self.waits[self.places.of_node(state, node)] = node
            case events.Failed():
                self._note(node, ("end",), "fails with", node.reason)
            case events.Halted(reason="safety_violation"):
                self._note(node, ("end",), "fails with", event.reason)
            case _:
                pass
        for each in state.lineage(node)[
            :2
        ]:  # A delegate's end is a result in its parent's history.
            if isinstance(each, AgentNode) and each.id in before.nodes:
                self._read_messages(each, len(before.agent(each.id).history))
            if each.kind == "workflow" and each.jobs:
                job = state.parent_job(each.jobs[0])
                self.parents[self.places.of_job(state, job)] = job

    def _read_job(self, before: State, job: Job, event: events.JobEvent) -> None:
        place, node = self.places.of_job(before, job), before.nodes[job.node]
        if isinstance(event, events.ModelIntent):
            place = self.places.of_job(self.state, self.state.jobs[job.id])
        match event:
            case events.ReconcileIntent():
                pass
            case events.Intent():
                self.begun[place] = self._number
                self._note(node, ("attempt", place[-1]), *_attempt(self.state.jobs[job.id]))
            case events.Served(needs=dict()):
                self._note(node, ("attempt", place[-1]), *_attempt(job))
            case events.Raised(kind="approval") if isinstance(job, ToolJob):
                count = event.terms.approvers if event.terms else 1
                what = "asks for an approval of" if count == 1 else f"asks for {count} approvals of"
                self._note(node, ("asks", place[-1]), what, job.call.name)
                if MAY_HAVE_LANDED in event.detail and not before.doubted:
                    self.unknown_writes.append(job.as_write)
            case events.Outcome() | events.Late() if self._counts(job, event):
                result, below = event.result, self.changes_below.get(place)
                if below and isinstance(result, results.Returned | results.Omitted):
                    result = evolve(result, changes=[*below, *(result.changes or ())])
                self.given[place] = Given(self._number, result, event.cost)
            case events.Voted():
                self.verdicts.setdefault(place, []).append((event.by, Approve(), None))
            case events.Decided(verdict=Answer(value) | Landed(value)) if isinstance(job, ToolJob):
                result = results.Returned(value, types=event.types)
                self.given[place] = Given(self._number, result, Amount())
            case events.Decided():
                self.verdicts.setdefault(place, []).append((event.by, event.verdict, event.types))
            case _:
                pass

    def _counts(self, job: Job, event: events.Outcome | events.Late) -> bool:
        if isinstance(event.result, results.SUCCESSES):
            return not job.done
        is_look = isinstance(job.intent, events.ReconcileIntent) and type(event) is events.Outcome
        return not (job.done or is_look or isinstance(event.result, (*SAY_NOTHING, results.Lost)))

    def _read_messages(self, node: AgentNode, first: int) -> None:
        for position in range(first, len(node.history)):
            self._note(node, ("message", position), *_said(whole(node.history[position])))

    def _note(self, node: Node, place: Place, what: str, value: Json) -> None:
        """What a retry or a later attempt makes of a place stands instead of what came before."""
        if not self.places.is_below_a_tool(node):
            own = self.places.of_node(self.state, node)
            self.facts.pop(place := (*own, *place), None)
            self.facts[place] = Fact(self._number, own, self.state.path(node), what, value)


class Places:
    """Names the nodes and the jobs of one run by what led to them."""

    def __init__(self) -> None:
        self._nodes: dict[int, Place] = {}
        self._below_tools: set[int] = set()

    def follow(self, before: State, event: Event) -> None:
        if isinstance(event, events.Opened) and event.parent is not None:
            is_asked_for = event.job is not None and event.key is not None
            is_a_step = before.nodes[event.parent].kind == "workflow"
            if event.parent in self._below_tools or (is_asked_for and not is_a_step):
                self._below_tools.add(event.node)

    def is_below_a_tool(self, node: Node) -> bool:
        return node.id in self._below_tools

    def of_node(self, state: State, node: Node) -> Place:
        if node.id not in self._nodes:
            above = () if node.parent is None else self.of_node(state, state.nodes[node.parent])
            own = (node.name, node.key, node.call and node.call.id) if above else "root"
            self._nodes[node.id] = (*above, own)
        return self._nodes[node.id]

    def of_job(self, state: State, job: Job) -> Place:
        node = state.nodes[job.node]
        own: Any = job.call.id if isinstance(job, ToolJob) else None
        if isinstance(node, AgentNode) and not isinstance(job, ToolJob):
            own = (_attempt(job)[1], len(node.history))
        return (*self.of_node(state, node), own)


def _attempt(job: Job) -> tuple[str, Json]:
    if isinstance(job, ToolJob):
        return f"calls {job.call.name} with", job.args
    if isinstance(job, VerifyJob):
        return (
            "asks",
            f"the {job.guard.subject} guard of {job.guard.agent}" if job.guard else "verify",
        )
    return "asks", "for a summary" if isinstance(job, ModelJob) and job.summarises else "the model"


def _said(message: Message) -> tuple[str, Json]:
    if isinstance(message, ToolResult):
        return f"tells the model of {message.name}", [message.status, message.content]
    if isinstance(message, ModelResponse):
        return "takes the reply", [message.content, *([it.name, it.args] for it in message.calls)]
    return "tells the model", message.content
