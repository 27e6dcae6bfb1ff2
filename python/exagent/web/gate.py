"""What every request passes first: the checks of its origin, its user and its size."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Container, Mapping
from functools import partial
from typing import Any, TypeVar

from attrs import frozen
from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from exagent import AsyncRuntime, InvalidInput, Runtime
from exagent.web.access import Access
from exagent.web.refusals import REFUSED, Refuse, refusal_for
from exagent.web.users import Auth, User

T = TypeVar("T")

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
"""What a response gets, unless it has its own."""


@frozen(kw_only=True)
class Rules:
    """How one app is guarded."""

    auth: Auth
    refuse: Refuse
    max_body: int
    origins: Container[str] = ()
    """The other sites whose pages may post to it."""


def guard(app: FastAPI, rt: Runtime | AsyncRuntime, rules: Rules) -> FastAPI:
    """Put the gate before all the routes of an app, and have it explain exagent's errors."""
    if not isinstance(rt, Runtime | AsyncRuntime):
        raise InvalidInput(f"Give a Runtime or an AsyncRuntime first, not {rt!r}.")
    if not callable(rules.auth) or isinstance(rules.auth, type):
        raise InvalidInput(
            f"auth is a function of the request that gives a User or None, not {rules.auth!r}."
        )

    async def explain(request: Request, error: Exception) -> Response:
        return rules.refuse(request, refusal_for(error))

    for kind in REFUSED:
        app.add_exception_handler(kind, explain)
    app.add_middleware(Gate, rt=rt, rules=rules)
    return app


class Gate:
    """ASGI middleware. `auth` runs on the server's loop, and the app on that of the runtime."""

    def __init__(self, app: ASGIApp, rt: Runtime | AsyncRuntime, rules: Rules) -> None:
        self._app, self._rt, self._rules = app, rt, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        send, request = partial(_send_with_headers, send), Request(scope, receive)
        try:
            user = await self._user_of(Request(scope))
            if request.method not in SAFE_METHODS:
                _check_origin(request.headers, self._rules.origins)
            receive = await _with_body(request, self._rules.max_body)
        except HTTPException as error:
            await self._rules.refuse(request, refusal_for(error))(scope, receive, send)
            return
        except ClientDisconnect:
            return

        async def serve(receive: Receive, send: Send, rt: AsyncRuntime) -> None:
            await self._app({**scope, Access.KEY: Access(user, rt)}, receive, send)

        if isinstance(self._rt, AsyncRuntime):
            await serve(receive, send, self._rt)
        else:
            await self._rt.on_its_loop(partial(serve, _on_this_loop(receive), _on_this_loop(send)))

    async def _user_of(self, request: Request) -> User:
        auth: Callable[[Request], Any] = self._rules.auth
        is_async = inspect.iscoroutinefunction(auth)
        user = auth(request) if is_async else await run_in_threadpool(auth, request)
        user = await user if inspect.isawaitable(user) else user
        if user is None:
            raise HTTPException(401, "You are not signed in.")
        if not isinstance(user, User):
            raise TypeError(
                f"auth must give a User, or None to refuse, not a {type(user).__name__}."
            )
        return user


def _check_origin(headers: Mapping[str, str], trusted: Container[str]) -> None:
    """Refuse what another site may have made a browser send. No page can forge these headers.

    A program sends neither of them, but can send JSON, which no other site's form can.
    """
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site:
        is_own = site in ("same-origin", "none")
    elif origin:
        hosts = [headers.get("host"), *headers.get("x-forwarded-host", "").split(",")[:1]]
        is_own = origin.partition("://")[2] in filter(None, hosts)
    elif not (is_own := headers.get("content-type", "").lower().startswith("application/json")):
        raise HTTPException(403, "Send JSON, with the header Content-Type: application/json.")
    if not (is_own or origin in trusted):
        raise HTTPException(403, "The request came from another site, so nothing was done.")


async def _with_body(request: Request, limit: int) -> Receive:
    """Read the body, and give a `receive` that has it again."""
    too_large = HTTPException(413, f"The request is larger than the limit of {limit:,} bytes.")
    if (length := request.headers.get("content-length", "")).isdecimal() and int(length) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return receive


async def _send_with_headers(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        headers = MutableHeaders(scope=message)
        for name, value in HEADERS.items():
            headers.setdefault(name, value)
    await send(message)


def _on_this_loop(function: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    loop = asyncio.get_running_loop()

    async def here(*args: object) -> T:
        return await function(*args)

    return lambda *args: asyncio.wrap_future(asyncio.run_coroutine_threadsafe(here(*args), loop))
