"""Many machines: PostgreSQL, a pooler, a network that fails, and workers that are signalled."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest

from exagent import (
    ExAgentError,
    NewerFormat,
    NotFound,
    Pruned,
    Runtime,
    StoreBusy,
    ToolCall,
    tool,
)
from exagent._native import FORMAT
from exagent.journal.postgres import PostgresStore
from exagent.journal.postgres.sql import NOW
from exagent.journal.store import Key, Lease
from tests.conftest import assert_sound
from tests.support import free_port, results, scripted, until
from tests.support.app import App
from tests.support.proxy import wire_to
from tests.support.servers import PASSWORD, PgBouncer


@pytest.mark.parametrize("lost", [b"intent", b"the receipt"])
def test_the_connection_drops_during_a_tool_and_just_after_a_commit(postgres, lost):
    paid = []

    @tool
    def pay():
        paid.append(1)
        wire.cut()
        return "the receipt"

    with wire_to(postgres) as wire, Runtime(postgres.url(wire.port)) as rt:
        wire.swallow_after = lost
        run = rt.run(scripted([ToolCall("pay"), "ok"], pay), "Go", id="r")
        assert (run.output, paid, results(run), wire.swallowed) == (
            "ok",
            [1],
            [("succeeded", "the receipt")],
            1,
        )
        assert [each.type for each in rt.events("r")].count("outcome") == 3
        assert_sound(rt._inner._engine.store)


PAYING = """
    @tool
    def pay(ctx: Context):
        log(ctx.run_id)
        if ctx.run_id == "slow":
            first_time("started")
            wait_for("go")

    agent = Agent("agent", ScriptedModel([ToolCall("pay"), "ok"]), tools=[pay])
"""


def test_through_pgbouncer_every_run_finishes_with_one_owner(postgres, tmp_path):
    with PgBouncer(postgres) as pooler, App(tmp_path, postgres.url(pooler.port)) as app:
        app.deploy(PAYING)
        workers = [app.start("rt.work(poll=0.05)") for _ in range(3)]
        ids = [app.operator.submit(scripted([]), "Go", id=str(n)).id for n in range(150)]
        until(lambda: len(app.operator.runs(status="succeeded", limit=None)) == len(ids))
        for worker in workers:
            worker.terminate()
        assert sorted(app.ledger) == sorted(ids)
        owners = [[e.type for e in app.operator.events(id) if "owner" in e.data] for id in ids]
        assert owners == [["claim"]] * len(ids)
        assert_sound(app.store)


def test_prune_takes_only_what_is_final_and_settled(rt):
    def lose():
        raise OSError

    gate, lost = tool(lambda: 1, name="gate", approval=True), tool(lose)
    rt.call(tool(lambda: 1, name="fine"), id="finished")
    for id, called in (
        ("waiting", gate),
        ("uncertain", lost),
        ("cancelled in doubt", lost),
        ("cancelled", gate),
    ):
        rt.call(called, id=id)
    rt.submit(gate, {}, id="ready")
    for id in ("cancelled in doubt", "cancelled"):
        rt.cancel(id, by="ops")
    assert (rt.prune(older_than=timedelta(hours=1)), sorted(rt.prune(older_than=timedelta(0)))) == (
        [],
        ["cancelled", "finished"],
    )
    assert sorted(run.id for run in rt.runs()) == [
        "cancelled in doubt",
        "ready",
        "uncertain",
        "waiting",
    ]
    with pytest.raises(Pruned):
        rt.submit(gate, {}, id="cancelled")


def test_sigterm_drains_a_worker_and_another_goes_on_at_once(shared_app):
    app = shared_app
    app.deploy(PAYING)
    app.operator.submit(scripted([]), "Go", id="slow")
    worker = app.start("rt.work()", lease=3600)
    app.wait_for("started")
    worker.send_signal(signal.SIGTERM)
    threading.Timer(0.5, app.signal, ["go"]).start()
    assert (worker.result(), app.operator.get("slow").status, app.operator.pending()) == (
        "1",
        "ready",
        [],
    )
    app.run("rt.work(until_idle=True)")
    assert (app.operator.get("slow").output, app.ledger) == ("ok", ["slow"])


def test_a_killed_workers_run_is_taken_over_and_its_write_is_not_repeated(shared_app):
    app = shared_app
    app.deploy(PAYING)
    app.operator.submit(scripted([]), "Go", id="slow")
    doomed = app.start("rt.work()", lease=1)
    app.wait_for("started")
    doomed.kill()
    app.start("rt.work(poll=0.05)")
    assert (until(app.operator.pending)[0].kind, app.ledger) == ("uncertain", ["slow"])


def test_many_at_once_make_the_tables_in_the_schema_of_their_choice(postgres):
    url = postgres.address + "?connect_timeout=20&schema=Agents_1"
    with ThreadPoolExecutor(8) as pool:
        for store in pool.map(PostgresStore, [url] * 8):
            store.close()
    tables = postgres.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'Agents_1'")
    postgres.sql(f'UPDATE "Agents_1".exagent_format SET format = {FORMAT + 1}')
    assert tables == [(8,)]
    with pytest.raises(NewerFormat):
        Runtime(url.replace("postgresql:", " POSTGRES:"))
    with pytest.raises(NotFound, match="no exagent tables"):
        PostgresStore(postgres.url(), create=False)


@pytest.mark.parametrize("setting", ["off", "local", "remote_write", "remote_apply"])
def test_commits_are_synced_even_if_the_server_is_set_not_to(postgres, setting):
    url, schema = postgres.url().split("?schema=")
    with Runtime(f"{url}?options=-csynchronous_commit%3D{setting}&schema={schema}") as rt:
        postgres.sql(
            f"ALTER TABLE {schema}.exagent_commits ADD synced text "
            "DEFAULT current_setting('synchronous_commit')"
        )
        rt.run(scripted(["ok"]), "Go")
    expected = setting if setting == "remote_apply" else "on"
    assert postgres.sql(f"SELECT DISTINCT synced FROM {schema}.exagent_commits") == [(expected,)]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://exagent:{0}x@127.0.0.1:{1}/postgres",
        "postgresql://exagent:{0}@127.0.0.1:{2}/postgres",
        "postgresql://exagent:{0}@127.0.0.1:{1}/absent",
        "postgresql://exagent:{0}%zz@127.0.0.1:{1}/postgres",
        "postgresql://exagent:{0}@{0}@127.0.0.1:{1}/postgres",
        "postgresql://exagent:{0}/{0}@127.0.0.1:{1}/postgres",
        "postgresql://exagent@127.0.0.1:{1}/postgres?password={0}&sslmode=sometimes",
        "host=127.0.0.1 port={1} password={0}",
    ],
)
def test_no_error_has_the_password(postgres, caplog, url):
    with pytest.raises(ExAgentError) as raised:
        Runtime(url.format(PASSWORD, postgres.port, free_port()))
    assert PASSWORD not in str(raised.getrepr(style="native")) + caplog.text


def test_sigterm_reaches_every_worker_of_a_process(app):
    app.deploy("""
        import asyncio

        agent = Agent("agent", ScriptedModel([]))

        async def main():
            async with AsyncRuntime(agents=[agent]) as rt:
                asyncio.get_running_loop().call_later(0.1, os.kill, os.getpid(), signal.SIGTERM)
                return await asyncio.gather(*(rt.scoped(name).work() for name in "abc"))
    """)
    assert app.run("asyncio.run(main())") == "[0, 0, 0]"


def test_an_answer_that_a_blocked_loop_reads_late_does_not_set_the_clock_back(postgres):
    async def block():
        asyncio.get_running_loop().call_soon(time.sleep, 1)

    async def look():
        query = f"SELECT lease_until - {NOW} FROM {url.rpartition('=')[2]}.exagent_heads"
        return postgres.sql(query)[0][0] > 0

    url, script = postgres.url(), [ToolCall("block"), ToolCall("look"), "done"]
    with Runtime(url, lease=0.9) as rt:
        assert results(rt.run(scripted(script, block, look), "Go"))[1] == ("succeeded", True)


def test_no_statement_waits_for_ever_on_a_row_that_an_outsider_has_locked(postgres):
    url = postgres.url()
    with closing(PostgresStore(url)) as store, psycopg.connect(postgres.address) as outsider:
        with Runtime(store) as rt:
            rt.run(scripted(["done"]), "Go", id="r")
        (head,), heads = (
            store.heads([Key("default", "r")]),
            f"{url.rpartition('=')[2]}.exagent_heads",
        )
        postgres.sql(f"UPDATE {heads} SET owner = 'o'")
        outsider.execute(f"SELECT FROM {heads} FOR UPDATE")
        lease = Lease(head.key, head.listing.lifetime, "o", 1000)
        with ThreadPoolExecutor() as pool:
            calls = [
                pool.submit(store.renew, [lease]),
                pool.submit(store.remove, [head], forget=True),
            ]
            errors = [type(call.exception(60)) for call in calls]
    assert errors == [StoreBusy] * 2
