"""Approvals across restarts, and across changes of code."""

import pytest

from exagent import AlreadyDecided, InvalidInput, NotFound
from tests.support import results, statuses


def paying(signature="cents: int", body="log(cents)", calls="ToolCall('pay', {'cents': 40})"):
    return f"""
        @tool(approval=True)
        def pay({signature}):
            {body}
        def note(text: str):
            log(text)
        agent = Agent("a", ScriptedModel([{calls}, "done"]), tools=[pay, note])
    """


@pytest.fixture
def approved(app):
    app.deploy(paying())
    assert app.run() == "needs_human"
    request = app.request()
    assert app.operator.approve(request.id, by="ops").status == "ready"
    return request


@pytest.mark.parametrize(
    "change",
    [
        {"body": "log(cents * 100)"},
        {"signature": "dollars: int", "body": "log(dollars)"},
        {"signature": "cents: int, currency: str = 'EUR'"},
        {"signature": "cents: float"},
    ],
)
def test_an_approval_does_not_survive_a_change_to_its_tool(app, approved, change):
    app.deploy(paying(**change))
    assert (app.resume(), app.ledger) == ("needs_human", [])
    assert app.request().id != approved.id
    app.operator.approve(approved.id, by="ops")
    assert (app.resume(), app.ledger) == ("needs_human", [])


def test_a_call_with_a_renamed_argument_can_be_edited_to_fit(app, approved):
    app.deploy(paying("dollars: int", "log(dollars)"))
    assert app.resume() == "needs_human"
    app.operator.approve(app.request().id, by="ops", args={"dollars": 4})
    assert (app.resume(), app.ledger) == ("succeeded", ["4"])


def test_dropping_the_gate_in_a_deploy_does_not_release_a_waiting_call(app):
    app.deploy(paying())
    assert app.run() == "needs_human"
    app.deploy(paying().replace("approval=True", ""))
    assert (app.resume(), app.ledger) == ("needs_human", [])


def test_an_approval_survives_comments_layout_and_new_instructions(app, approved):
    source = paying(
        body='"""Pay."""\n            log(  # In cents.\n                cents,\n            )'
    )
    app.deploy(source.replace("tools=", "instructions='New.', tools="))
    assert (app.resume(), app.ledger) == ("succeeded", ["40"])


@pytest.mark.parametrize(("old", "new"), [("[pay, note]", "[note]"), ('"a"', '"b"')])
def test_a_missing_tool_or_agent_is_refused_before_the_claim(app, approved, old, new):
    before = app.operator.events("r")
    app.deploy(paying().replace(old, new))
    assert (app.resume(), app.operator.events("r")) == ("DefinitionChanged", before)


def test_an_approval_sent_twice_never_approves_the_next_request(app):
    call = "ToolCall('pay', {'cents': 40})"
    app.deploy(paying(calls=f"{call}, {call.replace('40', '41')}"))
    assert app.run() == "needs_human"
    first = app.request()
    app.operator.approve(first.id, by="ops")
    app.operator.approve(f" {first.id.upper()}\r\n", by="ops")
    assert app.resume() == "needs_human"
    assert app.operator.approve(first.id, by="ops").status == "needs_human"
    assert (app.resume(), app.ledger) == ("needs_human", ["40"])
    with pytest.raises(AlreadyDecided, match="approved by ops"):
        app.operator.deny(first.id, by="other")
    for mistyped in (first.id.replace("-000001-", "-000002-"), first.id[:-1], "", "r", "'; --"):
        with pytest.raises(NotFound):
            app.operator.approve(mistyped, by="ops")


def test_three_gated_calls_decided_out_of_order_run_in_order(app):
    app.deploy(paying(calls="[ToolCall('pay', {'cents': n}) for n in (1, 2, 3)]"))
    assert app.run() == "needs_human"
    first, second, third = app.operator.pending()
    assert app.operator.approve(third.id, by="ops").status == "needs_human"
    assert app.operator.deny(first.id, by="ops", reason="too small").status == "needs_human"
    assert (app.resume(), app.ledger) == ("needs_human", [])
    assert app.operator.approve(second.id, by="ops").status == "ready"
    assert (app.resume(), app.ledger) == ("succeeded", ["2", "3"])
    assert statuses(app.get()) == ["denied", "succeeded", "succeeded"]
    assert "too small" in results(app.get())[0][1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_free_call_beside_a_gated_one_runs_once(app, order):
    calls = f"[ToolCall('note', {{'text': 'free'}}), ToolCall('pay', {{'cents': 40}})][::{order}]"
    app.deploy(paying(calls=calls))
    assert [app.run(), app.resume()] == ["needs_human"] * 2
    assert app.ledger == (["free"] if order == 1 else [])
    app.operator.approve(app.request().id, by="ops")
    assert (app.resume(), app.ledger) == ("succeeded", ["free", "40"][::order])
    assert statuses(app.get()) == ["succeeded", "succeeded"]


def test_an_edit_is_validated_run_once_and_told_to_the_model(app):
    app.deploy(paying(calls="ToolCall('pay', {'cents': 100})"))
    assert app.run() == "needs_human"
    id = app.request().id
    for wrong in ({"cents": "ten"}, {"dollars": 1}):
        with pytest.raises(InvalidInput, match="do not fit pay"):
            app.operator.approve(id, by="ops", args=wrong)
    app.operator.approve(id, by="ops", args={"cents": 10})
    app.operator.approve(id, by="ops", args={"cents": 10})
    with pytest.raises(AlreadyDecided):
        app.operator.approve(id, by="ops")
    assert (app.resume(), app.ledger) == ("succeeded", ["10"])
    assert 'ops changed the arguments of this call to {"cents":10}' in str(results(app.get()))
