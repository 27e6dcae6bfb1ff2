from datetime import timedelta

import pytest

from exagent.values.typed_text import duration


@pytest.mark.parametrize("text", ["1440m", "1440 Minutes", "1440MIN", "24H", " 1 day "])
def test_a_duration_may_be_spelt_in_many_ways(text):
    assert duration(text) == timedelta(days=1)


@pytest.mark.parametrize("text", ["1M", "1 M ", "1mo", "1 month", "1y", "1ms", "1", "1,5d"])
def test_one_that_could_mean_two_things_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        duration(text)
