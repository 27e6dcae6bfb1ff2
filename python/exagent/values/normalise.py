"""Turns users' values into JSON once, on entry, so that a live run and a reloaded one agree."""

import json
import math
from collections.abc import Mapping, Set
from typing import Any, TypeAlias

from exagent._native import canonical
from exagent.values.budget import MAX_SLOT
from exagent.values.errors import InvalidInput
from exagent.values.files import MARK, File
from exagent.values.foreign import conversion_of, count_parts, from_model, separate_fields
from exagent.values.text import clip, mend

# Loose on purpose: a recursive union would make users narrow every value that they read.
Json: TypeAlias = Any

MAX_DEPTH = 90
"""Flows wrap values in up to 32 more levels, and a commit may have 128."""
MAX_INTEGER_BITS = 8000
RECORD_DEPTH = 3
"""Down to this level, a field that is too large is given up alone."""
WORTH_REMEMBERING = 64


class TooLarge(InvalidInput):
    """A value is past a limit of size or depth, which is no fault of any one of its parts."""


def normalise(value: object, limit: int = MAX_SLOT) -> Json:
    """A JSON copy of `value`, by the table in `docs/tools.md`.

    A structure that would take more than `limit` bytes is refused before it has been expanded.
    """
    if type(value) is str:
        return value if value.isascii() else mend(value)
    return _Normaliser(limit).convert(value, 0)


def salvage(value: object) -> Json:
    """As `normalise`, but a part that cannot be stored becomes a marker, and the rest is kept."""
    try:
        return normalise(value)
    except Exception:
        return _Salvager(MAX_SLOT).convert(value, 0)


def omitted(error: Exception) -> Json:
    """The marker for a value that cannot be stored."""
    return {"omitted": clip(f"The value cannot be stored: {error}", 500)}


class _Normaliser:
    """One pass over one value. A large part that it meets again is counted, but not walked."""

    __slots__ = ("_done", "_left", "_limit")

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit
        self._done: dict[int, tuple[object, int, Json, int]] = {}

    def convert(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is str:
            self._left -= len(value)
            if self._left < 0:
                raise self._too_large()
            return value if value.isascii() else mend(value)
        if kind is int:
            if (bits := value.bit_length()) > 64:
                if bits > MAX_INTEGER_BITS:
                    raise InvalidInput(f"an integer has more than {MAX_INTEGER_BITS} bits")
                self._left -= bits // 8
            return value
        if value is None or kind is bool:
            return value
        if kind is float:
            return value if math.isfinite(value) else json.dumps(value)
        if depth >= MAX_DEPTH:
            raise TooLarge(f"a value nests deeper than {MAX_DEPTH} levels, or contains itself")
        before = self._left
        if (done := self._done.get(id(value))) and depth <= done[1]:
            result, self._left = done[2], before - done[3]
        elif kind is list or kind is tuple:
            self._left -= len(value)
            result = [self.convert(item, depth + 1) for item in value]
        elif kind is dict:
            result = self._mapping(value, depth)
        else:
            result = self._other(value, depth)
        if self._left < 0:
            raise self._too_large()
        if (size := before - self._left) > WORTH_REMEMBERING:
            # The value is kept too, so that its id stays its own.
            self._done[id(value)] = value, depth, result, size
        return result

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> Json:
        result, convert = {}, self.convert
        for key, item in value.items():
            text = key if type(key) is str and key.isascii() else self._key(key, depth)
            result[f"{text}_" if text == MARK else text] = convert(item, depth + 1)
        if len(result) != len(value):
            raise InvalidInput("two keys of a mapping are the same once they are text")
        self._left -= len(result) + sum(map(len, result))
        return result

    def _other(self, value: Any, depth: int) -> Json:
        if isinstance(value, File):
            return {key: self.convert(item, depth) for key, item in value.to_json().items()}
        if isinstance(value, Mapping):
            return self._mapping(value, depth)
        if isinstance(value, Set):
            return sorted(self.convert(list(value), depth), key=canonical)
        simpler = self._simplify(value)
        # Each step counts as a level, unless it gives a container, which counts for itself.
        return self.convert(simpler, depth + (type(simpler) not in (dict, list)))

    def _simplify(self, value: Any) -> object:
        kind: type = type(value)
        least_size, simplify = conversion_of(kind)
        if least_size and least_size(value) > self._left:
            raise self._too_large()
        return simplify(value)

    def _key(self, key: object, depth: int) -> str:
        """A named tuple's names would only lengthen it."""
        plain = tuple(key) if isinstance(key, tuple) else key
        return as_text(_Normaliser(self._limit).convert(plain, depth))

    def _too_large(self) -> TooLarge:
        return TooLarge(f"it is too large, where the limit is {self._limit} bytes")


class _Salvager(_Normaliser):
    """Puts a marker in place of each part that is at fault."""

    __slots__ = ("_lost_keys", "_path")

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._lost_keys = 0
        self._path: dict[int, object] = {}
        """The values that are being converted, outermost first, by their ids."""

    def convert(self, value: Any, depth: int) -> Json:
        if id(value) in self._path:
            return omitted(InvalidInput("it contains itself"))
        parent, before = next(reversed(self._path.values()), None), self._left
        self._path[id(value)] = value
        try:
            return super().convert(value, depth)
        except TooLarge as error:
            # A list is too large as a whole, and a field that came late may be no cause.
            is_field = isinstance(parent, Mapping | tuple) and depth <= RECORD_DEPTH
            if not (is_field and (depth == 1 or 2 * before > self._limit)):
                raise
            marker = omitted(error)
        except Exception as error:
            if not isinstance(parent, Mapping | tuple | list):
                raise
            marker = omitted(error)
        finally:
            del self._path[id(value)]
        self._left = before - len(marker["omitted"])
        return marker

    def _simplify(self, value: Any) -> object:
        """A pydantic model fails as a whole, so then each of its fields is tried alone."""
        try:
            return super()._simplify(value)
        except Exception:
            if not (names := separate_fields(value)):
                raise
        return {key: item for name in names for key, item in self._field(value, name).items()}

    def _field(self, model: Any, name: str) -> Json:
        try:
            if count_parts(getattr(model, name), {}) > self._limit:
                raise self._too_large()
            return from_model(model, {name})
        except Exception as error:
            return {name: omitted(error)}

    def _key(self, key: object, depth: int) -> str:
        try:
            return super()._key(key, depth)
        except Exception:
            self._lost_keys += 1
            return f"omitted key {self._lost_keys}"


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
