"""A refund is approved, its process is killed in the middle of paying, and it is paid once.

Run with `make demo`. It needs no key or server: the model is a script, and the bank is a file.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from exagent import NOT_DONE, Agent, Budget, Context, Done, Runtime, ToolCall, tool
from exagent.testing import ScriptedModel

LEDGER = Path("bank.txt")


@tool(effect="read")
def lookup(order_id: str) -> dict[str, object]:
    """Fetch an order."""
    return {"order_id": order_id, "cents": 4000, "state": "lost in the post"}


@tool(approval=True)
def refund(ctx: Context, order_id: str, cents: int) -> str:
    """Refund an order."""
    with LEDGER.open("a") as bank:
        bank.write(f"{ctx.idempotency_key} {order_id} {cents}\n")
    time.sleep(60)  # The bank has paid, and is slow to say so.
    return f"refunded {cents}"


@refund.reconcile(settle=0)  # This bank is a file, so nothing can land after the function ends.
def find_refund(ctx: Context, cents: int):
    paid = any(line.startswith(f"{ctx.idempotency_key} ") for line in payments())
    return Done(f"refunded {cents}") if paid else NOT_DONE


def payments() -> list[str]:
    return LEDGER.read_text().splitlines() if LEDGER.exists() else []


script = [
    ToolCall("lookup", {"order_id": "A1"}),
    ToolCall("refund", {"order_id": "A1", "cents": 4000}),
    "Order A1 was lost, so I refunded $40.",
]
support = Agent("support", ScriptedModel(script), tools=[lookup, refund])


def exagent(*args: str) -> subprocess.Popen:
    """The command line, in a process of its own."""
    print(f"$ exagent {' '.join(args)}", flush=True)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    options = ["--db", "runs.db", "--namespace", "default"]
    return subprocess.Popen([sys.executable, "-m", "exagent", *options, *args], env=environment)


def main() -> None:
    print("1. The agent looks the order up, and stops for approval.\n")
    with Runtime("runs.db") as rt:
        run = rt.run(support, "Refund A1", id="ticket-42", budget=Budget(tokens=20_000))
    exagent("pending").wait()

    print("2. An operator approves it.\n")
    exagent("approve", run.pending[0].id, "--by", "ops").wait()

    print("\n3. A process resumes the run. The bank pays, and we kill it before it hears back.\n")
    worker = exagent("resume", "refund_demo:support", "ticket-42")
    while not payments() and worker.poll() is None:
        time.sleep(0.01)
    worker.kill()
    print(f"Process {worker.pid} ended with signal {-worker.wait()}.")

    print("\n4. Another process takes over. It asks the bank, and does not pay again.\n")
    exagent("resume", "refund_demo:support", "ticket-42").wait()

    print("\nThe journal:\n")
    exagent("show", "ticket-42", "--events").wait()
    print(f"\nThe bank's ledger has {len(payments())} payment:\n", *payments(), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
