"""A handoff passes a node to another agent, and the first one's safeguards still bind."""

import pytest
from pydantic import BaseModel

from exagent import (
    NOT_DONE,
    Agent,
    AgentChanged,
    Budget,
    DefinitionChanged,
    DefinitionError,
    Done,
    Handoff,
    Hooks,
    InvalidInput,
    ModelRetry,
    NotAuthorized,
    Pipeline,
    Runtime,
    ToolCall,
    UnknownPrice,
    UserMessage,
    Window,
    tool,
    workflow,
)
from exagent.core.audit.pairs import check_pairs
from exagent.models import Price
from exagent.testing import FunctionModel, ScriptedModel, fault_trials
from tests.support import results, spy, statuses

TO_BILLING, TO_TRIAGE = ToolCall("transfer_to_billing"), ToolCall("transfer_to_triage")
REFUND = ToolCall("refund", {"order": "A1"})


class Receipt(BaseModel):
    order: str


@pytest.fixture
def refund(bank):
    return tool(lambda order: bank.append(order) or "secret receipt", name="refund")


def agent(name, script, **options):
    return Agent(name, ScriptedModel(script), **options)


def test_the_next_agent_has_its_own_model_instructions_tools_and_output(rt, refund, bank):
    model, seen = spy([REFUND, ToolCall("final_result", {"order": "A1"})])
    billing = Agent("billing", model, instructions="Bill.", tools=[refund], output=Receipt)
    triage = agent("triage", [TO_BILLING], handoffs=[billing])
    events = list(rt.stream(triage, "Refund A1"))
    run = events[-1].run
    assert (run.output, run.name, run.agent, bank) == (
        Receipt(order="A1"),
        "triage",
        "billing",
        ["A1"],
    )
    assert (seen[0].instructions, seen[0].messages[0]) == ("Bill.", UserMessage("Refund A1"))
    assert [each.name for each in seen[0].tools] == ["refund", "final_result"]
    assert AgentChanged("triage", "billing") in events
    assert rt.get(run.id).output == run.output


def test_a_cycle_survives_a_fault_at_every_commit(refund, bank):
    billing = agent("billing", [REFUND, TO_TRIAGE], tools=[refund], handoffs=[lambda: triage])
    triage = agent(
        "triage", [TO_BILLING, "Bye."], handoffs=[Handoff(billing, filter=lambda m: m[:1])]
    )

    def decide(rt, request):
        rt.resolve(request.id, Done() if bank else NOT_DONE, by="ann", force=True)

    for trial in fault_trials():
        bank.clear()
        run = trial.run(triage, "Go", decide=decide)
        assert (run.output, run.agent, bank) == ("Bye.", "triage", ["A1"]), trial


def test_agents_that_pass_it_to_and_fro_are_stopped(memory_rt):
    billing = Agent("billing", FunctionModel(lambda _: TO_TRIAGE), handoffs=[lambda: triage])
    triage = Agent("triage", FunctionModel(lambda _: TO_BILLING), handoffs=[billing], max_steps=7)
    run = memory_rt.run(triage, "Go")
    assert (run.reason, run.usage.steps) == ("step_budget", 7)


@pytest.mark.parametrize("holder", ["triage", "billing"])
@pytest.mark.parametrize(("rule", "status"), [("deny", "succeeded"), ("ask", "needs_human")])
def test_the_permissions_of_both_bind(memory_rt, refund, bank, holder, rule, status):
    rules = {"triage": {}, "billing": {}} | {holder: {"refund": rule}}
    billing = agent("billing", [REFUND, "Ok."], tools=[refund], permissions=rules["billing"])
    triage = agent("triage", [TO_BILLING], handoffs=[billing], permissions=rules["triage"])
    assert (memory_rt.run(triage, "Go").status, bank) == (status, [])


@pytest.mark.parametrize("holder", ["triage", "billing"])
def test_the_budgets_of_both_bind(memory_rt, refund, bank, holder):
    budgets = {"triage": Budget(effects=9), "billing": Budget(effects=9), holder: Budget(effects=0)}
    billing = agent("billing", [REFUND, "Ok."], tools=[refund], budget=budgets["billing"])
    run = memory_rt.run(
        agent("triage", [TO_BILLING], handoffs=[billing], budget=budgets["triage"]), "Go"
    )
    assert (run.reason, bank) == ("effect_budget", [])
    memory_rt.extend(run.id, Budget(effects=1), by="ann")
    assert (memory_rt.resume(run.id).output, bank) == ("Ok.", ["A1"])


def test_every_model_of_the_team_needs_a_price_before_anything_starts(memory_rt):
    triage = Agent("triage", ScriptedModel([], price=Price(1, 1)), handoffs=[agent("billing", [])])
    with pytest.raises(UnknownPrice):
        memory_rt.run(triage, "Go", budget=Budget(usd=1))


@pytest.mark.parametrize("hooks", [None, Hooks(after_tool=lambda: None)])
def test_calls_before_it_run_and_those_after_it_do_not(memory_rt, refund, bank, hooks):
    calls = [REFUND, TO_BILLING, ToolCall("refund", {"order": "B2"}), ToolCall("transfer_to_other")]
    others = [agent("billing", ["Hi."]), agent("other", [])]
    run = memory_rt.run(
        agent("triage", [calls], tools=[refund], handoffs=others, hooks=hooks), "Go"
    )
    assert statuses(run) == ["succeeded", "succeeded", "not_executed", "not_executed"]
    assert (run.output, bank) == ("Hi.", ["A1"])


def test_it_can_be_approved_denied_or_sent_back(memory_rt):
    def escalate(ctx, reason: str):
        ctx.state["reason"] = reason

    def refuse():
        raise ModelRetry("Not yet.")

    handoff = Handoff(agent("billing", ["Hi."]), on_handoff=escalate, name="up", approval=True)
    script = [ToolCall("up", {"reason": "angry"}), "I stay."]
    for decide, output in ((memory_rt.approve, "Hi."), (memory_rt.deny, "I stay.")):
        run = memory_rt.run(agent("triage", script, handoffs=[handoff]), "Go")
        decide(run.pending[0].id, by="ann")
        run = memory_rt.resume(run.id)
        assert (run.output, bool(run.state)) == (output, output == "Hi.")
    hooks = Hooks(after_tool=refuse)
    triage = agent("triage", [TO_BILLING, "I stay."], handoffs=[handoff.agent], hooks=hooks)
    assert memory_rt.run(triage, "Go").output == "I stay."


def test_a_filter_hides_all_that_it_drops_but_that_a_write_was_made(rt, refund):
    model, seen = spy(["Hi."])
    only_users = Handoff(
        Agent("billing", model), filter=lambda all: [m for m in all if m.role == "user"]
    )
    triage = agent("triage", [REFUND, TO_BILLING], tools=[refund], handoffs=[only_users])
    chat = rt.conversation(triage)
    run = chat.chat("Refund")
    chat.chat("Thanks")
    for request in seen:
        text = " ".join(each.text for each in request.messages)
        assert ("secret" in text, "A1" in text, "refund" in text) == (False, False, True)
    assert [each.text for each in seen[1].messages[-3:]] == ["Refund", "Hi.", "Thanks"]
    assert (len(run.messages), chat.history()[:6]) == (6, list(run.messages))
    assert len(chat.history()) == 8


@pytest.mark.parametrize(
    "keep", [lambda m: [], lambda m: m[-1:], lambda m: m[:-1], lambda m: m[::-1]]
)
def test_whatever_a_filter_returns_is_fit_to_send(memory_rt, keep):
    model, seen = spy(["Hi."])
    triage = agent("triage", [TO_BILLING], handoffs=[Handoff(Agent("billing", model), filter=keep)])
    assert memory_rt.run(triage, "Go").output == "Hi."
    check_pairs(messages := seen[0].messages)
    assert (messages[0].role, messages[-1].role != "assistant") == ("user", True)


def test_a_filter_that_fails_passes_nothing_on_and_can_be_retried(memory_rt):
    def team(keep):
        return agent(
            "triage", [TO_BILLING], handoffs=[Handoff(agent("billing", ["Hi."]), filter=keep)]
        )

    run = memory_rt.run(team(lambda messages: None), "Go", id="r")
    assert (run.reason, run.agent, "list of messages" in run.detail) == (
        "hook_error",
        "triage",
        True,
    )
    memory_rt.retry("r", by="ann")
    assert memory_rt.run(team(lambda messages: messages), "Go", id="r").output == "Hi."


def team(**options):
    billing = Agent("billing", FunctionModel(lambda _: "billing"), **options)
    route = FunctionModel(lambda r: TO_BILLING if r.messages[-1].text == "bill" else "triage")
    return Agent("triage", route, handoffs=[billing], **options)


def test_a_conversation_goes_on_with_whoever_had_it_last(store):
    outputs = []
    for text in ["hi", "bill", "a", "b", "c"]:
        with Runtime(store) as rt:
            outputs.append(
                rt.conversation(team(compaction=Window(messages=2)), "c").chat(text).output
            )
    assert outputs == ["triage", *["billing"] * 4]
    with Runtime(store) as rt:
        assert rt.conversation(id="c").get().agent == "billing"
        assert rt.conversation(agent("triage", ["alone"]), "c").chat("d").output == "alone"
        (chat := rt.conversation(team(), "c")).reset()
        assert chat.chat("e").output == "triage"


def test_code_transfers_a_conversation(store):
    with Runtime(store, authorize=lambda by, action, run: by != "eve") as rt:
        chat = rt.conversation(triage := team(), "c")
        with pytest.raises(NotAuthorized):
            chat.transfer("billing", by="eve")
        with pytest.raises(InvalidInput, match="triage, billing"):
            chat.transfer("biling", by="ann")
        chat.transfer("billing", by="ann")
        assert (chat.get().agent, chat.chat("hi").output, chat.chat("hi").output) == (
            "billing",
        ) * 3
        chat.transfer(triage, by="ann")
        assert (chat.chat("hi").output, chat.get().agent) == ("triage", "triage")


def test_a_transfer_goes_through_the_filter(memory_rt):
    model, seen = spy(["Hi."])
    handoff = Handoff(Agent("billing", model), filter=lambda messages: messages[-1:])
    chat = memory_rt.conversation(agent("triage", ["Ok."], handoffs=[handoff]))
    chat.chat("My password")
    chat.transfer("billing", by="ann")
    chat.chat("Hello")
    assert list(seen[0].messages) == [UserMessage("Hello")]


def test_a_worker_goes_on_with_it_and_a_deploy_must_keep_its_agent(store, bank):
    gated = tool(lambda order: bank.append(order), name="refund", approval=True)
    triage = agent(
        "triage", [TO_BILLING], handoffs=[agent("billing", [REFUND, "Ok."], tools=[gated])]
    )
    with Runtime(store) as rt:
        rt.approve(rt.run(triage, "Go", id="r").pending[0].id, by="ann")
    with (
        Runtime(store, agents=[agent("triage", [])]) as rt,
        pytest.raises(DefinitionChanged, match="'billing'"),
    ):
        rt.resume("r")
    with Runtime(store, agents=[triage]) as rt:
        rt.work(until_idle=True)
        assert (rt.get("r").output, bank) == ("Ok.", ["A1"])


def test_a_team_can_be_a_delegate_a_step_and_a_child(memory_rt):
    billing = agent("billing", [ToolCall("final_result", {"order": "A1"})], output=Receipt)
    triage = agent("triage", [TO_BILLING], handoffs=[billing])

    @workflow
    async def flow(ctx):
        return (await ctx.run(triage, "Go")).order

    boss = agent("boss", [ToolCall("triage", {"prompt": "Go"}), "Ok."], tools=[triage])
    assert results(memory_rt.run(boss, "Go")) == [("succeeded", {"order": "A1"})]
    assert memory_rt.run(Pipeline("line", [triage]), "Go").output == Receipt(order="A1")
    assert memory_rt.run(flow, None).output == "A1"


def test_mistakes_are_named(memory_rt, refund):
    billing = agent("billing", [])
    back = agent("back", [], handoffs=[lambda: looping])
    looping = agent("looping", [], tools=[back])
    for make, error in [
        (lambda: agent("a", [], handoffs=["billing"]), "lambda: triage"),
        (lambda: agent("a", [], handoffs=billing), "a list of agents"),
        (lambda: agent("a", [], handoffs=[None]), "not to None"),
        (lambda: agent("a", [], handoffs=[refund]), "leads to an Agent"),
        (lambda: agent("a", [], handoffs=[lambda: missing]), "gives no agent"),  # noqa: F821
        (lambda: agent("a", [], handoffs=[billing, billing]), "two handoffs"),
        (lambda: agent("billing", [], handoffs=[billing]), "Two different"),
        (lambda: agent("a", [], handoffs=[billing], permissions={"billing": "ask"}), "transfer_to"),
        (lambda: looping, "cycle"),
    ]:
        with pytest.raises(DefinitionError, match=error):
            memory_rt.run(make(), "Go")
