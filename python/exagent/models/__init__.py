"""The `Model` protocol, its adapters and their prices."""

from exagent.models.anthropic import Anthropic
from exagent.models.model import Model
from exagent.models.openai_chat import OpenAIChat
from exagent.models.openai_responses import OpenAIResponses
from exagent.models.prices import Price

__all__ = ["Anthropic", "Model", "OpenAIChat", "OpenAIResponses", "Price"]
