"""What the forms post to. Each names the request or the stop that was on the screen."""

from collections.abc import Awaitable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from starlette.datastructures import QueryParams
from starlette.responses import RedirectResponse, Response

from exagent import NOT_DONE, Budget, Done, InvalidInput, MayStillLand
from exagent.values.normalise import Json
from exagent.values.typed_text import count, json_or_text
from exagent.web.access import Access, needs
from exagent.web.pages import edit_form, stops, words
from exagent.web.pages.inbox import request_page
from exagent.web.pages.render import link_to

router = APIRouter()

MAX_AT_ONCE = 100
DOUBLE_CLICK = timedelta(seconds=5)
STILL_RUNNING = (
    "The call may still be running, so finding nothing proves nothing yet. Wait, or confirm below "
    "that it cannot go through any more."
)


async def _form(request: Request) -> QueryParams:
    return QueryParams(await request.body())


Form = Annotated[QueryParams, Depends(_form)]


@router.post("/approve")
async def approve(access: Annotated[Access, needs("approve")], form: Form) -> Response:
    began = datetime.now(UTC) - DOUBLE_CLICK
    runs = await access.rt.approve(ids := _chosen(form, "id", "approval"), by=access.by)
    if any(each.id in ids for run in runs for each in run.pending):
        return _to_inbox(access, "voted")
    is_new = any(each.at >= began for run in runs for each in run.decisions if each.request in ids)
    return _to_inbox(access, "approved" if is_new else "approved_before")


@router.post("/deny")
async def deny(access: Annotated[Access, needs("deny")], form: Form) -> Response:
    ids, reason = _chosen(form, "id", "approval"), form.get("reason", "")
    await access.rt.deny(ids, by=access.by, reason=reason, stop="whole_run" in form)
    return _to_inbox(access, "denied")


@router.post("/edit")
async def edit(access: Annotated[Access, needs("approve")], form: Form) -> Response:
    async def decide() -> None:
        request = await access.rt.request(form.get("id", ""))
        fields = edit_form.fields_of(request.args, request.schema)
        if not (changes := edit_form.changes_in(form, fields)):
            raise InvalidInput("Nothing is changed. To let it run as it is, use Approve.")
        await access.rt.approve(request.id, by=access.by, args=changes)

    return await _or_again(access, form, decide(), "edited")


@router.post("/answer")
async def answer(access: Annotated[Access, needs("answer")], form: Form) -> Response:
    async def decide() -> None:
        request = await access.rt.request(form.get("id", ""))
        options = request.question.options if request.question else None
        by_place = {str(place): each for place, each in enumerate(options or ())}
        if (place := form.get("option", "")) in by_place:
            value = by_place[place]
        elif text := form.get("value", "").replace("\r\n", "\n").strip():
            value = _json_or_else_text(text)
        else:
            raise InvalidInput("Give an answer first.")
        await access.rt.answer(request.id, value, by=access.by)

    return await _or_again(access, form, decide(), "answered")


@router.post("/resolve")
async def resolve(access: Annotated[Access, needs("resolve")], form: Form) -> Response:
    async def decide() -> None:
        if (found := form.get("outcome")) not in ("done", "not_done"):
            raise InvalidInput("Say whether it happened.")
        value = _json_or_else_text(form.get("value") or "null")
        outcome = Done(value) if found == "done" else NOT_DONE
        await access.rt.resolve(form.get("id", ""), outcome, by=access.by, force="force" in form)

    return await _or_again(access, form, decide(), "resolved")


@router.post("/extend")
async def extend(access: Annotated[Access, needs("extend")], form: Form) -> Response:
    limit, total = form.get("limit", ""), form.get("total", "")
    if limit not in words.LIMITS:
        raise InvalidInput(f"There is no limit named {limit!r}.")
    totals: dict[str, Any] = {limit: total if limit == "usd" else count(total)}
    await stops.run_of(access, stop := form.get("stop", ""))
    await access.extend(form.get("run", ""), Budget(**totals))
    if await stops.is_listed(access, stop):
        raise InvalidInput(
            "The run is still over its budget. Give a total above the present limit."
        )
    return _to_inbox(access, "extended")


@router.post("/retry")
async def retry(access: Annotated[Access, needs("retry")], form: Form) -> Response:
    for run in await _runs_as_shown(access, form):
        await access.rt.retry(run, by=access.by)
    return _to_inbox(access, "retried")


@router.post("/cancel")
async def cancel(access: Annotated[Access, needs("cancel")], form: Form) -> Response:
    for run in await _runs_as_shown(access, form):
        await access.rt.cancel(run, by=access.by, reason=form.get("reason", ""))
    return _to_inbox(access, "cancelled")


def _json_or_else_text(text: str) -> Json:
    """One who is no engineer means "[urgent] yes" as text, and not as broken JSON."""
    try:
        return json_or_text(text)
    except InvalidInput:
        return text.strip()


def _chosen(form: QueryParams, field: str, what: str) -> list[str]:
    if not 0 < len(chosen := form.getlist(field)) <= MAX_AT_ONCE:
        raise InvalidInput(f"Select at least one {what}, and at most {MAX_AT_ONCE}.")
    return chosen


async def _runs_as_shown(access: Access, form: QueryParams) -> list[str]:
    """None is acted on if one has moved since."""
    names = _chosen(form, "stop", "run that has stopped")
    return [await stops.run_of(access, each) for each in names]


async def _or_again(
    access: Access, form: QueryParams, decision: Awaitable[None], done: str
) -> Response:
    """After a mistake, show the request again with what was typed."""
    try:
        await decision
    except (InvalidInput, MayStillLand) as error:
        problem = STILL_RUNNING if isinstance(error, MayStillLand) else str(error)
        id = form.get("id", "")
        return await request_page(access, id, typed=form, problem=problem, status=422)
    return _to_inbox(access, done)


def _to_inbox(access: Access, done: str) -> Response:
    return RedirectResponse(link_to("", namespace=access.namespace, done=done), 303)
