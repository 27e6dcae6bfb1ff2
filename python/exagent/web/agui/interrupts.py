"""Shows a waiting turn's requests as interrupts, and makes decisions of a client's answers."""

from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeAlias

from ag_ui import core as agui

from exagent import ConversationSeen, ExAgentError, NotAuthorized, Request, Run
from exagent.values.normalise import Json
from exagent.values.patches import keys_left_out
from exagent.values.rendering import rendered
from exagent.web.access import Access
from exagent.web.agui.client_tools import is_for_the_client
from exagent.web.agui.messages import content_in
from exagent.web.users import User

Decision: TypeAlias = Callable[[], Awaitable[object]]

WAIT = "exagent:wait"
"""The id and the reason of the interrupt for whatever the user cannot help with."""
WHY_IT_WAITS = {
    "approval": "This is waiting for approval.",
    "unknown_outcome": "We are checking whether this went through.",
}
APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "All the arguments, as they are to be."},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


class BadResume(ExAgentError):
    """The input does not answer the thread's interrupts as AG-UI requires."""


def _requests(seen: ConversationSeen) -> list[Request]:
    """The open requests that a chat may have to do with. A guard's are for the staff alone."""
    pending = seen.run.pending if seen.run else ()
    return [each for each in pending if each.id in seen.call_ids]


def client_calls(seen: ConversationSeen) -> dict[str, Request]:
    """The first agent's calls that the client is to answer, by their ids."""
    found = (it for it in _requests(seen) if is_for_the_client(it) and "/" not in it.path)
    return {seen.call_ids[each.id]: each for each in found}


def open_to(user: User, seen: ConversationSeen) -> list[Request]:
    """The requests that this user is asked about in interrupts."""
    for_client = {each.id for each in client_calls(seen).values()}
    return [it for it in _requests(seen) if it.id not in for_client and _is_asked(user, it)]


def _is_asked(user: User, request: Request) -> bool:
    if request.kind != "approval":
        return request.kind == "question"
    has_expired = request.expires_at is not None and request.expires_at <= datetime.now(UTC)
    return "approve" in user.can and request.awaits(user.name) and not has_expired


def interrupt_for(request: Request, call_id: str | None, agent: str | None) -> agui.Interrupt:
    shared: dict[str, Any] = {
        "id": request.id,
        "tool_call_id": call_id,
        "subagent_run_id": agent,
        "expires_at": request.expires_at and request.expires_at.isoformat(),
    }
    # A tool may have been given other arguments than the model wrote. These are what would run.
    call = {"tool": request.tool, "args": rendered(request.args)}
    if request.question is None:
        return agui.Interrupt(
            **shared,
            reason="tool_call" if call_id else "confirmation",
            message=request.summary or f"May {request.tool} run?",
            response_schema=APPROVAL_SCHEMA,
            metadata=call,
        )
    options = request.question.options
    return agui.Interrupt(
        **shared,
        reason="input_required",
        message=request.question.text,
        response_schema={"enum": options} if options else {},
        metadata=call if is_for_the_client(request) else None,
    )


def waiting(run: Run[Any]) -> agui.Interrupt:
    """A run's `detail` is for its operators, so this has only its reason."""
    message = WHY_IT_WAITS.get(run.reason or "", "This is paused, and will go on when it can.")
    return agui.Interrupt(id=WAIT, reason=WAIT, message=message, metadata={"reason": run.reason})


async def decisions_in(
    given: agui.RunAgentInput, seen: ConversationSeen, access: Access, *, has_message: bool
) -> dict[str, Decision]:
    """What the input decides, by request. All is checked before any of it is done.

    Only the requests of this thread's open turn can be named. One that is decided already is passed
    over, so that an input can be sent twice.
    """
    pending = {each.id: each for each in _requests(seen)}
    decided = {it.request: it.verdict for it in seen.run.decisions} if seen.run else {}
    decisions: dict[str, Decision] = {}
    for entry in given.resume or ():
        if request := pending.get(id := entry.interrupt_id):
            decisions[id] = await _decision(entry, request, access)
        elif id != WAIT and decided.get(id, "expired") == "expired":
            raise BadResume(f"The interrupt {id!r} has expired, or is not one of this thread's.")
    unanswered = [each.id for each in open_to(access.user, seen) if each.id not in decisions]
    if unanswered and (decisions or has_message):
        raise BadResume(f"`resume` must also answer the interrupts {', '.join(unanswered)}.")
    for request, result in _client_results(given, seen, has_message):
        decisions[request.id] = partial(access.rt.answer, request.id, result, by=access.by)
    return decisions


def _client_results(
    given: agui.RunAgentInput, seen: ConversationSeen, has_message: bool
) -> Iterator[tuple[Request, object]]:
    """A client that goes on with a message will never answer, so the turn must not wait for it."""
    results = {it.tool_call_id: it for it in given.messages if isinstance(it, agui.ToolMessage)}
    for call_id, request in client_calls(seen).items():
        if (result := results.get(call_id)) and result.error:
            yield request, {"error": result.error}
        elif result:
            yield request, content_in(result.content)
        elif has_message:
            yield request, {"error": "The user's app has not answered."}


async def _decision(entry: agui.ResumeEntry, request: Request, access: Access) -> Decision:
    rt, id, by, payload = access.rt, request.id, access.by, entry.payload
    if request.kind == "question":
        options = request.question.options if request.question else None
        if entry.status == "cancelled":
            return partial(rt.answer, id, "The user has declined to answer.", by=by)
        if payload is None or (options and payload not in options):
            raise BadResume(f"The payload for {id} is missing, or is not among its options.")
        return partial(rt.answer, id, payload, by=by)
    if request.kind != "approval":
        raise NotAuthorized(f"Request {id} cannot be decided from a chat.")
    payload = {"approved": False} if entry.status == "cancelled" else payload
    if not (isinstance(payload, dict) and isinstance(payload.get("approved"), bool)):
        raise BadResume(f'The payload for {id} must be {{"approved": true}} or false.')
    if not payload["approved"]:
        access.user.require("deny")
        return partial(rt.deny, id, by=by, reason=payload.get("reason") or "")
    access.user.require("approve")
    if (edited := payload.get("editedArgs")) is not None:
        edited = _replacement(request.args, edited, (await rt.request(id)).schema or {})
    return partial(rt.approve, id, by=by, args=edited)


def _replacement(shown: Json, edited: Json, schema: Json) -> dict[str, Any]:
    """AG-UI's edit replaces all arguments, where ours is merged. So it must name every one.

    One that is left out gets its default, and can never keep a value that the user has removed.
    """
    if not isinstance(edited, dict):
        raise BadResume("editedArgs must be an object.")
    fields = schema.get("properties", {}).items()
    defaults = {name: it["default"] for name, it in fields if type(it) is dict and "default" in it}
    whole = defaults | edited
    if lacking := next(keys_left_out(shown, whole), None):
        raise BadResume(f"editedArgs replaces all the arguments, and lacks {lacking!r}.")
    return whole
