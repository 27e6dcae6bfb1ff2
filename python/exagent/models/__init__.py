"""The `Model` protocol, its adapters and their prices."""

from exagent.models.model import Model
from exagent.models.openai_chat import OpenAIChat
from exagent.models.prices import Price

__all__ = ["Model", "OpenAIChat", "Price"]
