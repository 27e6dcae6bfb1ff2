"""The byte budget: a run always keeps the room to record what it has begun, and to close.

The run keeps `RUN_RESERVE` bytes free. Each open node reserves `NODE_RESERVE`, and each job has a
reserve of its own, which its outcome and any request about it draw on. `reduce` keeps those
reserves. Every other event is optional, and is stored only if `fits` finds room for the event and
for what it reserves. `decide/admission.py` says what happens when there is none.
"""

from functools import lru_cache

from exagent import _native
from exagent._native import measure
from exagent.core.types.events import (
    Checked,
    Decided,
    Event,
    Granted,
    Intent,
    Opened,
    Raised,
    Resumed,
    Reviewed,
    Signalled,
    Voted,
    Waited,
)
from exagent.core.types.job import Job
from exagent.core.types.results import Responded
from exagent.core.types.state import State
from exagent.values.budget import MAX_SLOT
from exagent.values.messages import Effect

DEFAULT_BYTES = 256 << 20
DEFAULT_SLOT = 1 << 20

ERROR_TEXT = 2000
"""The most bytes of an error message that are stored."""
DETAIL_TEXT = 400
"""The most bytes of the detail of a stop or of a request."""

DECISION_BYTES = 80 + 32
"""A commit's header and hash, and a tick. Each decision is charged this, even if it shares them."""
SMALL_EVENT = 256
"""Enough for an event that holds no value, such as the one that closes a call."""
NODE_RESERVE = ERROR_TEXT + SMALL_EVENT
"""Enough for the event with which a node fails."""
RUN_RESERVE = 8 << 10
"""Enough for one takeover that stops the run, a safety halt, a cancel and an extension."""
VERDICT_BYTES = 16 << 10
REQUEST_BYTES = 3072
"""Enough to raise a request, and to claim the run only to stop it again."""


# What is reserved


def for_verdict(slot: int) -> int:
    """The size of a person's decision that is sure to fit. A larger one needs free bytes."""
    return min(slot, VERDICT_BYTES)


def for_request(slot: int) -> int:
    return for_verdict(slot) + REQUEST_BYTES


def for_result(slot: int) -> int:
    """The bytes of the event that holds the largest result."""
    return slot + 2 * SMALL_EVENT


@lru_cache
def for_attempt(slot: int, effect: Effect) -> int:
    """The bytes that an attempt reserves: its result, and the requests that it may lead to.

    A read may ask a question. A write may also be unknown, be resolved and be disputed.
    """
    if effect == "read":
        return for_result(slot) + for_request(slot)
    return for_result(slot) + ERROR_TEXT + 3 * for_request(slot)


def still_needed(state: State, job: Job, left: int) -> int:
    """How many of the bytes that are `left` in its reserve a job can yet be obliged to use."""
    if job.intent or (job.doubts and any(doubt.ended_at is None for doubt in job.doubts)):
        return left
    if job.done and not job.doubts:
        return 0
    return max(0, min(left, SMALL_EVENT + for_request(state.slot) * (2 if job.doubts else 1)))


# What is admitted


def needed_for(state: State, *events: Event) -> int:
    """The free bytes that these events need: their size, what they reserve, and a margin."""
    needed = SMALL_EVENT
    for event in events:
        needed += measure(event) + _reserved_by(state, event)
    return needed


def needed_to_start(state: State, event: Intent | Resumed) -> int:
    """The free bytes that are needed to start or resume an effect, and to store its outcome."""
    if isinstance(event, Intent):
        return for_attempt(state.slot, event.effect) + 2 * SMALL_EVENT
    return state.slot + SMALL_EVENT


def largest_value(state: State, *, has_slot: bool = False) -> int:
    """The size of the largest value that may be stored now: the slot, or more if more is free.

    `has_slot` says that a slot is reserved for the value, in addition to what is free.
    """
    free = state.byte_limit - least_limit(state, 4 * SMALL_EVENT + NODE_RESERVE)
    return max(state.slot, min(free + state.slot * has_slot, MAX_SLOT))


def fits(state: State, *events: Event) -> bool:
    return has_free(state, needed_for(state, *events))


def has_free(state: State, wanted: int = 0) -> bool:
    """Whether a decision of `wanted` bytes fits beside all that is stored and reserved."""
    reserved = state.reserved_bytes + RUN_RESERVE
    return _native.fits(state.byte_limit, state.bytes, reserved, wanted + DECISION_BYTES)


def least_limit(state: State, wanted: int = 0) -> int:
    """The smallest byte budget under which `has_free` would be true."""
    return state.bytes + state.reserved_bytes + RUN_RESERVE + wanted + DECISION_BYTES


def _reserved_by(state: State, event: Event) -> int:
    match event:
        case Checked():  # It reserves nothing, and comes first because it is so common.
            return 0
        case Waited():  # It reserves the event that will end the wait.
            return SMALL_EVENT
        case Granted():  # It reserves the event that will relinquish it.
            return SMALL_EVENT
        case Raised():
            return for_request(state.slot)
        case Opened():
            # A child that no tool waits for must also leave room for an effect. Otherwise a wide
            # flow could open so many children that none of them could work.
            spare = for_attempt(state.slot, "write") if event.source else 0
            return NODE_RESERVE + 3 * SMALL_EVENT + spare
        case Reviewed():  # A response's calls become jobs, each of which must be able to close.
            result = event.instead or state.jobs[event.job].last
            return SMALL_EVENT * len(result.response.calls) if type(result) is Responded else 0
        case (
            Decided() | Voted() | Signalled()
        ):  # The run must still be able to be claimed, and to stop.
            return 3 * SMALL_EVENT
        case _:
            return 0
