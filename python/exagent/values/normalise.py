"""Turns users' values into JSON once, on entry, so that a live run and a reloaded one agree."""

import base64
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from typing import Any, TypeAlias

import attrs

from exagent._native import canonical
from exagent.values.errors import InvalidInput
from exagent.values.files import MARK, File
from exagent.values.text import mend

# Loose on purpose: a recursive union would make users narrow every value that they read.
Json: TypeAlias = Any

MAX_DEPTH = 90
"""Flows wrap values in up to 32 more levels, and a commit may have 128."""
MAX_INTEGER_BITS = 8000


def normalise(value: object, depth: int = 0) -> Json:
    """A fresh JSON copy of `value`, by the table in `docs/tools.md`."""
    if type(value) is str:
        return value if value.isascii() else mend(value)
    if value is None or type(value) is bool:
        return value
    if type(value) is int:
        if value.bit_length() > MAX_INTEGER_BITS:
            raise InvalidInput(f"an integer has more than {MAX_INTEGER_BITS} bits")
        return value
    if type(value) is float:
        return value if math.isfinite(value) else json.dumps(value)
    if depth >= MAX_DEPTH:
        raise InvalidInput(f"a value nests deeper than {MAX_DEPTH} levels, or contains itself")
    if isinstance(value, (list, tuple)):
        return [normalise(item, depth + 1) for item in value]
    if isinstance(value, (dict, Mapping)):
        result = {}
        for key, item in value.items():
            text = key if type(key) is str and key.isascii() else as_text(normalise(key))
            result[f"{text}_" if text == MARK else text] = normalise(item, depth + 1)
        if len(result) != len(value):
            raise InvalidInput("two keys of a mapping are the same once they are text")
        return result
    if isinstance(value, File):
        return {key: normalise(item) for key, item in value.to_json().items()}
    if isinstance(value, Set):
        return sorted((normalise(item, depth + 1) for item in value), key=canonical)
    return normalise(_simplify(value), depth + 1)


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


def _simplify(value: Any) -> object:
    """One step from a richer type towards JSON."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Iterator):
        raise InvalidInput(f"a {type(value).__name__} may never end: give a list")
    if isinstance(value, Sequence | ValuesView):
        return list(value)
    if hasattr(type(value), "__pydantic_fields__"):  # Not yet as JSON, so that its sets get sorted.
        return value.__pydantic_serializer__.to_python(value, by_alias=True)
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, inf_nan_mode="strings")
    except ValueError as error:
        raise InvalidInput(f"the type {type(value).__name__} has no JSON form: {error}") from error
