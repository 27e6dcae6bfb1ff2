"""A state that is rebuilt from its parts gives the same decisions."""

from collections import Counter
from unittest.mock import patch

from hypothesis import HealthCheck, given, settings

from exagent.runtime.ownership import guests, owner
from exagent.testing.simulation.stage import IN_MEMORY
from tests.core.driver import decide_both_ways
from tests.simulation.soak import agent_worlds, tree_worlds
from tests.simulation.storms import play, seeds

ALL_CHECKS = [*HealthCheck]


def test_at_every_decision_of_a_random_run_under_faults():
    @settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=ALL_CHECKS)
    @given(make_world=agent_worlds(IN_MEMORY) | tree_worlds(IN_MEMORY), seed=seeds)
    def check(make_world, seed):
        play(make_world(seed=seed), seed, steps=60)
        decisions.update(owners=owners.call_count, guests=others.call_count)
        owners.reset_mock()
        others.reset_mock()

    decisions = Counter()
    with (
        patch.object(owner, "transition", wraps=decide_both_ways) as owners,
        patch.object(guests, "transition", wraps=decide_both_ways) as others,
    ):
        check()
    assert min(decisions.values()) >= 150
