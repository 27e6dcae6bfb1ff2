"""Times another framework's agent against `bench.provider`, and prints a line of JSON.

It runs bare, under exagent's adapter, or on its durable peer: DBOS for Pydantic AI and OpenAI
Agents, and LangGraph's checkpointer for LangChain. Both stores are SQLite. The tool is a write.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path

from bench.provider import serving
from bench.workload import Workload

Run = Callable[[], Awaitable[str]]


class Setup:
    """What each framework needs to make its agent and run it."""

    def __init__(self, how: str, url: str, work: Workload, stack: AsyncExitStack) -> None:
        self.how, self.url, self.work, self.stack = how, url, work, stack
        self.model = f"loop-{work.turns}"

    def tool(self, *, is_for_dbos: bool = False) -> Callable[[int], Awaitable[str]]:
        async def fetch(turn: int) -> str:
            """Fetch the data of a turn."""
            return self.work.tool("run", turn)

        if not is_for_dbos:
            return fetch
        from dbos import DBOS

        return DBOS.step()(fetch)

    async def on_exagent(self, workflow) -> Run:
        from exagent import AsyncRuntime

        rt = await self.stack.enter_async_context(AsyncRuntime(self.work.database))

        async def run() -> str:
            return (await rt.run(workflow, "Go")).output

        return run

    def on_dbos(self, run: Run) -> Run:
        from dbos import DBOS

        from bench.drivers.dbos_loop import launched

        durable = DBOS.workflow()(run)
        self.stack.enter_context(launched(self.work.database))
        return durable


async def pydantic_ai(setup: Setup) -> Run:
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from exagent.integrations.pydantic_ai import durable

    is_peer = setup.how == "peer"
    agent = Agent(
        OpenAIChatModel(setup.model, provider=OpenAIProvider(base_url=setup.url, api_key="none")),
        name="a",
        tools=[setup.tool(is_for_dbos=is_peer)],
        capabilities=[DBOSDurability()] if is_peer else [],
    )
    if setup.how == "exagent":
        return await setup.on_exagent(durable(agent))

    async def run() -> str:
        return (await agent.run("Go")).output

    return setup.on_dbos(run) if is_peer else run


async def openai_agents(setup: Setup) -> Run:
    import agents
    from dbos_openai_agents import DBOSRunner
    from openai import AsyncOpenAI

    from exagent.integrations.openai_agents import durable

    agents.set_tracing_disabled(True)
    is_peer, client = setup.how == "peer", AsyncOpenAI(base_url=setup.url, api_key="none")
    tool = agents.function_tool(setup.tool(is_for_dbos=is_peer))
    model = agents.OpenAIChatCompletionsModel(setup.model, client)
    agent = agents.Agent("a", model=model, tools=[tool])
    if setup.how == "exagent":
        return await setup.on_exagent(durable(agent, run_options={"max_turns": None}))

    async def run() -> str:
        runner = DBOSRunner if is_peer else agents.Runner
        return (await runner.run(agent, "Go", max_turns=None)).final_output

    return setup.on_dbos(run) if is_peer else run


async def langchain(setup: Setup) -> Run:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    from exagent.integrations.langchain import durable

    model = ChatOpenAI(model=setup.model, base_url=setup.url, api_key="none")
    arguments, options = {"model": model, "tools": [setup.tool()]}, {}
    if setup.how == "exagent":
        return await setup.on_exagent(durable(arguments))
    if setup.how == "peer":
        saver = AsyncSqliteSaver.from_conn_string(str(setup.work.database))
        arguments["checkpointer"] = await setup.stack.enter_async_context(saver)
        options = {"durability": "sync"}
    agent = create_agent(**arguments)

    async def run() -> str:
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        state = await agent.ainvoke({"messages": [("user", "Go")]}, config, **options)
        return state["messages"][-1].content

    return run


FRAMEWORKS = {"pydantic-ai": pydantic_ai, "openai-agents": openai_agents, "langchain": langchain}


async def measure(framework: str, how: str, url: str, work: Workload, repeats: int) -> float:
    async with AsyncExitStack() as stack:
        run, times = await FRAMEWORKS[framework](Setup(how, url, work, stack)), []
        for _ in range(1 + repeats):  # The first is a warm-up.
            work.tool_calls.clear()
            started = time.perf_counter()
            found = await run()
            times.append(time.perf_counter() - started)
            if (found, work.tool_calls["run"]) != (f"done:{work.turns}", work.turns):
                raise AssertionError(f"{framework} gave {found!r:.200}")
    return statistics.median(times[1:]) / work.turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("how", choices=["bare", "exagent", "peer"])
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with serving() as url, tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder, "store.db"), args.turns, 1, 1024)
        seconds = asyncio.run(measure(args.framework, args.how, url, work, args.repeats))
    print(json.dumps({"us_per_turn": round(seconds * 1e6)}))


if __name__ == "__main__":
    main()
