"""Property tests of your own agent or store, under crashes, lost commits and rival owners."""

from importlib.util import find_spec

from exagent.values.errors import DefinitionError

if not find_spec("hypothesis"):
    raise DefinitionError("This needs Hypothesis: install exagent with its extra `testing`.")

from exagent.testing.simulation.machines import AgentMachine, Schedule, StoreMachine, schedules

__all__ = ["AgentMachine", "Schedule", "StoreMachine", "schedules"]
