from tests.chaos.storm import storm


def test_a_short_storm():
    counts = storm(120, seed=1)
    assert all(counts[each] for each in ("SIGKILL", "SIGSTOP", "restart"))
