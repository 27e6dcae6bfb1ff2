"""Other libraries' values are stored, and a part that cannot be costs only that part."""

import itertools
import sqlite3
import subprocess
import sys
from contextlib import closing
from email.message import EmailMessage
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pydantic
import pytest
import sqlalchemy

import exagent
from exagent import Budget, InvalidInput, Runtime, ToolCall, tool
from exagent.values.normalise import normalise
from tests.support import results, scripted

SALES = pd.DataFrame({"city": ["Bern", None], "n": [1, 2], "x": np.float32([0.1, np.nan])})
ROWS = [{"city": "Bern", "n": 1, "x": 0.1}, {"city": None, "n": 2, "x": None}]


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ([np.int64(3), np.uint8(4), np.bool_(True), np.str_("a")], [3, 4, True, "a"]),
        ([np.float32(0.1), np.float64(0.2), np.longdouble(0.5)], [0.1, 0.2, 0.5]),
        (np.float32([[0.1], [np.inf]]), [[0.1], ["Infinity"]]),
        ([np.array(2), np.array(np.float32(0.1))], [2, 0.1]),
        (np.ma.masked_array(np.float32([0.1, 2]), mask=[False, True]), [0.1, None]),
        (np.array(["2020-01-02", "NaT"], "M8[ns]"), ["2020-01-02T00:00:00", None]),
        (np.timedelta64(90 * 10**9, "ns"), "PT1M30S"),
        (np.array([(1, 0.5)], [("n", "i4"), ("x", "f4")]), [{"n": 1, "x": 0.5}]),
        ({np.int64(1): np.array([b"\xff"])}, {"1": ["/w=="]}),
        (SALES, ROWS),
        (SALES[SALES.n > 1], [{"index": 1, **ROWS[1]}]),
        (SALES.groupby("city")[["n"]].sum(), [{"city": "Bern", "n": 1}]),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), [{"id": 1, "id_2": 2}]),
        (SALES.n, [1, 2]),
        (pd.Series([False, False, True]).value_counts(), {"false": 2, "true": 1}),
        (SALES.city.value_counts(), {"Bern": 1}),
        (pd.Series([1, 2], ["a", "a"], name="n"), [{"index": "a", "n": n} for n in (1, 2)]),
        (next(SALES[["n"]].itertuples()), {"Index": 0, "n": 1}),
        (
            [SALES.columns, pd.array([1, None]), pd.Categorical(["a"])],
            [[*ROWS[0]], [1, None], ["a"]],
        ),
        ([pd.NaT, pd.NA, pd.Period("2020-01")], [None, None, "2020-01"]),
        (
            [pd.Timestamp("2020-01-02", tz="UTC"), pd.Timedelta("1h")],
            ["2020-01-02T00:00:00Z", "PT1H"],
        ),
    ],
)
def test_numpy_and_pandas(value, stored):
    assert repr(normalise(value)) == repr(stored)


def test_neither_is_imported():
    code = "import sys, decimal, exagent.values.normalise as n; n.normalise([decimal.Decimal(1)])"
    found = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"])
    assert not {b"numpy", b"pandas"} & set(found.split())


def test_rows_keep_their_column_names():
    query, row = "SELECT 1 AS id, 2 AS id, 'a' AS name", {"id": 1, "id_2": 2, "name": "a"}
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert normalise(db.execute(query).fetchall()) == [row]
    with (engine := sqlalchemy.create_engine("sqlite://")).connect() as db:
        assert normalise(db.exec_driver_sql(query).all()) == [row]
    engine.dispose()


@pytest.mark.parametrize("value", [ElementTree.fromstring("<a><b/></a>"), EmailMessage()])
def test_what_only_has_keys_is_no_row(value):
    with pytest.raises(InvalidInput, match="no JSON form"):
        normalise(value)


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 1


def cycle():
    value = {}
    value["a"] = value["b"] = value
    return value


class Holder(pydantic.BaseModel):
    held: Any


HUGE = {
    "shared lists": lambda: doubled(60),
    "shared text": lambda: ["x" * 10**6] * 10**6,
    "a range": lambda: range(10**30),
    "a view": lambda: np.broadcast_to(1, (10**6, 10**6)),
    "empty rows": lambda: np.empty((10**12, 0)),
    "in a model": lambda: Holder(held=doubled(60)),
}


@pytest.mark.parametrize("huge", HUGE)
def test_a_value_that_would_expand_past_its_limit_is_refused_unexpanded(huge):
    with pytest.raises(InvalidInput, match="limit is 262144"):
        exagent.run(scripted(["ok"]), "Go", context={"value": HUGE[huge]()})


@pytest.mark.parametrize(
    "bad", [object, itertools.count, lambda: 2**9000, cycle, lambda: nested(99), *HUGE.values()]
)
def test_one_bad_field_does_not_cost_the_receipt(bad):
    with Runtime() as rt:
        output = rt.call(tool(lambda: {"extra": bad(), "receipt": "R7"}, name="pay")).output
        inner = rt.call(tool(lambda: {"data": (bad(), "R8")}, name="pay")).output
    assert inner["data"][1] == "R8"
    assert (output["receipt"], "cannot be stored" in str(output["extra"])) == ("R7", True)


def test_a_bad_field_of_a_model_does_not_cost_the_receipt():
    class Payment(pydantic.BaseModel):
        receipt: str = pydantic.Field(serialization_alias="id")
        card: pydantic.SecretStr
        token: str = pydantic.Field(exclude=True)
        log: Any = None

        @pydantic.computed_field
        def customer(self) -> str:
            raise LookupError("the session is closed")

    payment = Payment(receipt="R7", card="4242", token="sk-1", log=doubled(60))
    with Runtime() as rt:
        output = rt.call(tool(lambda: payment, name="pay")).output
    assert output.keys() == {"id", "card", "log", "customer"}
    assert (output["id"], output["card"]) == ("R7", "**********")
    assert "too large" in output["log"]["omitted"]
    assert output["customer"]["omitted"].endswith("it raised LookupError")


def test_a_bad_key_does_not_cost_the_receipt():
    with Runtime() as rt:
        pay = tool(lambda: {object(): 1, "receipt": "R7", object(): 2}, name="pay")
        assert rt.call(pay).output == {"omitted key 1": 1, "receipt": "R7", "omitted key 2": 2}


def test_a_field_that_the_run_has_no_room_for_does_not_cost_the_receipt():
    pay = tool(lambda: {"receipt": "R7", "log": "x" * 60_000}, name="pay")
    run = exagent.run(
        scripted([ToolCall("pay"), "ok"], pay), "Go", budget=Budget(slot=4096, bytes=60_000)
    )
    ((_, result),) = results(run)
    assert (result["receipt"], result["log"]["size"], "omitted" in result) == ("R7", 60_003, True)


def test_shared_parts_within_the_limit_are_stored_whole():
    assert normalise(doubled(10)) == doubled(10)
