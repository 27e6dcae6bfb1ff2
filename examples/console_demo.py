"""The console, on a database that has a month of made-up runs, with a worker.

    make demo-ui

Its models are scripts, so it needs no key. The database is removed when you press Ctrl-C.
"""

import logging
import random
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Literal

from exagent import (
    Agent,
    Approval,
    Budget,
    ModelError,
    ModelRequest,
    ModelResponse,
    NeedsHuman,
    Price,
    Runtime,
    ToolCall,
    Usage,
    tool,
)
from exagent.journal.sqlite import SQLiteStore
from exagent.testing import FunctionModel, TestClock

PRICE = Price(3, 15)
dice = random.Random(7)


@tool(effect="read")
def find_order(order: str) -> dict:
    """Look an order up."""
    return {"order": order, "item": "Espresso machine", "status": "lost in transit"}


@tool(
    approval=Approval(
        when=lambda dollars: dollars > 50,
        approvers=lambda dollars: 2 if dollars > 400 else 1,
        expires=timedelta(days=2),
        summary=lambda order, dollars: f"Refund ${dollars:,.2f} for order {order}",
    )
)
def refund(order: str, dollars: float, to: Literal["card", "voucher"] = "card") -> str:
    """Pay a customer back.

    Args:
        dollars: At most what the order cost.
    """
    return f"Refunded ${dollars:.2f} to the {to}."


@tool
def pay_supplier(invoice: str, dollars: float) -> str:
    """Send a bank transfer."""
    raise TimeoutError("The bank did not answer within 30 seconds.")


@tool(effect="read")
def ask_about(invoice: str) -> str:
    """Ask the finance team."""
    question = f"Invoice {invoice} has no purchase order. What should be done with it?"
    raise NeedsHuman(question, options=["Pay it", "Return it to the supplier"])


def reply(request: ModelRequest, text: str, *calls: ToolCall) -> ModelResponse:
    for word in text.split(" ") if request.emit else ():
        request.emit.text(f"{word} ")
        time.sleep(0.15)
    tokens = min(request.input_bound, dice.randint(900, 4000))
    usage = Usage(input_tokens=tokens, output_tokens=dice.randint(200, 900))
    return ModelResponse(f"{text} ", calls, usage=usage)


def helps(request: ModelRequest) -> ModelResponse:
    words = [each for each in request.messages if each.role == "user"][-1].text.split()
    order, dollars = words[2], float(words[-1].strip("$."))
    if request.step == 0:
        calls = ToolCall("find_order", {"order": order}), ToolCall("policy", {"prompt": "Lost?"})
        return reply(request, "I am sorry about that. Let me look it up.", *calls)
    if request.step == 1:
        call = ToolCall("refund", {"order": order, "dollars": dollars})
        return reply(request, "The carrier has lost the parcel, so it is due a full refund.", call)
    return reply(request, f"Thank you for waiting. {request.messages[-1].text}")


def books(request: ModelRequest) -> ModelResponse:
    verb, invoice = request.messages[0].text.split()
    if verb == "Translate":
        raise ModelError("The provider refused the attachment, which is a scan of 900 pages.")
    calls = {
        "Pay": [ToolCall("pay_supplier", {"invoice": invoice, "dollars": 1840.0})],
        "Check": [ToolCall("ask_about", {"invoice": invoice})],
    }
    return reply(request, f"I have read {invoice}.", *(() if request.step else calls.get(verb, ())))


rules = FunctionModel(lambda request: reply(request, "Lost parcels are refunded."), price=PRICE)
policy = Agent("policy", rules).as_tool()
support = Agent("support", FunctionModel(helps, price=PRICE), tools=[find_order, policy, refund])
invoices = Agent("invoices", FunctionModel(books, price=PRICE), tools=[pay_supplier, ask_about])


def seed(path: Path) -> None:
    with TestClock() as clock:
        clock.advance(-29 * 86_400 - 4 * 3600)
        store = SQLiteStore(path, clock=clock)
        with Runtime(store) as rt:
            rt.set_account("support", Budget(usd=10), by="finance")
            rt.set_account("invoices", Budget(usd=25, tokens=2_000_000), per="month", by="finance")
            for _ in range(29):
                an_ordinary_day(rt)
                clock.advance(86_400)
            for stop in (ask_for_refunds, stop_invoices):
                clock.advance(3600)
                stop(rt)
        store.close()


def an_ordinary_day(rt: Runtime) -> None:
    for _ in range(dice.randint(2, 7)):
        prompt = f"My order A-{dice.randint(1000, 9999)} never came. I paid ${dice.randint(9, 50)}."
        labels = {"user": f"u{dice.randint(1, 40)}"}
        rt.run(support, prompt, accounts=["support"], labels=labels)
    for _ in range(dice.randint(2, 9)):
        place = rt.scoped(dice.choice(["default", "europe"]))
        place.run(invoices, f"File INV-{dice.randint(100, 999)}", accounts=["invoices"])


def ask_for_refunds(rt: Runtime) -> None:
    for user, order, dollars in (("u7", "A-2291", 649), ("u12", "A-3310", 89.5)):
        chat = rt.conversation(
            support, f"chat-{user}", context={"user": user}, accounts=["support"]
        )
        (request,) = chat.chat(f"My order {order} never came. I paid ${dollars}.").pending
        if request.approvers > 1:
            rt.approve(request.id, by="team-lead")


def stop_invoices(rt: Runtime) -> None:
    rt.run(invoices, "Pay INV-771")
    rt.run(invoices, "Check INV-802")
    rt.run(invoices, "File INV-815", budget=Budget(tokens=100))
    rt.run(invoices, "Translate INV-820")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        logging.disable()  # The mishaps that it makes up would be logged.
        seed(path := Path(folder, "runs.db"))
        logging.disable(logging.NOTSET)
        command = [sys.executable, "-m", "exagent", "--db", str(path), "ui", *sys.argv[1:]]
        with Runtime(path, agents=[support, invoices]) as rt, subprocess.Popen(command) as console:
            stop = threading.Event()
            threading.Thread(target=lambda: (console.wait(), stop.set()), daemon=True).start()
            rt.work(namespaces="*", stop=stop)  # This returns at Ctrl-C.
            console.terminate()
