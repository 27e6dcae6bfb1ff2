"""Drives `exagent.core` from a loop of its own: no exagent runtime, no store and no asyncio.

The "journal" is a list. A real driver makes each append durable before it invokes any effect.
"""

import secrets
import time

from exagent.core import EMPTY, fold, transition, view
from exagent.core.types.ledger import Amount
from exagent.core.types.observations import Claim, Decide, Finished, Start, Time
from exagent.core.types.policy import ModelPolicy, NodePolicy, ToolPolicy
from exagent.core.types.results import Responded, Returned
from exagent.core.types.verdicts import Approve
from exagent.core.types.work import CallModel
from exagent.values.messages import ModelResponse, ToolCall

POLICY = {
    ("agent", "support"): NodePolicy(
        model=ModelPolicy(name="script"),
        tools={"refund": ToolPolicy(contract="refund v1", gated=True)},
    )
}
SCRIPT = [ModelResponse(calls=(ToolCall("refund", {"cents": 40}),)), ModelResponse("Refunded.")]

journal = []
payments = []


def now() -> Time:
    return Time(time.time_ns() // 10**6, time.monotonic_ns() // 10**6)


def execute(work) -> Finished:
    if isinstance(work, CallModel):
        used = Amount(steps=1, input_tokens=20, output_tokens=5)
        return Finished(now(), work.job, work.attempt, Responded(SCRIPT[work.step]), used)
    payments.append(work.args["cents"])
    return Finished(now(), work.job, work.attempt, Returned("paid"))


def drive(observation):
    """Starts from the journal alone each time, as a new process would."""
    state, inbox = fold(EMPTY, journal), [observation]
    while inbox:
        decision = transition(state, inbox.pop(0), POLICY)
        journal.extend(decision.events)
        state = decision.state
        inbox += map(execute, decision.work)
    run = view(state)
    print(f"{type(observation).__name__}: {run.status}, payments {payments}")
    return run


run = drive(Start(now(), "first owner", "ticket", secrets.token_hex(12), "agent", "support", "Hi"))
drive(Decide(now(), run.pending[0].id, Approve(), by="ops"))
print(drive(Claim(now(), "second owner")).output)
