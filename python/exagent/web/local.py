"""The console for one person on their own machine, as `exagent ui` serves it."""

import secrets

from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from exagent import AsyncRuntime
from exagent.web.console_app import console
from exagent.web.users import User

COOKIE = "exagent-token"
HOSTS = ["127.0.0.1", "localhost"]
"""A site that points its own name at this machine sends another."""


def local_console(rt: AsyncRuntime, user: User, token: str) -> ASGIApp:
    """A browser trades the token in its address for a cookie. A program sends it as a bearer's.

    A browser sends a cookie to every port of a host. So this one is for a random path alone, which
    no other server on the machine knows.
    """
    path = f"/{secrets.token_hex(8)}"

    def is_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    async def auth(request: Request) -> User | None:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        return user if is_token(bearer) or is_token(request.cookies.get(COOKIE, "")) else None

    served = console(rt, auth=auth)

    async def sign_in_or_serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/" and is_token(Request(scope).query_params.get("token", "")):
            response = RedirectResponse(f"{path}/", 303, {"cache-control": "no-store"})
            response.set_cookie(COOKIE, token, path=path, httponly=True, samesite="lax")
            await response(scope, receive, send)
        else:
            await served(scope, receive, send)

    routes = [Mount(path, served), Mount("/", sign_in_or_serve)]
    return TrustedHostMiddleware(Router(routes), HOSTS, www_redirect=False)
