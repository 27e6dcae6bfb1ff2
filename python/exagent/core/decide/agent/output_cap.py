"""Chooses how many output tokens a model request may have."""

from exagent.core.decide.admission import taken_of
from exagent.core.types.job import ModelJob
from exagent.core.types.ledger import DIMENSIONS
from exagent.core.types.node import AgentNode
from exagent.core.types.policy import DEFAULT_CAP, ModelPolicy
from exagent.core.types.state import State

RAISED_CAPS = (16_384, 32_000, 64_000, 128_000)
"""What the default cap becomes each time a response has used it up. These are limits that models
commonly have, so that one is refused only when the model's own has about been reached."""
LEAST_USEFUL_CAP = 64


def wanted_cap(node: AgentNode, model: ModelPolicy) -> int:
    """The cap that a request gets if the budget has room for it."""
    first = model.max_tokens or model.default_cap or DEFAULT_CAP
    if model.max_tokens or node.spent_cap < first:
        return first
    return next((cap for cap in RAISED_CAPS if cap > node.spent_cap), max(first, RAISED_CAPS[-1]))


def choose_cap(
    state: State, node: AgentNode, job: ModelJob, model: ModelPolicy, input_tokens: int
) -> tuple[int | None, str | None]:
    """The cap to send, and the limit that lowered it, if any. `admit` may still refuse that cap."""
    wanted, lowered_for = wanted_cap(node, model), None
    cap = wanted if model.max_tokens or model.default_cap else None
    for each in state.lineage(node):
        for name in ("tokens", "usd"):
            if name not in each.limits:
                continue
            cap, read = cap or wanted, DIMENSIONS[name].read
            for_input = read(model.reservation(input_tokens, 0))
            per_token = read(model.reservation(input_tokens, 1)) - for_input
            left = each.limits[name] - taken_of(state, each, name) - for_input
            if per_token and (affordable := left // per_token) < cap:
                if read(each.reserved):  # Waiting for that to settle may free enough.
                    return wanted, None
                least = min(wanted, max(LEAST_USEFUL_CAP, job.spent_cap + 1))
                cap, lowered_for = max(affordable, least), name
    return cap, lowered_for
