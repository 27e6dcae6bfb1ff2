"""Drives `exagent.core` from a loop of its own: no exagent runtime, no store and no asyncio.

The journal is a list of encoded commits. A real driver makes each one durable before it starts any
work. docs/core.md says what else a driver must do.
"""

import secrets
import time

from exagent.core import (
    EMPTY,
    Amount,
    Approve,
    CallModel,
    Claim,
    Decide,
    Finished,
    ModelPolicy,
    ModelResponse,
    NodePolicy,
    Responded,
    Returned,
    Start,
    Time,
    ToolCall,
    ToolPolicy,
    decode,
    encode,
    fold,
    transition,
    view,
)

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
    return Time(wall=time.time_ns() // 10**6, steady=time.monotonic_ns() // 10**6)


def execute(work) -> Finished:
    if isinstance(work, CallModel):
        result = Responded(SCRIPT[work.step])
        used = Amount(steps=1, input_tokens=20, output_tokens=5)
    else:
        payments.append(work.args["cents"])
        result, used = Returned("paid"), None
    return Finished(at=now(), job=work.job, attempt=work.attempt, result=result, used=used)


def drive(observation):
    """Start from the journal alone each time, as a new process would."""
    state = fold(EMPTY, [event for commit in journal for event in decode(commit)])
    inbox = [observation]
    while inbox:
        decision = transition(state, inbox.pop(0), POLICY)
        if decision.events:
            journal.append(encode(decision.events))
        state = decision.state
        inbox += map(execute, decision.work)
    run = view(state)
    print(f"{type(observation).__name__}: {run.status}, payments {payments}")
    return run


start = Start(
    at=now(),
    owner="first owner",
    id="ticket",
    lifetime=secrets.token_hex(12),
    kind="agent",
    name="support",
    input="Hi",
)
run = drive(start)
drive(Decide(at=now(), request=run.pending[0].id, verdict=Approve(), by="ops"))
print(drive(Claim(at=now(), owner="second owner")).output)
