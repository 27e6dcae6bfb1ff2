"""`chat`: the two routes that serve an agent's conversations over AG-UI."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from ag_ui import core as agui
from fastapi import FastAPI
from pydantic import BaseModel, Field
from starlette.responses import Response

from exagent import Agent, AsyncConversation, AsyncRuntime, InvalidInput, Runtime
from exagent.values.text import name
from exagent.web.access import Access, Reader
from exagent.web.agui.connection import Connection
from exagent.web.agui.driving import Driver, Workers
from exagent.web.event_streams import event_stream
from exagent.web.gate import Rules, guard
from exagent.web.refusals import JsonResponse, refuse_in_json
from exagent.web.users import Auth, User, names_in

MAX_BODY = 8 << 20
"""A client may send its whole copy of the history with each message."""


OPTIONS = ("context", "labels", "state", "history", "accounts", "budget", "turn_budget", "queue")
"""Those of a conversation that may be functions of the user."""


class Stop(BaseModel):
    """Names the thread whose open turn is to be cancelled."""

    thread_id: str = Field(alias="threadId")


def chat(
    rt: Runtime | AsyncRuntime,
    agent: Agent[Any],
    *,
    auth: Auth,
    drive: bool | None = None,
    origins: Iterable[str] = (),
    deps: object = None,
    **options: Any,
) -> FastAPI:
    """An ASGI app that serves each user's own conversations with `agent`, over AG-UI.

    auth: as for `console`. A thread is in the first of its user's namespaces.
    drive: whether this process runs the turns. By default it does while no worker has the agent.
    origins: the other sites whose pages may use it, such as "https://shop.example".

    Any other option is one of `rt.conversation`, or a function that makes it from the `User`.
    `context` and `labels` are by default `{"user": user.name}`.
    """
    if not isinstance(agent, Agent):
        raise InvalidInput(f"A chat is with an Agent, not with {agent!r}.")
    if not isinstance(drive, bool | None):
        raise InvalidInput(f"drive is True, False or None, not {drive!r}.")
    app, workers = FastAPI(openapi_url=None), Workers(agent.name, drive)

    def thread(access: Access, thread_id: str) -> AsyncConversation[Any]:
        own = {"user": access.by}
        made = {key: it(access.user) if callable(it) else it for key, it in options.items()}
        given: Any = {"context": own, "labels": own, "deps": deps} | made
        return access.rt.conversation(agent, _id_of(agent, access.user, thread_id), **given)

    @app.post("/")
    async def run(access: Reader, given: agui.RunAgentInput) -> Response:
        name("runId", given.run_id)
        conversation = thread(access, given.thread_id)
        driver = Driver(workers, access.rt, conversation, deps)
        connection = Connection(access, conversation, agent.name, given, driver)
        await connection.take_input()
        return event_stream(connection.frames())

    @app.post("/stop")
    async def stop(access: Reader, given: Stop) -> Response:
        stopped = await thread(access, given.thread_id).abort(by=access.by)
        return JsonResponse({"stopped": stopped is not None})

    trusted = {each.rstrip("/").lower() for each in names_in("origins", origins)}
    guard(app, rt, Rules(auth=auth, refuse=refuse_in_json, max_body=MAX_BODY, origins=trusted))
    # This stores nothing, and finds a mistake in the options before any user does.
    fixed = {key: it for key, it in options.items() if not (callable(it) and key in OPTIONS)}
    rt.conversation(agent, None, **fixed)
    return app


def _id_of(agent: Agent[Any], user: User, thread_id: str) -> str:
    """No user can name another's thread. A digest also keeps their names out of tombstones."""
    names = "\n".join([agent.name, user.name, name("threadId", thread_id)])
    return f"thread-{sha256(names.encode()).hexdigest()[:32]}"
