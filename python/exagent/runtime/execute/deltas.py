"""Passes on the pieces of a model's response while it arrives."""

from collections.abc import Callable
from typing import NamedTuple

from pydantic_core import from_json

from exagent.values.messages import OUTPUT_TOOL, WRAPPER
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.stream import ArgumentsDelta, PartialOutput, Progress, TextDelta, ThinkingDelta

GROWTH = 1.05
"""A typed output is parsed again once it has grown this much, so that the time stays linear."""


class OutputForm(NamedTuple):
    """How a typed output arrives."""

    is_native: bool
    """Whether it is the response's text, and not the arguments of a call."""
    is_wrapped: bool

    def so_far(self, text: str) -> Json:
        """The JSON of an answer that is still arriving, or None if there is none to read yet."""
        try:
            value = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return None
        return value.get(WRAPPER) if self.is_wrapped and type(value) is dict else value


class Deltas:
    """The `Emit` of one attempt, which is open until that has its outcome."""

    def __init__(self, path: str, put: Callable[[Progress], None]) -> None:
        self.path, self._put = path, put
        self.is_open, self.has_spoken = True, False
        self.texts: list[str] = []
        self.output: OutputForm | None = None
        self._answer: list[str] = []
        self._size = self._parsed_size = 0
        self._partial: Json = None

    def text(self, text: str) -> None:
        if self.is_open and text:
            self.texts.append(text)
            self._send(TextDelta(self.path, normalise(text)))
            if self.output and self.output.is_native:
                self._add_to_answer(text)

    def thinking(self, text: str) -> None:
        if self.is_open and text:
            self._send(ThinkingDelta(self.path, normalise(text)))

    def arguments(self, index: int, tool: str, text: str) -> None:
        if self.is_open and text:
            self._send(ArgumentsDelta(self.path, normalise(text), index, tool))
            if self.output and tool == OUTPUT_TOOL:
                self._add_to_answer(text)

    def send_partial_output(self) -> None:
        if self.output and self._size > self._parsed_size:
            value, self._parsed_size = self.output.so_far("".join(self._answer)), self._size
            if value not in (None, {}, [], self._partial):
                self._partial = value
                self._send(PartialOutput(self.path, copy_json(value)))

    def _add_to_answer(self, text: str) -> None:
        self._answer.append(normalise(text))
        self._size += len(text)
        if self._size >= self._parsed_size * GROWTH:
            self.send_partial_output()

    def _send(self, event: Progress) -> None:
        self.has_spoken = True
        self._put(event)
