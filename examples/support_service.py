"""A support chat for each user, as a web service that survives restarts.

    EXAGENT_DB=support.db uvicorn support_service:app

Any number of these may share one database. The headers X-Tenant, X-User and X-Staff stand for your
own authentication: set them in a gateway, and never take them from a browser.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

import exagent
from exagent import Agent, AsyncConversation, AsyncRuntime, Budget, Context, ToolCall, Window, tool
from exagent.testing import FunctionModel


@tool(approval=True)
def refund(ctx: Context, order: str) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as bank:
        print(ctx.context["tenant"], order, file=bank)
    return f"{order} is refunded."


def stand_in(request: exagent.ModelRequest) -> str | ToolCall:
    """Needs no key. For a real model, give the agent "openai:gpt-6.2-sol" instead."""
    last = request.messages[-1]
    if last.role == "user" and last.text.lower().startswith("refund "):
        return ToolCall("refund", {"order": last.text.split()[1]})
    return f"{request.instructions} {last.text}"


support = Agent(
    "support",
    FunctionModel(stand_in),
    instructions=lambda ctx: f"This is {ctx.context['tenant']} support.",
    tools=[refund],
    compaction=Window(tokens=20_000),
)


def is_own_staff(actor: str, action: str, run: exagent.Run) -> bool:
    return json.loads(actor)[0] == run.context["tenant"]


rt = AsyncRuntime(
    os.environ.get("EXAGENT_DB", "support.db"), agents=[support], authorize=is_own_staff
)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    """The worker answers queued messages, and goes on with turns that have been approved."""
    async with rt:
        worker = asyncio.create_task(rt.work(stop=(stop := asyncio.Event())))
        yield
        stop.set()
        await worker


app = FastAPI(lifespan=lifespan)
Name = Annotated[str, Header(max_length=40)]


def own_chat(x_tenant: Name, x_user: Name) -> AsyncConversation[str]:
    return rt.conversation(
        support,
        id=json.dumps([x_tenant, x_user]),
        context={"tenant": x_tenant, "user": x_user},
        turn_budget=Budget(tokens=100_000),
        queue=5,
    )


Chat = Annotated[AsyncConversation[str], Depends(own_chat)]


class Message(BaseModel):
    id: str
    """Chosen by the client, so that it can send the message again."""
    text: str


@app.post("/messages", status_code=202)
async def send(message: Message, chat: Chat) -> str:
    return await chat.send(message.text, id=message.id)


@app.get("/events")
async def follow(chat: Chat, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        async for event in rt.events(chat.id, after=last_event_id, follow=True):
            if event.type == "queue":
                kind, text = "message", event.data["content"]
            elif event.type == "park":
                kind, text = "waiting", event.data["reason"]
            elif event.type == "consume":
                run = await rt.get(event.data["run"])
                kind, text = "reply", run.output if run.status == "succeeded" else run.status
            else:
                continue
            yield f"id: {event.number}\nevent: {kind}\ndata: {json.dumps(text)}\n\n"

    await chat.get()
    return StreamingResponse(lines(), media_type="text/event-stream")


@app.get("/approvals")
async def approvals(x_tenant: Name, x_staff: Name) -> list[dict]:
    own = [each for each in await rt.pending(kind="approval") if each.context["tenant"] == x_tenant]
    return [{"id": each.id, "tool": each.tool, "args": each.args} for each in own]


@app.post("/approvals/{id}")
async def decide(id: str, approve: bool, x_tenant: Name, x_staff: Name) -> str:
    return (
        await (rt.approve if approve else rt.deny)(id, by=json.dumps([x_tenant, x_staff]))
    ).status


@app.exception_handler(exagent.ExAgentError)
async def explain(_: Request, error: exagent.ExAgentError) -> JSONResponse:
    statuses = {
        exagent.NotFound: 404,
        exagent.NotAuthorized: 404,
        exagent.QueueFull: 429,
        exagent.StoreError: 503,
    }
    status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 409)
    return JSONResponse({"error": type(error).__name__}, status)
