"""Real workers die, with and without proof, and some runs kill them."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from exagent import NotFound, Runtime, StillAlive, StoreBusy
from exagent.journal.postgres import processes
from tests.support import scripted, until
from tests.support.app import App

PAYING = """
    @tool
    def pay(ctx: Context):
        if first_time(f"started {ctx.run_id}"):
            wait_for("never")
        log(ctx.run_id)

    @pay.reconcile(settle=0)
    def find(ctx: Context):
        return Done() if ctx.run_id in ledger() else NOT_DONE

    agent = Agent("agent", ScriptedModel([ToolCall("pay"), "ok"]), tools=[pay])
"""


def statuses(rt):
    return {run.id: run.reason or run.status for run in rt.runs()}


def start_paying(app, lease):
    app.deploy(PAYING)
    for id in "ab":
        app.operator.submit(scripted([]), "Go", id=id)
    worker = app.start("rt.work()", lease=lease)
    for id in "ab":
        app.wait_for(f"started {id}")
    return worker


def test_a_death_on_the_same_machine_needs_neither_the_lease_nor_a_person(shared_app):
    app = shared_app
    worker = start_paying(app, lease=3600)
    (listed,) = app.operator.processes()
    assert (listed.host, listed.pid, listed.status) == (socket.gethostname(), worker.pid, "alive")
    assert (listed.runs, listed.serves) == (("a", "b"), ("agent",))
    worker.kill()
    worker.wait()
    app.run("rt.work(until_idle=True)")
    assert (statuses(app.operator), sorted(app.ledger)) == (
        dict.fromkeys("ab", "succeeded"),
        [*"ab"],
    )
    assert [(each.id, each.status) for each in app.operator.processes()] == [(listed.id, "dead")]
    assert app.operator.declare_dead(listed, by="ops").status == "dead"


@pytest.fixture
def remote_app(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(processes.tempfile, "tempdir", str(tmp_path))
    with App(tmp_path, postgres.url()) as app:
        yield app


@pytest.mark.parametrize("difference", ["another boot", "another file", "no file"])
def test_any_other_death_waits_for_one_decision(remote_app, postgres, difference):
    app, rt = remote_app, remote_app.operator
    worker = start_paying(app, lease=2)
    (listed,) = rt.processes()
    with pytest.raises(StillAlive, match=f"pid {worker.pid}"):
        rt.declare_dead(listed.id, by="ops")
    (file,) = app.folder.glob("exagent-owners-*/*")
    if difference == "another boot":
        postgres.sql(f"UPDATE {app.db.partition('schema=')[2]}.exagent_processes SET boot = 'x'")
    else:
        file.rename(app.folder / "moved")
    if difference == "another file":
        file.touch()
    worker.kill()
    app.start("rt.work(poll=0.05)")
    until(lambda: statuses(rt) == dict.fromkeys("ab", "unknown_outcome"))
    assert ([each.status for each in rt.processes()], app.ledger) == (["silent", "alive"], [])
    assert rt.processes()[0].runs == ("a", "b")
    assert all(f"exagent declare-dead {listed.id}" in each.next_step for each in rt.attention())
    dead = rt.declare_dead(listed.id, by="ops")
    assert (dead.status, rt.declare_dead(listed, by="ann").declared_dead_by) == ("dead", "ops")
    until(lambda: statuses(rt) == dict.fromkeys("ab", "succeeded"))
    assert sorted(app.ledger) == ["a", "b"]


def test_a_worker_that_wakes_after_it_was_declared_dead_starts_nothing_and_ends(shared_app):
    app, rt = shared_app, shared_app.operator
    app.deploy(PAYING)
    worker = app.start("rt.work(poll=3)", lease=1)
    (listed,) = until(rt.processes)
    while True:  # On SQLite it may have been frozen with the write lock.
        worker.send_signal(signal.SIGSTOP)
        until(lambda: rt.processes()[0].status == "silent")
        with suppress(StoreBusy):
            rt.declare_dead(listed.id, by="ops")
            break
        worker.send_signal(signal.SIGCONT)
        until(lambda: rt.processes()[0].status == "alive")
    rt.submit(scripted([]), "Go", id="a")
    worker.send_signal(signal.SIGCONT)
    assert (worker.result(), rt.get("a").usage.steps) == ("DeclaredDead", 0)


def test_a_process_that_leaves_cleanly_is_no_longer_listed(store):
    with Runtime(store) as operator:
        with Runtime(store) as rt:
            rt.run(scripted(["ok"]), "Go")
            (listed,) = operator.processes()
        assert (listed.pid, operator.processes()) == (os.getpid(), [])
        with pytest.raises(NotFound, match="no process"):
            operator.declare_dead(listed.id, by="ops")


POISONED = """
    import asyncio

    def kill_if_poison(place, context):
        if context.get("poison") == place:
            time.sleep(0.1)
            log("death")
            die()

    @tool(effect="read")
    def parse(ctx: Context):
        kill_if_poison("tool", ctx.context)

    @tool
    def pay(ctx: Context):
        kill_if_poison("write", ctx.context)

    pay.reconcile(settle=0)(lambda: NOT_DONE)

    async def model(request):
        if request.messages[0].text == "slow" and request.step == 0:
            await asyncio.sleep(0.4)
        return "ok" if request.step else [ToolCall("parse"), ToolCall("pay")]

    hooks = Hooks(before_tool=lambda ctx: kill_if_poison("hook", ctx.context))
    agent = Agent("agent", FunctionModel(model), tools=[parse, pay], hooks=hooks)

    def work(db):
        deps = lambda context: kill_if_poison("deps", context)
        with Runtime(db, agents=[agent], deps=deps) as rt:
            rt.work(until_idle=True, concurrency=4)
"""


@pytest.mark.parametrize(
    "places", [["tool"], ["write"], ["hook"], ["deps"], ["tool", None, None, None, "tool"]]
)
def test_only_the_runs_that_kill_workers_are_stopped(shared_app, places):
    app, rt = shared_app, shared_app.operator
    app.deploy(POISONED)
    for n, place in enumerate([*places, None, None, None]):
        rt.submit(scripted([]), "Go" if place else "slow", id=str(n), context={"poison": place})
    until(lambda: app.run(f"work({str(app.db)!r})") != "killed", seconds=120)
    poisoned = [str(n) for n, place in enumerate(places) if place]
    assert [(each.run_id, each.kind) for each in rt.attention() if not each.request] == [
        (id, "crash_loop") for id in poisoned
    ]
    assert len(rt.runs(status="succeeded")) == len(rt.runs()) - len(poisoned)
    assert len(app.ledger) <= 5 * len(poisoned)


def test_workers_of_several_namespaces_in_one_process_try_their_suspects_apart(app):
    app.deploy(
        POISONED
        + """
    async def work_in_both():
        async with AsyncRuntime("runs.db", agents=[agent]) as rt:
            await asyncio.gather(*(rt.scoped(each).work(until_idle=True) for each in "ab"))
    """
    )
    a, b = map(app.operator.scoped, "ab")
    a.submit(scripted([]), "Go", context={"poison": "tool"})
    b.submit(scripted([]), "slow")
    until(lambda: app.run("asyncio.run(work_in_both())") != "killed")
    assert ([*statuses(a).values()], [*statuses(b).values()]) == (["crash_loop"], ["succeeded"])


def test_workers_that_are_only_slow_to_make_deps_count_no_deaths(store):
    agent, go_on, entered = scripted(["ok"]), threading.Event(), []

    def work():
        with Runtime(
            store, agents=[agent], lease=0.2, deps=lambda _: entered.append(go_on) or go_on.wait()
        ) as rt:
            while not go_on.is_set():
                rt.work(until_idle=True)

    with Runtime(store) as rt, ThreadPoolExecutor(6) as pool:
        rt.submit(agent, "Go", id="r")
        try:
            for count in range(1, 7):
                pool.submit(work)
                until(lambda count=count: len(entered) == count or rt.attention())
            assert rt.attention() == []
        finally:
            go_on.set()


def test_a_fleet_that_was_killed_twice_takes_its_runs_up_together(app):
    app.deploy("""
        @tool(effect="read")
        def meet(ctx: Context):
            log(f"{os.getpid()} {ctx.run_id}")
            while sum(line.startswith(f"{os.getpid()} ") for line in ledger()) < 3:
                time.sleep(0.01)
            if ctx.run_id == "a" and (first_time("once") or first_time("twice")):
                die()
            wait_for("twice")
            time.sleep(0.2)

        agent = Agent("agent", ScriptedModel([ToolCall("meet"), "ok"]), tools=[meet])
    """)
    for id in "abc":
        app.operator.submit(scripted([]), "Go", id=id)
    assert [app.run("rt.work(until_idle=True)") for _ in "123"] == ["killed", "killed", "3"]


def test_deaths_during_a_reconciler_no_longer_count_once_it_has_answered(app):
    app.deploy("""
        @tool
        def pay():
            die_once("first"), die_once("fifth")
            log("paid")

        @pay.reconcile(settle=0)
        def find():
            die_once("second"), die_once("third"), die_once("fourth")
            return NOT_DONE

        agent = Agent("agent", ScriptedModel([ToolCall("pay"), "ok"]), tools=[pay])
    """)
    assert ([app.run() for _ in range(6)], app.ledger) == ([*["killed"] * 5, "succeeded"], ["paid"])
