"""Turns what a run commits, and what its models are saying meanwhile, into a stream's events."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from attrs import evolve

from exagent.core import ROOT, AgentNode, Event, Job, Node, Responded, State, ToolJob, reduce
from exagent.core.rules.call_results import HELD_BACK, works_for_hooked_call
from exagent.core.rules.left_out import with_other_content
from exagent.core.rules.long_results import whole
from exagent.core.terminal import node_status
from exagent.core.types.events import (
    Failed,
    HandedOff,
    Heard,
    Intent,
    JobEvent,
    ModelIntent,
    Objected,
    Opened,
    Outcome,
    Raised,
    Succeeded,
)
from exagent.core.types.results import error_of
from exagent.runtime.execute.deltas import Deltas
from exagent.values.feed import Feed
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.stream import (
    AgentChanged,
    AnswerRejected,
    Delta,
    Emitted,
    ModelReplied,
    NodeFinished,
    NodeStarted,
    PartialOutput,
    Progress,
    RequestRaised,
    StreamEvent,
    TextDelta,
    ToolFinished,
    ToolStarted,
    Voided,
)

BACKLOG = 16_384
"""For a reader that is this many events behind, neighbouring deltas are joined."""
KEPT_EMITTED = 1000
"""Such a reader also gets only the latest of the values that tools have emitted."""


class StreamEmitter:
    """Feeds the stream of one run."""

    def __init__(self) -> None:
        self.feed: Feed[StreamEvent[Any]] = Feed(BACKLOG, _joined)
        self._deltas: dict[int, Deltas] = {}
        self.pieces: Feed[Json] | None = None
        """For a reader of a conversation: what its turns' owners have relayed since it came."""
        self.is_from_start = False
        """Whether the reader was there before the run began, and so is to hear all of it."""

    def begin_at(self, state: State) -> None:
        """Be ready for the deltas of the requests that are in flight in this state."""
        for job in state.jobs.values():
            if type(job.intent) is ModelIntent and not job.intent.summarises:
                self._deltas[job.id] = Deltas(state.path(state.nodes[job.node]), self.feed.put)

    def deltas(self, job: int) -> Deltas | None:
        return self._deltas.get(job)

    def committed(self, before: State, events: Sequence[Event], after: State) -> None:
        if not self.feed.has_ended:
            self.tell(before, events)

    def tell(self, state: State, events: Sequence[Event]) -> State:
        """Tell of a commit, and return the state after it.

        Its events are folded again one by one, since a job may begin and end within them.
        """
        for event in events:
            before, state = state, reduce(state, event)
            if type(event) is Raised or not _is_a_guards(before, event, state):
                for progress in self._progress_of(before, event, state):
                    self.feed.put(progress)
        return state

    def void_the_rest(self) -> None:
        for job in list(self._deltas):
            for progress in self._void(job, "The run stopped."):
                self.feed.put(progress)

    def _progress_of(self, before: State, event: Event, after: State) -> Iterator[Progress]:
        if isinstance(event, Succeeded) and before.nodes[event.node].hooked.answers:
            yield from _released(before, before.agent(event.node))
        if isinstance(event, Objected | Heard | Succeeded | Failed):
            yield from _answered_output_call(before.nodes[event.node], after)
        if isinstance(event, JobEvent):
            yield from self._of_job(before, before.jobs[event.job], event, after)
        elif isinstance(event, Objected):
            yield AnswerRejected(after.path(after.nodes[event.node]), event.objection)
        elif isinstance(event, HandedOff) and event.tokens is not None:
            yield AgentChanged(after.path(after.nodes[event.node]), event.to)
        elif isinstance(event, Opened) and event.node != ROOT:
            if event.source == "argument" and event.job is not None:
                yield from _started(after, after.jobs[event.job])
            is_screened = works_for_hooked_call(after, event.node)
            path = after.path(after.nodes[event.node])
            yield NodeStarted(path, event.kind, is_screened=is_screened)
        elif isinstance(event, Succeeded | Failed) and event.node != ROOT:
            node = after.nodes[event.node]
            yield NodeFinished(
                path=after.path(node),
                status=node_status(after, node),
                output=copy_json(node.output),
                error=node.detail or None,
            )
            if node.job is not None and node.job in before.jobs:
                yield from _finished(before, before.jobs[node.job], after)

    def _of_job(self, before: State, job: Job, event: JobEvent, after: State) -> Iterator[Progress]:
        node = after.nodes[job.node]
        if type(event) is ModelIntent and not event.summarises:
            self._deltas[job.id] = Deltas(after.path(node), self.feed.put)
        elif type(event) is Intent:
            yield from _started(after, job)
        elif type(event) is Raised:
            yield RequestRaised(after.path(node), after.pending[event.request].request)
        elif type(event) is Outcome and job.id in self._deltas:
            self._deltas[job.id].is_open, result = False, event.result
            if not (type(result) is Responded and result.response.is_whole):
                yield from self._void(job.id, error_of(result) or "The response was cut off.")
            else:
                self._deltas[job.id].send_partial_output()
        if isinstance(node, AgentNode) and node.responses > before.agent(node.id).responses:
            is_held = node.hooked.answers and after.jobs[node.jobs[0]].kind == "verify"
            if type(response := node.history[-1]) is ModelResponse and not is_held:
                yield from self._replied(job.id, after.path(node), response)
        else:
            yield from _finished(before, job, after)

    def _replied(self, job: int, path: str, response: ModelResponse) -> Iterator[Progress]:
        """Tell of a response, so that the text deltas that are not voided add up to it."""
        streamed = normalise("".join(self._deltas[job].texts)) if job in self._deltas else ""
        if not response.content.startswith(streamed):
            streamed = ""
            yield from self._void(job, "The response was changed.")
        if rest := response.content[len(streamed) :]:
            yield TextDelta(path, rest)
        self._deltas.pop(job, None)
        yield ModelReplied(path, evolve(response, native=None))

    def _void(self, job: int, reason: str) -> Iterator[Voided]:
        deltas = self._deltas.pop(job)
        deltas.is_open = False
        if deltas.has_spoken:
            yield Voided(deltas.path, reason)


def _is_a_guards(before: State, event: Event, after: State) -> bool:
    """A guard's children are given what it has yet to pass, so their work is not streamed."""
    id = (
        before.jobs[event.job].node if isinstance(event, JobEvent) else getattr(event, "node", ROOT)
    )
    return id != ROOT and after.nodes[id].works_for_guard


def _released(state: State, node: AgentNode) -> Iterator[Progress]:
    """Tell of an answer that was held back until its guards had passed it."""
    if type(response := node.history[-1]) is ModelResponse:
        if response.content:
            yield TextDelta(state.path(node), response.content)
        yield ModelReplied(state.path(node), evolve(response, native=None))


def _started(state: State, job: Job) -> Iterator[ToolStarted]:
    if isinstance(job, ToolJob) and state.nodes[job.node].kind != "workflow":
        call = evolve(job.call, args=copy_json(job.args))
        yield ToolStarted(state.path(state.nodes[job.node]), call)


def _finished(before: State, job: Job, after: State) -> Iterator[ToolFinished]:
    """Tell of a call if it has just become done, which is after any hooks have passed it."""
    if not isinstance(job, ToolJob) or job.phase == "done":
        return
    if after.nodes[job.node].kind == "workflow":
        return
    now, node = after.jobs.get(job.id), after.nodes[job.node]
    batch = before.nodes[job.node].jobs
    result: Message | None = None
    if isinstance(now, ToolJob):
        result = now.result if now.phase == "done" else None
    elif isinstance(node, AgentNode) and job.id in batch:  # It was the last of its batch to end.
        result = whole(node.history[job.id - batch.stop])
    if type(result) is ToolResult:
        is_held = node.hooked.answers and job.handling.is_final and result.status == "succeeded"
        yield ToolFinished(
            after.path(node), with_other_content(result, HELD_BACK) if is_held else result
        )


def _answered_output_call(node: Node, after: State) -> Iterator[ToolFinished]:
    """The calls of a typed answer are no jobs. They get their results when it is judged."""
    if isinstance(node, AgentNode) and node.output_call:
        for message in after.agent(node.id).history[len(node.history) :]:
            if type(message) is ToolResult:
                yield ToolFinished(after.path(node), message)


def _joined(events: list[StreamEvent[Any]]) -> list[StreamEvent[Any]]:
    def kind(event: StreamEvent[Any]) -> object:
        return evolve(event, text="") if isinstance(event, Delta) else id(event)

    partials = {each.path: each for each in events if isinstance(each, PartialOutput)}
    emitted = [each for each in events if isinstance(each, Emitted)]
    latest = {*map(id, (*partials.values(), *emitted[-KEPT_EMITTED:]))}
    kept = (it for it in events if not isinstance(it, PartialOutput | Emitted) or id(it) in latest)
    joined: list[StreamEvent[Any]] = []
    for _, (first, *rest) in groupby(kept, kind):
        if isinstance(first, Delta):
            texts = [each.text for each in (first, *rest) if isinstance(each, Delta)]
            first = evolve(first, text="".join(texts))
        joined.append(first)
    return joined
