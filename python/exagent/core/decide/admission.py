"""Nothing starts that the budget cannot cover.

Work that does not fit leaves a stall in the draft. A stall stops the run only when nothing is in
flight, so until then the work simply waits for open reservations to settle.
"""

from exagent.core.decide.draft import Draft
from exagent.core.rules import byte_budget
from exagent.core.types.ledger import DIMENSIONS, Amount
from exagent.core.types.policy import ModelPolicy
from exagent.core.types.state import ROOT, Job, Node, State
from exagent.core.types.work import Computation
from exagent.values.messages import Effect
from exagent.values.money import from_pico

MAX_CRASHES = 5
DEFAULT_CAP = 8192
"""The output that is reserved for when the agent's settings give no `max_tokens`."""
RAISED_CAPS = (16_384, 32_000, 64_000, 128_000)
"""What that becomes each time a response has spent it. They are limits that models commonly have,
so that one is refused only when the model's own has about been reached."""
USEFUL_CAP = 64


def admit(
    draft: Draft, node: Node, hold: Amount, effect: Effect | None, more_bytes: int = 0
) -> bool:
    """With no `effect`, it is a tool that goes on after `ctx.run`, and needs its slot again."""
    state, below = draft.state, None
    for each in state.lineage(state.nodes[node.id]):
        for field, limit in each.limits.items():
            taken, wanted = taken_of(state, each, field), DIMENSIONS[field].read(hold)
            # No effect takes no time, so one needs at least a millisecond.
            if taken + wanted + (field == "seconds") > limit:
                exhaust(
                    draft,
                    each.id,
                    DIMENSIONS[field].reason,
                    _shortage(state, each, field, taken, wanted),
                )
                return False
        if below and not below.in_flight and 0 < each.width <= each.busy_children:
            exhaust(draft, each.id, "capacity_budget", "Its fan has no free place.")
            return False
        below = each
    if effect is None:
        return admit_bytes(draft, state.slot + byte_budget.CLOSE)
    return admit_bytes(
        draft, byte_budget.attempt(state, effect) + 2 * byte_budget.CLOSE + more_bytes
    )


def admit_bytes(draft: Draft, wanted: int) -> bool:
    state = draft.state
    if draft.draining:
        return False
    if state.crashes >= MAX_CRASHES:
        draft.stall("needs_human", "crash_loop", f"Its last {state.crashes} owners died in a row.")
        return False
    if byte_budget.has(state, wanted):
        return True
    needed = byte_budget.least_limit(state, wanted)
    detail = f"The next step needs a budget of {needed} bytes, and the limit is {state.byte_limit}."
    exhaust(draft, ROOT, "byte_budget", detail)
    return False


def compute(draft: Draft, computation: Computation) -> None:
    """A computation reserves nothing: if its result no longer fits, it is dropped and waits."""
    if admit_bytes(draft, draft.state.slot + 512):
        draft.work.append(computation)
        draft.agenda = draft.agenda.with_computation(computation.node)


def exhaust(draft: Draft, limiter: int, reason: str, detail: str) -> None:
    draft.stall("exhausted", reason, detail, limiter)
    draft.agenda = draft.agenda.with_queued(draft.visited, limiter)


def taken_of(state: State, node: Node, field: str) -> int:
    if field == "seconds":
        return state.elapsed(node)
    read = DIMENSIONS[field].read
    return read(node.spent) + read(node.reserved)


def wanted_cap(node: Node, model: ModelPolicy) -> int:
    """The cap for a request that the budget has room for."""
    first = model.max_tokens or model.default_cap or DEFAULT_CAP
    if model.max_tokens or node.spent_cap < first:
        return first
    return next((cap for cap in RAISED_CAPS if cap > node.spent_cap), max(first, RAISED_CAPS[-1]))


def output_cap(
    state: State, node: Node, job: Job, model: ModelPolicy, input_tokens: int
) -> tuple[int | None, str | None]:
    """The cap to send, and the dimension that lowered it. `admit` may still refuse that cap."""
    wanted, lowered_for = wanted_cap(node, model), None
    cap = wanted if model.max_tokens or model.default_cap else None
    for each in state.lineage(node):
        for field in ("tokens", "usd"):
            if field not in each.limits:
                continue
            cap, read = cap or wanted, DIMENSIONS[field].read
            for_input = read(model.reservation(input_tokens, 0))
            per_token = read(model.reservation(input_tokens, 1)) - for_input
            left = each.limits[field] - taken_of(state, each, field) - for_input
            if per_token and (room_for := left // per_token) < cap:
                if read(each.reserved):
                    return wanted, None
                least = min(wanted, max(USEFUL_CAP, job.cut + 1))
                cap, lowered_for = max(room_for, least), field
    return cap, lowered_for


def in_units(field: str, amount: int) -> str:
    if field == "usd":
        return f"${from_pico(amount)}"
    return f"{amount / 1000} s" if field == "seconds" else str(amount)


def _shortage(state: State, node: Node, field: str, taken: int, wanted: int) -> str:
    limit = in_units(field, node.limits[field])
    more = f", and the next step needs {in_units(field, wanted)}" if wanted else ""
    share = ""
    if state.parent and node.id == ROOT:
        share = f" That is its share of {state.parent!r}: extend that one's budget or turn_budget."
    used = in_units(field, taken)
    return f"{state.path(node)} has {field}={limit} and has used {used}{more}.{share}"
