"""For testing agents and stores, with no provider. `conformance` also needs pytest."""

from exagent.testing.clock import TestClock
from exagent.testing.faults import Fault, FaultyStore
from exagent.testing.models import FunctionModel, ScriptedModel
from exagent.testing.trials import Trial, fault_trials
from exagent.values.messages import ModelResponse, ToolCall

__all__ = [
    "Fault",
    "FaultyStore",
    "FunctionModel",
    "ModelResponse",
    "ScriptedModel",
    "TestClock",
    "ToolCall",
    "Trial",
    "fault_trials",
]
