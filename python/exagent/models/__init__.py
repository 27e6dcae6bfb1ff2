"""The `Model` protocol, its adapters and their prices."""

from importlib import import_module
from typing import TYPE_CHECKING

from exagent.models.model import Model
from exagent.models.prices import Price

if TYPE_CHECKING:
    from exagent.models.anthropic import Anthropic
    from exagent.models.openai_chat import OpenAIChat
    from exagent.models.openai_responses import OpenAIResponses
else:
    _HOMES = {
        "Anthropic": "anthropic",
        "OpenAIChat": "openai_chat",
        "OpenAIResponses": "openai_responses",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'exagent.models' has no attribute {name!r}")
        return getattr(import_module(f"exagent.models.{_HOMES[name]}"), name)


__all__ = ["Anthropic", "Model", "OpenAIChat", "OpenAIResponses", "Price"]
