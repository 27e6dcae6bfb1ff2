"""A LangGraph node that pays once, though its process is killed before the graph has saved it.

Run it twice in an empty folder: first with --crash, and then without.
"""

import os
import signal
import sys
from pathlib import Path
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph

from exagent import NOT_DONE, Context, Done, Runtime, tool

BANK = Path("bank.txt")


@tool
def pay(ctx: Context, cents: int) -> str:
    with BANK.open("a") as bank:
        print(ctx.idempotency_key, cents, file=bank)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return "paid"


@pay.reconcile(settle=0)
def find_payment(ctx: Context):
    return Done("paid") if BANK.exists() and ctx.idempotency_key in BANK.read_text() else NOT_DONE


class Order(TypedDict, total=False):
    id: str
    cents: int
    receipt: str


def refund(order: Order) -> Order:
    """LangGraph runs a node again after a crash. The id makes that the same call."""
    return {"receipt": rt.call(pay, {"cents": order["cents"]}, id=f"refund-{order['id']}").output}


with Runtime("runs.db") as rt, SqliteSaver.from_conn_string("graph.db") as saver:
    graph = StateGraph(Order).add_node(refund).add_edge(START, "refund").compile(saver)
    config = {"configurable": {"thread_id": "A1"}}
    start = None if graph.get_state(config).next else {"id": "A1", "cents": 4000}
    print(graph.invoke(start, config, durability="sync")["receipt"])
