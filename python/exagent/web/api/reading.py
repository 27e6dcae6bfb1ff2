"""The routes that only read."""

from collections.abc import Iterator
from datetime import date
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import AwareDatetime
from starlette.responses import Response

from exagent import Account, Attention, ProcessInfo, Request, Run, RunSeen, UsageRow
from exagent.values.normalise import Json
from exagent.values.rendering import rendered
from exagent.values.runs import RunInfo, Status
from exagent.values.typed_text import labels_in
from exagent.web.access import Reader
from exagent.web.api.schemas import answer, gives
from exagent.web.event_streams import json_stream

router = APIRouter()

MAX_PAGE = 500
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
After = Annotated[str, Query(description="The last id of the previous page.")]
Labels = Annotated[list[str], Query(default_factory=list, description="Each is NAME=VALUE.")]


@router.get("/namespaces", responses=gives(list[str]))
async def namespaces(access: Reader) -> Response:
    """Those that the user may see."""
    return answer(await access.namespaces())


@router.get("/attention", responses=gives(list[Attention]))
async def attention(
    access: Reader, label: Labels, run: str = "", after: After = "", limit: Limit = 100
) -> Response:
    """Everything that will not move by itself, oldest first."""
    found = access.rt.attention(
        run or None, labels=labels_in(label), after=after or None, limit=limit
    )
    return answer(await found)


@router.get("/requests/{id}", responses=gives(Request))
async def request(access: Reader, id: str) -> Response:
    """One open request, with the schema that an edit must fit."""
    return answer(await access.rt.request(id))


@router.get("/runs", responses=gives(list[RunInfo]))
async def runs(
    access: Reader,
    status: Annotated[list[Status], Query(default_factory=list)],
    label: Labels,
    agent: str = "",
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    after: After = "",
    limit: Limit = 100,
) -> Response:
    """Newest first."""
    found = await access.rt.runs(
        status=status,
        agent=agent or None,
        labels=labels_in(label),
        since=since,
        until=until,
        after=after or None,
        limit=limit,
    )
    return answer(found)


@router.get("/runs/{id:path}", responses=gives(Run))
async def run(access: Reader, id: str) -> Response:
    """One run, with its messages, nodes, requests and decisions."""
    return answer(await access.rt.get(id))


@router.get(
    "/live/{id:path}",
    response_class=Response,
    responses=gives(None) | {200: {"content": {"text/event-stream": {}}}},
)
async def live(access: Reader, id: str) -> Response:
    """The events of `rt.watch` as server-sent events, until the run is final. Each has a `type`."""
    return await json_stream(access.rt.watch(id), _described)


@router.get("/usage", responses=gives(list[UsageRow]))
async def usage(
    access: Reader,
    by: Annotated[list[Literal["namespace", "agent", "day", "model"]], Query(default_factory=list)],
    since: date | None = None,
    until: date | None = None,
) -> Response:
    """What the runs of all the user's namespaces have used."""
    return answer(await access.usage(by, since, until))


@router.get("/accounts", responses=gives(list[Account]))
async def accounts(access: Reader) -> Response:
    """Those that the user may see, each with its limit and what it has spent."""
    return answer(await access.accounts())


@router.get("/processes", responses=gives(list[ProcessInfo]))
async def processes(access: Reader) -> Response:
    """Those that work in the namespace."""
    return answer(await access.processes())


def _described(event: Any) -> Iterator[Json]:
    if isinstance(event, RunSeen):
        yield {"type": "RunSeen", "status": event.status}
    else:
        yield {"type": type(event).__name__, **rendered(event)}
