"""Workflows in real processes."""

import subprocess
import sys

from tests.support import until

FULFIL = """
    @tool
    def pay(note: str):
        log(note)

    @workflow
    async def agent(ctx: Context, prompt: str):
        await ctx.run(pay, f"charge {ctx.uuid()} {ctx.now()}")
        die_once("after the charge")
        proof = await ctx.wait_for("delivered", timeout=3600)
        die_once("after the signal")
        await ctx.sleep(0.2)
        await ctx.run(pay, f"tip {proof}")
"""


def test_kills_between_steps_lose_no_signal_and_repeat_no_write(shared_app):
    app = shared_app
    app.deploy(FULFIL)
    assert [app.run(), app.resume(), app.resume()] == ["killed", "waiting", "waiting"]
    command = [sys.executable, "-m", "exagent", "--db", app.db, "signal", "r", "delivered", "-5"]
    for _ in range(2):
        said = subprocess.check_output([*command, "--id", "c1", "--by", "dhl"], text=True)
        assert said.startswith("Sent. Run r is ready")
    assert [app.resume(), app.resume()] == ["killed", "succeeded"]
    assert (len(app.ledger), app.ledger[1]) == (2, "tip -5")


def test_a_worker_in_another_process_wakes_a_run_for_its_time_and_its_signal(shared_app):
    app = shared_app
    app.deploy("""
        @workflow
        async def agent(ctx: Context, prompt: str):
            await ctx.sleep(2)
            return await ctx.wait_for("go")
    """)
    assert app.run(lease=1.5) == "waiting"
    app.start("rt.work()")
    until(lambda: app.get().reason == "signal")
    app.operator.signal("r", "go", "news")
    until(lambda: app.get().status == "succeeded")
    assert app.get().output == "news"
