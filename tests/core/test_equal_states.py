"""A state that is rebuilt from its parts gives the same decisions."""

from unittest.mock import patch

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from exagent.runtime.ownership import guests, owner
from exagent.testing.simulation.stage import IN_MEMORY
from tests.core.driver import decide_both_ways
from tests.simulation.soak import agent_worlds, tree_worlds
from tests.simulation.storms import play


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=[*HealthCheck])
@given(make_world=agent_worlds(IN_MEMORY) | tree_worlds(IN_MEMORY), seed=st.integers(0, 2**32))
def test_at_every_decision_of_a_random_run_under_faults(make_world, seed):
    with (
        patch.object(owner, "transition", wraps=decide_both_ways) as owners,
        patch.object(guests, "transition", decide_both_ways),
    ):
        play(make_world(seed=seed), seed, steps=60)
    assert owners.called
