"""`ctx.state`: each piece of work gets a copy of its own, and only the difference is stored."""

from collections.abc import Mapping
from typing import Any

from exagent._native import measure
from exagent.values.errors import InvalidInput, ReadOnly
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.patches import difference
from exagent.values.read_only import read_only

MAX_STATE = 512 << 10
ONLY_TOOLS = (
    "Only a tool or a reconciler can change ctx.state, since a change is stored with a call."
)


class StateCopy:
    """The state as it was committed when some code first looked at it."""

    def __init__(self, stored: Json, patches: int, may_change: bool) -> None:
        self._stored, self._may_change, self.patches = stored, may_change, patches
        copy = copy_json(stored)
        self.value: dict[str, Any] = copy if may_change else read_only(copy, ONLY_TOOLS)

    def replace(self, value: dict[str, Any]) -> None:
        if not self._may_change:
            raise ReadOnly(ONLY_TOOLS)
        self.value = value

    def changes(self, slot: int) -> Json:
        """The patch, or None. It may take half of the slot that is reserved for the result."""
        if not self._may_change:
            return None
        # Changes that were merged may have taken it past its limit, and then it may only shrink.
        most = max(MAX_STATE, measure(self._stored))
        patch = difference(self._stored, checked_state(self.value, "ctx.state", most))
        if (size := measure(patch)) > slot // 2:
            raise InvalidInput(
                f"The change of ctx.state takes {size} bytes, and the limit is {slot // 2}."
            )
        return patch or None


def checked_state(value: object, what: str, most: int = MAX_STATE) -> Json:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{what} must be a dict, not {type(value).__name__}.")
    try:
        stored = normalise(value, most)
    except InvalidInput as error:
        raise InvalidInput(f"{what} cannot be stored: {error}") from None
    if (size := measure(stored)) > most:
        raise InvalidInput(f"{what} takes {size} bytes, and the limit is {MAX_STATE}.")
    return stored
