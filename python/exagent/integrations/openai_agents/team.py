"""Copies an agent, and all that it can hand off to, with steps in place of models and tools."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from agents import (
    Agent,
    AgentOutputSchema,
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    RunContextWrapper,
    Tool,
    ToolOriginType,
)

from exagent import DefinitionError
from exagent.adapters import Prices, StepOptions, ToolTable
from exagent.integrations.openai_agents.entry import ENTRY
from exagent.integrations.openai_agents.final_output import final_output
from exagent.integrations.openai_agents.guardrails import input_step, output_step
from exagent.integrations.openai_agents.handoffs import handoff_step
from exagent.integrations.openai_agents.mcp_servers import WatchedServer
from exagent.integrations.openai_agents.models import DurableModel
from exagent.integrations.openai_agents.refusals import check_agent, check_hosted_tool, origin_of
from exagent.integrations.openai_agents.tools import DurableCall, tool_step


class Team:
    """The copies of the agents of one workflow."""

    def __init__(
        self,
        first: Agent[Any],
        others: Sequence[Agent[Any]],
        tools: Mapping[str, StepOptions] | None,
        price: Prices,
    ) -> None:
        self.table, self._price = ToolTable(tools, ("agents",)), price
        self._listed = set(tools or ())
        self._agents = _reached_from([first, *others])
        self._copies = {id(agent): self._copy(agent) for agent in self._agents}
        # Handoffs may form a cycle, so they are added once all the copies exist.
        for agent in self._agents:
            self._copies[id(agent)].handoffs = [*map(self._handoff, agent.handoffs)]
        self.first = self._copies[id(first)]

    @property
    def output_type(self) -> Any:
        """Any of the agents may have the last word."""
        types = [_output_type(agent) for agent in self._agents]
        return Any if Any in types else reduce(operator.or_, types)

    @property
    def has_unseen_tools(self) -> bool:
        """Whether some tools are known only inside a run."""
        return any(
            agent.mcp_servers or type(agent).get_all_tools is not Agent.get_all_tools
            for agent in self._agents
        )

    async def check_names(self, deps: object) -> None:
        """List the agents' tools if the options name one that has not been seen yet."""
        if not self._listed.issubset(self.table.names):
            for each in self._copies.values():
                await each.get_all_tools(RunContextWrapper(deps))
            self.table.check_names(self.table.names)

    def _copy(self, agent: Agent[Any]) -> Agent[Any]:
        check_agent(agent)
        # A model's name stays, since the SDK chooses the default settings by it.
        changes: dict[str, Any] = {}
        if isinstance(agent.model, Model):
            changes["model"] = DurableModel(agent.model, self._price)
        if agent.model_settings.timeout:
            changes["model_settings"] = dataclasses.replace(agent.model_settings, timeout=None)
        if agent.tool_use_behavior != "run_llm_again":
            changes["tool_use_behavior"] = partial(final_output, agent.tool_use_behavior)
        twin = agent.clone(
            tools=[self._tool(each) for each in agent.tools],
            mcp_servers=[WatchedServer(each) for each in agent.mcp_servers],
            mcp_config=agent.mcp_config | {"tool_needs_approval": False},
            input_guardrails=[input_step(each, self.table) for each in agent.input_guardrails],
            output_guardrails=[output_step(each, self.table) for each in agent.output_guardrails],
            **changes,
        )
        list_tools, asks_for_mcp = twin.get_all_tools, agent.mcp_config.get("tool_needs_approval")

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            """The SDK calls this at the start of each of the agent's turns."""
            ENTRY.get().agent, ENTRY.get().results = agent, {}
            tools = await list_tools(run_context)
            for each in tools if asks_for_mcp else ():
                if isinstance(each, FunctionTool) and origin_of(each) is ToolOriginType.MCP:
                    each.needs_approval = True  # The SDK makes these anew for each turn.
            return [*map(self._tool, tools)]

        twin.get_all_tools = get_all_tools  # type: ignore[method-assign]
        return twin

    def _tool(self, tool: Tool) -> Tool:
        if not isinstance(tool, FunctionTool):
            check_hosted_tool(tool)
        elif not isinstance(tool.on_invoke_tool, DurableCall):
            return tool_step(tool, self.table)
        return tool

    def _handoff(self, to: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(to, Agent):
            return self._copies[id(to)]
        named = [agent for agent in self._agents if agent.name == to.agent_name]
        if len(named) != 1:
            raise DefinitionError(
                f"The handoff {to.tool_name} needs one agent named {to.agent_name!r}, and "
                f"{len(named)} are known. Give its target as `durable(..., agents=[target])`, "
                "under a name that no other agent has."
            )
        return handoff_step(to, named[0], self._copies[id(named[0])], self.table)


def _reached_from(agents: list[Agent[Any]]) -> list[Agent[Any]]:
    found: dict[int, Agent[Any]] = {}
    while agents:
        if id(agent := agents.pop(0)) not in found:
            found[id(agent)] = agent
            agents += (each for each in agent.handoffs if isinstance(each, Agent))
    return [*found.values()]


def _output_type(agent: Agent[Any]) -> Any:
    declared = agent.output_type
    if isinstance(declared, AgentOutputSchemaBase):
        return declared.output_type if isinstance(declared, AgentOutputSchema) else Any
    return declared or str
