"""A support agent asks a policy agent and hands refunds to a billing agent, under one budget.

The refund is two levels down, and its approval shows on the root run.
"""

from exagent import Agent, Budget, Runtime, ToolCall, tool
from exagent.testing import ScriptedModel


@tool(approval=lambda cents: cents > 2000)
def refund(order_id: str, cents: int) -> str:
    """Refund an order."""
    return f"refunded {cents}"


policy = Agent("policy", ScriptedModel(["Lost orders are refunded in full."]))
billing = Agent(
    "billing",
    ScriptedModel([ToolCall("refund", {"order_id": "A1", "cents": 4000}), "Refunded $40."]),
    tools=[refund],
    budget=Budget(effects=1),
)
support = Agent(
    "support",
    ScriptedModel(
        [
            ToolCall("policy", {"prompt": "Order A1 was lost. What do we owe?"}),
            ToolCall("billing", {"prompt": "Refund A1 in full."}),
            "Sorry about that. You will get $40 back.",
        ]
    ),
    tools=[
        policy.as_tool(description="Ask what our rules say."),
        billing.as_tool(description="Have money moved."),
    ],
)

if __name__ == "__main__":
    with Runtime() as rt:
        run = rt.run(support, "My order never came", budget=Budget(tokens=20_000))
        for request in run.pending:
            print(f"{request.path} asks to {request.tool} {request.args}")
            rt.approve(request.id, by="ops")
        run = rt.resume(run.id)
    print(run.output)
    for node in run.nodes:
        print(f"{node.path}: {node.usage.steps} steps")
