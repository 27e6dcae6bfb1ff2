"""What a tool's default version covers. In each source, <old|new> is what a deploy changes."""

import importlib
import os
import re
import sys
import textwrap

import pytest

from exagent import Runtime, policy_of, tool
from exagent._native import digest
from exagent.definitions.versions import version_of

HEADER = """
import enum, functools, os
from dataclasses import dataclass
from typing import TYPE_CHECKING
from pydantic import BaseModel
from exagent import Agent, Context, Pipeline, tool
from exagent.testing import ScriptedModel
"""
BANK = """
ACCOUNT = "<sandbox|LIVE>"
def send(): return "<sandbox|LIVE>"
class Bank:
    def send(self): return "<sandbox|LIVE>"
"""
PAY = "\n@tool(approval=True)\ndef pay(ctx: Context): return "

CHANGES = {
    "the constant TO": "TO = {'a': '<sandbox|LIVE>'}" + PAY + "TO",
    "the constant REAL": "REAL = <False|True>\nif REAL: TO = 1\nelse: TO = 2" + PAY + "TO",
    "the constant TABLE": "TABLE = {}\nTABLE['a'] = '<sandbox|LIVE>'" + PAY + "TABLE",
    "the constant To.BANK": "class To(enum.Enum): BANK = '<sandbox|LIVE>'" + PAY + "To['BANK']",
    "the constant Payee.to": "class Payee(BaseModel): to: str = '<sandbox|LIVE>'" + PAY + "Payee()",
    "the function below": PAY + "first()\ndef first(): return below()\ndef below(): return <1|2>",
    "the function send": "import bank" + PAY + "bank.send()",
    "the constant ACCOUNT": "from bank import ACCOUNT as A" + PAY + "A",
    "the imported send": PAY + "later()\ndef later():\n from bank import send\n return send()",
    "the function Bank.send": """
        import bank
        @dataclass
        class Deps: bank: bank.Bank
        @tool(approval=True)
        def pay(ctx: Context[Deps]): return ctx.deps.bank.send()
    """,
    "the constant Deps.TO": """
        @dataclass
        class Deps: TO = "<sandbox|LIVE>"
        @tool(approval=True)
        def pay(ctx: Context[Deps]): return ctx.deps and ctx.deps.TO
    """,
    "the function Card.send": """
        WAYS = {}
        def way(cls): WAYS[cls.__name__] = cls
        @way
        class Card:
            def send(self): return "<sandbox|LIVE>"
        @tool(approval=True)
        def pay(): return WAYS["Card"]().send()
    """,
    "the imported Bank": """
        if TYPE_CHECKING:
            from bank import Bank
        @tool(approval=True)
        def pay(ctx: "Context[Bank]"): return ctx.deps.send()
    """,
    "the function Till.payee": """
        class Till:
            def payee(self): return "<sandbox|LIVE>"
            @tool(approval=True)
            def pay(self): return self.payee()
        pay = Till().pay
    """,
    "the function logged": """
        def wrap(function):
            @functools.wraps(function)
            def logged(): return function(), <1|2>
            return logged
        pay = tool(wrap(tool(lambda: 1, name="pay", approval=True, version=1)))
    """,
    "the value of to": """
        def count(to=0):
            def up():
                nonlocal to
                to += 1
        def make(to): return tool(lambda: to, name="pay", approval=True)
        pay = make(("a", "<sandbox|LIVE>"))
    """,
    "the value of payees": """
        def send(payees): return payees
        pay = tool(functools.partial(send, payees=("<sandbox|LIVE>",)), name="pay", approval=True)
    """,
    "the tool send of clerk": """
        import bank
        clerk = Agent("clerk", ScriptedModel(["ok"]), tools=[bank.send])
        pay = Pipeline("pay", [clerk]).as_tool(approval=True)
    """,
}
NO_CHANGES = {
    "a comment and a docstring": "def to():\n '<a|b>'\n return 1  # <a|b>" + PAY + "to()",
    "a value from the environment": "KEY = os.environ['DEPLOY']" + PAY + "KEY",
    "what is not reached": "def other(): return <1|2>\nTO, = 1,\nFROM = <1|2>" + PAY + "TO",
    "another method": "class A:\n def a(self): ...\n def b(self): <1|2>" + PAY + "A().a()",
    "state": "seen = []\ndef note(): seen.append(os.environ['DEPLOY'])\nnote()" + PAY + "seen",
    "an import that never runs": PAY + "1\ndef f(): import exits\n" + PAY + "1 or f()",
    "a version that is given": """
        TO = "<sandbox|LIVE>"
        @tool(approval=True, version=1)
        def pay(): return TO
    """,
}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source, number):
        (folder := tmp_path / str(number)).mkdir()
        files = {
            "shop": HEADER + textwrap.dedent(source),
            "bank": BANK,
            "exits": "raise SystemExit",
        }
        for name, text in files.items():
            text = re.sub(r"<([^<|]*)\|([^>]*)>", lambda found: found[number], text)
            (folder / f"{name}.py").write_text(text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("DEPLOY", str(number))
        return importlib.import_module("shop").pay

    yield load
    for name in ("shop", "bank"):
        sys.modules.pop(name, None)


def approved_and_deployed(deploy, source):
    with Runtime() as rt:
        old = deploy(source, 1)
        args = {"prompt": "Go"} if "as_tool" in source else {}
        rt.approve(rt.call(old, args, id="r").pending[0].id, by="ops")
        return rt.call(deploy(source, 2), args, id="r")


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_in_what_a_tool_reaches_asks_again_and_is_named(deploy, what):
    (request,) = approved_and_deployed(deploy, CHANGES[what]).pending
    assert what in request.detail
    assert ("`deps`" in request.detail, "LIVE" in request.detail) == (True, False)


@pytest.mark.parametrize("what", NO_CHANGES)
def test_any_other_difference_leaves_the_approval_standing(deploy, what):
    assert approved_and_deployed(deploy, NO_CHANGES[what]).status == "succeeded"


def test_a_file_that_was_replaced_under_the_process_is_not_taken_for_its_code(deploy, tmp_path):
    source = CHANGES["the constant ACCOUNT"]
    old = deploy(source, 1)
    path = tmp_path / "1/bank.py"
    while path.stat().st_ctime <= old._defined_at:
        path.write_text(path.read_text().replace("sandbox", "LIVE"))
    contract = old.policy.contract
    assert deploy(source, 2).policy.contract != contract


def test_a_tool_that_reaches_nothing_has_the_version_of_its_own_source():
    def pay(cents: int):
        return os.getpid(), len(str(cents))

    (policy,) = policy_of(made := tool(pay, approval=True)).values()
    released = digest(["pay", made.spec.schema, version_of(pay), "write", True])[:32]
    assert policy.tools["pay"].contract == released
