"""A support desk: customers chat, workers answer, and two of the staff approve each refund.

    uvicorn support_service:app                              # The web tier
    exagent --db support.db worker support_service:support   # A worker

Start any number of each, and kill them when you like. Open http://127.0.0.1:8000/login?name=u7 and
write "Refund A1". Then, in private windows, approve it as `name=team-lead` and as `name=finance`.
"""

import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, RedirectResponse

import exagent
from exagent import NOT_DONE, Agent, Approval, AsyncRuntime, Budget, Context, Done, ToolCall, tool
from exagent.testing import FunctionModel
from exagent.web import User, chat, console

BANK = Path("bank.txt")
STAFF = ("team-lead", "finance")


@tool(approval=Approval(approvers=2, summary=lambda order: f"Refund order {order}"))
def refund(ctx: Context, order: str) -> str:
    """Refund an order."""
    with BANK.open("a") as bank:
        print(ctx.idempotency_key, ctx.context["user"], order, file=bank)
    time.sleep(3)  # The bank is slow to answer. Kill the worker now.
    return f"{order} is refunded."


@refund.reconcile(settle=0)
def find_refund(ctx: Context, order: str) -> object:
    is_paid = BANK.exists() and ctx.idempotency_key in BANK.read_text().split()
    return Done(f"{order} is refunded.") if is_paid else NOT_DONE


def stand_in(request: exagent.ModelRequest) -> exagent.ModelResponse:
    """Needs no key. For a real model, give the agent "openai:gpt-6.2-sol" instead."""
    last, calls = request.messages[-1], ()
    text = last.text if last.role == "tool" else "I can refund an order. Write Refund, and its id."
    if last.role == "user" and last.text.lower().startswith("refund "):
        text = "I am sorry that it went wrong. I will ask for your money back."
        calls = (ToolCall("refund", {"order": last.text[len("refund ") :]}),)
    for word in re.findall(r"\s*\S+", text) if request.emit else ():
        request.emit.text(word)
        time.sleep(0.1)
    return exagent.ModelResponse(text, calls, usage=exagent.Usage(input_tokens=200))


model = FunctionModel(stand_in, price=exagent.Price(1, 5))
support = Agent("support", model, tools=[refund], compaction=exagent.Window(tokens=20_000))
rt = AsyncRuntime(os.environ.get("EXAGENT_DB", "support.db"))


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with rt:
        await rt.set_account("support", Budget(usd=50), per="day", by="deploy")
        yield


def customer(request: Request) -> User | None:
    return User(name) if (name := request.cookies.get("name")) else None


def staff(request: Request) -> User | None:
    name = request.cookies.get("name")
    return User(name, can=["approve", "deny", "resolve", "extend"]) if name in STAFF else None


app = FastAPI(lifespan=lifespan)
app.mount("/agents", console(rt, auth=staff))
app.mount("/chat", chat(rt, support, auth=customer, drive=False, accounts=["support"], queue=5))


@app.get("/login")
def login(name: str) -> RedirectResponse:
    """This believes any name, and stands for your own login. Replace it before you deploy."""
    response = RedirectResponse("agents/" if name in STAFF else "./")
    response.set_cookie("name", name, httponly=True)
    return response


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("support_chat.html"))
