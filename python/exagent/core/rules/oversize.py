"""What is stored in place of a result that is larger than the slot."""

from attrs import evolve

from exagent._native import digest, measure
from exagent.core.rules.byte_budget import SMALL_EVENT
from exagent.core.types.results import Omitted, Refused, Responded, Result, Returned
from exagent.values.files import MARK
from exagent.values.normalise import Json, as_text

MAX_CALLS = 1000
"""The most calls that one response may have."""
MAX_MARKERS = 100
"""The most fields of one result that are each replaced by a marker."""


def within_slot(slot: int, result: Result) -> Result:
    """The result, or what stands for it if it is too large to store."""
    size = measure(result.value if type(result) is Returned else result)
    if type(result) is Responded:
        calls = len(result.response.calls)
        if calls > MAX_CALLS:
            return Refused("failed", f"The response has {calls} calls; the limit is {MAX_CALLS}.")
        size += calls * SMALL_EVENT
    if size <= slot:
        return result
    if isinstance(result, Returned):
        return Omitted(_small_fields(result.value, slot) or _marker(result.value, size, slot))
    if isinstance(result, Refused):
        return evolve(result, evidence=_marker(result.evidence, size, slot))
    return Refused("failed", f"The reply takes {size} bytes to store, and the slot is {slot}.")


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
    kept["omitted"] = f"Its large fields are left out, since only {slot} bytes can be stored."
    return kept if measure(kept) <= slot else None


def _marker(value: Json, size: int, slot: int) -> Json:
    text, shown = as_text(value), min(slot // 32, 1000)
    return {
        "omitted": f"The value is larger than the {slot} bytes that can be stored.",
        "size": size,
        "digest": digest(value),
        "head": text[:shown],
        "tail": text[-shown:],
    }
