"""The pieces with which another framework's agent runs under exagent's promises.

An adapter is a workflow that runs the framework's own loop, and makes each of its model requests
and tool calls a step. `docs/adapters.md` builds one.
"""

from exagent.adapters.model_steps import ModelInfo, ModelSteps
from exagent.adapters.prices import Prices, price_of
from exagent.adapters.tool_steps import CallResult, StepOptions, ToolStep, ToolTable
from exagent.adapters.workflows import AdapterOptions, agent_workflow
from exagent.models.prices import Pricing, list_price

__all__ = [
    "AdapterOptions",
    "CallResult",
    "ModelInfo",
    "ModelSteps",
    "Prices",
    "Pricing",
    "StepOptions",
    "ToolStep",
    "ToolTable",
    "agent_workflow",
    "list_price",
    "price_of",
]
