"""Times the console's pages and the chat's streams over HTTP, and prints a line of JSON.

Usage: python -m bench.web [POSTGRESQL_URL]

The web tier, the worker and this client are three processes. The store has 10,000 real requests, a
real run of 10,000 turns, and 1,000,000 copies of a finished run, spread over 20 agents and 30 days.
Each word that the model says is the time at which it said it.
"""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, timedelta
from pathlib import Path

import apsw
import httpx2
import psycopg
from fastapi import FastAPI

from bench.archive import COPY_COMMITS, COPY_HEADS
from exagent import Agent, AsyncRuntime, Budget, ModelResponse, Price, ToolCall, tool
from exagent.journal.postgres.sql import HEAD
from exagent.testing import FunctionModel, ScriptedModel
from exagent.web import User, chat, console
from tests.support import ROOT, free_port, is_listening, until

RUNS, REQUESTS, TURNS, STREAMS = 1_000_000, 10_000, 10_000, 1000
MS_APART = 30 * 86_400_000 // RUNS


async def tell_the_time(request) -> ModelResponse:
    """The message says how many words to say, and how far apart, once the file `go` exists."""
    count, pause = map(float, request.messages[-1].text.split())
    request.emit.text(said := "Ready ")
    while not os.path.exists("go"):
        await asyncio.sleep(1)
    for _ in range(int(count)):
        await asyncio.sleep(pause)
        request.emit.text(word := f"{time.time():.6f} ")
        said += word
    return ModelResponse(said)


clock = Agent("clock", FunctionModel(tell_the_time))


def make_app() -> FastAPI:
    async def auth(_: object) -> User:
        return User("bench", can="*")

    app, rt = FastAPI(), AsyncRuntime(os.environ["EXAGENT_DB"])
    app.mount("/agents", console(rt, auth=auth))
    app.mount("/chat", chat(rt, clock, auth=auth, drive=False))
    return app


async def fill(location: str) -> None:
    refund = tool(lambda order, cents: None, name="refund", approval=True)
    call = ToolCall("refund", {"order": "A1", "cents": 4000})
    asks = Agent("support", ScriptedModel([["I will refund it.", call]]), tools=[refund])
    step = tool(lambda n: n, name="step", effect="read")
    model = FunctionModel(lambda it: ToolCall("step", {"n": it.step}) if it.step < TURNS else "ok")
    async with AsyncRuntime(location) as rt:
        await rt.set_account("support", Budget(usd=100), by="bench")
        done = Agent("a", ScriptedModel(["ok"], price=Price(1, 5)))
        await rt.run(done, "Go", id="finished")
        for first in range(0, REQUESTS, 100):
            users = range(first, first + 100)
            await asyncio.gather(*(rt.run(asks, "Go", labels={"user": n % 50}) for n in users))
        await rt.run(Agent("long", model, tools=[step], max_steps=None), "Go", id="long")


def copy_runs(location: str) -> None:
    address, _, schema = location.partition("?schema=")
    created = f"created_at - {MS_APART} * ({RUNS} - CAST(n AS bigint))"
    in_hex = f"lpad(to_hex({created}), 12, '0')" if schema else f"printf('%012x', {created})"
    copied = HEAD.replace(" id, lifetime,", f" 'copy ' || n, {in_hex} || substr(lifetime, 13),")
    copied = copied.replace(" name,", " 'agent' || n % 20,")
    prefix = f"{schema}.exagent_" if schema else ""
    names = {"heads": f"{prefix}heads", "commits": f"{prefix}commits", "columns": HEAD}
    names["commit_columns"] = f"(head, revision, bytes, {'knows_format_2' if schema else 'origin'})"
    db = psycopg.connect(address, autocommit=True) if schema else apsw.Connection(location)
    with closing(db):
        for statement in (COPY_HEADS, COPY_COMMITS):
            db.execute(statement.format(runs=RUNS, copied=copied, **names))
        if schema:  # As autovacuum would have, over the time that so many runs take.
            db.execute("VACUUM ANALYZE")
            db.execute("CHECKPOINT")


def time_pages(address: str) -> dict[str, float]:
    with httpx2.Client(base_url=f"{address}/agents", timeout=60) as client:
        request, day = client.get("api/attention").json()[-1], date.today() - timedelta(20)
        pages = {
            "The inbox": "",
            "A later page of it": f"?after={request['id']}",
            "A request": f"request?id={request['id']}",
            "Runs": "runs",
            "Runs of a rare agent": "runs?agent=long",
            "Runs of an agent and a status that none has": "runs?agent=agent7&status=needs_human",
            "Runs of a day long ago": f"runs?since={day}&until={day}",
            "Runs of a label": "runs?label=user=7",
            "A run": f"run?id={request['run_id']}",
            "Spend": "spend",
            "Processes": "processes",
            f"A run of {TURNS:,} turns": "run?id=long",
        }
        figures = {}
        for name, path in pages.items():
            times = [client.get(path).raise_for_status().elapsed.total_seconds() for _ in range(9)]
            figures[f"{name}, ms"] = round(statistics.median(times) * 1000, 1)
    figures["That run when it is first opened, ms"] = round(times[0] * 1000)
    return figures


async def listen(port: int, thread: str, text: str, ready: list, delays: list[float]) -> None:
    """This reads the socket itself, since a client library would take most of the time."""
    message = {"id": "1", "role": "user", "content": text}
    body = json.dumps({"threadId": thread, "runId": "1", "messages": [message]})
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    headers = f"Host: bench\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /chat/ HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    while b"RUN_FINISHED" not in (line := await reader.readline()):
        if not line or b"RUN_ERROR" in line:
            raise RuntimeError(f"The stream has ended with {line!r}.")
        for word in json.loads(line[5:])["delta"].split() if b"_CONTENT" in line else ():
            ready.append(1) if word == "Ready" else delays.append(time.time() - float(word))
    writer.close()


async def time_streams(port: int, count: int, text: str, go: Path, pid: int) -> dict[str, float]:
    ready, delays, readers = [], [], []
    go.unlink(missing_ok=True)
    for number in range(count):
        readers.append(asyncio.create_task(listen(port, f"{count} {number}", text, ready, delays)))
        await asyncio.sleep(0.01)
    while len(ready) < count:
        await asyncio.sleep(0.1)
    await asyncio.sleep(5)
    before = processor_seconds(pid)
    await asyncio.sleep(5)
    idle = (processor_seconds(pid) - before) / 5
    go.touch()
    await asyncio.gather(*readers)
    assert len(delays) == count * int(text.split()[0])
    percentiles, what = statistics.quantiles(delays, n=100), f"{count:,} open"
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
    return {
        f"{what}: a delta's median delay, ms": round(percentiles[49] * 1000, 1),
        f"{what}: its 99th percentile, ms": round(percentiles[98] * 1000, 1),
        f"{what}: the web tier's share of a core while none speaks, %": round(idle * 100, 1),
        f"{what}: its memory, MB": round(resident / 1e6),
    }


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def started(folder: str, location: str, *arguments: object) -> Iterator[int]:
    environment = {**os.environ, "EXAGENT_DB": location, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def measure(folder: str, location: str) -> dict[str, float]:
    port, go = free_port(), Path(folder, "go")
    server = ("uvicorn", "--factory", "bench.web:make_app", "--port", port, "--log-level", "error")
    worker = ("exagent", "worker", "bench.web:clock", "--concurrency", STREAMS)
    with started(folder, location, *server) as pid, started(folder, location, *worker):
        until(lambda: is_listening(port))
        figures = asyncio.run(time_streams(port, 1, "300 0.02", go, pid))
        figures |= asyncio.run(time_streams(port, STREAMS, "40 0.5", go, pid))
        return time_pages(f"http://127.0.0.1:{port}") | figures


if __name__ == "__main__":
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with tempfile.TemporaryDirectory() as folder:
        location = f"{sys.argv[1]}?schema=web" if sys.argv[1:] else f"{folder}/runs.db"
        asyncio.run(fill(location))
        copy_runs(location)
        print(json.dumps(measure(folder, location)))
