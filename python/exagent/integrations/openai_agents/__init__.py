"""Runs an agent of the OpenAI Agents SDK under exagent's promises. See `docs/openai-agents.md`."""

from exagent import DefinitionError

try:
    import agents  # noqa: F401
except ImportError:
    raise DefinitionError(
        "This needs openai-agents: install exagent with its extra `openai-agents`."
    ) from None

from exagent.integrations.openai_agents.workflow import RunOptions, durable

__all__ = ["RunOptions", "durable"]
