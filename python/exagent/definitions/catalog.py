"""The definitions that one run is driven with."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from attrs import evolve

from exagent.core import Definition, NodePolicy
from exagent.core.types.policy import Policy, listed_as
from exagent.definitions.agent import Agent
from exagent.definitions.declared import look_up
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.flows import Flow
from exagent.definitions.permissions import check_matches, check_rules_of_teams
from exagent.definitions.tool_protocols import Tool, Toolbox, ToolServer
from exagent.definitions.tree import definitions_in
from exagent.definitions.workflows import Workflow
from exagent.values.messages import OUTPUT_TOOL

RECALLED = ("past", "past_cuts", "unknown_writes", "background")
"""The fields of a policy that say what came before a run, in its conversation or session."""


def policy_of(root: Runnable) -> Policy:
    """The policy of an agent, flow or tool and of all below it, for a driver of `exagent.core`."""
    return Catalog(root).policy


def declared_by(runnables: Iterable[object], name: str) -> Any:
    return look_up((getattr(each, "classes", {}) for each in runnables), name)


def _has_rules(runnable: Runnable) -> bool:
    return isinstance(runnable, AgentOrFlow) and bool(runnable.permissions)


class Catalog:
    """A root and every definition that it can start. With no root, a run can only be closed."""

    def __init__(self, root: Runnable | None) -> None:
        self.root = root
        self.policy: dict[Definition, NodePolicy] = {}
        self.agents: dict[Definition, Agent[Any]] = {}
        self.flows: dict[Definition, Flow | Workflow] = {}
        self.tools: dict[Definition, dict[str, Tool]] = {}
        self.call_ids: Container[str] = ()
        """The ids of the calls in the earlier messages of a conversation."""
        if root is not None:
            self.add(root, "")

    def add(self, root: Runnable, scope: str) -> list[Definition]:
        """Add a root and all below it, and return their keys.

        `scope` prefixes the names, so that what `ctx.run` brings collides with nothing.
        """
        added: list[Definition] = []
        found = definitions_in(root, is_child=bool(scope))
        has_rules = scope or (len(found) > 1 and any(map(_has_rules, found.values())))
        if has_rules:
            check_rules_of_teams(found.values())
        for (kind, name), runnable in found.items():
            if has_rules and isinstance(runnable, AgentOrFlow) and (scope or runnable is not root):
                added.append(("gate", scope + name))
                self.policy[added[-1]] = runnable.gate()
            added.append(key := (kind, scope + name))
            if isinstance(runnable, Agent):
                self._add_agent(key, runnable)
            elif isinstance(runnable, Flow):
                self.flows[key], self.policy[key] = runnable, runnable.policy
            elif isinstance(runnable, Workflow):
                self.flows[key], self.policy[key] = runnable, runnable.policy
                self.tools[key] = {name: runnable.body}
            elif not isinstance(runnable, AgentOrFlow):
                self.tools[key] = {name: runnable}
                self.policy[key] = NodePolicy(tools={name: runnable.policy})
        return added

    async def discover(
        self, keys: Iterable[Definition], open: Callable[[ToolServer], Toolbox]
    ) -> None:
        """Put the tools that their servers now have in place of these agents' servers."""
        listed: dict[str, Runnable] = {}
        keys = list(keys)
        for key in keys:
            if (agent := self.agents.get(key)) and agent.servers:
                tools = [each for each in agent.tools if each not in agent.servers]
                names = {*agent.tools_by_name, OUTPUT_TOOL}
                for server in agent.servers:
                    tools += (found := await open(server).tools(names))
                    names |= {tool.spec.name for tool in found}
                listed[agent.name] = agent = evolve(agent, tools=tools)
                self._add_agent(key, agent)
        for key in keys if listed else ():
            if (holder := self.agents.get(key) or self.flows.get(key)) and holder.permissions:
                below = definitions_in(holder).items()
                check_matches(
                    holder,
                    (listed.get(n, each) if k == "agent" else each for (k, n), each in below),
                )

    def declared(self, name: str) -> Any:
        """What the hints of these definitions declare under a name from a stored value's types."""
        tools = (tool for each in self.tools.values() for tool in each.values())
        return declared_by([*self.agents.values(), *self.flows.values(), *tools], name)

    def _add_agent(self, key: Definition, agent: Agent[Any]) -> None:
        self.agents[key], self.tools[key] = agent, agent.tools_by_name
        before, self.policy[key] = self.policy.get(key), agent.policy
        if before:
            recalled = {name: getattr(before, name) for name in RECALLED}
            self.policy[key] = evolve(self.policy[key], **recalled)

    def recall(self, call_ids: Container[str] = (), **recalled: Any) -> None:
        """Give the root, and all it may hand off to, these fields of `RECALLED`."""
        for member in self.root.team if isinstance(self.root, AgentOrFlow) else ():
            self.policy[member.definition] = evolve(self.policy[member.definition], **recalled)
        self.call_ids = call_ids

    def offer(self, key: Definition, node: int, tools: Sequence[Tool]) -> None:
        """Give one node of an agent the tools that its toolsets have just given for that node."""
        agent, policy, own = self.agents[key], self.policy[key], listed_as(key, node)
        agent.check_names([*agent.own_tools, *tools])
        added = {tool.spec.name: agent.hooked(tool.policy) for tool in tools}
        self.agents[own], self.policy[own] = agent, evolve(policy, tools={**policy.tools, **added})
        self.tools[own] = self.tools[key] | {tool.spec.name: tool for tool in tools}

    def update(self, other: "Catalog") -> None:
        self.policy |= other.policy
        self.agents |= other.agents
        self.flows |= other.flows
        self.tools |= other.tools

    def remove(self, definitions: list[Definition]) -> None:
        for table in (self.policy, self.agents, self.flows, self.tools):
            for key in definitions:
                table.pop(key, None)
