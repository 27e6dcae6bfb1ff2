"""The application whose databases are kept here. It must never change, or its approvals would.

`python -m tests.release.shop` stores them for the present format, if they are not there yet.
"""

import asyncio
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import apsw

from exagent import Agent, AsyncRuntime, Budget, Context, Map, Participant, ToolCall, tool
from exagent._native import FORMAT
from exagent.testing import FunctionModel
from tests.support.servers import Postgres

HERE = Path(__file__).parent
SCHEMA = "kept"


@tool(approval=lambda order: order.startswith("big"))
def refund(ctx: Context, order: str, cents: int = 4000) -> str:
    """Refund an order."""
    ctx.deps.append(order)
    if order == "lost":
        raise ConnectionError("no reply")
    return f"{cents} for {order}"


def reply(request):
    last = request.messages[-1]
    if last.role == "user":
        return ToolCall("refund", {"order": last.content})
    return f"{last.content}, after {len(request.messages)} messages"


support = Agent("support", FunctionModel(reply), tools=[refund])
batch = Map("batch", support)
clerk = Participant(support, prompt=lambda _: "big turn", apply=lambda log, text: [*log, text])


async def fill(location):
    async with AsyncRuntime(location, deps=[]) as rt:
        await rt.run(support, "café", id="finished", context={"tenant": "acme"})
        await rt.run(support, "big", id="waiting")
        await rt.run(support, "lost", id="uncertain")
        await rt.run(support, "dear", id="exhausted", budget=Budget(steps=1))
        await rt.run(batch, ["one", "big two"], id="flow")
        await rt.submit(support, "later", id="ready")
        await rt.run(support, "old", id="pruned")
        await rt.prune("pruned")
        chat = rt.conversation(support, "chat")
        for message in ("first", "big second", "third"):
            await chat.chat(message)
        session = rt.session("session", participants=["user", clerk], state=[])
        await session.take_turn("user", lambda log: [*log, "hello"])
        await session.run_agents()


def keep(stem):
    asyncio.run(fill(scratch := stem.with_suffix(".db")))
    with closing(apsw.Connection(str(scratch))) as db:
        db.execute("VACUUM INTO ?", [str(stem.with_suffix(".sqlite3"))])
    subprocess.run(
        [sys.executable, "-m", "exagent", "--db", scratch, "export", stem.with_suffix(".jsonl")],
        check=True,
    )
    subprocess.run(["rm", "-r", *HERE.glob("*.db*")], check=True)
    with Postgres() as server:
        asyncio.run(fill(f"{server.address}?schema={SCHEMA}"))
        command = [server.programs / "pg_dump", "-On", SCHEMA, "-f", stem.with_suffix(".sql")]
        subprocess.run([*command, server.address], check=True)


if __name__ == "__main__" and not list(HERE.glob(f"format-{FORMAT}.*")):
    keep(HERE / f"format-{FORMAT}")
