"""A model's identical calls, and what it learns of writes that its history leaves out."""

import asyncio
import contextlib
import threading
from decimal import Decimal

import pytest
from pydantic import SecretStr

from exagent import (
    NOT_DONE,
    Agent,
    Context,
    Done,
    Hooks,
    Map,
    ModelError,
    ModelRetry,
    Participant,
    Pipeline,
    Runtime,
    Summariser,
    ToolCall,
    Window,
    tool,
)
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted, statuses

PAY, MAIL, LOOK = ToolCall("pay", {"cents": 5}), ToolCall("mail"), ToolCall("look")


@pytest.fixture
def pay(bank):
    @tool
    def pay(cents: Decimal):
        bank.append(cents)
        if cents == 13 and len(bank) == 1:
            raise ConnectionError
        return f"receipt {len(bank)}"

    return pay


def with_others(script, *tools, **options):
    mail, look = tool(lambda: None, name="mail"), tool(lambda: None, name="look", effect="read")
    return scripted([*script, "ok"], *tools, mail, look, **options)


@pytest.mark.parametrize(
    ("script", "options", "payments"),
    [
        ([[PAY, PAY, PAY]], {}, 1),
        ([[PAY, PAY]], {"concurrent": True}, 1),
        ([PAY, LOOK, ToolCall("pay", '{"cents": 5.00}')], {}, 1),
        ([PAY, MAIL, PAY], {}, 2),
        ([PAY, ToolCall("pay", {"cents": 6})], {}, 2),
        ([PAY, PAY], {"repeatable": True}, 2),
        ([PAY, PAY], {"effect": "idempotent"}, 2),
    ],
)
def test_the_same_write_is_not_run_twice_in_a_row(rt, bank, pay, script, options, payments):
    run = rt.run(with_others(script, tool(pay, **options)), "Go")
    assert (run.output, len(bank)) == ("ok", payments)
    status, told = results(run)[-1]
    assert (status, "receipt 1" in told) == (
        ("not_executed", True) if payments == 1 else ("succeeded", False)
    )


@pytest.mark.parametrize("gated", [False, True])
def test_a_person_is_asked_if_the_model_insists(rt, bank, pay, gated):
    run = rt.run(with_others([PAY] * 3, tool(pay, approval=gated)), "Go", id="r")
    if gated:
        rt.approve(run.pending[0].id, by="ops")
    (request,) = rt.resume("r").pending
    assert ("insists" in request.detail, len(bank)) == (True, 1)
    rt.approve(request.id, by="ops")
    assert (statuses(rt.resume("r")), len(bank)) == (["succeeded", "not_executed", "succeeded"], 2)


def test_a_message_from_the_user_lies_between(rt, bank, pay):
    chat = rt.conversation(with_others([PAY], pay))
    assert (chat.chat("Pay").output, chat.chat("Again").output, len(bank)) == ("ok", "ok", 2)


def test_calls_that_differ_only_in_a_secret_are_not_identical(rt):
    got = []

    def log_in(password: SecretStr):
        got.append(password.get_secret_value())

    rt.run(with_others([ToolCall("log_in", {"password": each}) for each in "ab"], log_in), "Go")
    assert got == ["a", "b"]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("kind", ["delegation", "read", "idempotent"])
def test_a_call_whose_child_wrote_counts_as_a_write(rt, bank, pay, kind, together):
    async def helper(ctx):
        return await ctx.run(pay, {"cents": 5})

    async def clerk(ctx: Context, prompt: str):
        return await helper(ctx)

    delegate = Agent("clerk", ScriptedModel([PAY, "paid"]), tools=[pay])
    made = delegate if kind == "delegation" else tool(clerk, effect=kind)
    calls = [ToolCall("clerk", {"prompt": "Pay"})] * 2
    run = rt.run(with_others([calls] if together else calls, made), "Go")
    assert (statuses(run), len(bank)) == (["succeeded", "not_executed"], 1)


def test_a_call_that_failed_after_its_child_wrote_says_so_and_is_not_repeated(rt, bank, pay):
    @tool(effect="read")
    async def order(ctx: Context):
        await ctx.run(pay, {"cents": 5})
        raise ModelRetry("Try again.")

    run = rt.run(with_others([ToolCall("order")] * 2, order), "Go")
    assert (run.reason, len(bank), "made writes" in results(run)[0][1]) == ("approval", 1, True)


@pytest.mark.parametrize("between", ["nothing", "a reset", "a new process"])
def test_a_write_that_is_unknown_in_an_earlier_turn_is_not_repeated(store, bank, pay, between):
    agent = with_others([ToolCall("pay", {"cents": 13})], pay)
    with Runtime(store) as rt, Runtime(store) as other:
        chat = rt.conversation(agent, id="c")
        (unknown,) = chat.chat("Pay").pending
        chat.reset() if between == "a reset" else chat.abort()
        chat = other.conversation(agent, id="c") if between == "a new process" else chat
        (request,) = chat.chat("Try again").pending
        assert (request.kind, unknown.id in request.detail, len(bank)) == ("approval", True, 1)
        chat.abort()
        rt.resolve(unknown.id, NOT_DONE, by="ops")
        assert (chat.chat("Try again").output, len(bank)) == ("ok", 2)


@pytest.mark.parametrize("kind", ["ctx.run", "a flow", "an agent"])
@pytest.mark.parametrize(("outcome", "news"), [(Done(), "worked"), (NOT_DONE, "no effect")])
def test_a_call_whose_child_is_unknown_says_so_and_is_not_repeated(
    rt, bank, pay, kind, outcome, news
):
    async def clerk(ctx: Context, prompt: str):
        return await ctx.run(pay, {"cents": prompt})

    def model(request):
        if request.messages[-1].text == "Well?":
            return request.messages[2].text
        return ToolCall("clerk", {"prompt": "13"})

    made = {
        "ctx.run": tool(clerk, effect="read"),
        "a flow": Pipeline("clerk", [pay]),
        "an agent": Agent("clerk", ScriptedModel([ToolCall("pay", {"cents": 13})]), tools=[pay]),
    }
    chat = rt.conversation(Agent("a", FunctionModel(model), tools=[made[kind]]))
    (unknown,) = chat.chat("Pay").pending
    chat.abort()
    assert (chat.chat("Again").reason, len(bank)) == ("approval", 1)
    chat.abort()
    assert "nobody knows" in chat.chat("Well?").output
    rt.resolve(unknown.id, outcome, by="ops")
    assert news in chat.chat("Well?").output


def test_a_turn_of_a_session_that_is_tried_again_knows_what_it_has_written(rt, bank, pay):
    prompts = []

    def model(request):
        if request.step == 0:
            prompts.append(request.messages[0].text)
            return PAY
        if len(prompts) == 1:
            raise ModelError("No.")
        return "ok"

    session = rt.session(participants=[Agent("a", FunctionModel(model), tools=[pay]), "ann"])
    assert rt.cancel(session.run_agents()[0].id, by="ops").status == "failed"
    (request,) = session.run_agents()[0].pending
    assert (len(bank), 'pay {"cents":5}: succeeded' in prompts[1]) == (1, True)
    rt.deny(request.id, by="ops")
    session.run_agents()
    session.end_turn("ann")
    assert (session.run_agents()[0].output, len(bank), "pay" in prompts[2]) == ("ok", 2, False)


def test_a_flow_that_a_session_tries_again_asks_before_it_repeats_a_write(rt, bank, pay):
    mail = tool(lambda receipt: 1 / (len(bank) - 1), name="mail", effect="read", retries=0)
    flow = Participant(Pipeline("p", [pay, mail]), prompt=lambda _: 5)
    session = rt.session(participants=[flow, "ann"])
    assert rt.cancel(session.run_agents()[0].id, by="ops").status == "failed"
    (request,) = session.run_agents()[0].pending
    assert (request.tool, len(bank)) == ("pay", 1)
    rt.approve(request.id, by="ops")
    assert (session.run_agents()[0].status, len(bank)) == ("succeeded", 2)


def test_asking_again_after_a_wait_was_given_up_finds_the_same_child(rt, bank):
    go_on = threading.Event()
    slow = tool(lambda: (bank.append(1), go_on.wait())[1], name="slow")

    @tool(effect="read")
    async def impatient(ctx: Context):
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ctx.run(slow, {}), 0.02)
        go_on.set()
        return await ctx.run(slow, {})

    assert (rt.call(impatient).output, bank) == (True, [1])


def test_a_write_that_is_unknown_in_a_session_or_another_branch_is_not_repeated(rt, bank, pay):
    agent = with_others([ToolCall("pay", {"cents": 13})], pay)
    session = rt.session(participants=[agent])
    rt.cancel(session.run_agents()[0].id, by="ops")
    session.run_agents()
    assert (session.run_agents()[-1].reason, len(bank)) == ("approval", 1)
    bank.clear()
    run = rt.run(Map("m", agent, concurrency=1), ["a", "b"])
    assert ([each.kind for each in run.pending], len(bank)) == (["uncertain", "approval"], 1)


@pytest.mark.parametrize(("outcome", "status"), [(Done(), "succeeded"), (NOT_DONE, "failed")])
def test_a_later_turn_learns_what_became_of_an_unknown_write(rt, pay, outcome, status):
    def model(request):
        if len(request.messages) == 1:
            return ToolCall("pay", {"cents": 13})
        return request.messages[2].status

    chat = rt.conversation(Agent("a", FunctionModel(model), tools=[pay]))
    (request,) = chat.chat("Pay").pending
    chat.abort()
    assert chat.chat("Well?").output == "unknown"
    rt.resolve(request.id, outcome, by="ops")
    assert chat.chat("Well?").output == status


@pytest.mark.parametrize(
    "compaction", [Window(messages=4), Summariser(FunctionModel(lambda _: "Hm."), messages=4)]
)
def test_the_writes_that_a_compaction_leaves_out_are_listed(store, pay, compaction):
    def model(request):
        if request.messages[-1].text == "Well?":
            return "\n".join(each.text for each in request.messages)
        return ToolCall("pay", {"cents": 100 + request.step}) if request.step < 50 else "ok"

    agent = Agent("a", FunctionModel(model), tools=[pay], compaction=compaction, max_steps=None)
    for message in ("Pay", "Well?"):
        with Runtime(store) as rt:
            shown = rt.conversation(agent, id="c").chat(message).output
    listed = shown.count('pay {"cents"') + shown.count("receipt")
    assert (f"pay ({50 - listed} earlier calls): succeeded" in shown, listed >= 40) == (True, True)


def test_a_result_that_a_hook_failed_on_still_says_that_the_write_happened(rt, pay):
    def model(request):
        return PAY if len(request.messages) == 1 else request.messages[2].text

    chat = rt.conversation(
        Agent("a", FunctionModel(model), tools=[pay], hooks=Hooks(after_tool=lambda: 1 / 0))
    )
    assert chat.chat("Pay").reason == "hook_error"
    assert chat.chat("Well?").output.startswith("The call succeeded.")


@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_a_delegate_that_has_written_counts_as_a_write_whatever_it_did_last(rt, pay, bank, effect):
    mark = tool(lambda: None, name="mark", effect=effect)
    clerk = Agent("clerk", ScriptedModel([PAY, ToolCall("mark"), "ok"]), tools=[pay, mark])
    run = rt.run(
        scripted([*[ToolCall("clerk", {"prompt": "Pay"})] * 2, "ok"], clerk.as_tool()), "Go"
    )
    assert (statuses(run), len(bank)) == (["succeeded", "not_executed"], 1)


def payer(amounts, *tools):
    """Each of its runs pays the next amount, and then waits for an approval."""
    wait, amounts = tool(lambda: None, name="wait", approval=True), iter(amounts)
    model = FunctionModel(
        lambda request: (
            ToolCall("wait") if request.step else ToolCall("pay", {"cents": next(amounts)})
        )
    )
    return Agent("payer", model, tools=[wait, *tools])


def test_a_session_remembers_the_writes_of_every_run_that_has_tried_the_turn(rt, pay, bank):
    session = rt.session(participants=[payer([1, 2, 1], pay), "human"])
    for _ in range(2):
        rt.cancel(session.run_agents()[-1].id, by="ops")
        session.run_agents(max_turns=1)
    assert (session.run_agents()[-1].pending[0].tool, bank) == ("pay", [1, 2])


def test_a_run_that_is_pruned_hides_no_unknown_write_of_another(rt, bank):
    @tool
    def pay(cents: int):
        bank.append(cents)
        raise ConnectionError

    session = rt.session(participants=[payer([1, 2, 2], pay), "human"])
    first = session.run_agents()[-1]
    for _ in range(2):
        session.run_agents()
        session.end_turn("payer")
        session.end_turn("human")
    rt.resolve(rt.pending(first.id)[0].id, Done(), by="ops")
    assert rt.prune(first.id) == [first.id]
    assert (session.run_agents()[-1].pending[0].kind, bank) == ("approval", [1, 2])
