"""Has many runs in flight at once on a model that takes a second, and prints a line of JSON.

Each run makes two model requests and one write. A second runtime works beside them, and takes over
any run whose lease lapses.
"""

import asyncio
import json
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from exagent import Agent, AsyncRuntime, Context, Runtime, ToolCall
from exagent.journal import SQLiteStore
from exagent.journal.store import RunQuery
from exagent.testing import FunctionModel


async def crowd(database: Path, runs: int) -> dict:
    writes, flying = Counter(), [0, 0]

    async def model(request) -> str | ToolCall:
        await asyncio.sleep(1)
        return "done" if request.step else ToolCall("write")

    async def write(ctx: Context) -> None:
        writes[ctx.run_id] += 1

    async def one(id: str) -> str:
        flying[0] += 1
        flying[1] = max(flying)
        status = (await rt.run(agent, "Go", id=id)).status
        flying[0] -= 1
        return status

    agent, stop = Agent("a", FunctionModel(model), tools=[write]), asyncio.Event()
    async with AsyncRuntime(database) as rt:
        with Runtime(database, agents=[agent]) as rival:
            worker = asyncio.create_task(asyncio.to_thread(rival.work, stop=stop))
            started = time.perf_counter()
            statuses = await asyncio.gather(*map(one, map(str, range(runs))))
            seconds = time.perf_counter() - started
            stop.set()
            await worker
    store = SQLiteStore(database)
    lost = sum(head.fence > 1 for head in store.runs(RunQuery("default")))
    store.close()
    assert set(writes.values()) == {1}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    found = {"in_flight": flying[1], "finished": statuses.count("succeeded"), "leases_lost": lost}
    return found | {"seconds": round(seconds, 1), "peak_mb": peak}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(crowd(Path(folder, "store.db"), int(sys.argv[1])))))
