"""Turns a state into the plain data that users read."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple, overload

from exagent.core.read.advice import next_step
from exagent.core.rules.call_results import (
    as_said,
    open_results,
    screened_history,
    shown_result,
    works_for_hooked_call,
)
from exagent.core.rules.left_out import OUTCOMES
from exagent.core.terminal import node_status
from exagent.core.types.job import ToolJob
from exagent.core.types.ledger import Amount
from exagent.core.types.node import ROOT, AgentNode, Node
from exagent.core.types.state import State
from exagent.values.budget import Usage
from exagent.values.messages import Message, ToolResult
from exagent.values.money import from_pico
from exagent.values.normalise import copy_json
from exagent.values.runs import FINAL, NodeInfo, Request, Run, moment


class Journal(NamedTuple):
    """The way from a run back to its store, for `replay`. `Run` itself has only data."""

    store: Any
    namespace: str


def view(state: State, journal: Journal | None = None) -> Run[Any]:
    """The run as `Runtime.get` shows it."""
    root = state.root
    return Run(
        id=state.id,
        name=root.name,
        parent=state.parent,
        status=state.status,
        reason=state.reason,
        detail=state.detail,
        next_step=next_step(state),
        may_retry=state.may_retry,
        usage=_usage(state, root),
        pending=pending(state),
        decisions=tuple(state.verdicts),
        labels=dict(state.labels),
        accounts=state.accounts,
        context=copy_json(state.context),
        state=copy_json(state.user_state),
        agent=root.holder,
        messages=_messages(state, root),
        nodes=Nodes(state, journal),
        output=copy_json(root.output),
    )


class Nodes(Sequence[NodeInfo]):
    """A run's nodes, in the order in which they opened. Each is made only when it is read."""

    def __init__(self, state: State, journal: Journal | None) -> None:
        self._state, self.journal = state, journal

    def __len__(self) -> int:
        return len(self._state.nodes)

    @overload
    def __getitem__(self, index: int) -> NodeInfo: ...
    @overload
    def __getitem__(self, index: slice) -> list[NodeInfo]: ...
    def __getitem__(self, index: int | slice) -> NodeInfo | list[NodeInfo]:
        if isinstance(index, slice):
            return [self[id] for id in range(len(self))[index]]
        return _node(self._state, self._state.nodes[range(len(self))[index]])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def pending(state: State) -> tuple[Request, ...]:
    """The open requests, oldest first."""
    return tuple(sorted(map(attrgetter("request"), state.pending.values()), key=attrgetter("id")))


def _node(state: State, node: Node) -> NodeInfo:
    return NodeInfo(
        id=node.id,
        parent=node.parent,
        name=node.name,
        label=node.label,
        path=state.path(node),
        kind=node.kind,
        status=node_status(state, node),
        reason=node.reason,
        usage=_usage(state, node),
        output=copy_json(node.output),
        evidence=node.evidence,
        error=node.detail or None,
        messages=_messages(state, node),
        is_screened=works_for_hooked_call(state, node.id),
        started_at=moment(node.opened_ms),
        ended_at=_end_of(state, node),
    )


def _end_of(state: State, node: Node) -> datetime | None:
    if node.status != "open":
        return moment(node.closed_ms)
    return moment(state.stopped_ms) if state.status in FINAL else None


def _messages(state: State, node: Node) -> tuple[Message, ...]:
    """A call that is in doubt shows as `unknown` until it is resolved."""
    if not isinstance(node, AgentNode):
        return ()
    if not (state.status == "uncertain" and (calls := state.calls(node))):
        results = open_results(state, node)
    else:
        results = [*filter(None, (shown_result(job) or _in_doubt(job) for job in calls))]
    return tuple(as_said(node, [*screened_history(state, node), *results]))


def _in_doubt(job: ToolJob) -> ToolResult | None:
    if not job.unknown:
        return None
    return ToolResult(job.call.id, job.call.name, "unknown", OUTCOMES["unknown"], wrote=True)


def _usage(state: State, node: Node) -> Usage:
    return usage_of(node.spent, state.elapsed(node), state.bytes if node.id == ROOT else 0)


def usage_of(spent: Amount, milliseconds: int, bytes: int) -> Usage:
    return Usage(
        input_tokens=spent.input_tokens,
        output_tokens=spent.output_tokens,
        cached_tokens=spent.cached_tokens,
        cache_write_tokens=spent.cache_write_tokens,
        accuracy="unknown" if spent.unknown else "estimated" if spent.estimated else "reported",
        usd=None if spent.unpriced else from_pico(spent.picodollars),
        steps=spent.steps,
        tool_calls=spent.tool_calls,
        effects=spent.effects,
        seconds=milliseconds / 1000,
        bytes=bytes,
    )
