"""Times one runtime on workflows of trivial durable steps, and prints a line of JSON.

Each step is a write that adds one to a number. The peers commit its result, and no intent.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.workload import Batch, Workload, on_loop, on_threads


async def add(n: int) -> int:
    return n + 1


@contextmanager
def exagent(work: Workload) -> Iterator[Batch]:
    from exagent import AsyncRuntime, Context, tool, workflow

    step, runtime = tool(add), AsyncRuntime(work.postgres or work.database)

    @workflow
    async def count(ctx: Context) -> int:
        n = 0
        for _ in range(work.turns):
            n = await ctx.run(step, {"n": n})
        return n

    async def one(id: str) -> int:
        return (await runtime.run(count, None, id=id)).output

    with asyncio.Runner() as runner:
        yield on_loop(runner, one)
        runner.run(runtime.close())


@contextmanager
def dbos(work: Workload) -> Iterator[Batch]:
    from dbos import DBOS, SetWorkflowID

    from bench.drivers.dbos_loop import launched

    step = DBOS.step(name="add")(lambda n: n + 1)

    @DBOS.workflow()
    def count() -> int:
        n = 0
        for _ in range(work.turns):
            n = step(n)
        return n

    def one(id: str) -> int:
        with SetWorkflowID(id):
            return count()

    with launched(work.database, work.postgres), on_threads(work, one) as batch:
        yield batch


@contextmanager
def dbos_async(work: Workload) -> Iterator[Batch]:
    from dbos import DBOS, SetWorkflowID

    from bench.drivers.dbos_loop import launched

    step = DBOS.step()(add)

    @DBOS.workflow()
    async def count() -> int:
        n = 0
        for _ in range(work.turns):
            n = await step(n)
        return n

    async def one(id: str) -> int:
        with SetWorkflowID(id):
            return await count()

    with asyncio.Runner() as runner, launched(work.database, work.postgres):
        yield on_loop(runner, one)


@contextmanager
def absurd(work: Workload) -> Iterator[Batch]:
    """It has no way to run a task but a worker's, so the time includes spawning and claiming."""
    from absurd_sdk import AsyncAbsurd

    control = Path(sys.executable).with_name("absurdctl")
    subprocess.run([control, "init", "-d", work.postgres], check=True, capture_output=True)
    app, results = AsyncAbsurd(work.postgres), []

    @app.register_task("count")
    async def count(runs: int, ctx) -> int:
        n = 0
        for _ in range(work.turns):
            n = await ctx.step("add", lambda n=n: add(n))
        results.append(n)
        if len(results) == runs:
            app.stop_worker()
        return n

    async def batch(ids: Sequence[str]) -> list[int]:
        results.clear()
        for id in ids:
            await app.spawn("count", len(ids), idempotency_key=id)
        await app.start_worker(concurrency=len(ids), poll_interval=0.001)
        return results

    with asyncio.Runner() as runner:
        runner.run(app.create_queue())
        yield lambda ids: runner.run(batch(ids))
        runner.run(app.close())


RUNTIMES = {"exagent": exagent, "dbos": dbos, "dbos-async": dbos_async, "absurd": absurd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5, help="after one that is not counted")
    parser.add_argument("--postgres")
    args, samples = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder, "store.db"), args.steps, args.concurrency, 0, args.postgres)
        with RUNTIMES[args.runtime](work) as batch:
            for _ in range(args.repeats + 1):
                started = time.perf_counter()
                results = batch([uuid.uuid4().hex for _ in range(args.concurrency)])
                samples.append((time.perf_counter() - started) / args.steps / args.concurrency)
                if results != [args.steps] * args.concurrency:
                    raise AssertionError(f"{args.runtime} gave {results}")
    print(json.dumps({"us_per_step": round(statistics.median(samples[1:]) * 1e6, 1)}))


if __name__ == "__main__":
    main()
