import dataclasses
import subprocess
import sys
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal, NotRequired, TypedDict
from uuid import UUID, uuid4

import attrs
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    computed_field,
    field_validator,
)

import exagent
from exagent import (
    Agent,
    Context,
    DefinitionChanged,
    DefinitionError,
    ModelRetry,
    Pipeline,
    Runtime,
    ToolCall,
    tool,
)
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted, statuses


def final(**args):
    return ToolCall("final_result", args)


class Colour(Enum):
    RED = "red"


class Invoice(BaseModel):
    model_config = ConfigDict(extra="forbid")
    total: Decimal = Field(gt=0)
    due: date = Field(alias="dueDate")

    @computed_field
    def year(self) -> int:
        return self.due.year


@dataclasses.dataclass
class Paint:
    colour: Colour
    tins: tuple[int, ...] = ()


@attrs.frozen
class Point:
    x: int = attrs.field(validator=attrs.validators.ge(0))
    _y: int = 0


@attrs.define
class Route:
    stops: list[Point]


class Note(TypedDict):
    text: str
    at: NotRequired[Point]


class Login(BaseModel):
    password: SecretStr


class Tree(BaseModel):
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (
            Invoice,
            final(total="9.50", dueDate="2027-02-01"),
            Invoice(total="9.50", dueDate="2027-02-01"),
        ),
        (Paint, final(colour="red", tins=[1]), Paint(Colour.RED, (1,))),
        (Route, final(stops=[{"x": 1, "_y": 2}, {"x": 3}]), Route([Point(1, 2), Point(3)])),
        (Note, final(text="hi", at={"x": 1}), {"text": "hi", "at": Point(1)}),
        (Login, final(password="hunter2"), Login(password="hunter2")),
        (Tree, final(children=[{}]), Tree(children=[Tree()])),
        (list[Paint], final(response=[{"colour": "red"}]), [Paint(Colour.RED)]),
        (Paint | Point, final(response={"x": 4}), Point(4)),
        (Paint | str, "No paint.", "No paint."),
        (Paint | None, final(response=None), None),
        (dict[str, int], final(response=1), {"response": 1}),
        (Literal["yes", "no"], final(response="no"), "no"),
        (bool, final(response=False), False),
        (set[int], final(response=[2, 1]), {1, 2}),
        (Paint, '```json\n{"colour": "red"}\n```', Paint(Colour.RED)),
    ],
)
def test_each_kind_of_type_comes_back_live_and_from_the_store(store, kind, reply, expected):
    agent = scripted([reply], output=kind)
    with Runtime(store) as rt:
        assert rt.run(agent, "Go", id="r").output == expected
    with Runtime(store, agents=[agent]) as rt:
        assert rt.get("r").output == rt.resume("r").output == expected


def test_without_the_agent_the_output_is_plain_json(rt, store):
    rt.run(scripted([final(colour="red")], output=Paint), "Go", id="r")
    with Runtime(store) as operator:
        assert operator.get("r").output == {"colour": "red", "tins": []}


def test_an_invalid_answer_is_sent_back_until_the_retries_are_spent(rt):
    script = ["Here you go!", final(x=-1), final(x="many"), final(x=1)]
    failed = rt.run(scripted(script, output=Point), "Go")
    assert (failed.reason, failed.usage.steps) == ("invalid_output", 3)
    assert statuses(failed) == ["validation_error", "not_executed"]
    run = rt.run(scripted(script, output=Point, output_retries=3), "Go")
    assert (run.output, "final_result" in run.messages[2].content) == (Point(1), True)
    assert [status for status, _ in results(run)] == ["validation_error"] * 2 + ["succeeded"]
    assert "x: Input should be a valid integer" in results(run)[1][1]


def test_only_the_first_output_call_counts_and_its_siblings_never_run(rt):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay")
    run = rt.run(scripted([[ToolCall("pay"), final(x=1), final(x=2)]], pay, output=Point), "Go")
    assert (run.output, paid) == (Point(1), [])
    assert statuses(run) == ["not_executed", "succeeded", "not_executed"]


def test_an_accepted_output_is_never_checked_again(store):
    checked = []

    class Price(BaseModel):
        cents: int
        tag: Annotated[str, AfterValidator(lambda text: f"#{text}")]

        @field_validator("cents")
        @classmethod
        def to_cents(cls, dollars):
            if dollars == 13:
                raise ModelRetry("Unlucky.")
            checked.append(dollars)
            return dollars * 100

    agent = scripted([final(cents=13, tag="a"), final(cents=2, tag="a")], output=Price)
    for _ in range(2):
        with Runtime(store) as rt:
            run = rt.run(agent, "Go", id="r")
            assert (run.output.cents, run.output.tag, checked) == (200, "#a", [2])
    assert results(run)[0] == ("validation_error", "Unlucky.")


class Auto(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def is_small(cls, cents):
        if cents > 100:
            raise ValueError("too much")
        return cents


class Manual(BaseModel):
    cents: int


class Lossy(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    cents: Annotated[int, PlainSerializer(lambda cents: cents // 100)]
    password: SecretStr = SecretStr("")


@dataclasses.dataclass(eq=False)
class Scaled:
    cents: int
    id: UUID = dataclasses.field(default_factory=uuid4)

    def __post_init__(self):
        self.cents *= 100


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (Auto | Manual, final(response={"cents": 500}), (Manual, 500)),
        (Lossy, final(cents=4000, password="pw"), (Lossy, 4000)),
        (Scaled, final(cents=1), (Scaled, 100)),
    ],
)
def test_an_output_that_its_json_does_not_describe_still_comes_back(rt, kind, reply, expected):
    live, stored = (rt.run(scripted([reply], output=kind), "Go", id="r").output for _ in range(2))
    assert ((type(live), live.cents), vars(live)) == (expected, vars(stored))
    assert kind is not Lossy or live.password.get_secret_value() == "pw"


def test_an_invalid_structure_is_not_taken_for_the_text_of_a_union(rt):
    script = ['{"response": {"x": -1}}', '{"response": {"x": 1}}']
    assert rt.run(scripted(script, output=Point | str, output_mode="native"), "Go").output == Point(
        1
    )


def test_a_verifier_a_tool_and_a_later_step_get_the_output(rt):
    def verify(output: Point):
        if output.x < 5:
            raise ModelRetry("Further.")
        return True

    finder = Agent("finder", ScriptedModel([final(x=1), final(x=5)]), output=Point, verify=verify)

    @tool(effect="read")
    async def ask(ctx: Context):
        return (await ctx.run(finder, "Where?")) == Point(5)

    def double(point: Point):
        return point.x * 2

    assert rt.run(Pipeline("p", [finder, double]), "Go").output == 10
    assert rt.call(ask).output is True


def test_a_changed_type_is_refused_but_a_reworded_one_is_not(rt, store):
    def version(field, words):
        kind = dataclasses.make_dataclass("Answer", [(field, int)], namespace={"__doc__": words})
        gate = tool(lambda: 1, name="gate", approval=True, version=1)
        return scripted([ToolCall("gate"), final(a=1)], gate, output=kind)

    rt.approve(rt.run(version("a", "One."), "Go", id="r").pending[0].id, by="ops")
    with pytest.raises(DefinitionChanged, match="output type"):
        rt.run(version("b", "One."), "Go", id="r")
    assert rt.run(version("a", "Two."), "Go", id="r").output.a == 1
    with pytest.raises(DefinitionChanged, match="output type"):
        rt.run(version("b", "One."), "Go", id="r")


def test_the_model_is_offered_the_schema():
    def model(request):
        assert (request.must_call, request.tools[-1].schema["required"]) == (True, ["colour"])
        return final(colour="red")

    assert exagent.run(Agent("a", FunctionModel(model), output=Paint), "Go").status == "succeeded"
    with pytest.raises(DefinitionError, match="no JSON schema"):
        scripted([], output=Runtime)
    with pytest.raises(DefinitionError, match="two tools named 'final_result'"):
        scripted([], tool(lambda: 1, name="final_result"), output=Paint)


def test_the_type_of_a_run_checks_under_mypy(tmp_path):
    (tmp_path / "typed.py").write_text("""
from dataclasses import dataclass
from typing import Any, assert_type
import exagent
from exagent import Agent, AsyncRuntime, Pipeline, Run, RunStopped, Runtime

@dataclass
class City:
    name: str

plain = Agent("a", "openai:m")
typed = Agent("a", "openai:m", output=City)
either = Agent("a", "openai:m", output=list[City] | None)
rt = Runtime(agents=[plain, typed])
assert_type(rt.run(plain, "Go"), Run[str])
assert_type(rt.run(typed, "Go", id="r").output, City)
assert_type(rt.run(either, "Go").output, list[City] | None)
assert_type(exagent.run(typed, "Go"), Run[City])
assert_type(rt.run(Pipeline("p", [typed]), "Go"), Run[Any])
for event in rt.stream(typed, "Go"):
    if isinstance(event, RunStopped):
        assert_type(event.run.output, City)

async def main(rt: AsyncRuntime) -> None:
    assert_type(await rt.run(typed, "Go"), Run[City])
    (await rt.run(typed, "Go")).output.size  # type: ignore[attr-defined]
""")
    command = [sys.executable, "-m", "mypy", "--strict", "typed.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_class_with_no_fields_does_not_swallow_the_wrong_answers_of_a_union(memory_rt):
    class Seat(BaseModel):
        row: int = Field(le=30)

    class NoSeat(BaseModel):
        pass

    def answer(*given, **options):
        script = [ToolCall("final_result", {"response": each}) for each in given]
        return memory_rt.run(scripted(script, output=Seat | NoSeat, **options), "Go").output

    assert answer({"row": 45}, {"row": 4}) == Seat(row=4)
    assert answer({}, verify=lambda output: output) == NoSeat()
