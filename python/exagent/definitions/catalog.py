"""The definitions that one run is driven with."""

from exagent.core.policy import Definition, NodePolicy
from exagent.definitions.agent import Agent
from exagent.definitions.delegation import Delegating, Runnable
from exagent.definitions.flows import Flow
from exagent.definitions.tools import Tool
from exagent.definitions.tree import definitions_in


class Catalog:
    """A root and all that it can start. With no root, a run can only be closed."""

    def __init__(self, root: Runnable | None) -> None:
        self.root = root
        self.policy: dict[Definition, NodePolicy] = {}
        self.agents: dict[Definition, Agent] = {}
        self.flows: dict[Definition, Flow] = {}
        self.tools: dict[Definition, dict[str, Tool]] = {}
        if root is not None:
            self.add(root, "")

    def add(self, root: Runnable, scope: str) -> list[Definition]:
        """`scope` prefixes the names, so that what `ctx.run` brings collides with nothing."""
        added = []
        for (kind, name), runnable in definitions_in(root, is_child=bool(scope)).items():
            added.append(key := (kind, scope + name))
            if isinstance(runnable, Agent):
                self.agents[key], self.tools[key] = runnable, runnable.tools_by_name
                self.policy[key] = runnable.policy
            elif isinstance(runnable, Flow):
                self.flows[key], self.policy[key] = runnable, runnable.policy
            elif not isinstance(runnable, Delegating):
                self.tools[key] = {name: runnable}
                self.policy[key] = NodePolicy(tools={name: runnable.policy})
        return added

    def remove(self, definitions: list[Definition]) -> None:
        for table in (self.policy, self.agents, self.flows, self.tools):
            for key in definitions:
                table.pop(key, None)
