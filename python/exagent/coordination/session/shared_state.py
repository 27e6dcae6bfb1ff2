"""A session's shared state: plain JSON, or an instance of the type that it began as."""

import dataclasses
from collections.abc import Callable
from typing import Any

import attrs

from exagent._native import measure
from exagent.runtime.host.machine import invoke
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json, copy_json, normalise

MAX_BYTES = 8 << 20


class SharedState:
    """Converts the shared state between its stored JSON and the type that it began as."""

    def __init__(self, first: object) -> None:
        kind: Any = type(first)
        self._typed = None
        if (
            dataclasses.is_dataclass(kind)
            or attrs.has(kind)
            or hasattr(kind, "__pydantic_fields__")
        ):
            from exagent.definitions.outputs import output_for  # pydantic is slow to import.

            self._typed = output_for(kind)
        self.first = self.store(first)

    def load(self, stored: Json) -> Any:
        """A copy of the state, which the caller may change."""
        return self._typed.load(stored) if self._typed else copy_json(stored)

    def store(self, value: object) -> Json:
        return sized("The state", value, self._typed.dump if self._typed else normalise)

    async def changed(
        self, stored: Json, change: Callable[..., Any] | object, *more: object
    ) -> Json:
        """`change` is the new state, or a function that returns it or edits its copy in place."""
        if not callable(change):
            return self.store(change)
        returned = await invoke(change, copy := self.load(stored), *more)
        new = self.store(copy if returned is None else returned)
        if returned is not None and returned is not copy and normalise(copy) not in (stored, new):
            raise InvalidInput(
                "The change function edited the state in place, and returned something else. "
                "Return None or the new state."
            )
        return new


def sized(what: str, value: object, dump: Callable[[object], Json] = normalise) -> Json:
    if (size := measure(stored := dump(value))) > MAX_BYTES:
        raise InvalidInput(f"{what} takes {size} bytes, and the limit is {MAX_BYTES}.")
    return stored
