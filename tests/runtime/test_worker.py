import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import apsw
import pytest

from exagent import (
    Agent,
    AsyncRuntime,
    InvalidInput,
    ModelUnavailable,
    RunConflict,
    Runtime,
    ToolCall,
    tool,
)
from exagent.journal import MemoryStore
from exagent.runtime.worker.trials import LAST_CHANCE, SUSPECT, Trials
from exagent.testing import FaultyStore, FunctionModel, TestClock
from tests.support import scripted, statuses, until


@contextmanager
def working(store, *agents, **options):
    stop = threading.Event()
    with Runtime(store, agents=agents) as rt, ThreadPoolExecutor() as pool:
        worker = pool.submit(rt.work, stop=stop, **options)
        try:
            yield stop
        finally:
            stop.set()
            worker.result()


def status_is(rt, id, status):
    return until(lambda: rt.get(id).status == status)


def test_a_submitted_run_is_driven_again_after_each_decision(rt, store):
    pay = tool(lambda: "paid", name="pay", approval=True)
    agent = scripted([ToolCall("pay"), "done"], pay)
    assert [rt.submit(agent, "Go", id="r").status for _ in range(2)] == ["ready"] * 2
    with pytest.raises(RunConflict):
        rt.submit(agent, "Other", id="r")
    with working(store, agent, pay, poll=3600):  # So only a hint can wake it.
        rt.submit(pay, {}, id="call")
        for id in ("r", "call"):
            status_is(rt, id, "needs_human")
            rt.approve(rt.pending(id)[0].id, by="ops")
            status_is(rt, id, "succeeded")
    assert rt.submit(agent, "Go", id="r").output == "done"


def test_workers_share_the_runs_within_their_concurrency_and_leave_what_is_not_theirs(rt, store):
    running, most = set(), []

    async def model(request):
        running.add(prompt := request.messages[0].content)
        most.append(len(running))
        await asyncio.sleep(0.005)
        running.remove(prompt)
        return "ok"

    agent, other = Agent("a", FunctionModel(model)), Agent("other", FunctionModel(model))
    for n in range(40):
        rt.submit(agent, str(n))
    foreign = [rt.submit(other, "x"), rt.scoped("elsewhere").submit(agent, "x")]
    with working(store, agent, concurrency=2), working(store, agent, concurrency=3):
        until(lambda: len(rt.runs(status="succeeded")) == 40)
    assert (len(most), 1 < max(most) <= 5) == (40, True)
    assert (rt.get(foreign[0].id), rt.scoped("elsewhere").get(foreign[1].id)) == tuple(foreign)
    with pytest.raises(InvalidInput, match="has none"):
        rt.work()


def test_deadlines_and_outages_are_attended_to_at_their_alarms():
    down = [ModelUnavailable("down", retry_after=100)]

    def model(request):
        if request.messages[0].content == "pay":
            return ToolCall("pay")
        if down:
            raise down.pop()
        return "ok"

    agent = Agent("a", FunctionModel(model), tools=[tool(lambda: 1, name="pay", approval=True)])
    with TestClock() as clock, Runtime(MemoryStore(clock=clock), agents=[agent]) as rt:
        rt.submit(agent, "pay", id="late", deadline=timedelta(seconds=500))
        rt.submit(agent, "talk", id="outage")
        seen = []
        for seconds in (0, 50, 60, 400):
            clock.advance(seconds)
            seen.append((rt.work(until_idle=True), rt.get("outage").reason, rt.get("late").reason))
    waits = ("model_unavailable", "approval")
    assert seen == [(2, *waits), (0, *waits), (1, None, "approval"), (1, None, "deadline")]


def test_queued_messages_are_answered_even_after_an_operator_cancels_a_turn():
    def model(request):
        text = request.messages[-1].content
        return ToolCall("pay") if text == "pay" else text

    agent = Agent("a", FunctionModel(model), tools=[tool(lambda: 1, name="pay", approval=True)])
    with TestClock() as clock, Runtime(MemoryStore(clock=clock), agents=[agent]) as rt:
        chat = rt.conversation(agent)
        for text in ("a", "pay", "b"):
            chat.send(text)
        rt.work(until_idle=True)
        clock.advance(60)
        assert (rt.work(until_idle=True), len(chat.get().queued)) == (0, 1)
        rt.cancel(chat.get().run_id, by="ops")
        rt.work(until_idle=True)
        assert (chat.get().status, chat.history()[-1].content) == ("idle", "b")


def test_a_corrupt_or_incompatible_run_neither_stops_a_worker_nor_spins_it(tmp_path, caplog):
    old = scripted([ToolCall("gone"), "ok"], tool(lambda: 1, name="gone", approval=True))
    new, path, reads = scripted(["ok"]), tmp_path / "runs.db", []
    with Runtime(path) as rt:
        rt.submit(new, "Go", id="corrupt")
        rt.approve(rt.run(old, "Go", id="outdated").pending[0].id, by="ops")
        with apsw.Connection(str(path)) as db:
            db.execute("UPDATE commits SET bytes = x'00' WHERE head = 1")
        db.close()
        store = rt._inner._engine.store
        spied = FaultyStore(store, {})
        spied.read = lambda key, after=0: reads.append(key.id) or store.read(key, after)
        with working(spied, new, concurrency=1, poll=0.001):
            for n in range(20):
                status_is(rt, rt.submit(new, "Go", id=str(n)).id, "succeeded")
    assert (1 <= reads.count("corrupt") <= 3, 1 <= reads.count("outdated") <= 3) == (True, True)
    assert ("is damaged" in caplog.text, "needs the tool 'gone'" in caplog.text) == (True, True)


def test_a_worker_that_is_stopped_records_what_is_in_flight_and_starts_nothing(rt, store):
    paid = []

    @tool
    def pay(n: int):
        paid.append(n)
        if n == 1:
            stop.set()
            time.sleep(0.5)  # The worker looks at its flag every tenth of a second.

    agent = scripted([[ToolCall("pay", {"n": n}) for n in (1, 2)], "done"], pay)
    with working(store, agent) as stop:
        rt.submit(agent, "Go", id="r")
        stop.wait()
    run = rt.get("r")
    assert (run.status, run.pending, paid, run.usage.effects) == ("ready", (), [1], 1)
    assert (statuses(rt.resume("r")), paid) == (["succeeded"] * 2, [1, 2])


def test_cancelling_the_task_drains_too_and_gives_up_after_the_grace(store):
    async def main():
        started = asyncio.Event()

        async def hang():
            started.set()
            await asyncio.Event().wait()

        agent = scripted([ToolCall("hang")], tool(hang, effect="read"))
        async with AsyncRuntime(store, agents=[agent]) as rt:
            await rt.submit(agent, "Go", id="r")
            worker = asyncio.create_task(rt.work(grace=0.05))
            await started.wait()
            worker.cancel()
            await asyncio.wait([worker])
            return (await rt.get("r")).status

    assert asyncio.run(main()) == "ready"


@pytest.mark.parametrize("deaths", [SUSPECT, LAST_CHANCE])
@pytest.mark.parametrize("error", [RunConflict, asyncio.CancelledError])
def test_the_trial_of_a_suspect_ends_however_driving_it_does(deaths, error):
    async def try_two():
        trials = Trials()
        for _ in range(2):
            with pytest.raises(error):
                async with asyncio.timeout(10), trials.admit(deaths, lambda: False):
                    raise error("gone")

    asyncio.run(try_two())
