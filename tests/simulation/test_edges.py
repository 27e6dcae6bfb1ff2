"""Times one millisecond either side of each threshold. The worlds check every invariant."""

import pytest

from exagent.testing.simulation.process import LEASE
from tests.simulation import edges
from tests.simulation.edges import DEADLINE_MS, held_up

HALF_A_LEASE_MS = LEASE * 500


@pytest.mark.parametrize("place", edges.PLACES)
@pytest.mark.parametrize("kind", edges.TOOLS)
def test_an_owner_is_held_up_between_its_intent_and_its_call(kind, place):
    assert {world.bank.landed.total() for world in edges.all_held_up(kind, place)} <= {0, 1}


@pytest.mark.parametrize(
    ("kind", "place", "news", "last_ms"),
    [
        ("async", "before the answer", "cancel", 100),
        ("sync", "before the answer", "cancel", 100),
        ("sync", 2, "cancel", 100),
        ("sync", 2, "cancel and a jam", 100),
        ("async", 1, "cancel", HALF_A_LEASE_MS),
        ("async", 1, "deadline", DEADLINE_MS - 1),
        ("sync", 2, "deadline", DEADLINE_MS - 1),
    ],
)
def test_the_last_millisecond_in_which_a_call_starts_on_its_old_look(kind, place, news, last_ms):
    assert held_up(kind, place, last_ms, news).times_of("started") == [last_ms]
    assert held_up(kind, place, last_ms + 1, news).times_of("started") == []


@pytest.mark.parametrize("ms", [100, 101])
def test_a_thread_that_looks_again_and_finds_no_news_starts_the_same_attempt(ms):
    world = held_up("sync", 2, ms, "none")
    assert world.times_of("started") == [ms]
    assert world.state.decisions == held_up("sync", 2, 0, "none").state.decisions


@pytest.mark.parametrize("kind", edges.TOOLS)
def test_after_a_lost_acknowledgement_no_look_is_recent_enough(kind):
    assert held_up(kind, "after a lost answer", 0, "cancel").times_of("started") == []


def test_a_write_that_lands_at_the_very_end_of_settle_is_not_made_again():
    for world in edges.all_in_transit():
        assert (len(world.times_of("arrived")), len(world.times_of("started"))) == (1, 1)
        assert world.state.status == "succeeded"
