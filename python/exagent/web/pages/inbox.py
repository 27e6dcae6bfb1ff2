"""The inbox, and the page of one request."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.responses import Response

from exagent import NotFound, RunConflict
from exagent.web.access import Access, Reader
from exagent.web.pages import edit_form
from exagent.web.pages.render import page

router = APIRouter()

PAGE = 25
MESSAGES = 20
MOST_NAMESPACES = 20
"""Of how many other namespaces the inbox says whether something waits there."""


@router.get("/")
async def inbox(access: Reader, after: str = "", done: str = "") -> Response:
    items = await access.rt.attention(after=after or None, limit=PAGE + 1)
    namespaces = await access.namespaces()
    others = [each for each in namespaces if each != access.namespace][:MOST_NAMESPACES]
    return page(
        "inbox.html",
        access,
        namespaces=namespaces,
        items=items[:PAGE],
        after=after,
        last=items[PAGE - 1].id if len(items) > PAGE else None,
        elsewhere=[it for it in others if await (await access.within(it)).rt.attention(limit=1)],
        done=done,
        now=datetime.now(UTC),
    )


@router.get("/request")
async def request(access: Reader, id: str) -> Response:
    return await request_page(access, id)


async def request_page(
    access: Access,
    id: str,
    *,
    typed: Mapping[str, str] | None = None,
    problem: str = "",
    status: int = 200,
) -> Response:
    """After a `problem`, its forms have again what was `typed`."""
    request = await access.rt.request(id)
    run = await access.rt.get(request.run_id)
    messages = run.messages
    with suppress(NotFound, RunConflict):  # Only a conversation has a history.
        if run.parent:
            messages = tuple(await access.rt.conversation(id=run.parent).history())
    is_editable = request.kind == "approval" and "approve" in access.user.can
    return page(
        "request.html",
        access,
        status=status,
        request=request,
        run=run,
        messages=messages[-MESSAGES:],
        earlier=max(0, len(messages) - MESSAGES),
        fields=edit_form.fields_of(request.args, request.schema) if is_editable else [],
        typed=typed or {},
        problem=problem,
        now=datetime.now(UTC),
    )
