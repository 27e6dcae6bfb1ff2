"""Any ordinary function is a tool."""

import dataclasses
import functools
import importlib
import inspect
import json
from typing import Annotated, Optional

import pydantic
import pytest
from typing_extensions import Doc, TypeAliasType

from exagent import Context, DefinitionError, Done, Pipeline, Runtime, tool
from tests.support import scripted


@pytest.fixture
def rt():
    with Runtime(deps="deps") as rt:
        yield rt


def described(made):
    return {name: each.get("description") for name, each in made.spec.schema["properties"].items()}


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def signed(function):
    wrapper = logged(function)
    wrapper.__signature__ = inspect.signature(function)
    return wrapper


def invoices(token: str, tenant: str, month: str):
    """List invoices.

    Args:
        token: Such as sk-123.
        tenant: Whose.
        month: Which.
    """
    return [token, tenant, month]


@pytest.mark.parametrize(
    "bound",
    [
        functools.partial(invoices, token="sk-123", tenant="ours"),
        functools.partial(invoices, "sk-123", tenant="ours"),
        functools.partial(logged(functools.partial(invoices, token="sk-123")), tenant="ours"),
        functools.update_wrapper(functools.partial(invoices, "sk-123", tenant="ours"), invoices),
        signed(functools.partial(invoices, token="sk-123", tenant="ours")),
    ],
)
def test_what_a_partial_binds_is_hidden_and_cannot_be_changed(rt, bound):
    made = tool(bound, name="invoices")
    assert (made.spec.description, described(made)) == ("List invoices.", {"month": "Which."})
    assert "sk-123" not in json.dumps(made.spec.schema)
    assert rt.call(made, {"month": "May"}).output == ["sk-123", "ours", "May"]
    assert rt.call(made, {"month": "May", "tenant": "theirs"}).reason == "validation_error"


def test_a_partial_has_its_functions_name_and_its_predicate_sees_what_it_binds(rt):
    bound = functools.partial(invoices, token="sk-123", tenant="ours")
    made = tool(bound, approval=lambda tenant, month: (tenant, month) == ("ours", "May"))
    (request,) = rt.call(made, {"month": "May"}).pending
    assert (request.tool, request.args) == ("invoices", {"month": "May"})
    with pytest.raises(DefinitionError, match="tennant"):
        tool(functools.partial(invoices, tennant="ours"))


class Till:
    rate = 2

    def __init__(self, limit):
        self.limit, self.paid = limit, []

    @tool(approval=lambda self, cents: cents > self.limit)
    @logged
    def pay(self, cents: int):
        """Pay."""
        self.paid.append(cents)
        raise ConnectionError

    @pay.reconcile
    def find(self, cents):
        return Done(self.limit) if cents in self.paid else None

    @tool(approval=True)
    @classmethod
    def inside(cls, n: int):
        return n * cls.rate

    @classmethod
    @tool(approval=True)
    def outside(cls, n: int):
        return n * cls.rate

    @tool(approval=True)
    @staticmethod
    async def static(n: int):
        return n * 2


def test_a_methods_tool_predicate_and_reconciler_are_bound_to_each_instance(rt):
    small, large = Till(1), Till(100)
    assert rt.call(small.pay, {"cents": 5}).reason == "approval"
    assert (rt.call(large.pay, {"cents": 5}).output, small.paid, large.paid) == (100, [], [5])
    with pytest.raises(ConnectionError):
        small.pay(7)
    assert (small.paid, list(described(small.pay))) == ([7], ["cents"])


def test_a_subclass_overrides_a_predicate_and_a_reconciler_for_itself_alone(rt):
    class Bank:
        def is_large(self, cents):
            return False

        @tool(approval=is_large)
        def pay(self, cents: int):
            raise ConnectionError

        @pay.reconcile
        def find(self):
            return Done("at the bank")

    class Card(Bank):
        def is_large(self, cents):
            return cents > 1

        def find(self):
            return Done("on the card")

    assert [rt.call(kind().pay, {"cents": 1}).output for kind in (Card, Bank)] == [
        "on the card",
        "at the bank",
    ]
    assert rt.call(Card().pay, {"cents": 2}).reason == "approval"
    with pytest.raises(DefinitionError, match="in its class"):
        Bank.pay.reconcile(Card.find)


@pytest.mark.parametrize("owner", [Till, Till(1)])
@pytest.mark.parametrize("name", ["inside", "outside", "static"])
def test_class_and_static_methods_keep_their_options(rt, owner, name):
    run = rt.call(getattr(owner, name), {"n": 4})
    rt.approve(run.pending[0].id, by="ops")
    assert rt.resume(run.id).output == 8


def test_a_method_is_one_tool_for_one_instance_and_needs_one():
    till = Till(1)
    Pipeline("p", [Pipeline("q", [till.pay]), till.pay])
    with pytest.raises(DefinitionError, match="Two different"):
        Pipeline("p", [Pipeline("q", [till.pay]), Till(1).pay])
    with pytest.raises(DefinitionError, match=r"of an instance, as in shop\.pay"):
        scripted([], Till.pay)
    with pytest.raises(DefinitionError, match="in its class"):
        till.pay.reconcile(lambda: None)


def test_a_callable_object_is_described_by_its_call_and_never_by_its_fields():
    @dataclasses.dataclass
    class Finder:
        key: str = "sk-123"

        def __call__(self, code: str):
            """Find a parcel.

            :param code: Its label.
            """

    class Mute:
        def __call__(self): ...

    made = tool(Finder())
    assert (made.spec.description, described(made)) == ("Find a parcel.", {"code": "Its label."})
    assert tool(Mute()).spec.description == ""


def by_default(sender: str = pydantic.Field(alias="from")):
    return sender


def by_hint(sender: Annotated[str, pydantic.Field(alias="from")]):
    return sender


def by_choice(sender: str = pydantic.Field(validation_alias=pydantic.AliasChoices("from", "who"))):
    return sender


@pytest.mark.parametrize("function", [by_default, by_hint, by_choice])
def test_an_alias_is_shown_and_edited_under_the_one_name(rt, function):
    run = rt.call(tool(function, approval=lambda sender: bool(sender)), {"from": "desk"})
    assert run.pending[0].args == {"from": "desk"}
    rt.approve(run.pending[0].id, by="ops", args={"from": "bank"})
    assert rt.resume(run.id).output == "bank"
    assert rt.call(function, {"from": "desk"}).output == "desk"


Mine = TypeAliasType("Mine", Context[str])


@pytest.mark.parametrize(
    "hint",
    [
        Context[str] | None,
        Optional[Context],  # noqa: UP045
        Annotated[Context, "The run"],
        Mine,
        "Mine",
        "Optional[Context[Missing]]",
        "exagent.Context | None",
        "Annotated['Context', 1]",
    ],
)
def test_the_context_may_be_spelt_in_any_way(rt, hint):
    def look(run, /, n: int):
        return [run.deps, n]

    look.__annotations__["run"] = hint
    assert (list(described(tool(look))), rt.call(look, {"n": 1}).output) == (["n"], ["deps", 1])


def test_hints_may_be_postponed_local_or_for_type_checkers(rt, tmp_path, monkeypatch):
    (tmp_path / "postponed.py").write_text("""
from __future__ import annotations
import dataclasses, typing
from exagent import tool

if typing.TYPE_CHECKING:
    from decimal import Decimal
    from exagent import Context as Run
    from too_heavy import Deps, Receipt, Other
    Money = Decimal

@tool(approval=lambda ctx: False)
def pay(run: Run[Deps], amount: Money) -> Receipt:
    return [run.deps, repr(amount)]

def make():
    @dataclasses.dataclass
    class Line:
        sku: str

    @tool
    def order(lines: list["Line"]):
        return lines[0].sku
    return order

class Shop:
    @dataclasses.dataclass
    class Size:
        inches: int

    def list(self, sizes: list[Size]):
        return sizes[0].inches

def broken(other: Other): ...
""")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("postponed")
    assert rt.call(module.pay, {"amount": "1.10"}).output == ["deps", "Decimal('1.10')"]
    assert rt.call(module.make(), {"lines": [{"sku": "a"}]}).output == "a"
    assert rt.call(module.Shop().list, {"sizes": [{"inches": 3}]}).output == 3
    with pytest.raises(DefinitionError, match=r"type of 'other' in broken: .*too_heavy"):
        tool(module.broken)


STYLES = {
    "google": """Erase a disk.

    Args:
        disk (str): Its label,
            as printed.

    Keyword Args:
        passes: Overwrites.

    Returns:
        Seconds taken.

    Ask the owner first.
    """,
    "numpy": """Erase a disk.

    Parameters
    ----------
    disk : str
        Its label,
        as printed.
    passes : int, optional
        Overwrites.

    Returns
    -------
    passes : int
        Seconds taken.

    Ask the owner first.
    """,
    "sphinx": """Erase a disk.

    :param str disk: Its label,
        as printed.
    :keyword passes: Overwrites.
    :type passes: int
    :returns: Seconds taken.

    Ask the owner first.
    """,
    "epydoc": """Erase a disk.

    @param disk: Its label,
        as printed.
    @param passes: Overwrites.
    @return: Seconds taken.

    Ask the owner first.
    """,
    "markdown": """Erase a disk.

    # Parameters

    - `disk`: Its label,
      as printed.
    - **passes** - Overwrites.

    Seconds taken. Ask the owner first.
    """,
}


@pytest.mark.parametrize("style", STYLES)
def test_all_of_a_docstring_reaches_the_model_once(style):
    def wipe(disk: str, *, passes: int = 1): ...

    wipe.__doc__ = STYLES[style]
    made = tool(wipe)
    assert described(made) == {"disk": "Its label,\nas printed.", "passes": "Overwrites."}
    text = made.spec.description
    assert all(each in text for each in ("Erase a disk.", "Seconds taken", "Ask the owner first."))
    assert not any(each in text for each in ("label", "Overwrites", "Args", "Parameters"))


def test_an_entry_that_is_not_understood_stays_in_the_description():
    def pay(cents: int):
        """Args:
        cents (int, at most 500): How much.
        cnts: Misspelt.
        """

    made = tool(pay)
    assert described(made) == {"cents": "How much. (int, at most 500)"}
    assert "cnts: Misspelt." in made.spec.description


def test_all_that_annotated_says_reaches_the_model():
    class Line(pydantic.BaseModel):
        sku: Annotated[str, "On the box"]

    @dataclasses.dataclass
    class Address:
        zip: Annotated[str, Doc("Five digits")]

    @tool
    def order(
        cents: Annotated[int, "In cents", pydantic.Field(description="The total")],
        lines: list[Line],
        to: Address,
        note: TypeAliasType("Note", Annotated[str, Doc("For the driver")]) | None = None,
    ):
        """Args:
        cents: With tax.
        """

    assert described(order)["cents"] == "The total\nIn cents\nWith tax."
    assert described(order)["note"] == "For the driver"
    assert all(text in json.dumps(order.spec.schema) for text in ("On the box", "Five digits"))


def test_a_function_that_was_not_entered_is_never_uncertain(rt):
    def pay(cents: int):
        raise TypeError("after the payment")

    checks = iter([1])

    def flaky(cents: Annotated[int, pydantic.AfterValidator(lambda n: n * next(checks))]): ...

    by_position = functools.wraps(pay)(lambda *args: pay(*args))
    injecting = functools.wraps(pay)(lambda **given: pay("a connection", **given))

    def again(cents: int):
        again()

    unentered, entered = (
        (by_position, logged(by_position), injecting, flaky),
        (pay, logged(pay), again),
    )
    assert all("Not called" in rt.call(each, {"cents": 1}).detail for each in unentered)
    assert [rt.call(each, {"cents": 1}).status for each in entered] == ["uncertain"] * 3
    assert [request.tool for request in rt.pending()].count("pay") == 2
