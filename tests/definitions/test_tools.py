import functools
import itertools
import runpy
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest

from exagent import Agent, Context, DefinitionError, tool
from exagent._native import digest
from exagent.definitions.versions import version_of
from exagent.testing import ScriptedModel


class Line(pydantic.BaseModel):
    sku: str
    quantity: int = 1


def test_the_schema_comes_from_hints_and_docstring():
    @tool
    def order(ctx: Context[int], lines: "list[Line]", speed: Literal["slow", "fast"] = "slow"):
        """Place an order.

        Args:
            lines: What to buy.
        """

    schema = order.spec.schema
    assert (order.spec.name, order.spec.description) == ("order", "Place an order.")
    assert (list(schema["properties"]), schema["required"]) == (["lines", "speed"], ["lines"])
    assert schema["properties"]["lines"]["description"] == "What to buy."
    assert schema["properties"]["speed"]["enum"] == ["slow", "fast"]
    assert order.policy.effect == "write"


def test_a_tool_is_given_typed_values(rt):
    def show(day: date, amount: Decimal, line: Line, raw: bytes, schema: int = 3):
        return repr((day, amount, line, raw, schema))

    args = {
        "day": date(2020, 1, 2),
        "amount": Decimal("0.10"),
        "line": {"sku": "a"},
        "raw": b"\xff",
    }
    expected = (date(2020, 1, 2), Decimal("0.10"), Line(sku="a"), b"\xff", 3)
    assert rt.call(show, args).output == repr(expected)


def test_methods_partials_and_callable_objects_can_be_tools(rt):
    class Shop:
        def price(self, sku: str):
            return sku

        async def __call__(self, sku: str):
            return sku

    def scaled(factor: int, sku: str):
        return sku * factor

    tools = [
        tool(Shop().price),
        tool(Shop(), name="shop"),
        tool(functools.partial(scaled, 1), name="p"),
    ]
    assert [rt.call(each, {"sku": "a"}).output for each in tools] == ["a"] * 3
    assert tools[0]("b") == "b"


def test_what_runs_is_what_was_shown_whatever_validators_and_defaults_do(rt):
    serials = itertools.count()

    @tool(approval=True)
    def convert(cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]):
        return {"cents": cents}

    @tool(approval=True)
    def stamp(serial: Annotated[int, pydantic.Field(default_factory=lambda: next(serials))]):
        return {"serial": serial}

    for each, args in [(convert, {"cents": 4}), (stamp, {})]:
        run = rt.call(each, args)
        rt.approve(run.pending[0].id, by="ops")
        assert rt.resume(run.id).output == run.pending[0].args != args


def test_an_edit_that_a_validator_converts_is_shown_again(rt):
    @tool(approval=True)
    def convert(cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]):
        return cents

    run = rt.call(convert, {"cents": 4})
    rt.approve(run.pending[0].id, by="ops", args={"cents": 300})
    assert rt.resume(run.id).pending[0].args == {"cents": 30_000}


def test_an_edit_leaves_the_other_arguments_as_they_were_given(rt):
    @tool(approval=True)
    def pay(
        cents: int,
        pin: pydantic.SecretStr,
        from_: Annotated[str, pydantic.Field(alias="from")] = "treasury",
    ):
        return [cents, pin.get_secret_value(), from_]

    run = rt.call(pay, {"cents": 100, "pin": "1234", "from": "petty cash"})
    rt.approve(run.pending[0].id, by="ops", args={"cents": 10})
    assert rt.resume(run.id).output == [10, "1234", "petty cash"]


def test_a_field_that_is_not_serialised_is_still_shown(rt):
    class Payment(pydantic.BaseModel):
        fee: int = pydantic.Field(0, exclude=True)

    @tool(approval=True)
    def pay(payment: Payment): ...

    assert rt.call(pay, {"payment": {"fee": 999}}).pending[0].args == {"payment": {"fee": 999}}


def test_a_validator_that_changes_after_the_approval_asks_again(rt):
    factors = [1]

    @tool(approval=True)
    def pay(cents: Annotated[int, pydantic.AfterValidator(lambda n: n * factors[-1])]):
        return cents

    run = rt.call(pay, {"cents": 4})
    rt.approve(run.pending[0].id, by="ops")
    factors.append(100)
    run = rt.resume(run.id)
    assert (run.pending[0].args, run.usage.effects) == ({"cents": 400}, 0)


def test_the_version_is_of_the_code_that_was_loaded_and_not_of_a_newer_file(tmp_path):
    def load(body):
        (tmp_path / "shop.py").write_text(f"def pay(cents: int):\n    return {body}\n")
        return runpy.run_path(str(tmp_path / "shop.py"))["pay"]

    old, new = load("cents"), load("cents * 100")
    assert tool(old).policy.contract != tool(new).policy.contract


def test_an_edit_of_a_decimal_may_be_a_number(rt):
    @tool(approval=True)
    def pay(to: str, amount: Decimal):
        return f"{amount} to {to}"

    run = rt.call(pay, {"to": "a", "amount": "100"})
    rt.approve(run.pending[0].id, by="ops", args={"amount": 10})
    assert rt.resume(run.id).output == "10 to a"


def test_a_function_without_source_is_versioned_by_its_bytecode():
    def contract(body):
        names = {}
        exec(f"def pay(cents: int): return {body}", names)
        return tool(names["pay"]).policy.contract

    assert contract("cents * 2") == contract("cents*2  # Twice.") != contract("cents * 3")


def test_a_declared_version_replaces_the_source():
    def contract(function, version):
        return tool(function, name="pay", version=version).policy.contract

    assert contract(lambda: 1, 1) == contract(lambda: 2, 1) != contract(lambda: 2, 2)


def takes_a_socket(connection: functools.partial): ...
def takes_anything(*values): ...
def plain(cents: int): ...
def generator():
    yield


MODEL = ScriptedModel([])


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: tool(takes_a_socket), "belong in `deps`"),
        (lambda: tool(takes_anything), "name each one"),
        (lambda: tool(generator), "generator"),
        (lambda: tool(lambda: 1), "1 to 64 letters"),
        (lambda: tool("pay"), "made from a function"),
        (lambda: tool(plain, effect="safe"), "effect of the tool plain"),
        (lambda: tool(plain, approval="yes"), "approval of the tool plain"),
        (lambda: tool(plain, aproval=True), "no option 'aproval'"),
        (lambda: tool(plain, timeout=0), "timeout"),
        (lambda: tool(plain, approval=lambda cent: True), "none of: ctx, cents, args"),
        (lambda: tool(plain, effect="read").reconcile(plain), "nothing to reconcile"),
        (lambda: tool(plain).reconcile(60), "settle="),
        (lambda: Agent("a b", MODEL), "1 to 64 letters"),
        (lambda: Agent("a", "gpt-5"), "openai:<name>"),
        (lambda: Agent("a", MODEL, tools=[plain, plain]), "two tools named 'plain'"),
        (lambda: Agent("a", MODEL, max_steps=0), "max_steps"),
        (lambda: Agent("a", MODEL, verify=lambda answer: 1), "none of: ctx, output"),
        (lambda: Agent("a", MODEL, permissions={"x": "no"}), "allow, ask or deny"),
        (lambda: Agent("a", MODEL, permissions={"pay": "ask", "*": "allow"}), "never apply"),
        (lambda: Agent("a", MODEL, permissions={"del_*": "deny", "d*": "ask"}), "never apply"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(define, cause):
    with pytest.raises(DefinitionError, match=cause):
        define()


def test_rules_that_only_overlap_are_accepted():
    permissions = {"*": "allow", "a*": "deny", "a?": "ask", "*b": "allow", "a": "ask"}
    tools = [tool(lambda: 1, name=name) for name in ("a", "ab")]
    assert len(Agent("a", MODEL, tools=tools, permissions=permissions).rules) == 5


def test_a_bare_function_is_made_a_tool_once_and_its_wrapper_is_another():
    def pay():
        return "paid"

    def tool_of(function):
        return Agent("a", ScriptedModel([]), tools=[function]).tools_by_name["pay"]

    first = tool_of(pay)
    assert tool_of(pay).spec is first.spec
    first.reconcile(lambda: None)
    assert tool_of(pay).policy.settle_ms is None
    pay.__code__ = (lambda: "paid twice").__code__
    assert tool_of(pay).policy.contract != first.policy.contract
    assert tool_of(functools.wraps(pay)(lambda: "wrapped"))() == "wrapped"


def test_a_lambda_is_versioned_by_its_own_source_unless_its_line_has_another(tmp_path):
    (tmp_path / "app.py").write_text("one = lambda n:  n>5\ntwo, three = lambda: 2, lambda: 3\n")
    app = runpy.run_path(str(tmp_path / "app.py"))
    assert version_of(app["one"]) == digest("lambda n: n > 5")
    assert version_of(app["two"]) != version_of(app["three"])
