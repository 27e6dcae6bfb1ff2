"""Two versions of a gated tool take turns at one call."""

import pytest

from exagent import Agent, Budget, Runtime, ToolCall, tool
from exagent.core.rules.byte_budget import least_limit
from exagent.journal.audit import audit_record
from exagent.journal.store import Key
from exagent.testing import FunctionModel
from tests.support import scripted


@pytest.fixture
def fleet(store):
    """Runtimes for versions 0, 1 and 2, after version 0 was approved and version 1 has asked."""
    paid = []

    def runtime(version):
        pay = tool(
            lambda cents: paid.append((version, cents)), name="pay", approval=True, version=version
        )
        return Runtime(
            store, agents=[agent := scripted([ToolCall("pay", {"cents": 5}), "ok"], pay)]
        ), agent

    (old, agent), (new, _), (third, _) = map(runtime, range(3))
    with old, new, third:
        old.approve(old.run(agent, "Go", id="r").pending[0].id, by="ops")
        (request,) = new.resume("r").pending
        yield [old, new, third], request.id, paid


@pytest.mark.parametrize("version", [0, 1])
def test_any_version_that_was_approved_runs_the_call(fleet, version):
    runtimes, request, paid = fleet
    runtimes[0].approve(request, by="ops")
    assert [len(rt.check("r")) for rt in runtimes] == [0, 0, 1]
    assert (runtimes[version].resume("r").output, paid) == ("ok", [(version, 5)])


def test_the_approved_version_withdraws_the_others_request(fleet):
    (old, _, third), _, paid = fleet
    assert third.resume("r").reason == "approval"
    assert (old.resume("r").output, old.pending(), paid) == ("ok", [], [(0, 5)])


def test_an_edit_voids_the_earlier_approval(fleet):
    (old, new, _), request, paid = fleet
    old.approve(request, by="ops", args={"cents": 1})
    assert ([each.kind for each in old.check("r")], old.resume("r").reason) == (
        ["asks_again"],
        "approval",
    )
    assert (new.resume("r").output, paid) == ("ok", [(1, 1)])


def test_a_denial_voids_it_too(fleet):
    (old, _, _), request, paid = fleet
    old.deny(request, by="ops")
    assert (old.resume("r").output, paid) == ("ok", [])


@pytest.mark.parametrize(
    ("approval", "rule", "found", "then"),
    [
        (False, "allow", [], "succeeded"),
        (True, "allow", [("asks_again", "pay at agent now needs approval.")], "needs_human"),
        (False, "ask", [("asks_again", "pay at agent now needs approval.")], "needs_human"),
        (True, "deny", [("denied", "The permissions now deny pay at agent.")], "succeeded"),
    ],
)
def test_check_foresees_what_a_deploy_makes_of_a_call_that_needed_no_approval(
    store, approval, rule, found, then
):
    def agent(approval, rule):
        pay = tool(lambda: "paid", name="pay", approval=approval)
        return scripted([ToolCall("pay"), "ok"], pay, permissions={"pay": rule})

    with Runtime(store) as old, Runtime(store, agents=[agent(approval, rule)]) as new:
        old.run(agent(False, "allow"), "Go", id="r", budget=Budget(effects=0))
        old.extend("r", Budget(effects=1), by="ops")
        assert (new.check("r"), new.resume("r").status) == (found, then)


def test_check_finds_nothing_in_a_write_that_will_only_be_reconciled(store):
    def pay(version):
        return tool(lambda: 1 / 0, name="pay", approval=True, version=version)

    with Runtime(store) as old, Runtime(store, agents=[pay(1)]) as new:
        old.approve(old.call(pay(0), id="r").pending[0].id, by="ops")
        assert (old.resume("r").status, new.check("r")) == ("uncertain", [])


def test_check_finds_nothing_in_a_turn_that_ends_while_it_looks(store, monkeypatch):
    def model(request):
        return ToolCall("pay") if request.messages[-1].text == "Pay" else "ok"

    def finish_first(keys):
        other.resume(run.id)
        return heads(keys)

    heads = store.heads
    agent = Agent("a", FunctionModel(model), tools=[tool(lambda: 1, name="pay", approval=True)])
    with Runtime(store, agents=[agent]) as other:
        chat = other.conversation(agent, "c")
        chat.chat("Hello")
        other.approve((run := chat.chat("Pay")).pending[0].id, by="ops")
        monkeypatch.setattr(store, "heads", finish_first)
        with Runtime(store, agents=[agent]) as rt:
            monkeypatch.undo()
            assert (rt.check(run.id), rt.get(run.id).status) == ([], "succeeded")


def test_an_edit_covers_the_version_that_was_shown_and_not_one_that_has_looked_since(store):
    paid = []

    def agent(version):
        def pay(cents: int):
            paid.append(version)

        return scripted(
            [ToolCall("pay", {"cents": 5}), "ok"], tool(pay, approval=True, version=version)
        )

    with Runtime(store, agents=[agent(0)]) as old, Runtime(store) as new:
        run = new.run(agent(1), "Go", id="r")
        state = audit_record(store, Key("default", "r"))
        # There is room to validate the call again, and none to ask about it.
        new.limit("r", Budget(bytes=least_limit(state, 3000)), by="ops")
        assert (old.resume("r").reason, old.pending()) == ("byte_budget", [*run.pending])
        old.extend("r", Budget(bytes=10**7), by="ops")
        old.approve(run.pending[0].id, by="ops", args={"cents": 1})
        assert (old.resume("r").reason, paid) == ("approval", [])
        assert (new.resume("r").output, paid) == ("ok", [1])
