"""For testing agents and stores, with no provider. `conformance` also needs pytest."""

import sys

from exagent.testing.clock import TestClock
from exagent.testing.faults import Fault, FaultyStore
from exagent.testing.models import FunctionModel, ScriptedModel
from exagent.testing.trials import Trial, fault_trials
from exagent.values.messages import ModelResponse, ToolCall

if pytest := sys.modules.get("pytest"):  # So that a failing store is told what differed.
    pytest.register_assert_rewrite("exagent.testing.conformance")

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
