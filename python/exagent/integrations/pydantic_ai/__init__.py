"""Runs an agent of Pydantic AI as a workflow, through that framework's interface for engines."""

from exagent import DefinitionError

try:
    import pydantic_ai.durable_exec  # noqa: F401
except ImportError:
    raise DefinitionError(
        "This needs Pydantic AI: install exagent with its extra `pydantic-ai`."
    ) from None

from exagent.integrations.pydantic_ai.capability import Durability
from exagent.integrations.pydantic_ai.workflows import RunOptions, durable

__all__ = ["Durability", "RunOptions", "durable"]
