"""Processes die, freeze and race. Effects are counted in a file, never in the journal."""

import signal
import subprocess
from datetime import timedelta

import apsw
import pytest

from exagent import NOT_DONE, Done, MayStillLand
from tests.support import results, statuses, until
from tests.support.app import RESUME

PAY = "agent = Agent('a', ScriptedModel([ToolCall('pay', {'cents': 40}), 'done']), tools=[pay])"


def paying(body, options="", more=""):
    return f"@tool({options})\ndef pay(ctx: Context, cents: int):\n    {body}\n{more}\n{PAY}"


def reconciler(settle=0):
    return (
        f"@pay.reconcile(settle={settle})\n"
        "def find(ctx):\n"
        "    return Done('found') if ctx.idempotency_key in ledger() else NOT_DONE\n"
    )


def test_a_write_that_killed_its_process_is_uncertain_until_it_is_resolved(app):
    app.deploy(paying("log(cents); die()"))
    assert app.run() == "killed"
    assert [app.resume(), app.run()] == ["uncertain", "uncertain"]
    assert (app.request().kind, app.request().args) == ("uncertain", {"cents": 40})
    assert app.operator.resolve(app.request().id, Done("receipt"), by="ops").status == "ready"
    assert app.resume() == "succeeded"
    assert (app.ledger, results(app.get())) == (["40"], [("succeeded", "receipt")])


@pytest.mark.parametrize(
    "body", ["log(ctx.idempotency_key); die_once()", "die_once(); log(ctx.idempotency_key)"]
)
def test_a_reconciler_settles_a_kill_on_either_side_of_the_write(app, body):
    app.deploy(paying(body, more=reconciler()))
    assert [app.run(), app.resume()] == ["killed", "succeeded"]
    assert len(app.ledger) == 1


def test_a_reconciler_that_finds_nothing_is_not_trusted_before_it_has_settled(app):
    app.deploy(paying("die_once(); log(cents)", more=reconciler(settle=3600)))
    assert [app.run(), app.resume(), app.resume()] == ["killed", "uncertain", "uncertain"]
    assert app.ledger == []
    app.deploy(paying("die_once(); log(cents)", more=reconciler(settle=0.001)))
    assert (app.resume(), app.ledger) == ("succeeded", ["40"])


@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_other_effects_run_again_under_the_same_key(app, effect):
    app.deploy(paying("log(ctx.idempotency_key); die_once()", f"effect={effect!r}"))
    assert [app.run(), app.resume()] == ["killed", "succeeded"]
    first, second = app.ledger
    assert first == second


def test_a_failed_rerun_says_nothing_about_an_interrupted_idempotent_attempt(app):
    app.deploy(paying("die_once(); raise ToolFailed('no')", "effect='idempotent'"))
    assert [app.run(), app.resume()] == ["killed", "uncertain"]


def test_eight_processes_resume_one_approved_run_and_it_executes_once(app):
    app.deploy(paying("log(cents); time.sleep(0.3)", "approval=True"))
    assert app.run() == "needs_human"
    app.operator.approve(app.request().id, by="ops")
    racers = [app.start(f"(first_time('up{n}'), wait_for('go'), {RESUME})[2]") for n in range(8)]
    for n in range(8):
        app.wait_for(f"up{n}")
    app.signal("go")
    outcomes = {racer.result() for racer in racers}
    assert {"succeeded"} <= outcomes <= {"succeeded", "RunBusy"}
    assert app.ledger == ["40"]


def test_eight_processes_start_one_id_and_it_executes_once(app):
    app.deploy(paying("log(cents)"))
    start = "rt.run(agent, 'go', id='r', wait=True)"
    racers = [app.start(f"(first_time('up{n}'), wait_for('go'), {start})[2]") for n in range(8)]
    for n in range(8):
        app.wait_for(f"up{n}")
    app.signal("go")
    assert ({racer.result() for racer in racers}, app.ledger) == ({"succeeded"}, ["40"])


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_tool_that_blocks_for_five_leases_keeps_its_run(app, kind):
    source = paying(
        "first_time('in'); time.sleep(5); log(cents); first_time('out')", "effect='read'"
    )
    app.deploy(source.replace("def pay", f"{kind} pay"))
    owner = app.start(lease=1)
    app.wait_for("in")
    assert app.run("rt.resume('r', wait=True)", lease=1) == "succeeded"
    assert (owner.result(), app.ledger) == ("succeeded", ["40"])
    assert "recover" not in [entry.type for entry in app.operator.events("r")]


def freeze(app, process):
    """Not while it holds the write lock: that is `StoreBusy`, and another test."""
    db = apsw.Connection(str(app.db))
    db.set_busy_timeout(10_000)
    db.execute("BEGIN IMMEDIATE")
    process.send_signal(signal.SIGSTOP)
    until(lambda: process_state(process) == "T")
    db.close()


def process_state(process):
    return subprocess.check_output(["ps", "-o", "state=", "-p", str(process.pid)], text=True)[0]


def test_a_frozen_owner_is_taken_over_and_starts_nothing_when_it_thaws(app):
    app.deploy("""
        @tool(effect="read")
        def look():
            if first_time("in"):
                wait_for("thaw")
        def pay():
            log(os.getpid())
        script = [ToolCall("look"), ToolCall("pay"), "done"]
        agent = Agent("a", ScriptedModel(script), tools=[look, pay])
    """)
    frozen = app.start(lease=0.5)
    app.wait_for("in")
    freeze(app, frozen)
    heir = app.start("rt.resume('r', wait=True)")
    assert heir.result() == "succeeded"
    before = app.operator.events("r")
    app.signal("thaw")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.result() == "LeaseLost"
    assert (app.ledger, app.operator.events("r")) == ([str(heir.pid)], before)


OUTLIVE_THE_WRITE = """
def run_and_outlive_the_write(rt):
    try:
        return rt.run(agent, 'go', id='r')
    finally:  # It may learn of its lost lease first, and must not exit before it has reported.
        while rt.get('r').status == 'uncertain':
            time.sleep(0.005)
"""


def test_the_write_of_a_frozen_owner_cannot_be_ruled_out_and_settles_itself_late(app):
    write = "first_time('in'); wait_for('thaw'); log(ctx.idempotency_key)"
    app.deploy(paying(write, more=reconciler() + OUTLIVE_THE_WRITE))
    frozen = app.start("run_and_outlive_the_write(rt)", lease=0.5)
    app.wait_for("in")
    freeze(app, frozen)
    assert app.run("rt.resume('r', wait=True)") == "uncertain"
    with pytest.raises(MayStillLand):
        app.operator.resolve(app.request().id, NOT_DONE, by="ops")
    app.signal("thaw")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.result() == "LeaseLost"
    assert (app.get().status, app.operator.pending()) == ("ready", [])
    assert (app.resume(), len(app.ledger)) == ("succeeded", 1)


def test_a_model_call_that_died_stays_charged_and_no_earlier_tool_runs_again(app):
    app.deploy("""
        def pay():
            log("paid")
        def model(request):
            if request.step:
                die_once()
            reply = ("done", ()) if request.step else ("", (ToolCall("pay"),))
            return ModelResponse(*reply, usage=Usage(input_tokens=10, output_tokens=5))
        priced = FunctionModel(model, price=Price(1, 2))
        agent = Agent("a", priced, tools=[pay], settings={"max_tokens": 1000})
    """)
    assert [app.run(), app.resume()] == ["killed", "succeeded"]
    usage = app.get().usage
    assert (app.ledger, usage.steps, usage.accuracy) == (["paid"], 3, "unknown")
    assert usage.output_tokens == 5 + 1000 + 5
    assert usage.usd * 10**6 == usage.input_tokens + 2 * usage.output_tokens


def test_a_lost_model_call_is_not_sent_again_unless_the_budget_covers_it(app):
    app.deploy("agent = Agent('a', FunctionModel(lambda r: (log('sent'), die())))")
    assert app.run("rt.run(agent, 'go', id='r', budget=Budget(tokens=500))") == "killed"
    assert (app.resume(), app.ledger, app.get().usage.tokens) == ("exhausted", ["sent"], 500)


TWO_TOOLS = """
    def first():
        log("first")
        return "one"
    def second():
        first_time("in")
        wait_for("go")
        log("second")
        return "two"
    def third():
        log("third")
    script = [[ToolCall("first"), ToolCall("second"), ToolCall("third")], "done"]
    agent = Agent("a", ScriptedModel(script), tools=[first, second, third])
"""


def test_a_cancel_from_another_process_drains_and_records_what_was_in_flight(app):
    app.deploy(TWO_TOOLS)
    owner = app.start()
    app.wait_for("in")
    assert app.operator.cancel("r", by="ops").status == "running"
    app.signal("go")
    assert [owner.result(), app.resume(), app.run()] == ["cancelled"] * 3
    assert statuses(app.get()) == ["succeeded", "succeeded", "not_executed"]
    assert app.ledger == ["first", "second"]


def test_cancelling_a_dead_owners_run_closes_it_and_keeps_the_unknown_write_pending(app):
    app.deploy(TWO_TOOLS)
    owner = app.start()
    app.wait_for("in")
    owner.kill()
    assert owner.result() == "killed"
    run = app.operator.cancel("r", by="ops")
    assert (run.status, statuses(run)) == ("cancelled", ["succeeded", "unknown", "not_executed"])
    assert app.operator.prune(older_than=timedelta(0)) == []
    assert app.operator.resolve(app.request().id, NOT_DONE, by="ops").status == "cancelled"
    assert (app.resume(), app.ledger, app.operator.prune(older_than=timedelta(0))) == (
        "cancelled",
        ["first"],
        ["r"],
    )


def test_a_cancel_reaches_an_owner_that_never_pauses(app):
    app.deploy("""
        async def spin(turn: int):
            first_time("in")
        async def model(request):
            return ToolCall("spin", {"turn": request.step})
        agent = Agent("a", FunctionModel(model), tools=[spin], max_steps=None)
    """)
    owner = app.start()
    app.wait_for("in")
    app.operator.cancel("r", by="ops")
    assert owner.result() == "cancelled"


def test_a_run_that_keeps_killing_its_owners_stops_for_a_person(app):
    app.deploy(paying("log(cents); Path('fixed').exists() or die()", "effect='read'"))
    assert [app.run() for _ in range(6)] == ["killed"] * 5 + ["needs_human"]
    assert (app.get().reason, len(app.ledger)) == ("crash_loop", 5)
    app.signal("fixed")
    assert app.resume() == "succeeded"


def test_ctrl_c_leaves_a_run_that_can_be_resumed_at_once(app):
    app.deploy(paying("first_time('in') and wait_for('never'); log(cents)", "effect='read'"))
    owner = app.start()
    app.wait_for("in")
    owner.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in owner.communicate(timeout=60)[1]
    assert [app.get().status, app.resume()] == ["ready", "succeeded"]
    assert app.ledger == ["40"]


def test_ctrl_c_during_a_write_leaves_it_uncertain_and_provably_ended(app):
    app.deploy(paying("first_time('in') and wait_for('never'); log(cents)"))
    owner = app.start()
    app.wait_for("in")
    owner.send_signal(signal.SIGINT)
    owner.communicate(timeout=60)
    assert app.resume() == "uncertain"
    app.operator.resolve(app.request().id, NOT_DONE, by="ops")
    assert (app.resume(), app.ledger) == ("succeeded", ["40"])


def test_an_old_not_done_does_not_touch_the_next_unknown_attempt(app):
    app.deploy(paying("log('tried'); die()"))
    assert [app.run(), app.resume()] == ["killed", "uncertain"]
    old = app.request()
    app.operator.resolve(old.id, NOT_DONE, by="ops")
    assert [app.resume(), app.resume()] == ["killed", "uncertain"]
    assert app.operator.resolve(old.id, NOT_DONE, by="ops").status == "uncertain"
    assert (app.resume(), app.ledger) == ("uncertain", ["tried", "tried"])
    assert app.request().id != old.id


FULL_DISK = """
    import resource, threading
    import exagent.runtime.storage.client
    def set_limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    def pay():
        log("paid")
        set_limit(os.path.getsize("runs.db-wal"))
        {then}
        return "receipt"
    agent = Agent("a", ScriptedModel([ToolCall("pay"), "done"]), tools=[pay])
"""


def test_a_disk_that_is_full_for_a_while_loses_nothing(app):
    app.deploy(FULL_DISK.format(then="threading.Timer(1, set_limit, [-1]).start()"))
    process = app.start()
    out, err = process.communicate(timeout=60)
    assert (out, "Trying the store again" in err) == ("succeeded\n", True)
    assert (app.ledger, results(app.get())) == (["paid"], [("succeeded", "receipt")])


def test_a_disk_that_stays_full_is_a_named_error_and_the_write_is_not_rerun(app):
    app.deploy(FULL_DISK.format(then="exagent.runtime.storage.client.PATIENCE_MS = 200"))
    assert [app.run(), app.resume()] == ["StoreUnavailable", "uncertain"]
    assert app.ledger == ["paid"]


def test_a_database_that_is_locked_for_two_seconds_loses_nothing(app):
    app.deploy(paying("first_time('in'); wait_for('go'); log(cents)"))
    owner = app.start(lease=1)
    app.wait_for("in")
    db = apsw.Connection(str(app.db))
    db.set_busy_timeout(10_000)
    db.execute("BEGIN IMMEDIATE")
    app.signal("go")
    with pytest.raises(subprocess.TimeoutExpired):
        owner.wait(timeout=2)
    db.close()
    assert (owner.result(), app.ledger) == ("succeeded", ["40"])
