"""Nothing waits for ever: not on a silent server, a standby, a blocked loop or a thread."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from exagent import Runtime, StoreUnavailable, ToolCall, tool
from exagent.journal import MemoryStore
from exagent.journal.postgres import deadline
from exagent.runtime.host import machine, threads
from exagent.runtime.ownership import leases
from exagent.runtime.storage import client
from tests.support import scripted, until
from tests.support.app import App
from tests.support.proxy import wire_to
from tests.support.servers import PgBouncer, Postgres


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(deadline, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(client, "PATIENCE_MS", 1000)


def test_connections_that_stall_are_replaced_and_the_write_is_made_once(postgres, impatient):
    paid = []
    pay = tool(lambda: paid.append(wire.stall()), name="pay")
    with wire_to(postgres) as wire, Runtime(postgres.url(wire.port) + "&connect_timeout=2") as rt:
        rt.run(scripted(["warm"]), "Go")
        assert (rt.run(scripted([ToolCall("pay"), "ok"], pay), "Go", id="r").output, paid) == (
            "ok",
            [None],
        )
        for call in (rt.pending, rt.attention, lambda: rt.get("r")):
            wire.stall()
            call()


def test_a_server_that_stays_silent_is_an_error(postgres, impatient):
    with (
        wire_to(postgres) as wire,
        Runtime(url := postgres.url(wire.port) + "&connect_timeout=2") as rt,
    ):
        rt.pending()
        wire.is_silent = True
        wire.stall()
        for call in (rt.pending, lambda: Runtime(url)):
            with pytest.raises(StoreUnavailable):
                call()


def test_connections_find_the_primary_among_hosts_and_after_a_failover():
    agent = scripted(["ok"])
    with Postgres() as old:
        Runtime(url := old.url()).close()
        with Postgres(standby_of=old) as new, wire_to(new) as wire, ThreadPoolExecutor() as pool:
            both = url.replace(f":{old.port}/", f":{new.port},127.0.0.1:{old.port}/")
            with (
                Runtime(both) as by_hosts,
                Runtime(url.replace(f":{old.port}/", f":{wire.port}/")) as rt,
            ):
                assert by_hosts.run(agent, "Go").output == "ok"
                run = pool.submit(rt.run, agent, "Go")
                until(lambda: "read-only transaction" in (new.folder / "log").read_text())
                wire.target = old.port
                assert run.result().output == "ok"
                old.stop()
                new.promote()
                assert by_hosts.run(agent, "Go").output == "ok"


def test_no_listen_stays_behind_in_a_pooler(postgres):
    agent, stop = scripted(["ok"]), threading.Event()
    with (
        PgBouncer(postgres) as pooler,
        Runtime(url := postgres.url(pooler.port), agents=[agent]) as rt,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(rt.work, stop=stop)
        rt.submit(agent, "Go", id="r")
        try:
            until(lambda: rt.get("r").status == "succeeded")
            until(lambda: not rt.pubsub._listener.is_alive(), seconds=10)
        finally:
            stop.set()
        with psycopg.connect(url.partition("?")[0], autocommit=True, prepare_threshold=None) as db:
            assert not any(
                db.execute("SELECT pg_listening_channels()").fetchall() for _ in range(9)
            )


class StallingStore(MemoryStore):
    blocking = True

    def __init__(self):
        super().__init__()
        self.stalls, self.goes_on = 0, threading.Event()

    def append(self, appends):
        if self.stalls:
            self.stalls -= 1
            self.goes_on.wait()
        return super().append(appends)


def test_a_call_to_any_store_has_a_deadline(monkeypatch):
    monkeypatch.setattr(machine, "STORE_SECONDS", 0.5)
    with Runtime(store := StallingStore()) as rt:
        store.stalls = 1
        assert rt.run(scripted(["ok"]), "Go").output == "ok"
    store.goes_on.set()


@pytest.mark.parametrize("cause", ["commit", "event loop"])
def test_a_process_gives_up_a_run_that_it_cannot_move_and_says_so(monkeypatch, caplog, cause):
    monkeypatch.setattr(leases, "LEAST_PATIENCE_MS", 0)
    store, entered = StallingStore(), threading.Event()

    @tool(effect="read")
    async def look():
        if not entered.is_set():
            entered.set()
            store.stalls = cause == "commit"
            store.goes_on.wait(0 if store.stalls else None)

    agent = scripted([ToolCall("look"), "ok"], look)
    with (
        Runtime(store, lease=0.5) as stuck,
        Runtime(store) as healthy,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(stuck.run, agent, "Go", id="r")
        entered.wait()
        try:
            assert healthy.run(agent, "Go", id="r", wait=True).output == "ok"
            assert {each.status for each in healthy.processes()} == {"alive"}
        finally:
            store.goes_on.set()
    assert any("No longer renewing" in each and cause in each for each in caplog.messages)


def test_sigterm_ends_a_worker_whose_loop_is_blocked(app):
    app.deploy("""
        exagent.runtime.host.os_signals.MARGIN_SECONDS = 0.5

        async def model(request):
            first_time("blocked")
            wait_for("never")

        agent = Agent("agent", FunctionModel(model))
    """)
    app.operator.submit(scripted([]), "Go")
    worker = app.start("rt.work(grace=0)")
    app.wait_for("blocked")
    worker.terminate()
    assert (worker.wait(60), "has not stopped" in worker.stderr.read()) == (-signal.SIGTERM, True)


def test_sigterm_ends_a_worker_whose_server_has_fallen_silent(tmp_path, postgres):
    with wire_to(postgres) as wire, App(tmp_path, postgres.url()) as app:
        app.deploy("""
            def pay():
                first_time("paying")
                wait_for("silence")

            agent = Agent("agent", ScriptedModel([ToolCall("pay"), "ok"]), tools=[pay])
        """)
        app.operator.submit(scripted([]), "Go", id="r")
        worker = app.start(
            "rt.work(grace=0)", db=app.db.replace(str(postgres.port), str(wire.port))
        )
        app.wait_for("paying")
        wire.is_silent = True
        wire.stall()
        app.signal("silence")
        worker.terminate()
        assert worker.wait(60) in (0, -signal.SIGTERM)
        assert app.resume() == "uncertain"


def test_a_host_that_is_lost_is_passed_over(postgres):
    with wire_to(postgres) as wire:
        wire.is_silent = True
        url = postgres.url().replace(
            f":{postgres.port}/", f":{wire.port},127.0.0.1:{postgres.port}/"
        )
        with Runtime(url) as rt:
            assert rt.pending() == []


def test_while_no_thread_can_start_nothing_is_wedged_and_no_write_is_uncertain(
    tmp_path, monkeypatch
):
    start, refusals, paid = threading.Thread.start, Counter(), []

    def refuse_at_first(thread):
        refusals[thread.name] += 1
        if refusals[thread.name] <= 2:
            raise RuntimeError("can't start new thread")
        start(thread)

    for pool, name in (("_USER_THREADS", "tool"), ("_STORE_THREADS", "store")):
        monkeypatch.setattr(machine, pool, threads.Threads(name, limit=8))
    with Runtime(tmp_path / "runs.db") as rt:
        monkeypatch.setattr(threading.Thread, "start", refuse_at_first)
        run = rt.call(tool(lambda: paid.append(1), name="pay"))
    assert (run.status, paid, refusals["tool"], "store" in refusals) == ("succeeded", [1], 3, True)
