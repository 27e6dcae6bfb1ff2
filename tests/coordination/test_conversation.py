import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from exagent import (
    Agent,
    AsyncRuntime,
    Budget,
    File,
    Hooks,
    InvalidInput,
    ModelError,
    NotFound,
    Pruned,
    QueueFull,
    RunConflict,
    Runtime,
    SafetyViolation,
    StoreUnavailable,
    Summariser,
    TextDelta,
    ToolCall,
    tool,
)
from exagent.core.audit.pairs import check_pairs
from exagent.journal import MemoryStore
from exagent.journal.store import Key
from exagent.runtime.storage import client as journal
from exagent.testing import FaultyStore, FunctionModel, TestClock
from tests.support import scripted, until
from tests.support.provider import error
from tests.support.wire import Say


@tool(approval=True)
def pay():
    return "paid"


def talker(requests=None, tools=(pay,), **options):
    """It calls the tool that a message names, and otherwise says what it has been told so far."""

    async def model(request):
        check_pairs(request.messages)
        told = [each.text for each in request.messages if each.role == "user"]
        if requests is not None:
            requests.append(list(request.messages))
        if told[-1] == "refuse":
            raise ModelError("refused")
        wanted = request.messages[-1].role == "user" and told[-1] in [t.name for t in request.tools]
        return ToolCall(told[-1], id="same") if wanted else " ".join(told)

    return Agent("talker", FunctionModel(model), tools=tools, **options)


def test_history_and_usage_carry_over_turns_and_runtimes(store):
    with Runtime(store) as rt:
        chat = rt.conversation(talker(), "c", context={"user": 7})
        first, second = chat.chat("a"), chat.chat("b")
    with Runtime(store) as rt:
        chat = rt.conversation(talker(), id="c")
        third = chat.chat("c")
        assert [run.output for run in (first, second, third)] == ["a", "a b", "a b c"]
        assert (third.context, third.parent, len(third.messages)) == ({"user": 7}, "c", 2)
        assert chat.history() == [*first.messages, *second.messages, *third.messages]
        info = chat.get()
        assert (info.status, info.turns, info.usage.steps) == ("idle", 3, 3)
        assert info.usage.tokens == sum(run.usage.tokens for run in (first, second, third))
        assert first.usage.input_tokens < second.usage.input_tokens < third.usage.input_tokens
        assert len(rt.runs()) == 3


def test_an_id_is_not_used_for_another_agent_context_or_kind(rt):
    rt.conversation(talker(), "c", context={"tenant": 1}).chat("a")
    other = Agent("other", FunctionModel(str))
    for use in (
        lambda: rt.conversation(talker(), "c", context={"tenant": 2}).history(),
        lambda: rt.conversation(talker(), "c", context={"tenant": 2}).send("b"),
        lambda: rt.conversation(other, "c").chat("b"),
        lambda: rt.run(other, "b", id="c"),
        lambda: rt.session("c").get(),
        lambda: rt.get("c"),
    ):
        with pytest.raises(RunConflict):
            use()
    assert rt.scoped("elsewhere").conversation(talker(), "c").history() == []


def test_a_message_sent_twice_under_one_id_is_taken_once(rt):
    chat = rt.conversation(talker())
    assert chat.send("a", id="1") == chat.send("a", id=" 1 ") == "1"
    assert chat.chat("b", id="2").id == chat.chat("b", id="2").id
    assert (chat.chat("a", id="1").output, chat.get().turns) == ("a", 2)
    with pytest.raises(RunConflict, match="another message"):
        chat.send("other", id="1")


def test_a_full_queue_refuses_and_keeps_what_it_has(rt):
    chat = rt.conversation(talker(), queue=2)
    ids = (chat.send("a"), chat.send("b"))
    for refused in (chat.send, chat.chat, chat.steer):
        with pytest.raises(QueueFull, match="capacity_budget"):
            refused("c")
    assert (chat.send("a", id=ids[0]), chat.get().queued) == (ids[0], ids)
    assert (chat.resume().output, chat.resume()) == ("a b", None)


@pytest.mark.parametrize("how", ["approve", "approve and resume the run", "abort", "cancel"])
def test_messages_wait_behind_an_approval_and_are_then_answered_in_order(rt, how):
    chat = rt.conversation(talker())
    waiting = chat.chat("pay")
    assert (waiting.status, chat.chat("b", id="b").id) == ("needs_human", waiting.id)
    check_pairs(chat.history())
    if how.startswith("approve"):
        rt.approve(waiting.pending[0].id, by="ops")
    if how.endswith("the run"):
        assert (rt.resume(waiting.id).output, chat.get().status) == ("pay", "ready")
    if how in ("abort", "cancel"):
        stopped = chat.abort() if how == "abort" else rt.cancel(waiting.id, by="ops")
        assert stopped.status == "cancelled"
    assert (chat.chat("b", id="b").output, rt.pending()) == ("pay b", [])
    assert [each.role for each in chat.history()] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]


def test_the_history_of_an_open_turn_says_how_far_each_call_has_come(rt):
    def history():
        seen.extend((each.call_id, each.status, each.content) for each in chat.history()[2:])

    calls = [ToolCall(name, id=name) for name in ("first", "history", "last")]
    tools = [tool(lambda: "ran", name=name) for name in ("first", "last")]
    seen, chat = [], rt.conversation(scripted([calls, "ok"], history, *tools))
    chat.chat("Go")
    assert seen == [
        ("first", "succeeded", "ran"),
        ("history", "unknown", "This has not finished yet."),
        ("last", "not_executed", "This has not finished yet."),
    ]


def test_what_failed_a_turn_does_not_fail_the_next(rt):
    def screen(request):
        if any("secret" in each.text for each in request.messages):
            raise SafetyViolation("no")

    chat = rt.conversation(
        talker(hooks=Hooks(before_model=screen)), turn_budget=Budget(tokens=9000)
    )
    reasons = [chat.chat(text).reason for text in ("refuse", "secret" * 9000, "fine")]
    assert (reasons, "refuse" in chat.history()[-1].content) == (
        ["model_error", "safety_violation", None],
        False,
    )
    assert chat.history()[0].content == "refuse"


def test_every_provider_accepts_the_history_after_any_ending(provider, api):
    call = Say(calls=[("c1", "pay", "{}")], thinking="hm")
    provider.replies += [call, error(400), call, Say("Half", cut=True), Say("ok")]
    with Runtime() as rt:
        chat = rt.conversation(Agent("a", provider.model(api), tools=[pay]))
        chat.chat("one")
        chat.abort()
        assert chat.chat(["two", File(b"broken", "image/png")]).status == "failed"
        rt.approve(chat.chat("three").pending[0].id, by="ops")
        assert [chat.resume().reason, chat.chat("four").output] == ["cut_off", "ok"]
    assert "YnJva2Vu" not in str(provider.requests[-1])


def test_a_steer_reaches_the_running_turn_from_another_runtime(rt, store):
    requests = []

    @tool
    def work():
        with Runtime(store) as other:
            for _ in range(2):
                other.conversation(agent, "c").steer("faster", id="s")

    chat = rt.conversation(agent := talker(requests, [work]), "c")
    chat.send("work")
    chat.send("later")
    assert chat.resume().output == "work faster later"
    assert [each.role for each in requests[1]] == ["user", "assistant", "tool", "user"]
    assert (chat.get().turns, chat.chat("faster", id="s").output) == (2, "work faster")


def test_a_steer_during_the_last_request_is_heard_and_one_with_no_turn_joins_the_coming_one(rt):
    def model(request):
        if len(request.messages) == 1:
            chat.steer("wait")
        return " ".join(each.text for each in request.messages if each.role == "user")

    chat = rt.conversation(Agent("a", FunctionModel(model)))
    assert (chat.chat("go").output, chat.get().turns) == ("go wait", 1)
    chat.send("first")
    chat.send("second")
    chat.steer("mended")
    assert (chat.resume().output, chat.get().turns) == ("go wait first mended second", 3)


def test_an_abort_waits_for_the_write_in_flight_and_keeps_the_queue(rt):
    started, cancelled = (
        threading.Event(),
        lambda: "halt" in [e.type for e in rt.events(chat.get().run_id)],
    )
    work = tool(lambda: started.set() or until(cancelled), name="work")
    chat = rt.conversation(talker(tools=[work]))
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(chat.chat, "work")
        started.wait()
        chat.send("next")
        assert chat.abort().status == turn.result().status == "cancelled"
    assert (chat.history()[2].status, chat.resume().output, chat.abort()) == (
        "succeeded",
        "work next",
        None,
    )


def test_a_reset_forgets_the_history_and_frees_its_runs(rt, store):
    chat = rt.conversation(talker(), "c")
    runs = [chat.chat("a").id, chat.chat("pay").id]
    chat.send("kept")
    assert rt.prune(older_than=timedelta(0)) == []
    with Runtime(store) as other:
        other.conversation(talker(), "c").reset()
    assert (chat.resume().output, len(chat.history()), chat.get().usage.steps) == ("kept", 2, 3)
    assert sorted(rt.prune(older_than=timedelta(0))) == runs
    assert (rt.prune("c"), len(rt.prune(older_than=timedelta(0)))) == (["c"], 1)
    with pytest.raises(Pruned):
        chat.chat("more")
    rt.prune(older_than=timedelta(0), forget=True)
    assert chat.chat("afresh").output == "afresh"


def test_a_turn_has_its_own_budget_and_what_is_left_of_the_lifetimes(rt):
    work = tool(lambda: None, name="work")
    chat = rt.conversation(
        talker(tools=[work]), budget=Budget(steps=3), turn_budget=Budget(steps=1)
    )
    assert chat.chat("work").reason == "step_budget"
    chat.extend(turn_budget=Budget(steps=2), by="ops")
    assert [chat.resume().status, chat.chat("work").status, chat.resume().status] == [
        "succeeded",
        "exhausted",
        "exhausted",
    ]
    assert chat.get().usage.steps == 3
    with pytest.raises(InvalidInput, match="new total"):
        chat.extend(Budget(steps=1), by="ops")
    chat.extend(Budget(steps=9), by="ops")
    assert (chat.resume().status, chat.get().usage.steps) == ("succeeded", 4)


def test_extending_a_turns_run_cannot_pass_the_lifetimes_budget(rt):
    agent = talker(tools=[tool(lambda: None, name="work")])
    chat = rt.conversation(agent, budget=Budget(steps=2), turn_budget=Budget(steps=1))
    turn = chat.chat("work")
    for node in (None, "*"):
        with pytest.raises(InvalidInput, match="only steps=2 left"):
            rt.extend(turn.id, Budget(steps=3), by="ops", node=node)
    rt.extend(turn.id, Budget(steps=2), by="ops")
    assert chat.resume().status == "succeeded"


@pytest.mark.parametrize(("which", "then"), [("turn_budget", "succeeded"), ("budget", "exhausted")])
def test_extending_steps_lifts_max_steps_and_is_a_limit_too(rt, which, then):
    chat = rt.conversation(talker(tools=[tool(lambda: None, name="work")], max_steps=1))
    assert chat.chat("work").reason == "step_budget"
    chat.extend(**{which: Budget(steps=2)}, by="ops")
    assert [chat.resume().status, chat.chat("Hello").status] == ["succeeded", then]


def test_extending_one_limit_leaves_the_agents_others(rt):
    agent = talker(tools=[tool(lambda: None, name="work")], budget=Budget(effects=0))
    chat = rt.conversation(agent, budget=Budget(effects=9, steps=9))
    chat.chat("work")
    chat.extend(Budget(steps=10), by="ops")
    assert chat.resume().reason == "effect_budget"


def test_an_operator_needs_no_agent(rt):
    bare = rt.conversation(id="c")
    with pytest.raises(NotFound):
        bare.get()
    rt.conversation(talker(), "c").chat("pay")
    with pytest.raises(InvalidInput, match="its agent"):
        bare.chat("Hello")
    assert (bare.get().status, bare.history()[0].content) == ("busy", "pay")
    assert [request.tool for request in rt.pending("c")] == ["pay"]
    assert bare.abort().status == "cancelled"
    bare.reset()
    assert (bare.get().status, bare.history()) == ("idle", [])


def test_a_compaction_carries_over_turns_and_a_cold_start_reads_only_what_it_shows(store):
    requests, summaries, reads = [], [], []
    summariser = FunctionModel(
        lambda request: summaries.append(request) or f"summary {len(summaries)}"
    )
    agent = talker(requests, compaction=Summariser(summariser, messages=8))
    with Runtime(store) as rt:
        for n in range(30):
            rt.conversation(agent, "c").chat(f"<{n}>")
    spied = FaultyStore(store, {})
    spied.read = lambda key, after=0: reads.append(key) or store.read(key, after)
    with Runtime(spied) as rt:
        chat = rt.conversation(agent, "c")
        chat.chat("last")
        assert (max(map(len, requests)) <= 9, len(reads) < 10, len(summaries) < 12) == (True,) * 3
        assert requests[-1][0].content.endswith(f"summary {len(summaries)}")
        assert (requests[-1][-1].content, len(chat.history())) == ("last", 62)


def test_storage_grows_in_step_with_the_messages(rt, store):
    chat, sizes = rt.conversation(Agent("a", FunctionModel(lambda request: "ok")), "c"), []
    for _ in range(2):
        for _ in range(60):
            chat.chat("hello")
        keys = [("default", id) for id in ("c", *(run.id for run in rt.runs(limit=None)))]
        sizes.append(sum(len(commit) for key in keys for commit in store.read(Key(*key))[1]))
    assert sizes[1] < 2.05 * sizes[0]


def test_concurrent_streams_each_hear_their_own_turn(store):
    async def say(chat, text):
        events = [event async for event in chat.stream(text)]
        return "".join(each.text for each in events if type(each) is TextDelta), events[
            -1
        ].run.output

    async def main():
        async with AsyncRuntime(store) as rt:
            return await asyncio.gather(
                *(say(rt.conversation(talker(), "c"), text) for text in "abc")
            )

    assert asyncio.run(main()) == [(text, text) for text in ("a", "a b", "a b c")]


def test_while_a_commit_is_unsettled_changes_are_refused_and_only_the_save_is_retried(
    store, monkeypatch
):
    monkeypatch.setattr(journal, "PATIENCE_MS", 0)
    with Runtime(FaultyStore(store, {})) as rt:
        chat, faulty, sent = rt.conversation(talker()), rt._inner._engine.store, []

        def down(appends):
            sent.extend(appends)
            raise StoreUnavailable("down")

        faulty.append = down
        for text in "ab":
            with pytest.raises(StoreUnavailable):
                chat.send(text)
        del faulty.append
        assert (len(sent), len(set(sent)), chat.chat("c").output) == (4, 1, "a c")


def test_a_reset_while_the_queue_is_being_answered_cancels_only_the_open_turn(rt):
    def work():
        started.set()
        until(lambda: "halt" in [e.type for e in rt.events(chat.get().run_id)])

    started, chat = threading.Event(), rt.conversation(talker(tools=[work]))
    for text in ("work", "a", "b"):
        chat.send(text)
    with ThreadPoolExecutor() as pool:
        last = pool.submit(chat.resume)
        started.wait()
        chat.reset()
        assert last.result().output == "a b"


def test_a_limit_that_a_conversation_lacks_is_added(rt):
    rt.conversation(talker(), "c").get()
    chat = rt.conversation(talker(), "c", budget=Budget(steps=1))
    assert [chat.chat(text).status for text in "ab"] == ["succeeded", "exhausted"]


def test_resuming_a_turn_that_another_process_finishes_meanwhile_gives_its_result(
    store, monkeypatch
):
    agent, heads = talker(), store.heads

    def finish_first(keys):
        other.resume(run.id)
        return heads(keys)

    with Runtime(store, agents=[agent]) as other:
        chat = other.conversation(agent, "c")
        chat.chat("a")
        run = chat.chat("pay")
        other.approve(run.pending[0].id, by="ops")
        monkeypatch.setattr(store, "heads", finish_first)
        with Runtime(store, agents=[agent]) as rt:
            monkeypatch.undo()
            assert rt.resume(run.id).output == "a pay"


def test_a_turn_cannot_be_extended_past_a_budget_of_which_nothing_is_left(rt):
    chat = rt.conversation(talker(tools=[tool(lambda: 1, name="mail")]), budget=Budget(effects=1))
    assert chat.chat("mail").status == "succeeded"
    run = chat.chat("mail")
    with pytest.raises(InvalidInput, match="has only effects=0 left"):
        rt.extend(run.id, Budget(effects=1), by="ops")


def test_the_seconds_of_all_turns_count_against_the_lifetimes_budget():
    with TestClock() as clock, Runtime(MemoryStore(clock=clock), lease=600) as rt:
        agent = Agent("a", FunctionModel(lambda _: clock.advance(40) or "Hi."))
        chat = rt.conversation(agent, budget=Budget(seconds=100))
        reasons = [chat.chat("Hello").reason for _ in range(4)]
    assert reasons == [None, None, None, "time_budget"]
