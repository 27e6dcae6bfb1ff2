"""Tools for testing agents and stores without a provider. `conformance` also needs pytest."""

import sys

from exagent.testing.clock import TestClock
from exagent.testing.faults import Fault, FaultyStore
from exagent.testing.models import FunctionModel, ScriptedModel
from exagent.testing.replaying import ReplayMismatch, replay
from exagent.testing.trials import Trial, fault_trials
from exagent.values.messages import ModelResponse, ToolCall

# Have pytest show the differing values when a store fails a conformance test.
if pytest := sys.modules.get("pytest"):
    pytest.register_assert_rewrite("exagent.testing.conformance")

__all__ = [
    "Fault",
    "FaultyStore",
    "FunctionModel",
    "ModelResponse",
    "ReplayMismatch",
    "ScriptedModel",
    "TestClock",
    "ToolCall",
    "Trial",
    "fault_trials",
    "replay",
]
