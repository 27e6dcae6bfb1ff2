"""What the workers of the chaos test run. Its ledger is a file in their folder."""

import logging
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from exagent import NOT_DONE, Agent, Context, Done, Runtime, ToolCall, ToolFailed, tool
from exagent.testing import ScriptedModel

LEASE = 2


def ledger(folder="."):
    return Path(folder, "ledger").read_text().split()


def is_poison(run_id):
    return int(run_id) % 500 == 13


def fails_until_mended(run_id):
    return int(run_id) % 10 == 1


def is_left_waiting(run_id):
    return int(run_id) % 100 == 7


def transfer(ctx: Context, leg: str) -> str:
    """Slow on both sides of its write, so that signals find it in either."""
    time.sleep(random.random() / 20)
    descriptor = os.open("ledger", os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, f"{ctx.run_id}/{leg}\n".encode())
    os.close(descriptor)
    time.sleep(random.random() / 20)
    return "sent"


def find(ctx: Context, leg: str):
    return Done("sent") if f"{ctx.run_id}/{leg}" in ledger() else NOT_DONE


@tool(effect="read")
def look_up(ctx: Context) -> str:
    if is_poison(ctx.run_id):
        os.kill(os.getpid(), signal.SIGKILL)
    if fails_until_mended(ctx.run_id) and not Path("mended", ctx.run_id).exists():
        raise ToolFailed("There is no such account.")
    return "found"


def agent(version):
    debit = tool(transfer, name="debit", approval=True, version=version)
    credit = tool(transfer, name="credit", version=version)
    for each in (debit, credit):
        each.reconcile(settle=0)(find)
    calls = [("debit", {"leg": "out"}), ("look_up", {}), ("credit", {"leg": "in"})]
    model = ScriptedModel([*(ToolCall(*each) for each in calls), "done"])
    return Agent("bank", model, tools=[debit, look_up, credit])


def work(folder, location, version, temporary):
    """On PostgreSQL, a worker whose temporary folder nobody shares leaves no proof of its death."""
    os.chdir(folder)
    os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    os.dup2(os.open("workers.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    with Runtime(location, agents=[agent(version)], lease=LEASE) as rt:
        rt.work()
