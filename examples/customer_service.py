"""A triage agent hands off to billing, whose refund waits for approval while the chat goes on.

Run it in an empty folder. With --crash it is killed in mid-payment: run it again without, and the
customer is paid once, and told so.
"""

import os
import signal
import sys
from pathlib import Path

from exagent import NOT_DONE, Agent, Budget, Context, Done, Runtime, ToolCall, tool
from exagent.testing import FunctionModel

BANK = Path("bank.txt")


@tool(background=True, approval=True)
def refund(ctx: Context, order_id: str) -> str:
    """Refund an order."""
    with BANK.open("a") as bank:
        print(ctx.idempotency_key, order_id, file=bank)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{order_id} is refunded."


@refund.reconcile(settle=0)
def find_refund(ctx: Context, order_id: str):
    is_paid = BANK.exists() and ctx.idempotency_key in BANK.read_text()
    return Done(f"{order_id} is refunded.") if is_paid else NOT_DONE


# These two stand in for real models, such as "openai:gpt-6.2-sol".
def triage_model(request):
    is_for_billing = "refund" in request.messages[-1].text
    return ToolCall("transfer_to_billing") if is_for_billing else "We open at nine."


def billing_model(request):
    last = request.messages[-1]
    if last.role == "user":
        return "It still waits." if "news" in last.text else ToolCall("transfer_to_triage")
    if last.name == "transfer_to_billing":
        return ToolCall("refund", {"order_id": "A1"})
    return last.text if last.name == "background_result" else "I have asked for your refund."


billing = Agent("billing", FunctionModel(billing_model), tools=[refund], handoffs=[lambda: triage])
triage = Agent("triage", FunctionModel(triage_model), handoffs=[billing])

with Runtime("runs.db", agents=[triage]) as rt:
    chat = rt.conversation(triage, "customer-7", budget=Budget(tokens=200_000, effects=3))
    for id, text in enumerate(["Please refund A1.", "Any news?"]):
        run = chat.chat(text, id=f"m{id}")  # A message that is sent again gives the same run.
        print(f"{run.agent}: {run.output}", flush=True)

    for request in rt.pending():
        if request.kind == "approval":
            rt.approve(request.id, by="ops")
    rt.work(until_idle=True)
    print(f"billing: {chat.history()[-1].text}")

    run = chat.chat("When do you open?", id="m2")
    print(f"{run.agent}: {run.output}")
