"""The definitions that one run is driven with."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from attrs import evolve

from exagent.core import Definition, NodePolicy
from exagent.core.types.policy import Policy
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.flows import Flow
from exagent.definitions.tools import Tool, Toolbox, Toolset
from exagent.definitions.tree import definitions_in
from exagent.values.messages import OUTPUT_TOOL, Message


def policy_of(root: Runnable) -> Policy:
    """The policy of an agent, flow or tool and of all below it, for a driver of `exagent.core`."""
    return Catalog(root).policy


class Catalog:
    """A root and every definition that it can start. With no root, a run can only be closed."""

    def __init__(self, root: Runnable | None) -> None:
        self.root = root
        self.policy: dict[Definition, NodePolicy] = {}
        self.agents: dict[Definition, Agent[Any]] = {}
        self.flows: dict[Definition, Flow] = {}
        self.tools: dict[Definition, dict[str, Tool]] = {}
        self.call_ids: Container[str] = ()
        """The ids of the calls in the earlier messages of a conversation."""
        if root is not None:
            self.add(root, "")

    def add(self, root: Runnable, scope: str) -> list[Definition]:
        """Add a root and all below it, and return their keys.

        `scope` prefixes the names, so that what `ctx.run` brings collides with nothing.
        """
        added = []
        for (kind, name), runnable in definitions_in(root, is_child=bool(scope)).items():
            added.append(key := (kind, scope + name))
            if isinstance(runnable, Agent):
                self._add_agent(key, runnable)
            elif isinstance(runnable, Flow):
                self.flows[key], self.policy[key] = runnable, runnable.policy
            elif not isinstance(runnable, AgentOrFlow):
                self.tools[key] = {name: runnable}
                self.policy[key] = NodePolicy(tools={name: runnable.policy})
        return added

    async def discover(
        self, keys: Iterable[Definition], open: Callable[[Toolset], Toolbox]
    ) -> None:
        """Put the tools that their servers now have in place of these agents' toolsets."""
        for key in list(keys):
            if (agent := self.agents.get(key)) and agent.toolsets:
                tools = dict(agent.tools_by_name)
                for toolset in agent.toolsets:
                    found = await open(toolset).tools({*tools, OUTPUT_TOOL})
                    tools |= {tool.spec.name: tool for tool in found}
                self._add_agent(key, evolve(agent, tools=tools.values()))

    def _add_agent(self, key: Definition, agent: Agent[Any]) -> None:
        self.agents[key], self.tools[key] = agent, agent.tools_by_name
        past = self.policy[key].past if key in self.policy else ()
        self.policy[key] = evolve(agent.policy, past=past) if past else agent.policy

    def recall(self, key: Definition, past: Sequence[Message], call_ids: Container[str]) -> None:
        """Give an agent the earlier messages of its conversation."""
        self.policy[key], self.call_ids = evolve(self.policy[key], past=past), call_ids

    def update(self, other: "Catalog") -> None:
        self.policy |= other.policy
        self.agents |= other.agents
        self.flows |= other.flows
        self.tools |= other.tools

    def remove(self, definitions: list[Definition]) -> None:
        for table in (self.policy, self.agents, self.flows, self.tools):
            for key in definitions:
                table.pop(key, None)
