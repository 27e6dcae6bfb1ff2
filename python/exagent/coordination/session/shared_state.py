"""A session's shared state: plain values, or an instance of the type that it began as."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import attrs

from exagent._native import measure
from exagent.definitions.declared import classes_in, look_up
from exagent.definitions.typed_values import Typed, Unrebuilt, by_field_name, keep, restore
from exagent.runtime.host.machine import invoke
from exagent.values.errors import DefinitionChanged, InvalidInput
from exagent.values.normalise import Json, normalise
from exagent.values.type_notes import CLASS

MAX_BYTES = 8 << 20


class SharedState:
    """Converts the shared state between its stored form and the values that users gave."""

    def __init__(self, first: object) -> None:
        kind: Any = type(first)
        self._kind = kind
        self._typed, self._declared = None, partial(look_up, [classes_in([kind])])
        if (
            dataclasses.is_dataclass(kind)
            or attrs.has(kind)
            or hasattr(kind, "__pydantic_fields__")
        ):
            from exagent.definitions.outputs import output_for  # pydantic is slow to import.

            self._typed = output_for(kind)
        self.first = self.store(first)

    def load(self, stored: Typed) -> Any:
        """A copy of the state, which the caller may change."""
        if self._typed is None:
            return restore(*stored, otherwise="plain")
        if not stored.types:
            return self._typed.load(stored.json)
        with suppress(Unrebuilt):
            if CLASS in stored.types:
                return restore(*stored, self._declared)
        # The class has been renamed, or a handle that lacks it has made the last change.
        try:
            return self._typed.build(restore(*stored, self._declared, "plain"), checked=False)
        except ValueError as error:
            raise DefinitionChanged(
                f"The stored state does not fit its type now: {error}"
            ) from None

    def store(self, value: object) -> Typed:
        stored = keep(value)
        if self._typed:
            self._typed.check(by_field_name(self._kind, stored.json))
        if stored.types:
            restore(*stored, self._declared)  # This raises if it would not come back as it is.
        check_size("The state", stored.json)
        return stored

    async def changed(
        self, stored: Typed, change: Callable[..., Any] | object, *more: object
    ) -> Typed:
        """`change` is the new state, or a function that returns it or edits its copy in place."""
        if not callable(change):
            return self.store(change)
        returned = await invoke(change, copy := self.load(stored), *more)
        new = self.store(copy if returned is None else returned)
        is_other = returned is not None and returned is not copy
        if is_other and normalise(copy) not in (stored.json, new.json):
            raise InvalidInput(
                "The change function edited the state in place, and returned something else. "
                "Return None or the new state."
            )
        return new


def check_size(what: str, stored: Json) -> Json:
    if (size := measure(stored)) > MAX_BYTES:
        raise InvalidInput(f"{what} takes {size} bytes, and the limit is {MAX_BYTES}.")
    return stored
