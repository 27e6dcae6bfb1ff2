"""Times one runtime against `bench.provider`, and prints a line of JSON.

exagent is durable, on SQLite. The peers store nothing, and their tracing is off.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from bench.provider import serving
from bench.workload import Workload

Fetch = Callable[[int], Awaitable[str]]
Calls = tuple[Callable[[], Awaitable[str]], Callable[[], Awaitable[list[str]]]]
"""One runs an agent to its answer, and the other gives the text deltas of a streamed run."""


def exagent(model: str, url: str, fetch: Fetch, database: Path) -> Calls:
    from exagent import Agent, AsyncRuntime, TextDelta
    from exagent.models import OpenAIChat

    agent = Agent("a", OpenAIChat(model, base_url=url), tools=[fetch], max_steps=None)
    rt = AsyncRuntime(database)

    async def run() -> str:
        return (await rt.run(agent, "Go")).output

    async def stream() -> list[str]:
        return [each.text async for each in rt.stream(agent, "Go") if isinstance(each, TextDelta)]

    return run, stream


def exagent_blocking(model: str, url: str, fetch: Fetch, database: Path) -> Calls:
    from exagent import Agent, Runtime, TextDelta
    from exagent.models import OpenAIChat

    agent = Agent("a", OpenAIChat(model, base_url=url), tools=[fetch], max_steps=None)
    rt = Runtime(database)

    async def run() -> str:
        return rt.run(agent, "Go").output

    async def stream() -> list[str]:
        return [each.text for each in rt.stream(agent, "Go") if isinstance(each, TextDelta)]

    return run, stream


def pydantic_ai(model: str, url: str, fetch: Fetch, _: Path) -> Calls:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key="none")
    agent = Agent(OpenAIChatModel(model, provider=provider), tools=[fetch])

    async def run() -> str:
        return (await agent.run("Go", usage_limits=UsageLimits(request_limit=None))).output

    async def stream() -> list[str]:
        async with agent.run_stream("Go") as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None)]

    return run, stream


def openai_agents(model: str, url: str, fetch: Fetch, _: Path) -> Calls:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    chat = agents.OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url, api_key="none"))
    agent = agents.Agent("a", model=chat, tools=[agents.function_tool(fetch)])

    async def run() -> str:
        return (await agents.Runner.run(agent, "Go", max_turns=10**6)).final_output

    async def stream() -> list[str]:
        events = agents.Runner.run_streamed(agent, "Go").stream_events()
        raw = (each.data async for each in events if each.type == "raw_response_event")
        return [each.delta async for each in raw if each.type == "response.output_text.delta"]

    return run, stream


RUNTIMES = {
    "exagent": exagent,
    "exagent-blocking": exagent_blocking,
    "pydantic-ai": pydantic_ai,
    "openai-agents": openai_agents,
}


async def measure(runtime: str, kind: str, size: int, repeats: int, url: str, folder: str) -> float:
    work = Workload(Path(folder, "store.db"), size, 1, 1024)

    async def fetch(turn: int) -> str:
        return work.tool("run", turn)

    run, stream = RUNTIMES[runtime](f"{kind}-{size}", url, fetch, work.database)
    times = []
    for _ in range(1 + repeats):  # The first is a warm-up.
        work.tool_calls.clear()
        started = time.perf_counter()
        found = await (run() if kind == "loop" else stream())
        times.append(time.perf_counter() - started)
        expected = (f"done:{size}", size) if kind == "loop" else (["word "] * size, 0)
        if (found, work.tool_calls["run"]) != expected:
            raise AssertionError(f"{runtime} gave {found!r:.200}")
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("kind", choices=["loop", "stream"])
    parser.add_argument("size", type=int, help="turns, or deltas")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with serving() as url, tempfile.TemporaryDirectory() as folder:
        seconds = asyncio.run(
            measure(args.runtime, args.kind, args.size, args.repeats, url, folder)
        )
    print(json.dumps({"ms": round(seconds * 1000, 1)}))


if __name__ == "__main__":
    main()
