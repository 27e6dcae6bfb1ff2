"""Turns users' values into JSON once, on entry, so that a live run and a reloaded one agree."""

import json
import math
from collections.abc import Mapping, Set
from typing import Any, TypeAlias

from exagent._native import canonical
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import InvalidInput
from exagent.values.files import MARK, File
from exagent.values.foreign import least_size, simplify
from exagent.values.text import clip, mend

# Loose on purpose: a recursive union would make users narrow every value that they read.
Json: TypeAlias = Any

MAX_DEPTH = 90
"""Flows wrap values in up to 32 more levels, and a commit may have 128."""
MAX_INTEGER_BITS = 8000
RECORD_DEPTH = 3
WORTH_REMEMBERING = 64


class TooLarge(InvalidInput):
    """A value is past a limit of size or depth, which is no fault of any one of its parts."""


def normalise(value: object, limit: int = MAX_SLOT) -> Json:
    """A JSON copy of `value`, by the table in `docs/tools.md`.

    A structure that would take more than `limit` bytes is refused before it has been expanded.
    """
    if type(value) is str:
        return value if value.isascii() else mend(value)
    return _Normaliser(limit, salvages=False).convert(value, 0)


def salvage(value: object) -> Json:
    """As `normalise`, but a part that cannot be stored becomes a marker, and the rest is kept."""
    if type(value) is str:
        return normalise(value)
    return _Normaliser(MAX_SLOT, salvages=True).convert(value, 0)


def omitted(error: Exception) -> Json:
    """The marker for a value that cannot be stored."""
    return {"omitted": clip(f"The value cannot be stored: {error}", 500)}


class _Normaliser:
    """One pass over one value. A large part that it meets again is counted, but not walked."""

    __slots__ = ("_done", "_left", "_limit", "_open", "_salvages")

    def __init__(self, limit: int, *, salvages: bool) -> None:
        self._limit = self._left = limit
        self._salvages = salvages
        self._open: set[int] = set()
        self._done: dict[tuple[int, int], tuple[object, Json, int]] = {}

    def convert(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is str:
            self._left -= len(value)
            if self._left < 0:
                raise self._too_large()
            return value if value.isascii() else mend(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if (bits := value.bit_length()) > MAX_INTEGER_BITS:
                raise InvalidInput(f"an integer has more than {MAX_INTEGER_BITS} bits")
            self._left -= bits >> 3
            return value
        if kind is float:
            return value if math.isfinite(value) else json.dumps(value)
        if depth >= MAX_DEPTH:
            raise TooLarge(f"a value nests deeper than {MAX_DEPTH} levels")
        identity, before = id(value), self._left
        if self._done and (done := self._done.get((identity, depth))):
            self._take(done[2])
            return done[1]
        if identity in self._open:
            raise InvalidInput("a value contains itself")
        self._open.add(identity)
        try:
            result = self._compound(value, depth)
        finally:
            self._open.remove(identity)
        if before - self._left > WORTH_REMEMBERING:  # The value is kept, so its id stays its own.
            self._done[identity, depth] = value, result, before - self._left
        return result

    def _compound(self, value: Any, depth: int) -> Json:
        kind, part = type(value), self._part if self._salvages else self.convert
        if (
            self._salvages
            and depth < RECORD_DEPTH
            and (kind is tuple or isinstance(value, Mapping))
        ):
            part = self._field
        if kind is list or kind is tuple:
            self._take(len(value))
            return [part(item, depth + 1) for item in value]
        if kind is dict or isinstance(value, Mapping):
            self._take(len(value))
            result = {}
            for key, item in value.items():
                text = key if type(key) is str and key.isascii() else self._key(key, depth)
                self._left -= len(text)
                result[f"{text}_" if text == MARK else text] = part(item, depth + 1)
            if len(result) != len(value):
                raise InvalidInput("two keys of a mapping are the same once they are text")
            return result
        if isinstance(value, File):
            return {key: self.convert(item, depth) for key, item in value.to_json().items()}
        if isinstance(value, Set):
            self._take(len(value))
            return sorted((part(item, depth + 1) for item in value), key=canonical)
        if least_size(value) > self._left:
            raise self._too_large()
        simpler = simplify(value)
        # Each step counts as a level, unless it gives a container, which counts for itself.
        return self.convert(simpler, depth + (type(simpler) not in (dict, list)))

    def _key(self, key: object, depth: int) -> str:
        """A named tuple's names would only lengthen it."""
        plain = tuple(key) if isinstance(key, tuple) else key
        return as_text(_Normaliser(self._left, salvages=False).convert(plain, depth))

    def _part(self, value: object, depth: int) -> Json:
        try:
            return self.convert(value, depth)
        except TooLarge:
            raise
        except Exception as error:
            self._take(len((marker := omitted(error))["omitted"]))
            return marker

    def _field(self, value: object, depth: int) -> Json:
        """A field near the top of a value is given up for its size too, if it is the cause."""
        before = self._left
        try:
            return self._part(value, depth)
        except TooLarge as error:
            if 2 * before < self._limit and depth > 1:
                raise
            self._left = before
            return omitted(error)

    def _take(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise self._too_large()

    def _too_large(self) -> TooLarge:
        return TooLarge(f"it is too large, where the limit is {self._limit} bytes")


def copy_json(value: Json) -> Json:
    """For handing stored data to code that may change it. Files come back as `File`."""
    if type(value) is dict:
        if MARK in value:
            return File.from_json(value)
        return {key: copy_json(item) for key, item in value.items()}
    return [*map(copy_json, value)] if type(value) is list else value


def as_text(value: Json) -> str:
    """A value as a model or a person reads it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def parts_of(value: Json) -> list[str | File]:
    """A value as texts and files. A file inside a structure is named there, and follows it."""
    if type(value) is str:
        return [value]
    if MARK not in (text := as_text(value)):
        return [text]
    items = value if type(value) is list else [value]
    if all(type(item) is str or (type(item) is dict and MARK in item) for item in items):
        return [*map(copy_json, items)]
    files: list[File] = []

    def name_file(file: File) -> str:
        files.append(file)
        return f"file {len(files)}: {file}"

    text = json.dumps(
        copy_json(value), ensure_ascii=False, separators=(",", ":"), default=name_file
    )
    return [text, *files]


def text_of(value: Json) -> str:
    """With each file only named."""
    return "\n".join(map(str, parts_of(value)))
