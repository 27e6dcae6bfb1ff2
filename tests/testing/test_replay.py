"""`replay` drives today's code against a stored run, and names the first difference."""

import asyncio
import pickle
from datetime import timedelta

import pytest

import exagent
from exagent import (
    Agent,
    Approval,
    Budget,
    Done,
    Handoff,
    Hooks,
    InvalidInput,
    Map,
    Runtime,
    Summariser,
    ToolCall,
    tool,
    workflow,
)
from exagent.journal import MemoryStore
from exagent.testing import FunctionModel, ReplayMismatch, ScriptedModel, TestClock, replay

NEVER = FunctionModel(lambda request: 1 / 0)
SCRIPT = [
    ToolCall("look", {"order": "A1"}),
    ToolCall("refund", {"order": "A1", "cents": 900}),
    "Refunded.",
]


def support(bank, model=NEVER, *, approval=True, note="", **options):
    @tool(effect="read")
    def look(ctx, order: str):
        bank.append("looked")
        ctx.state["order"] = order
        return {"card": "4111"}

    @tool(approval=approval)
    def refund(order: str, cents: int, reason: str = note):
        bank.append("paid")
        return "ok"

    return Agent("support", model, **{"tools": [look, refund], **options})


def stored(rt, bank):
    run = rt.run(support(bank, ScriptedModel(SCRIPT)), "Refund A1", budget=Budget(effects=0))
    rt.approve(run.pending[0].id, by="ann", args={"cents": 500})
    rt.resume(run.id)
    rt.extend(run.id, Budget(effects=1), by="ann")
    rt.resume(run.id)
    bank.clear()
    return rt.get(run.id)


def test_the_same_code_gives_the_same_run_with_no_effect_and_no_provider(rt, bank):
    run = stored(rt, bank)
    today = replay(run, support(bank))
    assert (today.output, today.messages, today.state) == ("Refunded.", run.messages, run.state)
    assert (bank, today.usage.tokens, len(rt.runs())) == ([], run.usage.tokens, 1)


@pytest.mark.parametrize(
    ("change", "stored_line", "todays_line"),
    [
        ({"approval": False}, "asks for an approval of refund", "nothing of the kind"),
        ({"note": "x"}, '"reason":""', '"reason":"x"'),
        ({"permissions": {"refund": "deny"}}, "asks for an approval", "nothing|denied"),
        ({"permissions": {"look": "ask"}}, "calls look", "asks for an approval of look"),
        ({"hooks": Hooks(after_tool=lambda: "masked")}, "4111", "masked"),
        ({"tools": []}, "calls look", "nothing|no tool"),
        ({"max_steps": 2}, "asks the model", "max_steps"),
        ({"verify": lambda: True}, "ends with Refunded", "asks verify"),
        ({"output": int}, "ends with Refunded", "Give your answer"),
    ],
)
def test_the_first_difference_is_named(memory_rt, bank, change, stored_line, todays_line):
    pattern = f"(?s)stored: [^\n]*{stored_line}.*today: .*({todays_line})"
    with pytest.raises(ReplayMismatch, match=pattern):
        replay(stored(memory_rt, bank), support(bank, **change))
    assert bank == []


def test_a_run_that_waits_or_was_cancelled_is_replayed_as_far_as_it_got(memory_rt, bank):
    run = memory_rt.run(support(bank, ScriptedModel(SCRIPT)), "Go")
    assert replay(run, support(bank)).status == "needs_human"
    assert replay(memory_rt.cancel(run.id, by="ann"), support(bank)).status == "needs_human"
    with pytest.raises(ReplayMismatch):
        replay(run, support(bank, approval=False))


def test_a_run_that_waits_inside_a_tool_is_no_failure(memory_rt):
    @tool(effect="read")
    async def ask(ctx):
        return await ctx.wait_for("go")

    agent = Agent("a", ScriptedModel([ToolCall("ask")]), tools=[ask])
    assert replay(memory_rt.run(agent, "Go"), agent).status == "needs_human"


def test_what_the_child_of_a_tool_has_changed_is_replayed(memory_rt):
    inner = tool(lambda ctx: ctx.state.update(n=1), name="inner")

    @tool(effect="read")
    async def outer(ctx):
        await ctx.run(inner)

    agent = Agent("a", ScriptedModel([ToolCall("outer"), "Ok."]), tools=[outer])
    assert replay(memory_rt.run(agent, "Go"), agent).state == {"n": 1}


def test_fewer_approvers_are_a_difference(memory_rt, bank):
    run = memory_rt.run(support(bank, ScriptedModel(SCRIPT), approval=Approval(approvers=2)), "Go")
    with pytest.raises(ReplayMismatch, match="2 approvals"):
        replay(run, support(bank))


def test_a_write_that_a_person_resolved_and_a_failure_are_replayed(memory_rt):
    pay = tool(lambda: 1 / 0, name="pay")
    agent = Agent("a", ScriptedModel([ToolCall("pay")]), tools=[pay])
    run = memory_rt.run(agent, "Go")
    assert replay(run, agent).status == "uncertain"
    memory_rt.resolve(run.pending[0].id, Done("found"), by="ann")
    run = memory_rt.resume(run.id)
    assert (run.reason, replay(run, agent).messages) == ("model_error", run.messages)


def test_a_workflow_gets_its_signals_times_ids_and_winners_again(bank):
    @tool(effect="read")
    async def race(seconds: float):
        await asyncio.sleep(seconds)
        return seconds

    note = tool(lambda text: bank.append(text), name="note")

    def version(greeting):
        @workflow
        async def flow(ctx, name: str):
            racing = [ctx.run(race, {"seconds": each}) for each in (0.05, 0)]
            order = [await each for each in asyncio.as_completed(racing)]
            answer = await ctx.wait_for("answer", timeout=timedelta(days=9))
            await ctx.sleep(timedelta(days=1))
            await ctx.run(
                note, {"text": f"{greeting} {name} {order} {answer} {ctx.now()} {ctx.uuid()}"}
            )

        return flow

    with TestClock() as clock, Runtime(MemoryStore(clock=clock)) as rt:
        rt.signal(rt.run(version("Hi"), "Ann", id="r").id, "answer", 42)
        rt.resume("r")
        clock.advance(90_000)
        run = rt.resume("r")
    assert (replay(run, version("Hi")).status, len(bank)) == ("succeeded", 1)
    with pytest.raises(ReplayMismatch, match=r"(?s)stored: .*Hi Ann.*today: .*Hello Ann"):
        replay(run, version("Hello"))


def test_trees_handoffs_guards_and_summaries_are_replayed():
    def team(alive, summary):
        def model(*script):
            return ScriptedModel(script) if alive else NEVER

        look = tool(lambda n: "x" * 200_000, name="look", effect="read")
        calls = [ToolCall("look", {"n": n}, f"c{n}") for n in range(4)]
        reading = ToolCall("read_long_result", {"call_id": "c3", "offset": 9, "length": 5})
        compaction = Summariser(model(*summary), messages=4)
        last = Agent("last", model(*calls, reading, "Done."), tools=[look], compaction=compaction)
        judge = Agent("judge", model(ToolCall("final_result", {"response": True})), output=bool)
        handoff = Handoff(last, filter=lambda messages: messages[:1])
        first = Agent(
            "first", model(ToolCall("transfer_to_last")), handoffs=[handoff], input_guard=judge
        )
        boss = Agent(
            "boss", model([ToolCall("first", {"prompt": it}) for it in "ab"], "Ok."), tools=[first]
        )
        return Map("all", boss)

    for summary, status in ((["Summary."] * 9, "succeeded"), ([], "failed")):
        run = exagent.run(team(True, summary), ["a", "b"])
        assert (run.status, replay(run, team(False, [])).status) == (status, status)


def test_turns_have_their_past_their_steering_and_their_background_calls(memory_rt, bank):
    lengths = []

    def agent(model=NEVER):
        slow = tool(lambda: bank.append(1), name="slow", background=True)
        hooks = Hooks(before_model=lambda request: lengths.append(len(request.messages)))
        return Agent(
            "a", model, tools=[slow, tool(lambda: 1, name="wait", approval=True)], hooks=hooks
        )

    def reply(request):
        return ToolCall(text) if (text := request.messages[-1].text) in ("slow", "wait") else "Ok."

    chat = memory_rt.conversation(
        agent(FunctionModel(reply)), history=[{"role": "user", "content": "Hi"}]
    )
    request = chat.chat("wait").pending[0]
    chat.steer("slow")
    memory_rt.approve(request.id, by="ann")
    chat.resume()
    seen, lengths[:] = sorted(lengths), []
    for info in memory_rt.runs():
        assert replay(run := memory_rt.get(info.id), agent()).messages == run.messages
    assert (len(memory_rt.runs()), sorted(lengths), bank) == (3, seen, [1])


def test_it_says_when_there_is_no_journal_to_read(tmp_path, bank):
    with Runtime(tmp_path / "runs.db") as rt:
        run = stored(rt, bank)
    for given, error in (
        (run, "must be open"),
        (pickle.loads(pickle.dumps(run)), "rt.get"),
        ("r", "rt.get"),
    ):
        with pytest.raises(InvalidInput, match=error):
            replay(given, support(bank))
