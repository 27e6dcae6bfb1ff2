"""Who must approve a call and by when, and what a request tells them."""

import time
from datetime import timedelta
from decimal import Decimal

import pytest

from exagent import (
    Agent,
    AlreadyDecided,
    Approval,
    Context,
    DefinitionError,
    InvalidInput,
    Map,
    NotAuthorized,
    NotFound,
    RunError,
    Runtime,
    ToolCall,
    Window,
    tool,
    workflow,
)
from exagent.journal.store import Key
from exagent.testing import FunctionModel
from tests.support import results, scripted, statuses, until

POLICY = Approval(
    when=lambda cents: cents > 5_000,
    approvers=lambda cents: 2 if cents > 50_000 else 1,
    exclude=lambda ctx: [ctx.context["user"]],
    expires=timedelta(hours=24),
    summary=lambda order_id, cents: f"Refund ${cents / 100} on {order_id}.",
)
SOON = timedelta(milliseconds=300)


def refunding(bank, approval=POLICY, **options):
    def refund(ctx: Context, order_id: str, cents: int):
        """Pay a customer back."""
        bank.append((cents, ctx.approved_by))
        return "refunded"

    return tool(refund, approval=approval, **options)


def call(cents):
    return ToolCall("refund", {"order_id": "A1", "cents": cents})


def ask(rt, bank, cents, approval=POLICY, **options):
    agent = scripted([call(cents), "done"], refunding(bank, approval), **options)
    return rt.run(agent, "Go", id="r", context={"user": "Uma Roy"})


def test_a_call_below_the_threshold_runs_unasked(rt, bank):
    assert (ask(rt, bank, 5_000).status, bank) == ("succeeded", [(5_000, ())])


def test_two_people_must_approve_even_through_a_runtime_that_has_only_the_database(rt, store, bank):
    (request,) = ask(rt, bank, 60_000).pending
    assert (request.approvers, request.votes, request.excluded) == (2, (), ("Uma Roy",))
    assert request.expires_at - request.created_at == timedelta(hours=24)
    with Runtime(store) as bare:
        for name in ("Ann Lee", " ann  LEE", "AnnLee", "\uff21nn Lee"):
            assert bare.approve(request.id, by=name).status == "needs_human"
        with pytest.raises(NotAuthorized, match="does not let uma roy approve"):
            bare.approve(request.id, by="uma roy")
        assert [each.votes for each in (*bare.pending(), bare.request(request.id))] == [
            ("Ann Lee",)
        ] * 2
        assert (rt.resume("r").status, bank) == ("needs_human", [])
        assert bare.approve(request.id, by="Bob").status == "ready"
    run = rt.resume("r")
    assert bank == [(60_000, ("Ann Lee", "Bob"))]
    assert [(it.by, it.verdict, it.tool) for it in run.decisions] == [
        ("Ann Lee", "approved", "refund"),
        ("Bob", "approved", "refund"),
    ]


def test_one_denial_denies_whoever_has_voted(rt, bank):
    (request,) = ask(rt, bank, 60_000).pending
    rt.approve(request.id, by="ann")
    rt.deny(request.id, by="Uma Roy", reason="I was wrong.")
    with pytest.raises(AlreadyDecided, match="denied by Uma Roy"):
        rt.approve(request.id, by="bob")
    assert (statuses(rt.resume("r")), bank) == (["denied"], [])


@pytest.mark.parametrize(("first", "edited"), [(60_000, 100), (6_000, 90_000)])
def test_an_edit_voids_votes_counts_as_its_makers_and_meets_the_stricter_policy(
    rt, bank, first, edited
):
    (old,) = ask(rt, bank, first).pending
    if old.approvers == 2:
        rt.approve(old.id, by="ann")
    rt.approve(old.id, by="bob", args={"cents": edited})
    (new,) = rt.resume("r").pending
    assert (new.votes, new.approvers, new.expires_at) == (("bob",), 2, old.expires_at)
    assert new.summary == f"Refund ${edited / 100} on A1."
    with pytest.raises(AlreadyDecided):  # As from a page that is out of date.
        rt.approve(old.id, by="ann")
    assert (rt.approve(new.id, by="BOB").status, bank) == ("needs_human", [])
    rt.approve(new.id, by="ann")
    assert rt.resume("r").decisions[-2].detail == f'{{"cents":{edited}}}'
    assert bank == [(edited, ("bob", "ann"))]


def test_the_same_edit_by_a_second_person_is_refused_since_it_would_be_no_vote(rt, bank):
    id, edit = ask(rt, bank, 60_000).pending[0].id, {"cents": 70_000}
    rt.approve(id, by="ann", args=edit)
    assert rt.approve(id, by="ann", args=edit).status == "ready"
    with pytest.raises(AlreadyDecided, match="edit of ann"):
        rt.approve(id, by="bob", args=edit)
    assert (rt.resume("r").pending[0].votes, bank) == (("ann",), [])


def test_a_request_names_an_identical_call_of_the_same_response(rt, bank):
    agent = scripted([[call(6_000), call(7_000), call(6_000)], "done"], refunding(bank))
    run = rt.run(agent, "Go", context={"user": "uma"})
    assert sorted(each.earlier_call for each in run.pending) == ["", "", "in the same response"]


def test_the_request_for_a_delegation_does_not_call_it_a_read(rt, bank):
    payer = Agent("payer", FunctionModel(lambda _: "paid"), tools=[refunding(bank)])
    run = rt.run(
        scripted([ToolCall("payer", {"prompt": "Go"})], payer.as_tool(approval=True)), "Go"
    )
    assert [each.effect for each in run.pending] == [None]


def test_an_edit_that_changes_nothing_is_only_a_vote(rt, bank):
    (request,) = ask(rt, bank, 60_000).pending
    assert rt.approve(request.id, by="ann", args={"cents": 60_000}).pending[0].votes == ("ann",)


def test_an_editor_whom_the_new_arguments_exclude_has_no_vote(rt, bank):
    policy = Approval(exclude=lambda order_id: order_id.lower())
    rt.approve(ask(rt, bank, 1, policy).pending[0].id, by="bob", args={"order_id": "BOB"})
    (request,) = rt.resume("r").pending
    assert (request.votes, request.excluded, bank) == ((), ("a1", "bob"), [])


def test_the_policy_holds_when_it_is_a_permission_that_asks(rt, bank):
    (request,) = ask(rt, bank, 1, permissions={"refund": "ask"}).pending
    assert (request.excluded, request.summary) == (("Uma Roy",), "Refund $0.01 on A1.")


def test_a_deploy_cannot_lower_the_number_of_approvers_for_a_call_that_was_shown(rt, bank):
    rt.approve(ask(rt, bank, 1, Approval(approvers=2)).pending[0].id, by="ann")
    (request,) = ask(rt, bank, 1, True).pending
    assert (request.approvers, request.votes) == (2, ())


def test_a_deploy_does_not_put_off_the_expiry(rt, bank):
    (first,) = ask(rt, bank, 1, Approval(expires=timedelta(hours=1))).pending
    (second,) = ask(rt, bank, 1, Approval(expires=timedelta(hours=1), summary="New")).pending
    assert (second.summary, second.expires_at) == ("New", first.expires_at)


def test_a_vote_that_came_before_a_warning_of_a_repeat_does_not_count(rt, bank):
    @tool(approval=Approval(approvers=2))
    def pay():
        bank.append("sent")
        raise ConnectionError

    run = rt.run(Map("both", scripted([ToolCall("pay")], pay)), ["a", "b"])
    rt.approve([each.id for each in run.pending], by="ann")
    rt.approve(run.pending[0].id, by="bob")
    (warning,) = (each for each in rt.resume(run.id).pending if each.kind == "approval")
    assert ("may do it twice" in warning.detail, warning.votes) == (True, ())
    rt.approve(warning.id, by="bob")
    assert (rt.resume(run.id).status, bank) == ("uncertain", ["sent"])


def test_expiry_denies_and_tells_the_model_with_nobody_but_a_worker_at_work(store, bank):
    agent = scripted([call(1), "done"], refunding(bank, Approval(expires=SOON)))
    with Runtime(store, agents=[agent]) as rt:
        (request,) = rt.run(agent, "Go", id="r").pending
        time.sleep(SOON.total_seconds())
        for edit in (None, {"cents": 2}):
            with pytest.raises(AlreadyDecided, match="expired at"):
                rt.approve(request.id, by="late", args=edit)
        until(lambda: rt.work(until_idle=True))
        ((status, text),), (decision,) = results(run := rt.get("r")), run.decisions
        assert (run.output, status, bank, "expired" in text) == ("done", "denied", [], True)
        assert (decision.verdict, decision.by) == ("expired", None)
        for late in (lambda: rt.approve(request.id, by="late"), lambda: rt.request(request.id)):
            with pytest.raises(AlreadyDecided, match="expired"):
                late()


def test_a_step_of_a_workflow_expires_too(rt, bank):
    refund = refunding(bank, Approval(expires=SOON))

    @workflow
    async def job(ctx: Context):
        try:
            await ctx.run(refund, {"order_id": "A1", "cents": 1})
        except RunError as error:
            return error.reason

    rt.run(job, None, id="r")
    assert until(lambda: (run := rt.advance("r")).status == "succeeded" and run).output == "denied"


def test_the_parts_of_a_policy_may_be_async_and_a_delegation_may_have_one(rt):
    async def two(prompt):
        return 2

    delegate = Agent("clerk", FunctionModel(lambda _: "ok")).as_tool(
        approval=Approval(approvers=two)
    )
    run = rt.run(scripted([ToolCall("clerk", {"prompt": "Go"}), "done"], delegate), "Go")
    assert run.pending[0].approvers == 2


@pytest.mark.parametrize(
    "part",
    [
        {"approvers": lambda: None},
        {"approvers": lambda: 0},
        {"exclude": lambda ctx: ctx.context.get("missing")},
        {"exclude": lambda ctx: [ctx.context.get("missing")]},
        {"expires": lambda: 60},
        {"summary": lambda: None},
    ],
)
def test_a_policy_that_comes_to_nonsense_fails_the_call_and_does_not_let_it_run(rt, bank, part):
    run = ask(rt, bank, 1, Approval(**part))
    assert (run.status, bank) == ("failed", [])
    assert next(iter(part)) in run.detail


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Approval(approvers=0),
        lambda: Approval(approvers="2"),
        lambda: Approval(expires=3600),
        lambda: Approval(when=None),
        lambda: Approval(exclude=[None]),
        lambda: refunding([], Approval),
        lambda: refunding([], Approval(summary=lambda cent: "")),
    ],
)
def test_a_mistake_in_a_policy_is_refused_at_definition(mistake):
    with pytest.raises(DefinitionError):
        mistake()


def test_a_request_tells_what_is_needed_to_decide(rt, bank):
    def model(request):
        return "done" if request.messages[-1].role == "tool" else ["I will refund it.", call(7)]

    agent = Agent("a", FunctionModel(model), tools=[refunding(bank, True, max_usd="0.30")])
    chat = rt.conversation(agent, "c")
    (first,) = chat.chat("Refund me.").pending
    assert (first.description, first.effect) == ("Pay a customer back.", "write")
    assert (first.max_usd, first.said, first.earlier_call) == (
        Decimal("0.3"),
        "I will refund it.",
        "",
    )
    rt.approve(first.id, by="ann")
    (second,) = chat.chat("Again.").pending
    chat.send("No, wait!")
    chat.steer("Stop!")
    whole, (listed,), (item,) = rt.request(second.id), rt.pending("c"), rt.attention()
    assert (second.earlier_call, second.schema) == ("succeeded: refunded", None)
    assert whole.schema["required"] == ["order_id", "cents"]
    assert {it.messages_since for it in (whole, listed, item.request)} == {("Stop!", "No, wait!")}
    rt.deny(second.id, by="ann")
    (third,) = chat.resume().pending
    assert rt.request(third.id).messages_since == ("No, wait!",)  # It has heard the other.


@pytest.mark.parametrize(("cents", "earlier"), [(7, "succeeded"), (8, "")])
def test_a_request_in_a_compacted_conversation_that_is_opened_cold(store, bank, cents, earlier):
    def model(request):
        last = request.messages[-1]
        return call(int(last.content)) if last.role == "user" and last.content != "Hi" else "done"

    window = Window(messages=6)
    agent = Agent("a", FunctionModel(model), tools=[refunding(bank, True)], compaction=window)
    with Runtime(store) as rt:
        chat = rt.conversation(agent, "c")
        rt.approve(chat.chat("7").pending[0].id, by="ann")
        chat.resume()
        for _ in range(10):
            chat.chat("Hi")
    with Runtime(store) as rt:
        (request,) = rt.conversation(agent, "c").chat(str(cents)).pending
    assert request.earlier_call == earlier


def fan_of(bank):
    def pay(input: int):
        bank.append(input)

    return Map("fan", tool(pay, approval=True))


def test_a_list_is_decided_in_one_commit_for_each_run(rt, store, bank):
    fan = fan_of(bank)
    first, second = rt.run(fan, [1, 2, 3], id="a"), rt.run(fan, [4, 5], id="b")
    keys, ids = (
        [Key("default", id) for id in "ab"],
        [it.id for it in first.pending + second.pending],
    )
    before = [head.revision for head in store.heads(keys)]
    assert [run.id for run in rt.approve([*ids, ids[0].upper()], by="ann")] == ["a", "b"]
    assert [head.revision - 1 for head in store.heads(keys)] == before
    assert ([rt.resume(id).status for id in "ab"], sorted(bank)) == (
        ["succeeded"] * 2,
        [1, 2, 3, 4, 5],
    )
    assert rt.approve([], by="ann") == []


def test_a_list_with_a_wrong_id_or_a_refused_one_changes_nothing(store, bank):
    with Runtime(
        store, authorize=lambda request: request is None or request.args["input"] < 3
    ) as rt:
        ids = [rt.run(fan_of(bank), [n]).pending[0].id for n in (1, 2, 3)]
        with pytest.raises(NotFound):
            rt.approve([ids[0], ids[1] + "0"], by="ann")
        with pytest.raises(NotAuthorized):
            rt.deny(ids, by="ann")
        with pytest.raises(InvalidInput, match="one call"):
            rt.approve(ids[:1], by="ann", args={"input": 2})
        assert len(rt.pending()) == 3


def test_a_list_of_denials_can_stop_its_run(rt, bank):
    ids = [each.id for each in rt.run(fan_of(bank), [1, 2]).pending]
    (run,) = rt.deny(ids, by="ann", stop=True)
    assert (run.status, [it.verdict for it in run.decisions]) == ("cancelled", ["denied"] * 2)
