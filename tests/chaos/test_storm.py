import pytest

from tests.chaos.storm import DATABASES, storm


@pytest.mark.parametrize("store", DATABASES)
def test_a_short_storm(store):
    counts = storm(store, kills=48, seed=1)
    reached = ("SIGSTOP", *DATABASES[store].faults, "takeovers", "retries", "poison runs")
    assert all(counts[each] for each in reached)
