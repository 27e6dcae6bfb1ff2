from datetime import timedelta

import pytest

from exagent import (
    Agent,
    AlreadyDecided,
    Budget,
    Context,
    InvalidInput,
    NotAuthorized,
    Runtime,
    ToolCall,
    tool,
)
from exagent.testing import ScriptedModel
from tests.support import results, scripted, statuses


def named(*names):
    return [tool(lambda: "ran", name=name, effect="read") for name in names]


def test_the_last_matching_rule_wins_and_no_match_allows(rt):
    names = ["look", "delete_all", "delete_one", "Pay"]
    permissions = {"delete_*": "deny", "delete_one": "Allow ", "pay": "ask"}
    agent = scripted([[*map(ToolCall, names)], "done"], *named(*names), permissions=permissions)
    run = rt.run(agent, "go")
    assert statuses(run) == ["succeeded", "denied", "succeeded"]
    assert [(request.tool, request.path) for request in run.pending] == [("Pay", "agent")]


@pytest.mark.parametrize(("at_first", "later"), [("deny", "allow"), ("allow", "deny")])
def test_on_resume_both_the_original_and_the_current_permissions_apply(rt, at_first, later):
    def agent(ruling):
        script = [ToolCall("wait"), ToolCall("act"), "done"]
        return scripted(script, *named("wait", "act"), permissions={"wait": "ask", "act": ruling})

    rt.approve(rt.run(agent(at_first), "go", id="r").pending[0].id, by="ops")
    assert statuses(rt.run(agent(later), "go", id="r")) == ["succeeded", "denied"]


async def over_the_tenants_limit(ctx: Context, cents: int):
    return cents > ctx.context["limit"]


@pytest.mark.parametrize(
    "predicate",
    [over_the_tenants_limit, lambda cents: cents > 50, lambda ctx, args: args["cents"] > 50],
)
def test_a_predicate_decides_which_calls_ask(rt, predicate):
    @tool(approval=predicate)
    def pay(cents: int):
        return cents

    runs = [rt.call(pay, {"cents": cents}, context={"limit": 50}) for cents in (50, "51")]
    assert [run.status for run in runs] == ["succeeded", "needs_human"]
    assert (runs[1].pending[0].args, runs[1].pending[0].context) == ({"cents": 51}, {"limit": 50})


def test_a_predicate_that_raises_lets_nothing_run(rt):
    called = []
    run = rt.call(tool(lambda: called.append(1), name="pay", approval=lambda: 1 / 0))
    assert (run.status, "ZeroDivisionError" in run.detail, called) == ("failed", True, [])


def test_a_denial_is_told_to_the_model_or_ends_the_run(rt):
    agent = scripted([[ToolCall("a")] * 2, "done"], *named("a"), permissions={"*": "ask"})
    run = rt.run(agent, "go")
    for request in run.pending:
        rt.deny(request.id, by="ops", reason="Not today.")
    assert results(rt.resume(run.id)) == [("denied", "ops denied this call: Not today.")] * 2
    first, second = rt.run(agent, "go").pending
    run = rt.deny(first.id, by="ops", stop=True)
    assert (run.status, statuses(run), rt.pending()) == (
        "cancelled",
        ["denied", "not_executed"],
        [],
    )
    with pytest.raises(AlreadyDecided, match="no longer applies"):
        rt.approve(second.id, by="ops")


def test_a_decision_records_who_and_when_and_must_suit_its_request(rt):
    run = rt.call(tool(lambda: 1, name="pay", approval=True))
    (request,) = run.pending
    with pytest.raises(InvalidInput, match="approve or deny it"):
        rt.answer(request.id, "yes", by="ops")
    with pytest.raises(InvalidInput, match="by must be"):
        rt.approve(request.id, by=" ")
    rt.approve(request.id, by="ops")
    (decision,) = [entry for entry in rt.events(run.id) if entry.type == "decide"]
    assert (decision.data["by"], decision.at >= request.created_at) == ("ops", True)


def test_a_decision_may_be_sent_again_and_may_not_be_contradicted(rt):
    run = rt.call(tool(lambda cents: cents, name="pay", approval=True), {"cents": 5})
    (request,) = run.pending
    rt.approve(request.id, by="ann", args={"cents": 1})
    for _ in ("before the call", "after the run"):
        journal = rt.events(run.id)
        rt.approve(request.id, by="bob", args={"cents": 1})
        with pytest.raises(AlreadyDecided, match=r"already approved by ann, differently\.$"):
            rt.approve(request.id, by="bob", args={"cents": 2})
        with pytest.raises(AlreadyDecided, match=r"already approved by ann\.$"):
            rt.deny(request.id, by="bob")
        assert (rt.events(run.id), rt.resume(run.id).status) == (journal, "succeeded")


def test_authorize_can_refuse_every_operator_call(store):
    asked = []

    def authorize(actor, action, run):
        asked.append(action)
        return actor == run.context["team"]

    with Runtime(store, authorize=authorize) as rt:
        run = rt.call(tool(lambda: 1, name="pay", approval=True), context={"team": "billing"})
        id = run.pending[0].id
        for refused in (
            lambda: rt.approve(id, by="sales"),
            lambda: rt.deny(id, by="sales"),
            lambda: rt.cancel(run.id, by="sales"),
            lambda: rt.extend(run.id, Budget(steps=9), by="sales"),
        ):
            with pytest.raises(NotAuthorized, match="sales may not"):
                refused()
        assert rt.get(run.id) == run
        rt.cancel(run.id, by="billing")
        with pytest.raises(NotAuthorized):
            rt.prune(older_than=timedelta(0), by="sales")
        for mistake in (
            {"older_than": timedelta(0)},
            {"older_than": -timedelta(1), "by": "billing"},
        ):
            with pytest.raises(InvalidInput, match=r"by=|at least 0"):
                rt.prune(**mistake)
        assert rt.prune(older_than=timedelta(0), by="billing") == [run.id]
    assert asked == ["approve", "deny", "cancel", "extend", "cancel", "prune", "prune"]


def test_a_predicate_that_returns_nothing_asks(rt):
    pay = tool(lambda: "paid", name="pay", approval=lambda: None)
    assert rt.call(pay).reason == "approval"


def test_a_denial_voids_the_approval_of_another_version_even_for_a_retry(store):
    paid = []

    def deployed(version):
        pay = tool(lambda: paid.append(1), name="pay", approval=True, version=version)
        with Runtime(store) as rt:
            return rt.call(pay, id="r")

    with Runtime(store) as ops:
        ops.approve(deployed(1).pending[0].id, by="first")
        ops.deny(deployed(2).pending[0].id, by="second")
        assert deployed(2).status == "failed"
        ops.retry("r", by="ops")
    assert (deployed(1).status, paid) == ("needs_human", [])


@pytest.mark.parametrize(("rule", "status"), [("deny", "succeeded"), ("ask", "needs_human")])
def test_a_rule_that_a_deploy_gives_a_parent_binds_its_open_children(store, rule, status):
    wiped = []
    tools = [
        tool(lambda: 1, name="wait", approval=True),
        tool(lambda: wiped.append(1), name="wipe"),
    ]
    clerk = Agent("clerk", ScriptedModel([ToolCall("wait"), ToolCall("wipe"), "ok"]), tools=tools)
    script = [ToolCall("clerk", {"prompt": "Go"}), "done"]
    with Runtime(store) as rt:
        rt.approve(rt.run(scripted(script, clerk.as_tool()), "Go", id="r").pending[0].id, by="ops")
    with Runtime(store) as rt:
        run = rt.run(scripted(script, clerk.as_tool(), permissions={"wipe": rule}), "Go", id="r")
    assert (run.status, wiped) == (status, [])
