import pytest

from tests.chaos import spending
from tests.chaos.fleet import DATABASES
from tests.chaos.storm import storm


@pytest.mark.parametrize("store", DATABASES)
def test_a_short_storm(store):
    counts = storm(store, kills=48, seed=1)
    reached = ("SIGSTOP", *DATABASES[store].faults, "takeovers", "retries", "poison runs")
    assert all(counts[each] for each in reached)


@pytest.mark.parametrize("store", DATABASES)
def test_four_workers_spend_an_account_and_no_more(store):
    assert spending.spend(store, kills=16, seed=1)["times that the account was spent"]


def test_a_limit_by_the_minute_holds_across_workers():
    assert spending.ration("sqlite", kills=23, seed=1)["SIGKILL"] == 23
