"""Refuses two steps that differ only in what their functions hold, since no key shows that.

They would be told apart by their order alone. If that changed, one would run twice and the other
never.
"""

from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

from exagent.definitions.delegation import Runnable
from exagent.definitions.signatures import layers
from exagent.definitions.tools import FunctionTool
from exagent.values.errors import DefinitionError


class Namesakes:
    """The tools that one attempt has asked for with no key of its own."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[object, list[object]]] = {}

    def check(self, default_key: str, step: Runnable) -> None:
        if not isinstance(step, FunctionTool):
            return
        held = _held_by(step.function)
        function, held_before = self._first.setdefault(default_key, (step.function, held))
        with suppress(ValueError):  # An array does not say whether it is equal.
            if function is step.function or held == held_before:
                return
        raise DefinitionError(
            f"Two steps named {step.spec.name} have the same input, but another instance, partial "
            "or closure. Pass what differs as the input, or give each step its own key=."
        )


def _held_by(function: object) -> list[object]:
    held: list[object] = []
    for layer in layers(function):
        if isinstance(layer, partial):
            held += (layer.args, layer.keywords)
        elif isinstance(layer, MethodType):
            held.append(layer.__self__)
        elif isinstance(layer, FunctionType):
            held += (layer.__code__, layer.__defaults__, layer.__kwdefaults__)
            for cell in layer.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    held.append(cell.cell_contents)
    return held
