"""Says why a request was not served, with the status that fits."""

import json
import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, TypeAlias

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import exagent
from exagent.values.text import clip

logger = logging.getLogger("exagent")

STATUSES: dict[type[Exception], int] = {
    exagent.NotAuthorized: 403,
    exagent.Pruned: 410,
    exagent.NotFound: 404,
    exagent.InvalidInput: 422,
    exagent.QueueFull: 429,
    exagent.CorruptJournal: 500,
    exagent.StoreError: 503,
    exagent.ExAgentError: 409,
}
"""The first that fits an error is its status."""
REFUSED = (exagent.ExAgentError, HTTPException, RequestValidationError)


class Refusal(NamedTuple):
    """What a client is told of an error."""

    status: int
    error: str
    message: str
    headers: Mapping[str, str] | None = None


Refuse: TypeAlias = Callable[[Request, Refusal], Response]


class JsonResponse(Response):
    """JSON in ASCII, so that no character of it is hidden from whoever reads it."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, HTTPException):
        name = HTTPStatus(error.status_code).phrase.replace(" ", "")
        return Refusal(error.status_code, name, str(error.detail), error.headers)
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors())
        return Refusal(422, "InvalidInput", clip("; ".join(problems), 1000))
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    if isinstance(error, exagent.StoreError):  # Its text says where the database is.
        logger.error("A request could not be served: %s", error)
        text = "The database could not be used. The server's log says why."
        if isinstance(error, exagent.MigrationNeeded):
            text = "The database has an earlier format. `exagent migrate` brings it up to date."
        return Refusal(status, type(error).__name__, text)
    return Refusal(status, type(error).__name__, str(error))


def refuse_in_json(_: Request, refusal: Refusal) -> Response:
    body = {"error": refusal.error, "message": refusal.message}
    return JsonResponse(body, refusal.status, refusal.headers)
