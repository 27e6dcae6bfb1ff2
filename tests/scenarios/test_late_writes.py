"""A write times out, nothing is found, and then its thread lands it. Operators are elsewhere."""

from datetime import timedelta

import pytest

from exagent import NOT_DONE, AlreadyDecided, Done, MayStillLand
from tests.support import results, until
from tests.support.app import RUN

STAY = f"({RUN}, first_time('stopped'), wait_for('exit'))[0]"


def slow_write(ending="log('paid'); return 'receipt'", reconciles=False, style="sync"):
    source = f"""
        import asyncio
        def work():
            if first_time("slow"):
                wait_for("land")
                {ending}
            log("again")
        async def through_a_thread():
            return await asyncio.to_thread(work)
        pay = tool({"work" if style == "sync" else "through_a_thread"}, name="pay", timeout=0.1)
        agent = Agent("a", ScriptedModel([ToolCall("pay"), "done"]), tools=[pay])
    """
    return source + "    pay.reconcile(settle=0)(lambda: NOT_DONE)" * reconciles


def time_out(app, **options):
    app.deploy(slow_write(**options))
    process = app.start(STAY)
    app.wait_for("stopped")
    assert app.get().status == "uncertain"
    return process


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize("reconciles", [False, True])
def test_nobody_can_rule_it_out_while_its_thread_runs(app, reconciles, style):
    time_out(app, reconciles=reconciles, style=style)
    assert app.resume() == "uncertain"
    with pytest.raises(MayStillLand):
        app.operator.resolve(app.request().id, NOT_DONE, by="ops")
    app.signal("land")
    until(lambda: app.get().status == "ready")
    assert (app.resume(), app.ledger) == ("succeeded", ["paid"])
    assert results(app.get()) == [("succeeded", "receipt")]


def test_closing_the_runtime_does_not_pass_for_the_end_of_its_thread(app):
    app.deploy(slow_write(reconciles=True))
    app.start(f"({RUN}, rt.close(), first_time('closed'), wait_for('exit'))")
    app.wait_for("closed")
    assert (app.resume(), app.ledger) == ("uncertain", [])
    app.signal("land")
    until(lambda: app.get().status == "ready")
    assert (app.resume(), app.ledger) == ("succeeded", ["paid"])


@pytest.mark.parametrize("end", ["raises", "is killed"])
def test_a_person_must_look_again_after_the_attempt_has_ended(app, end):
    process = time_out(app, ending="raise OSError('reset')")
    early = app.request()
    if end == "raises":
        app.signal("land")
        until(lambda: app.request().id != early.id)
    else:
        process.kill()
        process.result()
    with pytest.raises(AlreadyDecided, match="no longer applies"):
        app.operator.resolve(early.id, NOT_DONE, by="ops")
    app.operator.resolve(app.request().id, NOT_DONE, by="ops")
    assert (app.resume(), app.ledger) == ("succeeded", ["again"])


def test_a_forced_not_done_that_proves_wrong_is_shown(app):
    time_out(app)
    app.operator.resolve(app.request().id, NOT_DONE, by="ops", force=True)
    assert app.resume() == "succeeded"
    app.signal("land")
    (dispute,) = until(app.operator.pending)
    assert "resolved as NOT_DONE, but it landed" in dispute.detail
    assert (app.get().status, app.operator.prune(older_than=timedelta(0))) == ("succeeded", [])
    app.operator.resolve(dispute.id, Done(), by="ops")
    assert (app.operator.pending(), app.ledger) == ([], ["again", "paid"])


def test_a_forced_not_done_is_overruled_if_the_write_lands_before_the_rerun(app):
    time_out(app)
    app.operator.resolve(app.request().id, NOT_DONE, by="ops", force=True)
    app.signal("land")
    until(app.operator.pending)
    assert (app.resume(), app.ledger) == ("succeeded", ["paid"])
