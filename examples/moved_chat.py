"""Takes over a chat that another program has kept as messages of OpenAI's Chat Completions.

Run it in an empty folder. With --crash it is killed while it answers: run it again without, and it
answers once. The refund in the old messages is never made again.
"""

import os
import signal
import sys
from pathlib import Path

from exagent import Agent, Runtime, ToolCall, tool
from exagent.testing import FunctionModel

OLD_CALL = {"name": "refund", "arguments": '{"order_id": "A1"}'}
OLD_MESSAGES = [
    {"role": "system", "content": "You are the old assistant."},
    {"role": "user", "content": "Refund A1."},
    {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": OLD_CALL}]},
    {"role": "tool", "tool_call_id": "c1", "content": "Approved, and paid."},
    {"role": "assistant", "content": "A1 is refunded."},
]


@tool(approval=True)
def refund(order_id: str) -> str:
    """Refund an order."""
    with Path("bank.txt").open("a") as bank:
        print(order_id, file=bank)
    return "Paid."


def model(request):  # It stands in for a real one.
    if request.step == 0:
        return ToolCall("refund", {"order_id": "B2"})
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    calls = (call for each in request.messages if each.role == "assistant" for call in each.calls)
    return f"You have had refunds for {' and '.join(call.args['order_id'] for call in calls)}."


with Runtime("runs.db") as rt:
    support = Agent("support", FunctionModel(model), tools=[refund])
    chat = rt.conversation(support, "customer-7", history=OLD_MESSAGES)
    for request in chat.chat("And B2, please.", id="m1").pending:
        print(f"Approving {request.args}", flush=True)
        rt.approve(request.id, by="ops")
    print(chat.chat("And B2, please.", id="m1").output)
