"""The definitions that one run is driven with."""

from collections.abc import Callable
from typing import Any, TypeAlias

from exagent.core.policy import NodePolicy, Policy
from exagent.core.work import Definition
from exagent.definitions.agent import Agent
from exagent.definitions.tools import Tool, as_tool

Runnable: TypeAlias = Agent | Tool


def as_runnable(item: Runnable | Callable[..., Any]) -> Runnable:
    return item if isinstance(item, Agent) else as_tool(item)


def identify(runnable: Runnable) -> Definition:
    return ("agent", runnable.name) if isinstance(runnable, Agent) else ("tool", runnable.spec.name)


class Catalog:
    """A root and all that it can start. With no root, a run can only be closed."""

    def __init__(self, root: Runnable | None) -> None:
        self.agents: dict[str, Agent] = {}
        self.tools: dict[Definition, dict[str, Tool]] = {}
        policy: dict[Definition, NodePolicy] = {}
        if isinstance(root, Agent):
            self.agents[root.name] = root
            self.tools[identify(root)] = root.tools_by_name
            policy[identify(root)] = root.policy
        elif root is not None:
            self.tools[identify(root)] = {root.spec.name: root}
            policy[identify(root)] = NodePolicy(tools={root.spec.name: root.policy})
        self.policy: Policy = policy
