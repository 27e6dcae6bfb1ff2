"""`console`: the pages and the JSON API, behind one gate."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from exagent import AsyncRuntime, Runtime
from exagent.web.api import actions, reading
from exagent.web.gate import Rules, guard
from exagent.web.pages import decisions, inbox, runs, spend
from exagent.web.pages.render import FOLDER, refuse_in_html
from exagent.web.refusals import Refusal, refuse_in_json
from exagent.web.users import Auth

MAX_BODY = 1 << 20


def console(rt: Runtime | AsyncRuntime, *, auth: Auth) -> FastAPI:
    """An ASGI app with an inbox, runs, spend and processes, and the same as JSON under `api/`.

    `auth` is a sync or async function of the request. It gives a `User`, or None to refuse. It may
    also raise an `HTTPException`, such as a redirect to your login.
    """
    app = FastAPI(
        title="exagent",
        version=version("exagent-runtime"),
        openapi_url="/api/openapi.json",
        docs_url=None,  # Those pages load scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    for api in (reading, actions):
        app.include_router(api.router, prefix="/api")
    for page in (inbox, decisions, runs, spend):
        app.include_router(page.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=FOLDER / "static"))
    return guard(app, rt, Rules(auth=auth, refuse=_refuse, max_body=MAX_BODY))


def _refuse(request: Request, refusal: Refusal) -> Response:
    is_browser = "text/html" in request.headers.get("accept", "")
    return (refuse_in_html if is_browser else refuse_in_json)(request, refusal)
