"""Measures what waiting runs cost a worker in another process, and prints a line of JSON.

Usage: python -m bench.waiting URL RUNS

Half of the runs sleep for a month, and half wait for a signal. Some of those are then signalled,
one at a time, and the step after the wait says when it began.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from datetime import timedelta

from exagent import AsyncRuntime, Context, Runtime, tool, workflow

IDLE_SECONDS = 10
WOKEN = 50


@tool
def report() -> None:
    print(time.monotonic(), time.process_time(), flush=True)


@workflow
async def patient(ctx: Context, sleeps: bool) -> None:
    await (ctx.sleep(timedelta(days=30)) if sleeps else ctx.wait_for("go"))
    await ctx.run(report)


async def fill(url: str, runs: int) -> None:
    async with AsyncRuntime(url) as rt:
        for first in range(0, runs, 500):
            numbers = range(first, min(first + 500, runs))
            made = await asyncio.gather(*(rt.run(patient, n % 2 == 1, id=str(n)) for n in numbers))
            assert {run.status for run in made} == {"waiting"}


def measure(url: str, runs: int) -> dict[str, float]:
    def wake(number: int) -> tuple[float, float]:
        """The seconds from sending the signal to the step, and the worker's processor time."""
        sent = time.monotonic()
        rt.signal(str(2 * number), "go")
        began, used = map(float, worker.stdout.readline().split())
        time.sleep(0.05)
        return began - sent, used

    asyncio.run(fill(url, runs))
    command = [sys.executable, "-m", "bench.waiting", url]
    with Runtime(url) as rt, subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            wake(0)
            delays, used = zip(*map(wake, range(1, WOKEN + 1)), strict=True)
            time.sleep(IDLE_SECONDS)
            idle = wake(WOKEN + 1)[1] - used[-1]
        finally:
            worker.kill()
    return {
        "idle_ms_per_second": idle * 1000 / IDLE_SECONDS,
        "median_wake_ms": statistics.median(delays) * 1000,
        "slowest_wake_ms": max(delays) * 1000,
    }


if __name__ == "__main__":
    if len(sys.argv) == 2:
        Runtime(sys.argv[1], agents=[patient]).work()
    else:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
