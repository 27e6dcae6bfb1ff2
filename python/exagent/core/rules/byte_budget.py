"""Byte reservation: there is always room to record what is open, and to close.

The run keeps `FLOOR` free, each open node keeps `NODE`, and each job has room of its own that
its events draw on. An event that nobody is obliged to store (an intent, the result of a
computation, a request for approval) is admitted only if it fits with the room that it adds.
"""

from exagent._native import fits
from exagent.core.types.state import Job, State
from exagent.values.messages import Effect

DEFAULT_BYTES = 256 << 20
DEFAULT_SLOT = 1 << 20

ERROR_TEXT = 2000
"""The longest stored error message. `DETAIL_TEXT` is the longest summary of one."""
DETAIL_TEXT = 400

FRAME = 80
"""A commit's header and hash. Every decision is charged for one, though some share a commit."""
DECISION = FRAME + 32
CLOSE = 256
ANSWER = 16 << 10
NODE = ERROR_TEXT + 256
FLOOR = 8 << 10
"""One recover-and-stop, a safety halt, a cancel that closes the run, and an extend."""


def answer(state: State) -> int:
    """How large a decision is sure to fit. A larger one needs free bytes."""
    return min(state.slot, ANSWER)


def request(state: State) -> int:
    """Raising a request, deciding it, and then claiming the run only to stop it."""
    return (state.slot if state.slot < ANSWER else ANSWER) + 3072


def attempt(state: State, effect: Effect) -> int:
    """An outcome and a question; for a write, also being unknown, resolved and contradicted."""
    if effect == "read":
        return state.slot + 512 + request(state)
    return state.slot + 512 + ERROR_TEXT + 3 * request(state)


def still_needed(state: State, job: Job, left: int) -> int:
    """How much of the room that it has `left` a job can yet be obliged to use."""
    if job.intent or (job.doubts and any(doubt.ended_at is None for doubt in job.doubts)):
        return left
    if job.done and not job.doubts:
        return 0
    return max(0, min(left, CLOSE + request(state) * (2 if job.doubts else 1)))


def has(state: State, wanted: int) -> bool:
    return fits(state.byte_limit, state.bytes, state.reserved_bytes + FLOOR, wanted + DECISION)


def least_limit(state: State, wanted: int) -> int:
    """The byte budget under which it would have that."""
    return state.bytes + state.reserved_bytes + FLOOR + wanted + DECISION
