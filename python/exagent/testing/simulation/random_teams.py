"""A world of two random agents that hand off, keep a state, and have guards and toolsets."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from attrs import evolve

from exagent.core import view
from exagent.definitions.agent import Agent
from exagent.definitions.context import Context
from exagent.definitions.handoffs import Handoff
from exagent.definitions.hooks import Hooks
from exagent.definitions.tools import tool
from exagent.definitions.toolsets import Toolset
from exagent.runtime.host.machine import invoke
from exagent.testing.simulation.bank_world import bank_tool, world_of
from exagent.testing.simulation.process import Process
from exagent.testing.simulation.random_agents import AgentWorld, Plan, Script
from exagent.testing.simulation.stage import Database
from exagent.values.budget import Budget
from exagent.values.errors import RunError
from exagent.values.messages import Message, ToolCall, ToolResult

HISTORY = [
    {"role": "user", "content": "Pay."},
    {"role": "assistant", "tool_calls": [{"id": "h", "function": {"name": "write"}}]},
]
CALLS = [
    *(ToolCall("count", {"number": number}) for number in range(2)),
    *(ToolCall(name) for name in ("alias", "finish", "transfer_to_b")),
    ToolCall("helper", {"prompt": "go"}),
    ToolCall("long", id="long"),
    ToolCall("read_long_result", {"call_id": "long", "offset": 9}),
]
"""What a script of this world may have, besides the calls of the bank's tools."""


async def count(ctx: Context[Process], number: int = 0) -> str:
    seen = ctx.state["count"]
    ctx.state["count"] = await invoke(lambda: seen + 1)
    return world_of(ctx).bank.value()


async def long(ctx: Context[Process]) -> str:
    return world_of(ctx).bank.value((2000,))


async def nothing(ctx: Context[Process]) -> str:
    return world_of(ctx).bank.value()


def to_a_gated_write(call: ToolCall) -> ToolCall | None:
    return ToolCall("write_gated") if call.name == "alias" else None


@cache
def _tools(version: int) -> list[Any]:
    return [
        tool(count, effect="read", concurrent=True),
        tool(long, effect="read", max_result=100),
        tool(nothing, name="alias"),
        bank_tool("finish", version, final=True, reconciled=True),
    ]


@cache
def _step(version: int) -> Any:
    return bank_tool("checking", version, as_step=True, effect="read")


class TeamWorld(AgentWorld):
    """Only the first agent has permissions. The second follows the script too, and hands back."""

    def __init__(self, database: Database, seed: int, plan: Plan) -> None:
        super().__init__(database, seed, plan)
        self._has = {name: self.dice.random() < 0.4 for name in ("filter", "toolset", "guards")}
        self.bank.behaviours["return"] = 25
        self.options = {"history": HISTORY, "state": {"count": 0}}
        self._roots: dict[int, Agent[Any]] = {}

    def root(self, version: int) -> Agent[Any]:
        if version not in self._roots:
            self._roots[version] = super().root(version)
        return self._roots[version]

    def agent(
        self,
        name: str,
        script: Script,
        tools: list[Any],
        version: int,
        budget: Budget | None = None,
    ) -> Agent[Any]:
        one = super().agent(name, script, tools, version, budget)
        helper = evolve(
            super().agent("helper", [[ToolCall("count")]], _tools(version), version), max_steps=1
        )
        all_tools = [*tools, *_tools(version)]
        given = [Toolset(lambda: all_tools)] if self._has["toolset"] else all_tools

        async def verify(ctx: Context[Process]) -> Any:
            return await self._ask_a_child(ctx, version) and self.bank.value()

        async def guard(ctx: Context[Process], messages: Sequence[Message]) -> bool:
            refuses = 0.1 if messages[-1].role == "user" else 0.4
            return await self._ask_a_child(ctx, version) and self.dice.random() > refuses

        one = evolve(
            one,
            tools=[*given, helper.as_tool(on_exhausted="report")],
            hooks=[Hooks(before_tool=to_a_gated_write), *one.hooks],
            verify=verify if one.verify else None,
        )
        back = super().agent("b", [*script, [ToolCall("transfer_to_a")]], [], version)
        second: Agent[Any] = evolve(
            one,
            name="b",
            model=back.model,
            permissions=None,
            handoffs=[Handoff(lambda: first, on_handoff=tool(nothing, effect="read"))],
        )
        handoff = Handoff(
            second, on_handoff=nothing, filter=self._filter if self._has["filter"] else None
        )
        guards = guard if self._has["guards"] else None
        first = evolve(one, handoffs=[handoff], input_guard=guards, output_guard=guards)
        return first

    def contract(self, tool: Any, version: int) -> str:
        return self.root(version).hooked(tool.policy).contract

    def check(self) -> None:
        super().check()
        state = self.state
        if state.lifetime:
            assert state.user_state["count"] == state.patches, "kept-once: a change was lost"

    def settle(self) -> None:
        super().settle()
        counted = sum(
            type(message) is ToolResult and (message.name, message.status) == ("count", "succeeded")
            for node in view(self.state).nodes
            for message in node.messages
        )
        assert self.state.patches == counted, "kept-once: a change has no result, or a result none"

    async def _ask_a_child(self, ctx: Context[Process], version: int) -> bool:
        self.starts.invoked(ctx)
        with suppress(RunError):
            await ctx.run(_step(version), {"input": 1})
        return True

    def _filter(self, messages: list[Message]) -> list[Message]:
        if not self.is_calm and self.dice.random() < 0.1:
            raise OSError("The filter has failed.")
        return [each for each in messages if self.dice.random() < 0.5]
