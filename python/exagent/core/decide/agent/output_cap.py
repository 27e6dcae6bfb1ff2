"""Chooses how many output tokens a model request may have."""

from exagent.core.decide.admission import taken_of
from exagent.core.rules.grants import left_of_grant, with_account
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


def least_cap(job: ModelJob, wanted: int) -> int:
    """The smallest cap that is worth sending."""
    return min(wanted, max(LEAST_USEFUL_CAP, job.spent_cap + 1))


def choose_cap(
    state: State, node: AgentNode, job: ModelJob, model: ModelPolicy, input_tokens: int
) -> tuple[int | None, str | None]:
    """The cap to send, and the limit that lowered it, if any. `admit` may still refuse that cap."""
    wanted = wanted_cap(node, model)
    lowered_for: str | None = None
    cap = wanted if model.max_tokens or model.default_cap else None
    for each in state.lineage(node):
        for name in ("tokens", "usd"):
            if name not in each.limits:
                continue
            cap, left = cap or wanted, each.limits[name] - taken_of(state, each, name)
            if (affordable := _affordable(model, input_tokens, name, left, cap)) < cap:
                if DIMENSIONS[name].read(each.reserved):  # Its settling may free enough.
                    return wanted, None
                cap, lowered_for = max(affordable, least_cap(job, wanted)), name
    if state.grant and (shares := left_of_grant(state, with_account(state, model.account))):
        for name in ("tokens", "usd"):
            if name not in shares:
                continue
            cap = cap or wanted
            if state.grant.is_scarce:  # Otherwise the run asks for a larger grant.
                affordable = _affordable(model, input_tokens, name, shares[name], cap)
                if least_cap(job, wanted) <= affordable < cap:
                    cap, lowered_for = affordable, name
    return cap, lowered_for


def _affordable(model: ModelPolicy, input_tokens: int, name: str, left: int, cap: int) -> int:
    """The largest cap that fits in what is left of a dimension, or `cap` if output is free."""
    read = DIMENSIONS[name].read
    for_input = read(model.reservation(input_tokens, 0))
    per_token = read(model.reservation(input_tokens, 1)) - for_input
    return (left - for_input) // per_token if per_token else cap
