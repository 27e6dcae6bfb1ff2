"""Sleeps, signals, and runs and messages that are sent for later."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from exagent import (
    Agent,
    Budget,
    Context,
    InvalidInput,
    Map,
    NotAuthorized,
    NotFound,
    Parallel,
    QueueFull,
    RunConflict,
    Runtime,
    ToolCall,
    tool,
    workflow,
)
from exagent.core.decide import guests
from exagent.journal import MemoryStore
from exagent.runtime.execute import children
from exagent.testing import FunctionModel, TestClock
from tests.conftest import assert_sound
from tests.support import results, scripted

DAY = 86_400
SHIP = tool(lambda: "shipped", name="ship", approval=True)


@workflow
async def fulfil(ctx: Context) -> object:
    try:
        proof = await ctx.wait_for("delivered", timeout=timedelta(days=5))
    except TimeoutError:
        return "refunded"
    await ctx.sleep(timedelta(days=2))
    return proof


@workflow
async def collect(ctx: Context, count: int) -> list:
    return [await ctx.wait_for("item") for _ in range(count)]


@pytest.fixture
def clock():
    with TestClock() as clock:
        yield clock


@pytest.fixture
def timed(clock):
    """Makes runtimes on one store, which runs on the test's clock."""
    store, made = MemoryStore(clock=clock), []

    def make(*agents, **options):
        made.append(Runtime(store, agents=agents, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
    assert_sound(store)


async def first_of(*awaitables):
    tasks = [asyncio.create_task(each) for each in awaitables]
    (done,), others = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
    for task in others:
        task.cancel()
    return done.result()


def test_a_worker_wakes_it_for_its_signal_and_for_its_time(timed, clock):
    rt = timed(fulfil)
    run = rt.run(fulfil, None, id="r", budget=Budget(seconds=60))
    assert (run.status, run.reason, run.nodes[1].path) == (
        "waiting",
        "signal",
        "fulfil/delivered#1",
    )
    assert (rt.work(until_idle=True), rt.attention()) == (0, [])
    assert rt.signal("r", "other").status == "waiting"
    assert rt.signal("r", "delivered", {"paid": Decimal("1.10")}).status == "ready"
    assert (rt.work(until_idle=True), rt.get("r").reason) == (1, "sleep")
    clock.advance(2 * DAY - 60)
    events = rt.events("r")
    assert (rt.work(until_idle=True), rt.resume("r").status, rt.events("r")) == (
        0,
        "waiting",
        events,
    )
    clock.advance(60)
    assert (rt.work(until_idle=True), rt.get("r").output) == (1, {"paid": Decimal("1.10")})


@pytest.mark.parametrize(("days", "reason"), [(4, "sleep"), (6, None)])
def test_a_signal_counts_if_it_came_in_time_however_late_the_worker_is(timed, clock, days, reason):
    rt = timed()
    rt.run(fulfil, None, id="r")
    clock.advance(days * DAY)
    rt.signal("r", "delivered")
    clock.advance(10 * DAY)
    assert rt.resume("r").reason == reason


def test_early_signals_are_kept_in_order_and_an_id_counts_once(rt):
    rt.submit(collect, 3, id="r")
    for value, id in [(1, "a"), (2, "b"), (9, "a")]:
        rt.signal("r", "item", value, id=id)
    assert rt.resume("r").status == "waiting"
    assert rt.signal("r", "item", 9, id=" b ").status == "waiting"
    rt.signal("r", " item ", 3)
    assert rt.resume("r").output == [1, 2, 3]
    assert rt.signal("r", "item", 1, id="a").status == "succeeded"
    with pytest.raises(InvalidInput, match="nothing will read 'item'"):
        rt.signal("r", "item", 4, id="c")


def test_signals_that_cannot_be_kept_are_refused(rt, monkeypatch):
    monkeypatch.setattr(guests, "MAX_SIGNALS", 2)
    rt.run(collect, 9, id="r", budget=Budget(slot=4096))
    with pytest.raises(InvalidInput, match="more than run 'r' can store"):
        rt.signal("r", "item", "x" * 5000)
    rt.signal("r", "item"), rt.signal("r", "item")
    with pytest.raises(QueueFull):
        rt.signal("r", "item")
    rt.resume("r")
    assert rt.signal("r", "item").status == "ready"
    with pytest.raises(NotFound):
        rt.signal("typo", "item")
    with pytest.raises(InvalidInput, match="name must be"):
        rt.signal("r", None)


def test_a_signal_is_authorised(store):
    with Runtime(
        store, authorize=lambda actor, action, run: (actor, action) == ("dhl", "signal")
    ) as rt:
        rt.run(collect, 1, id="r")
        with pytest.raises(InvalidInput, match="by="):
            rt.signal("r", "item")
        with pytest.raises(NotAuthorized):
            rt.signal("r", "item", by="stranger")
        assert rt.signal("r", "item", by="dhl").status == "ready"


def test_a_short_wait_is_waited_out_in_place_and_costs_no_seconds(rt):
    @workflow
    async def nap(ctx: Context):
        await ctx.sleep(1.2)
        with pytest.raises(TimeoutError):
            await ctx.wait_for("never", timeout=0)
        return await ctx.run(tool(lambda: "awake", name="wake"))

    run = rt.run(nap, None, budget=Budget(seconds=1))
    assert (run.output, [e.type for e in rt.events(run.id)].count("claim")) == ("awake", 1)


def test_a_signal_reaches_a_wait_in_place(rt):
    @workflow
    async def brief(ctx: Context):
        return await ctx.wait_for("go", timeout=25)

    for event in rt.stream(brief, None, id="r"):
        if getattr(event, "kind", None) == "wait":
            rt.signal("r", "go", 7)
    assert event.run.output == 7


@pytest.mark.parametrize(("signal_on_day", "first"), [(0.5, "news"), (1.5, None)])
def test_a_race_goes_to_the_earlier_and_loses_no_signal(timed, clock, signal_on_day, first):
    @workflow
    async def race(ctx: Context):
        won = await first_of(ctx.wait_for("news"), ctx.sleep(DAY))
        await ctx.run(SHIP)
        return [won, await ctx.wait_for("news")]

    rt = timed()
    rt.run(race, None, id="r")
    clock.advance(signal_on_day * DAY)
    rt.signal("r", "news", "news")
    clock.advance(2 * DAY)
    rt.approve(rt.resume("r").pending[0].id, by="ops")
    rt.signal("r", "news", "more")
    assert rt.resume("r").output == [first, "more" if first else "news"]


def test_a_wait_that_lost_leaves_its_signal_to_a_later_step(rt):
    @workflow
    async def race(ctx: Context):
        asks = [asyncio.create_task(ctx.wait_for(name)) for name in ("item", "stop")]
        await asyncio.wait(asks, return_when="FIRST_COMPLETED")

    @workflow
    async def outer(ctx: Context):
        await ctx.run(race)
        return await ctx.run(collect, 1)

    rt.submit(outer, None, id="r")
    rt.signal("r", "stop"), rt.signal("r", "item", "kept")
    assert rt.resume("r").output == ["kept"]


def test_a_deploy_that_changes_a_timeout_keeps_the_wait(timed):
    def deployed(days):
        @workflow
        async def patient(ctx: Context):
            await asyncio.gather(ctx.run(SHIP), task := asyncio.create_task(wait(ctx)))
            return task.result()

        def wait(ctx):
            return ctx.wait_for("news", timeout=days * DAY)

        return patient

    rt = timed()
    rt.approve(rt.run(deployed(5), None, id="r").pending[0].id, by="ops")
    assert rt.run(deployed(3), None, id="r").status == "waiting"
    rt.signal("r", "news", 1)
    assert rt.resume("r").output == 1


def test_a_retry_after_a_timeout_waits_again(timed, clock):
    @workflow
    async def strict(ctx: Context):
        return await ctx.wait_for("news", timeout=DAY)

    rt = timed()
    rt.run(strict, None, id="r")
    clock.advance(2 * DAY)
    assert (rt.resume("r").status, rt.get("r").reason) == ("failed", "timeout")
    rt.retry("r", by="ops")
    assert rt.resume("r").status == "waiting"
    rt.signal("r", "news", 1)
    assert rt.resume("r").output == 1


def test_waiting_branches_hold_no_place_and_take_signals_in_turn(rt):
    run = rt.run(
        Map("each", collect, concurrency=1), [1, 1, 1], id="r", budget=Budget(concurrency=1)
    )
    assert [node.status for node in run.nodes] == ["waiting"] * 7
    for value in "abc":
        rt.signal("r", "item", value)
    assert rt.resume("r").output == [["a"], ["b"], ["c"]]


def test_a_sleep_goes_on_beside_a_request(timed, clock):
    woken = []

    @workflow
    async def remind(ctx: Context):
        await ctx.sleep(DAY)
        await ctx.run(tool(lambda: woken.append(1), name="mail"))

    rt = timed(flow := Parallel("both", [remind, SHIP]))
    assert rt.run(flow, None, id="r").status == "needs_human"
    clock.advance(DAY)
    assert (rt.work(until_idle=True), rt.get("r").status, woken) == (1, "needs_human", [1])


def test_a_cancel_and_a_deadline_end_a_wait(timed, clock):
    rt = timed(collect)
    rt.run(collect, 1, id="cancelled")
    rt.run(collect, 1, id="late", deadline=timedelta(days=1))
    assert rt.cancel("cancelled", by="ops").status == "cancelled"
    clock.advance(DAY)
    assert (rt.work(until_idle=True), rt.get("late").reason) == (1, "deadline")


def test_a_deadline_that_comes_with_a_redelivery_ends_a_longer_wait(timed, clock):
    rt = timed(fulfil)
    rt.run(fulfil, None, id="r")
    rt.submit(fulfil, None, id="r", deadline=timedelta(days=1))
    clock.advance(DAY)
    assert (rt.work(until_idle=True), rt.get("r").reason) == (1, "deadline")


def test_a_tool_of_a_conversation_may_wait_but_a_write_may_not(timed):
    async def ask(ctx: Context):
        return await ctx.wait_for("reply")

    agent = scripted([ToolCall("ask"), "done"], tool(ask, effect="read"))
    rt = timed(agent)
    run = rt.conversation(agent, "c").chat("Hello")
    rt.signal(run.id, "reply", "yes")
    rt.work(until_idle=True)
    assert (results(rt.get(run.id)), rt.conversation(id="c").get().status) == (
        [("succeeded", "yes")],
        "idle",
    )
    assert "cannot use ctx.wait_for" in rt.call(ask).detail


@pytest.mark.parametrize("length", ["5 days", None, True, float("nan"), float("inf")])
def test_a_length_that_is_none_is_refused(rt, length):
    @workflow
    async def nap(ctx: Context):
        await ctx.sleep(length)

    assert "A sleep is a timedelta" in rt.run(nap, None).detail


def test_a_run_that_is_submitted_for_later_starts_no_earlier(timed, clock):
    rt = timed(collect)
    run = rt.submit(collect, 1, id="r", at=timedelta(days=1))
    assert (run.status, run.reason) == ("waiting", "scheduled")
    rt.signal("r", "item", 1)
    again = [rt.submit(collect, 1, id="r"), rt.run(collect, 1, id="r"), rt.resume("r")]
    assert ({each.reason for each in again}, rt.work(until_idle=True)) == ({"scheduled"}, 0)
    clock.advance(DAY + 601)
    assert [item.kind for item in rt.attention()] == ["no_worker"]
    assert (rt.work(until_idle=True), rt.get("r").output) == (1, [1])
    assert rt.submit(collect, 1, at=datetime(2020, 1, 1, tzinfo=UTC)).status == "ready"
    for options in ({"at": 5}, {"at": timedelta(2), "deadline": timedelta(1)}):
        with pytest.raises(InvalidInput, match="at"):
            rt.submit(collect, 1, **options)


def test_a_message_that_is_sent_for_later_holds_up_no_other(timed, clock):

    agent = Agent("echo", FunctionModel(lambda request: request.messages[-1].content))
    rt = timed(agent)
    chat = rt.conversation(agent, "c")
    chat.send("third", id="m3", at=timedelta(days=2))
    chat.send("second", id="m2", at=timedelta(days=1))
    assert (chat.chat("first").output, rt.work(until_idle=True), chat.resume()) == (
        "first",
        0,
        None,
    )
    assert (chat.get().status, chat.get().queued, rt.prune("c")) == ("waiting", ("m2", "m3"), [])
    with pytest.raises(RunConflict, match="later time"):
        chat.chat("third", id="m3")
    clock.advance(DAY)
    assert rt.work(until_idle=True) == 1
    clock.advance(DAY)
    chat.chat("fourth")
    assert [each.content for each in chat.history()][::2] == ["first", "second", "third", "fourth"]


class TestDeploys:
    @pytest.fixture(autouse=True)
    def _impatient(self, monkeypatch):
        monkeypatch.setattr(children, "IDLE_SECONDS", 0.05)

    @pytest.fixture
    def sent(self):
        return []

    @pytest.fixture
    def send(self, sent):
        return tool(lambda text: sent.append(text), name="send")

    @pytest.mark.parametrize(("answer", "expected"), [("new", "no"), ("same", "yes")])
    def test_a_wait_does_not_get_the_signal_of_one_that_was_removed(
        self, timed, send, answer, expected
    ):
        def deployed(asks_first):
            @workflow
            async def publish(ctx: Context):
                if asks_first:
                    await ctx.wait_for("review")
                await ctx.run(send, {"text": "draft"})
                return await ctx.wait_for("review")

            return publish

        rt = timed()
        rt.submit(deployed(asks_first=True), None, id="r")
        rt.signal("r", "review", "yes")
        assert rt.resume("r").status == "waiting"
        rt = timed(deployed(asks_first=False))
        rt.signal("r", "review", "no")
        run = rt.resume("r")
        assert run.reason == "diverged"
        assert (
            "a wait for 'review' at its start. Entered again, it begins one after send"
            in run.detail
        )
        rt.answer(run.pending[0].id, answer, by="ops")
        assert rt.resume("r").output == expected

    def test_a_sleep_is_not_ended_by_one_that_was_removed(self, timed, clock, send, sent):
        def deployed(pauses):
            @workflow
            async def trial(ctx: Context):
                if pauses:
                    await ctx.sleep(DAY)
                await ctx.run(send, {"text": "welcome"})
                await ctx.sleep(30 * DAY)
                await ctx.run(send, {"text": "invoice"})

            return trial

        timed().run(deployed(pauses=True), None, id="r")
        clock.advance(DAY)
        timed(deployed(pauses=True)).resume("r")
        clock.advance(30 * DAY)
        rt = timed(deployed(pauses=False))
        run = rt.resume("r")
        assert (run.reason, sent) == ("diverged", ["welcome"])
        rt.answer(run.pending[0].id, "new", by="ops")
        assert (rt.resume("r").status, sent) == ("succeeded", ["welcome", "invoice"])

    def test_a_moved_wait_is_asked_about_before_a_new_step_beside_it(self, timed, send, sent):
        def deployed(greetings):
            @workflow
            async def patient(ctx: Context):
                for text in greetings[:1]:
                    await ctx.run(send, {"text": text})
                others = (ctx.run(send, {"text": text}) for text in greetings[1:])
                return (await asyncio.gather(*others, ctx.wait_for("news")))[-1]

            return patient

        timed().run(deployed([]), None, id="r")
        rt = timed(deployed(["Hello", "Still there?"]))
        rt.signal("r", "news", 7)
        rt.answer(rt.resume("r").pending[0].id, "same", by="ops")
        assert (rt.resume("r").output, sent) == (7, ["Hello", "Still there?"])

    def test_a_read_may_be_added_before_a_wait(self, timed):
        def deployed(reads):
            @workflow
            async def patient(ctx: Context):
                for each in reads:
                    await ctx.run(each)
                return await ctx.wait_for("news")

            return patient

        timed().run(deployed([]), None, id="r")
        rt = timed(deployed([tool(lambda: 1, name="look", effect="read")]))
        rt.signal("r", "news", 7)
        assert rt.resume("r").output == 7

    @pytest.mark.parametrize("answer", ["same", "new"])
    def test_a_child_that_is_no_longer_asked_for_takes_no_signal_with_it(self, timed, answer):
        @workflow
        async def confirm(ctx: Context, reference: str):
            return await ctx.wait_for("go")

        def deployed(reference):
            @workflow
            async def order(ctx: Context):
                await asyncio.gather(ctx.run(SHIP), task := asyncio.create_task(child(ctx)))
                return task.result()

            def child(ctx):
                return ctx.run(confirm, reference)

            return order

        approval = timed().run(deployed("a"), None, id="r").pending[0]
        rt = timed(deployed("b"))
        rt.approve(approval.id, by="ops")
        run = rt.resume("r")
        assert (run.reason, "which has waited" in run.detail) == ("diverged", True)
        rt.answer(run.pending[0].id, answer, by="ops")
        assert rt.resume("r").status == "waiting"
        rt.signal("r", "go", 1)
        assert rt.resume("r").output == 1

    def test_another_wait_does_not_hide_a_divergence(self, timed, send, sent):
        def deployed(greeting):
            @workflow
            async def order(ctx: Context):
                async def main():
                    await ctx.run(send, {"text": greeting})
                    await ctx.wait_for("paid")

                await first_of(main(), ctx.wait_for("abort"))

            return order

        timed().run(deployed("Welcome"), None, id="r")
        rt = timed(deployed("Welcome!"))
        rt.signal("r", "paid")
        assert (rt.resume("r").reason, sent) == ("diverged", ["Welcome"])
