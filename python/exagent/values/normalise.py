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

# This is `Any` because a recursive union would make users narrow every value that they read.
Json: TypeAlias = Any

MAX_DEPTH = 90
"""The deepest that a value may nest. Flows add up to 32 levels, and a commit may have 128."""
MAX_INTEGER_BITS = 8000
RECORD_DEPTH = 3
"""Down to this depth, `salvage` can replace a field that is too large and keep the other fields."""
WORTH_REMEMBERING = 64


class TooLarge(InvalidInput):
    """The error for a value that is too large or too deep as a whole, with no one part at fault."""


def normalise(value: object, limit: int = MAX_SLOT) -> Json:
    """Return a JSON copy of `value`, converted according to the table in `docs/tools.md`.

    A structure that would take more than `limit` bytes is refused before it has been expanded.
    """
    if type(value) is str:
        return value if value.isascii() else mend(value)
    if type(value) is dict and _is_small_and_flat(value):
        return value.copy()
    return _Normaliser(limit).convert(value, 0)


def salvage(value: object) -> Json:
    """Convert like `normalise`, but put a marker in place of each part that cannot be stored."""
    try:
        return normalise(value)
    except Exception:
        return _Salvager(MAX_SLOT).convert(value, 0)


def omitted(error: Exception) -> Json:
    """The marker for a value that cannot be stored. A model reads it, so it has no foreign text."""
    why = error if isinstance(error, InvalidInput) else f"it raised {type(error).__name__}"
    return {"omitted": clip(f"The value cannot be stored: {why}", 500)}


def _is_small_and_flat(value: dict[Any, Any]) -> bool:
    """Whether a dict has only a few short ASCII texts and small integers, as most arguments do."""
    if len(value) > 16 or MARK in value:
        return False
    for key, item in value.items():
        if not (type(key) is str and key.isascii() and len(key) < 100):
            return False
        if type(item) is str:
            if not (item.isascii() and len(item) < 1000):
                return False
        elif type(item) is not int or item.bit_length() > 64:
            return False
    return True


class _Normaliser:
    """A converter that makes one pass over one value, within a size limit.

    A large part that occurs again counts towards the limit again, but is converted only once.
    """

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
            # Keep a reference to the value, so that Python cannot reuse its id.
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
        # Each simplification counts as a level, so that an endless chain of them stops. A dict or a
        # list is exempt, because converting it adds a level anyway.
        return self.convert(simpler, depth + (type(simpler) not in (dict, list)))

    def _simplify(self, value: Any) -> object:
        kind: type = type(value)
        least_size, simplify = conversion_of(kind)
        if least_size and least_size(value) > self._left:
            raise self._too_large()
        return simplify(value)

    def _key(self, key: object, depth: int) -> str:
        """Return a mapping's key as text. A named tuple loses its field names, to keep it short."""
        plain = tuple(key) if isinstance(key, tuple) else key
        return as_text(_Normaliser(self._limit).convert(plain, depth))

    def _too_large(self) -> TooLarge:
        return TooLarge(f"it is too large, where the limit is {self._limit} bytes")


class _Salvager(_Normaliser):
    """A normaliser that puts a marker in place of each part that cannot be stored."""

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
            # Only a field is replaced, because a list is too large as a whole. A nested field is
            # replaced only if over half the limit was left for it: otherwise the earlier fields may
            # be the cause.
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
        """Simplify the value. If a pydantic model fails as a whole, try each field separately."""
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
    """Return a deep copy of stored data, for code that may change it. Files become `File`s."""
    if type(value) is dict:
        if MARK in value:
            return File.from_json(value)
        return {key: copy_json(item) for key, item in value.items()}
    return [*map(copy_json, value)] if type(value) is list else value


def as_text(value: Json) -> str:
    """Return a string as it is, and any other value as compact JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def parts_of(value: Json) -> list[str | File]:
    """Split a value into texts and files.

    A file inside a structure is replaced by its name there, and is listed after the text.
    """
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
    """Return a value as one text, in which each file is replaced by its type and name."""
    return "\n".join(map(str, parts_of(value)))
