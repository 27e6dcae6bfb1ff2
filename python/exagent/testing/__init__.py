"""For testing agents, and stores, without a provider."""

from exagent.testing.models import FunctionModel, ScriptedModel
from exagent.values.messages import ModelResponse, ToolCall

__all__ = ["FunctionModel", "ModelResponse", "ScriptedModel", "ToolCall"]
