"""What the workers of the chaos test run. Its ledger is a file in their folder."""

import os
import random
import time
from pathlib import Path

from exagent import NOT_DONE, Agent, Context, Done, ToolCall, tool
from exagent.testing import ScriptedModel


def ledger(folder="."):
    return Path(folder, "ledger").read_text().split()


def transfer(ctx: Context, leg: str) -> str:
    """Slow on both sides of its write, so that signals find it in either."""
    time.sleep(random.random() / 20)
    descriptor = os.open("ledger", os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, f"{ctx.run_id}/{leg}\n".encode())
    os.close(descriptor)
    time.sleep(random.random() / 20)
    return "sent"


debit = tool(transfer, name="debit", approval=True)
credit = tool(transfer, name="credit")


@credit.reconcile(settle=0)
def find(ctx: Context, leg: str):
    return Done("sent") if f"{ctx.run_id}/{leg}" in ledger() else NOT_DONE


script = [ToolCall("debit", {"leg": "out"}), ToolCall("credit", {"leg": "in"}), "done"]
agent = Agent("bank", ScriptedModel(script), tools=[debit, credit])
