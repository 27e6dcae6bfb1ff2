"""exagent with its default settings, but for `max_steps`."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.workload import Batch, Workload, on_loop, on_threads
from exagent import Agent, AsyncRuntime, Budget, ModelRequest, Price, Runtime, ToolCall
from exagent.testing import FunctionModel


def agent(work: Workload, fetch) -> Agent:
    async def model(request: ModelRequest) -> str | ToolCall:
        history, turn = request.messages, request.step
        answer = work.model(turn, history[-1].content)
        return answer or ToolCall("fetch", {"run": history[0].content, "turn": turn}, f"c{turn}")

    return Agent("peers", FunctionModel(model, price=Price(1, 5)), tools=[fetch], max_steps=10**6)


@contextmanager
def _on_async_runtime(
    work: Workload, *store: str | Path, accounts: tuple[str, ...] = ()
) -> Iterator[Batch]:
    async def fetch(run: str, turn: int) -> str:
        return work.tool(run, turn)

    async def one(run: str) -> str:
        return (await runtime.run(looping, run, id=run, accounts=accounts)).output

    looping, runtime = agent(work, fetch), AsyncRuntime(*store)
    with asyncio.Runner() as runner:
        for name in accounts:
            runner.run(runtime.set_account(name, Budget(usd=10**5), per="month", by="bench"))
        yield on_loop(runner, one)
        runner.run(runtime.close())


def asynchronous(work: Workload):
    return _on_async_runtime(work, work.postgres or work.database)


def on_an_account(work: Workload):
    return _on_async_runtime(work, work.postgres or work.database, accounts=("acme",))


def in_memory(work: Workload):
    return _on_async_runtime(work)


@contextmanager
def blocking(work: Workload) -> Iterator[Batch]:
    def fetch(run: str, turn: int) -> str:
        return work.tool(run, turn)

    looping = agent(work, fetch)
    with (
        Runtime(work.postgres or work.database) as runtime,
        on_threads(work, lambda run: runtime.run(looping, run, id=run).output) as batch,
    ):
        yield batch
