"""Tells one AG-UI run what a conversation's watcher sees.

AG-UI cannot take back a message, and has no event for one that another sender has queued. Whenever
the client's list may differ from the server's, it gets a new snapshot.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeAlias
from uuid import uuid4

from ag_ui import core as agui
from attrs import define

import exagent
from exagent import ConversationSeen, ModelResponse, ToolResult
from exagent.values.normalise import Json
from exagent.values.rendering import rendered
from exagent.values.runs import MOVING
from exagent.web.agui.messages import MOST_SHOWN, OURS, Sent, arguments_of, snapshot_of, text_of

Events: TypeAlias = Iterator[agui.BaseEvent]


@define
class _Response:
    """A response that is arriving, as far as the client has it."""

    id: str
    has_text: bool = False
    reasoning: str | None = None
    """The id of the reasoning message, while that is open."""
    has_reasoned: bool = False


class Narration:
    """The state of one connection: what is open on it, and which messages the client has."""

    def __init__(self, root: str, sent: Sent | None) -> None:
        """`root` is the path of the conversation's own agent."""
        self._root, self._sent = root, sent
        self._numbers, self._ids = count(), set[str]()
        self._responses: dict[str, _Response] = {}
        self._agents: dict[str, str] = {}
        """The id of each open sub-agent, by its path."""
        self._sharers = Counter[str]()
        """How many open sub-agents have each path."""
        self._shared: set[str] = set()
        """The paths that several have had at once. Their deltas cannot be told apart."""
        self._screened: set[str] = set()
        self._calls: set[str] = set()
        self._results: set[str] = set()
        self._outline: list[str] | None = None
        """The client's messages: the id of each that is a user's, and the role of each other. None
        if it has one that it should not."""
        self._state: Json = None
        self._stage, self._place = (0, ""), 0
        """The turn and the status at the last comparison, and how long the history is now."""

    def begin(self, seen: ConversationSeen) -> Events:
        yield from self._of_seen(seen)
        nodes = seen.run.nodes[1:] if seen.run and seen.status == "busy" else ()
        for node in nodes:
            if node.ended_at is None:
                yield from self._start_node(node.path, node.kind, node.is_screened)

    def tell(self, event: object) -> Events:
        if isinstance(event, ConversationSeen):
            yield from self._of_seen(event)
        elif isinstance(event, exagent.NodeStarted):
            yield from self._start_node(event.path, event.kind, event.is_screened)
        elif isinstance(event, exagent.NodeFinished):
            yield from self._end_node(event)
        elif isinstance(event, exagent.Emitted) and event.path not in self._screened:
            value = {"toolCallId": self.call_id(event.path, event.call_id), "value": event.value}
            yield agui.CustomEvent(name="exagent.emitted", value=rendered(value))
        elif (path := getattr(event, "path", "")) == self._root or path in self._agents:
            yield from self._of_agent(path, event)

    def end(self, seen: ConversationSeen, interrupts: list[agui.Interrupt]) -> Events:
        """Close all that is open. An interrupt must come after a snapshot."""
        for path in [*self._responses]:
            yield from self._close(path)
        for id in reversed(self._agents.values()):
            own = [each.id for each in interrupts if each.subagent_run_id == id]
            outcome = agui.SubagentFinishedSuspendedOutcome(interrupt_ids=own)
            yield agui.SubagentFinishedEvent(subagent_run_id=id, outcome=outcome)
        if interrupts:
            self._outline = None
        self._sent = self._sent if seen.status in ("busy", "ready") else None
        yield from self._snapshot_if_needed(seen)

    def agent_id(self, path: str) -> str | None:
        return self._agents.get(path)

    def call_id(self, path: str, id: str) -> str | None:
        """The id by which the client knows a call, if it does."""
        known = self._scoped(path, id)
        return known if known in self._calls else None

    def _scoped(self, path: str, id: str) -> str:
        """The ids of calls are unique only within one agent's history."""
        return id if path == self._root else f"{self._agents.get(path)}-{id}"

    def _of_seen(self, seen: ConversationSeen) -> Events:
        has_stopped = seen.status != "busy" or not (seen.run and seen.run.status in MOVING)
        may_differ = (
            has_stopped or self._outline is None or (seen.turns, seen.status) != self._stage
        )
        if may_differ and not self._responses:
            yield from self._snapshot_if_needed(seen)
            self._stage = seen.turns, seen.status
        if seen.state != self._state:
            self._state = seen.state
            yield agui.StateSnapshotEvent(snapshot=rendered(seen.state))

    def _snapshot_if_needed(self, seen: ConversationSeen) -> Events:
        messages = snapshot_of(seen, self._sent)
        outline = [
            it.id if it.role == "user" else it.role for it in messages if it.role != "reasoning"
        ]
        has = self._outline or []
        has = has[-len(outline) :] if len(seen.messages) > MOST_SHOWN else has
        self._place = len(seen.messages)
        if self._outline is None or has != outline:
            self._outline = outline
            for message in messages:
                self._ids.add(message.id)
                self._calls.update(each.id for each in getattr(message, "tool_calls", None) or ())
            self._results = {it.tool_call_id for it in messages if isinstance(it, agui.ToolMessage)}
            yield agui.MessagesSnapshotEvent(messages=messages)

    def _of_agent(self, path: str, event: object) -> Events:
        is_alone = path not in self._shared
        match event:
            case exagent.TextDelta(text=text) if is_alone:
                yield from self._text(path, text)
            case exagent.ThinkingDelta(text=text) if is_alone:
                yield from self._reasoning(path, text)
            case exagent.Voided() if path in self._responses:
                yield from self._close(path)
                self._outline = None
            case exagent.ModelReplied(response=response):
                yield from self._replied(path, response)
            case exagent.ToolFinished(result=result):
                yield from self._result(path, result)
            case exagent.AgentChanged(agent=agent) if path == self._root:
                yield agui.CustomEvent(name="exagent.agent", value=agent)

    def _new_id(self, path: str) -> str:
        """One of the first agent's messages has the id that a snapshot would give it, if it can."""
        id = f"{OURS}{self._place}"
        if path != self._root or id in self._ids:
            id = f"{id}-{next(self._numbers)}"
        self._ids.add(id)
        return id

    def _added(self, path: str, role: str) -> None:
        if path == self._root:
            self._place += 1
            self._outline = None if self._outline is None else [*self._outline, role]

    def _response(self, path: str) -> _Response:
        if path not in self._responses:
            self._responses[path] = _Response(self._new_id(path))
        return self._responses[path]

    def _about(self, path: str, id: str) -> dict[str, Any]:
        return {"message_id": id, "subagent_run_id": self._agents.get(path)}

    def _text(self, path: str, text: str) -> Events:
        about = self._about(path, (response := self._response(path)).id)
        yield from self._end_reasoning(path)
        if not response.has_text:
            response.has_text = True
            yield agui.TextMessageStartEvent(**about, role="assistant")
        yield agui.TextMessageContentEvent(**about, delta=text)

    def _reasoning(self, path: str, text: str) -> Events:
        response = self._response(path)
        if response.reasoning is None:
            again = f"-{next(self._numbers)}" if response.has_reasoned else ""
            response.reasoning, response.has_reasoned = f"{response.id}-reasoning{again}", True
            yield agui.ReasoningStartEvent(**self._about(path, response.reasoning))
            yield agui.ReasoningMessageStartEvent(**self._about(path, response.reasoning))
        yield agui.ReasoningMessageContentEvent(**self._about(path, response.reasoning), delta=text)

    def _end_reasoning(self, path: str) -> Events:
        if id := self._responses[path].reasoning:
            self._responses[path].reasoning = None
            yield agui.ReasoningMessageEndEvent(**self._about(path, id))
            yield agui.ReasoningEndEvent(**self._about(path, id))

    def _close(self, path: str) -> Events:
        yield from self._end_reasoning(path)
        if (response := self._responses.pop(path)).has_text:
            yield agui.TextMessageEndEvent(**self._about(path, response.id))

    def _replied(self, path: str, whole: ModelResponse) -> Events:
        response, agent = self._response(path), self._agents.get(path)
        if whole.thinking and not response.has_reasoned:
            yield from self._reasoning(path, whole.thinking)
        if whole.content and not response.has_text:
            yield from self._text(path, whole.content)
        yield from self._close(path)
        self._added(path, "assistant")
        for call in whole.calls:
            self._calls.add(id := self._scoped(path, call.id))
            about: dict[str, Any] = {"tool_call_id": id, "subagent_run_id": agent}
            yield agui.ToolCallStartEvent(
                **about, tool_call_name=call.name, parent_message_id=response.id
            )
            yield agui.ToolCallArgsEvent(**about, delta=arguments_of(call))
            yield agui.ToolCallEndEvent(**about)

    def _result(self, path: str, result: ToolResult) -> Events:
        if (id := self.call_id(path, result.call_id)) in self._results:
            self._outline = None  # The client has what stood in for it.
        elif id:
            yield agui.ToolCallResultEvent(
                **self._about(path, self._new_id(path)), tool_call_id=id, content=text_of(result)
            )
            self._added(path, "tool")

    def _start_node(self, path: str, kind: str, is_screened: bool) -> Events:
        """What a hook may yet replace is not shown."""
        if is_screened:
            self._screened.add(path)
        elif kind == "agent":
            self._sharers[path] += 1
            if path in self._agents:
                self._shared.add(path)
            if path in self._responses:  # It comes again, whole.
                yield from self._close(path)
                self._outline = None
            if path not in self._agents:
                above = [id for it, id in self._agents.items() if path.startswith(f"{it}/")]
                self._agents[path] = id = f"{OURS}agent-{uuid4().hex[:12]}"
                yield agui.SubagentStartedEvent(
                    subagent_run_id=id,
                    name=path.rpartition("/")[2],
                    parent_subagent_run_id=above[-1] if above else None,
                )

    def _end_node(self, event: exagent.NodeFinished) -> Events:
        if (path := event.path) not in self._agents:
            return
        self._sharers[path] -= 1
        if self._sharers[path]:
            return
        if path in self._responses:
            yield from self._close(path)
        self._shared.discard(path)
        id = self._agents.pop(path)
        if event.status == "succeeded":
            yield agui.SubagentFinishedEvent(subagent_run_id=id, result=rendered(event.output))
        else:
            yield agui.SubagentErrorEvent(subagent_run_id=id, message="It could not finish.")
