import dataclasses
import enum
import uuid
from collections import OrderedDict, deque, namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import attrs
import pydantic
import pytest

from exagent import Budget, InvalidInput, UserMessage
from exagent.values.log import Log
from exagent.values.money import dollars, from_pico, to_pico
from exagent.values.normalise import normalise
from exagent.values.text import clip


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Plain:
    when: date


@attrs.frozen
class Frozen:
    inner: Plain


class Checked(pydantic.BaseModel):
    tags: set[str]
    amount: Decimal = pydantic.Field(alias="sum")


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (datetime(2020, 1, 2, tzinfo=UTC), "2020-01-02T00:00:00Z"),
        (timedelta(seconds=90), "PT1M30S"),
        (Decimal("1.10"), "1.10"),
        (float("-inf"), "-Infinity"),
        (bytearray(b"\xff"), "/w=="),
        ("\ufeff\ud83d\ude00 \ud83d", "\ufeff😀 \ufffd"),
        (Colour.RED, "red"),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (Path("a/b"), "a/b"),
        ({None: 1, (1, 2): 2, Colour.RED: 3}, {"null": 1, "[1,2]": 2, "red": 3}),
        (OrderedDict(b=deque([1]), a={}.values()), {"b": [1], "a": []}),
        (namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        (Frozen(Plain(date(2020, 1, 2))), {"inner": {"when": "2020-01-02"}}),
        (Checked(tags={"b", "c", "a"}, sum=1), {"tags": ["a", "b", "c"], "sum": "1"}),
        (pydantic.SecretStr("key"), "**********"),
    ],
)
def test_values_become_json_once(value, stored):
    assert repr(normalise(value)) == repr(stored) == repr(normalise(stored))


def test_what_cannot_be_stored_is_named():
    cycle = {}
    cycle["self"] = cycle
    for value, cause in [
        (object(), "no JSON form"),
        (iter(int, 1), "never end"),
        (cycle, "contains itself"),
        ({1: 0, "1": 0}, "two keys"),
        (2**9000, "bits"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            normalise(value)


def test_clipping_counts_bytes_and_keeps_characters_whole():
    assert [clip("éééé", size) for size in (8, 7, 6)] == ["éééé", "éé…", "é…"]


@pytest.mark.parametrize("typed", ["0.50", "$0.50", " $ .5 ", "0.5 USD", 0.5, Decimal("0.5")])
def test_dollars_as_people_type_them(typed):
    assert Budget(usd=typed).usd == Decimal("0.5")


def test_money_is_exact():
    assert dollars("$1,200.10") == Decimal("1200.10")
    assert str(from_pico(to_pico(dollars(0.1)) * 3)) == "0.30"


@pytest.mark.parametrize(
    "limits",
    [{"usd": "0,50"}, {"usd": "0,500"}, {"usd": -1}, {"usd": "NaN"}, {"usd": True}, {"steps": -1},
     {"tokens": 1.5}, {"tokens": "9"}, {"seconds": float("nan")}, {"slot": 10}],
)  # fmt: skip
def test_a_bad_budget_is_refused(limits):
    with pytest.raises(InvalidInput):
        Budget(**limits)


def test_a_history_is_not_changed_by_those_that_grow_from_it():
    a, b, c = map(UserMessage, "abc")
    first = Log().plus(a)
    left, right = first.plus(b), first.plus(c)
    assert (first, left, right) == ([a], [a, b], [a, c])
    assert (first[-1], first[::-1], left[-2:]) == (a, [a], [a, b])
    with pytest.raises(IndexError):
        first[1]
