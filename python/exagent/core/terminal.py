"""The terminal order: whether a run stops now, and as what."""

from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.types.events import Stopped
from exagent.core.types.state import State
from exagent.values.errors import InvariantViolated
from exagent.values.text import clip


def verdict(state: State, stalls: list[Stopped], *, busy: bool) -> Stopped | None:
    """None is the last rule: go on to the next transition."""
    root = state.root
    if root.in_flight:  # What is in flight drains first, so that its outcome is recorded.
        return None
    if halt := state.halt:  # A cancel or the deadline; failing those, a safety violation.
        return Stopped(halt.status, halt.reason, halt.detail)
    if root.status == "succeeded":
        if any(job.unknown for job in state.jobs.values()):
            return Stopped("uncertain", "unknown_outcome", "A failed branch left a write unknown.")
        return Stopped("succeeded")
    if root.status == "failed":
        return Stopped("failed", root.reason, clip(root.detail, DETAIL_TEXT))
    if busy:
        return None
    for status in ("uncertain", "needs_human", "exhausted"):
        if alike := [stall for stall in stalls if stall.status == status]:
            return min(alike, key=lambda stall: stall.node)  # The widest limit comes first.
    raise InvariantViolated(f"live: run {state.id!r} can neither move nor stop")
