"""The state of one entry of the workflow, since all runs share the copies of the agents."""

from contextvars import ContextVar
from typing import Any

from agents import Agent

from exagent import Context
from exagent.adapters import CallResult, ModelSteps


class Entry:
    """One pass through the SDK's loop."""

    def __init__(self, ctx: Context, agent: Agent[Any]) -> None:
        self.ctx, self.requests = ctx, ModelSteps(ctx)
        self.agent = agent
        """The user's agent whose turn it is. The SDK does not tell a model who is asking."""
        self.reasoning_tokens: dict[str, int] = {}
        """The size of each item of reasoning by its id, which may be all that is sent of it."""
        self.handoff_note = ""
        """What the model must be told about the latest handoff."""
        self.results: dict[str, CallResult] = {}
        """Those of this turn's calls, by their ids."""


ENTRY: ContextVar[Entry] = ContextVar("entry")
