"""What is stored in place of a result that is larger than the run has room for."""

from attrs import evolve

from exagent._native import digest, measure
from exagent.core.rules.byte_budget import SMALL_EVENT, largest_value
from exagent.core.types.results import Omitted, Refused, Responded, Result, Returned
from exagent.core.types.state import State
from exagent.values.files import MARK
from exagent.values.normalise import Json, as_text

MAX_CALLS = 1000
"""The most calls that one response may have."""
MAX_MARKERS = 100
"""The most fields of one result that are each replaced by a marker."""


def within_room(state: State, result: Result, *, has_slot: bool) -> Result:
    """The result, or what stands for it if it is too large to store."""
    if type(result) is Returned:
        size = measure(result.value) + (measure(result.types) if result.types else 0)
        size += measure(result.changes) if result.changes else 0
    else:
        size = measure(result)
    if type(result) is Responded:
        calls = len(result.response.calls)
        if calls > MAX_CALLS:
            return Refused("failed", f"The response has {calls} calls; the limit is {MAX_CALLS}.")
        size += calls * SMALL_EVENT
    if size <= (slot := state.slot) or size <= (room := largest_value(state, has_slot=has_slot)):
        return result
    if isinstance(result, Returned):
        slot -= measure(result.changes) if result.changes else 0
        marker = _small_fields(result.value, slot) or _marker(result.value, size, slot)
        return Omitted(marker, changes=result.changes)
    if isinstance(result, Refused):
        return evolve(result, evidence=_marker(result.evidence, size, slot))
    return Refused("failed", f"The reply takes {size} bytes, and the run has room for {room}.")


def _small_fields(value: Json, slot: int) -> Json:
    """The object with markers for only its large fields, or None if that would not help.

    This keeps a receipt that stands beside a large document.
    """
    if type(value) is not dict or "omitted" in value or MARK in value:
        return None
    sizes = {key: measure(item) for key, item in value.items()}
    large = [key for key, size in sizes.items() if size > slot // 8]
    if not 0 < len(large) < min(len(value), MAX_MARKERS):
        return None
    kept = value | {key: _marker(value[key], sizes[key], slot) for key in large}
    kept["omitted"] = "Its large fields are left out, since the run has no room for them."
    return kept if measure(kept) <= slot else None


def _marker(value: Json, size: int, slot: int) -> Json:
    text, shown = as_text(value), min(slot // 32, 1000)
    return {
        "omitted": "The value is larger than the run has room for.",
        "size": size,
        "digest": digest(value),
        "head": text[:shown],
        "tail": text[-shown:],
    }
