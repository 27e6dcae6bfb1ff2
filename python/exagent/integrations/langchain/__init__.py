"""Runs a LangChain agent as a workflow, in which each model request and tool call is a step."""

from exagent import DefinitionError

try:
    import langchain.agents  # noqa: F401
except ImportError:
    raise DefinitionError(
        "This needs langchain: install exagent with its extra `langchain`."
    ) from None

from exagent.integrations.langchain.agent import durable
from exagent.integrations.langchain.models import stepped

__all__ = ["durable", "stepped"]
