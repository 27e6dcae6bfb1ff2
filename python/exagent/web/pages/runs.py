"""The list of runs, one run, and one conversation."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, NamedTuple, cast

from fastapi import APIRouter, Query
from starlette.responses import RedirectResponse, Response

import exagent
from exagent import AsyncConversation, NodeInfo, NotFound, RunConflict, UserMessage
from exagent.values.messages import Message
from exagent.values.normalise import Json, text_of
from exagent.values.runs import FINAL, Status
from exagent.values.text import safe
from exagent.values.typed_text import labels_in, moment_or_age
from exagent.web.access import Reader
from exagent.web.event_streams import json_stream
from exagent.web.pages.render import in_lines, link_to, page

router = APIRouter()

RUNS = MESSAGES = 50
NODES = DECISIONS = 100
REQUESTS = 10
Place = Annotated[int, Query(ge=0)]


class Bar(NamedTuple):
    """A node's row of the timeline. Its start and its width are percentages of the run's time."""

    node: NodeInfo
    depth: int
    start: float
    width: float
    seconds: float


@router.get("/runs")
async def runs(
    access: Reader,
    status: str = "",
    agent: str = "",
    label: str = "",
    since: str = "",
    until: str = "",
    after: str = "",
) -> Response:
    filters = {"status": status, "agent": agent, "label": label, "since": since, "until": until}
    end = moment_or_age(until) if until else None
    if isinstance(end, datetime) and len(until.strip()) == len("2027-01-31") and end.year < 9999:
        end += timedelta(days=1)  # One who picks a last day means all of it.
    found = await access.rt.runs(
        status=cast(Status, status),
        agent=agent.strip() or None,
        labels=labels_in([label] if label.strip() else []),
        since=moment_or_age(since) if since else None,
        until=end,
        after=after or None,
        limit=RUNS + 1,
    )
    return page(
        "runs.html",
        access,
        namespaces=await access.namespaces(),
        runs=found[:RUNS],
        last=found[RUNS - 1].id if len(found) > RUNS else None,
        filters=filters,
        after=after,
    )


@router.get("/run")
async def run(
    access: Reader, id: str, node: Place = 0, first_node: Place = 0, before: Place = 0
) -> Response:
    try:
        run = await access.rt.get(id)
    except RunConflict:
        return RedirectResponse(link_to("conversation", namespace=access.namespace, id=id), 303)
    if node >= len(run.nodes):
        raise NotFound(f"Run {id!r} has no node {node}.")
    root, shown = run.nodes[0], run.nodes[node] if node else None
    messages = run.messages if shown is None else () if shown.is_screened else shown.messages
    return page(
        "run.html",
        access,
        run=run,
        is_final=run.status in FINAL,
        node=shown,
        bars=_bars(root, run.nodes[first_node : first_node + NODES]),
        first_node=first_node,
        next_node=first_node + NODES if first_node + NODES < len(run.nodes) else None,
        started_at=root.started_at,
        output=None if root.kind == "agent" and isinstance(root.output, str) else root.output,
        requests_shown=run.pending[:REQUESTS],
        decisions=run.decisions[-DECISIONS:],
        **_page_of(messages, before),
    )


@router.get("/live")
async def live(access: Reader, id: str) -> Response:
    return await json_stream(access.rt.watch(id), _for_the_script)


@router.get("/conversation")
async def conversation(access: Reader, id: str, before: Place = 0) -> Response:
    """It also shows a session, whose remarks stand for messages."""
    info: Any
    try:
        chat: AsyncConversation[Any] = access.rt.conversation(id=id)
        info, messages = await chat.get(), await chat.history()
    except RunConflict:
        info = await access.rt.session(id).get()
        messages = [UserMessage(f"{it.by}: {text_of(it.content)}") for it in info.remarks]
    return page("conversation.html", access, info=info, **_page_of(messages, before))


def _page_of(messages: Sequence[Message], before: int) -> dict[str, Any]:
    end = min(before or len(messages), len(messages))
    start = max(0, end - MESSAGES)
    return {"messages": messages[start:end], "earlier": start, "later": len(messages) - end}


def _bars(root: NodeInfo, nodes: Sequence[NodeInfo]) -> list[Bar]:
    """One page of the nodes, with each after its parent and before that one's next sibling."""
    now = datetime.now(UTC)
    whole = max(((root.ended_at or now) - root.started_at).total_seconds(), 0.001)
    places: dict[int | None, tuple[int, ...]] = {}
    for node in nodes:
        places[node.id] = (*places.get(node.parent, ()), node.id)
    bars = []
    for node in sorted(nodes, key=lambda node: places[node.id]):
        seconds = max(0, ((node.ended_at or now) - node.started_at).total_seconds())
        width = min(100, max(0.75, 100 * seconds / whole))
        start = 100 * (node.started_at - root.started_at).total_seconds() / whole
        depth = min(4, node.path.count("/"))
        bars.append(Bar(node, depth, min(max(0, start), 100 - width), width, seconds))
    return bars


def _for_the_script(event: object) -> Iterator[Json]:
    match event:
        case exagent.TextDelta(path, text):
            yield {"path": safe(path), "text": in_lines(text)}
        case exagent.Voided(path):
            yield {"path": safe(path), "voided": True}
        case exagent.ModelReplied(path):
            yield {"path": safe(path), "ended": True}
        case exagent.RunSeen(status):
            yield {"status": status, "final": status in FINAL}
        case _:
            pass
