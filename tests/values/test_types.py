"""A value that passes from the user's code to the user's code arrives as it was, or is refused."""

import collections
import dataclasses
import enum
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, field_validator

from exagent import (
    Agent,
    Context,
    Done,
    Hooks,
    InvalidInput,
    Map,
    NeedsHuman,
    Parallel,
    Participant,
    Pipeline,
    Runtime,
    Step,
    ToolCall,
    tool,
)
from exagent.definitions.typed_values import keep, restore
from exagent.testing import ScriptedModel
from tests.support import results, scripted

PLAIN = {
    "price": Decimal("12.50"),
    "at": datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Zurich")),
    "times": (date(2027, 1, 2), time(1, 2), timedelta(days=400, microseconds=1)),
    "ids": {uuid.UUID(int=7)},
    "data": [b"\xff\x00", Path("a/b")],
    "by": {1: "a", (2, Decimal(3)): "b"},
    "counts": collections.Counter("aa"),
    "lists": collections.defaultdict(list, a=[1]),
}


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: Decimal


@attrs.frozen
class Scaled:
    cents: int = attrs.field(converter=lambda dollars: dollars * 100)


class Patch(BaseModel):
    cents: int
    email: str | None = None
    more: Any = None

    @field_validator("cents")
    @classmethod
    def scale(cls, dollars):
        return dollars * 100


@dataclasses.dataclass
class Order:
    colour: Colour
    point: Point
    scaled: Scaled
    patch: Patch


ORDER = Order(Colour.RED, Point(Decimal(1)), Scaled(2), Patch(cents=3, more={"at": Decimal(4)}))
GATE = tool(lambda: None, name="gate", approval=True)


def is_same(one, other):
    return one == other and repr(one) == repr(other)


leaves = st.one_of(
    st.none(), st.integers(), st.text("a.#é"), st.floats(), st.decimals(), st.binary(), st.uuids(),
    st.dates(), st.times(), st.timedeltas(), st.datetimes(timezones=st.sampled_from([None, UTC])),
)  # fmt: skip


@given(
    st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner)
        ),
        max_leaves=8,
    )
)
def test_what_needs_no_hint_comes_back_from_its_json_and_notes(value):
    assert repr(restore(*keep(value))) == repr(value)


@pytest.mark.parametrize("value", [PLAIN, ORDER], ids=["without hints", "declared"])
def test_a_value_arrives_as_it_was_by_every_path_and_in_a_new_process(store, value):
    got = []

    def note(value):
        got.append(value)
        return value

    @tool(effect="read")
    def make() -> Order | dict:
        return value

    @tool(effect="read")
    async def through(ctx: Context, item):
        return note(await ctx.run(note, {"value": item}))

    flow = Pipeline(
        "p",
        [
            make,
            GATE,
            Step(
                Map("each", through, merge=note),
                input=lambda first, done: [note(first), done["make"]],
            ),
            Parallel(
                "both", {"a": note}, on_error="collect", merge=lambda it: it["a"]["output"][1]
            ),
        ],
    )
    with Runtime(store) as rt:
        rt.approve(rt.run(flow, value, id="r").pending[0].id, by="ops")
    with Runtime(store, agents=[flow]) as rt:
        got.append(rt.resume("r").output)
    assert [is_same(each, value) or is_same(each, [value, value]) for each in got] == [True] * 8
    assert value is PLAIN or got[-1].patch.model_fields_set == {"cents", "more"}


def test_context_and_a_sessions_state_keep_their_types(store):
    seen = []
    look = tool(lambda ctx: seen.append(ctx.context), name="look")
    for change in (None, lambda state: state["lists"]["b"].append(state["price"] * 2)):
        with Runtime(store, deps=seen.append) as rt:
            run = rt.conversation(
                scripted([ToolCall("look"), "ok"], look), id="c", context=PLAIN
            ).chat("Go")
            plain = (
                rt.session("s", participants=["ann"], state=PLAIN).take_turn("ann", change).state
            )
            typed = rt.session("t", participants=["ann"], state=ORDER.patch).end_turn("ann").state
    assert [is_same(each, PLAIN) for each in (*seen, run.context)] == [True] * 5
    assert (plain["lists"]["b"], is_same(typed, ORDER.patch)) == ([Decimal(25)], True)


def test_models_and_comparisons_see_only_json(rt):
    price = tool(lambda x: x, name="price", effect="read")
    assert rt.call(price, {"x": Decimal(12)}, id="r").output == Decimal(12)
    assert rt.call(price, {"x": "12"}, id="r").output == Decimal(12)
    echo = Agent("echo", ScriptedModel(["ok"]))
    assert rt.run(Pipeline("p", [price, echo]), [Decimal(12)]).nodes[2].messages[0].text == '["12"]'


def test_a_parameter_gets_what_its_hint_declares(rt):
    def take(text: str, data: bytes, row: dict) -> list:
        return [text, data, row]

    args = {"text": b"hello", "data": "Test1234", "row": Point(Decimal(1))}
    assert rt.call(take, args).output == ["hello", b"Test1234", {"x": Decimal(1)}]
    assert rt.call(take, args | {"text": b"\xff"}).reason == "validation_error"


class Hidden(BaseModel):
    cost: int = Field(0, exclude=True)


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ([Point(Decimal(1))], "no type hint declares it"),
        (Colour.RED, "no type hint declares it"),
        ({Colour.RED: 1}, "no type hint declares it"),
        (Hidden(cost=5), "does not give the same value"),
        ({"key": SecretStr("k")}, "secret"),
        ({"to": object()}, "cannot be stored"),
    ],
)
def test_what_cannot_arrive_as_it_was_is_refused(value, why):
    got = []
    make, take = tool(lambda: value, name="make"), tool(lambda x: got.append(x), name="take")
    with Runtime() as rt:
        reads = (lambda done: done["make"], lambda done: [*done.values()], lambda done: {**done})
        mapped = (Step(take, input=lambda _, done, r=read: got.append(r(done))) for read in reads)
        for step in (take, *mapped):
            assert why in rt.run(Pipeline("p", [make, step]), "Go").detail
        for enter in (
            lambda: rt.call(make, context={"x": value}),
            lambda: rt.session(state={"x": value}),
        ):
            with pytest.raises(InvalidInput):
                enter()
        assert (got, "***" in str(rt.call(make).output)) == ([], False)


class Aliased(BaseModel):
    into: int = Field(validation_alias="Into")
    out: int = Field(serialization_alias="Out")


def test_a_model_with_aliases_arrives(rt):
    value = Aliased(Into=1, out=2)

    def same(given: Aliased) -> Aliased:
        return given

    assert rt.run(Pipeline("p", [same, same]), value).output == value
    assert rt.session(participants=["ann"], state=value).end_turn("ann").state == value


def test_a_verifier_gets_an_answer_with_its_type(rt):
    def verify(ctx: Context):
        if not ctx.answers:
            raise NeedsHuman("How much?")
        return ctx.answers[0] * 2

    run = rt.run(scripted(["ok"], verify=verify), "Go")
    rt.answer(run.pending[0].id, Decimal(12), by="ops")
    assert rt.resume(run.id).nodes[0].evidence == "24"


def test_a_session_takes_only_whole_outputs_and_remarks(rt):
    def apply(state, output: Point):
        state["x"] = output.x

    def session(apply):
        flow = Pipeline("p", [tool(lambda: Point(Decimal(1)), name="make")])
        return rt.session(participants=[Participant(flow, apply=apply), "ann"])

    (declared := session(apply)).run_agents()
    assert declared.get().state == {"x": Decimal(1)}
    with pytest.raises(InvalidInput, match="no type hint"):
        session(lambda state, output: state.update(x=output)).run_agents()
    with pytest.raises(InvalidInput, match="secret"):
        declared.take_turn("ann", say=SecretStr("k"))


def test_a_model_that_pydantic_cannot_dump_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Money:
        cents: int

    class Purse(BaseModel):
        coins: frozenset[Money]

    with pytest.raises(InvalidInput, match="A Purse cannot be stored"):
        keep(Purse(coins={Money(1)}))


def test_a_note_never_chooses_code():
    with pytest.raises(InvalidInput, match="no type hint declares it"):
        restore("touch x", {"class": "os:system"})
    assert restore("a", "eval") == "a"


def test_what_a_person_a_hook_or_a_model_gives_to_code_has_the_declared_type(rt):
    def lost() -> Decimal:
        raise OSError

    double = Step(
        tool(lambda x: x, name="same"), input=lambda first, done: (done or {0: first})[0] * 2
    )
    run = rt.run(Pipeline("p", [lost, double]), "Go")
    rt.resolve(run.pending[0].id, Done("12"), by="ops")
    assert rt.resume(run.id).output == 24
    flow = Pipeline("double", [double]).as_tool(input=Decimal)
    hooks = Hooks(before_tool=lambda call: {"x": Decimal(12)} if call.name == "twice" else None)
    calls = [ToolCall("double", {"input": 12}), ToolCall("twice")]
    agent = scripted([calls, "ok"], flow, tool(lambda x: x * 2, name="twice"), hooks=hooks)
    assert results(rt.run(agent, "Go")) == [("succeeded", "24")] * 2


class Amounts(BaseModel):
    exact: list[Decimal]
    rough: float | str


WRITTEN = '{"exact": [1.123456789012345678, 1.10], "rough": 1.10}'


def test_a_decimal_has_the_digits_that_the_model_wrote(rt):
    def pay(amounts: Amounts):
        return repr(amounts)

    meant = repr(Amounts(exact=["1.123456789012345678", "1.10"], rough=1.1))
    for args in (f'{{"amounts": {WRITTEN}}}', {"amounts": WRITTEN}):
        run = rt.run(scripted([ToolCall("pay", args), "ok"], tool(pay, approval=True)), "Go")
        rt.approve(run.pending[0].id, by="ops")
        assert results(rt.resume(run.id)) == [("succeeded", meant)]
    for answer in (WRITTEN, ToolCall("final_result", WRITTEN)):
        assert repr(rt.run(scripted([answer], output=Amounts), "Go").output) == meant


def ticket(ticket: dict, queue: str = "triage"):
    return [ticket, queue]


def purge(user: str | None = None):
    return user


@pytest.mark.parametrize(
    ("step", "input", "output"),
    [
        (ticket, {"ticket": {}, "queue": "ceo"}, [{"ticket": {}, "queue": "ceo"}, "triage"]),
        (ticket, {}, [{}, "triage"]),
        (purge, "ann", "ann"),
        (purge, {}, "validation_error"),
        (tool(lambda a, b: a + b, name="add"), {"a": 1, "b": 2}, 3),
        (tool(lambda: 7, name="seven"), {"a": 1}, 7),
    ],
)
def test_the_signature_alone_says_how_a_step_takes_its_input(step, input, output):
    with Runtime() as rt:
        run = rt.run(Pipeline("p", [step]), input)
        assert (run.reason or run.output) == output


def test_a_dict_for_ctx_run_is_always_the_arguments(rt):
    @tool(effect="read")
    async def outer(ctx: Context):
        return await ctx.run(ticket, {"ticket": {}, "queue": "ceo"})

    assert rt.call(outer).output == [{}, "ceo"]
