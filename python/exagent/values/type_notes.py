"""The notes that are stored beside a JSON value, to say which Python types its parts had.

Plain JSON has None. A note is otherwise the name of a kind, such as "decimal", or an object with
the notes of the value's parts. `definitions/typed_values.py` makes and reads the notes. The core
only passes them on, with the functions here, and never compares them.
"""

from collections.abc import Iterable
from typing import TypeAlias

from exagent.values.normalise import Json

Types: TypeAlias = Json

KIND = "is"
"""Which of a fixed set of Python's own types the value had."""
CLASS = "class"
"""The name of its class. That counts only if today's type hints declare a class of this name."""
RETURNS = "returns"
"""For a value that a person gave: the name of the tool whose result it stands for."""
FROM_MODEL = "from model"
"""In a call's notes: what has no note is a model's JSON, in which bytes are base64."""
TEXT = "text"
"""The text that the user's code gets, where the JSON has one that is fit for a model."""
OMITTED = "omitted"
"""The note of a marker, which stands for something that could not be stored."""
SECRET = "secret"
"""The note of a secret, whose JSON has only asterisks."""


def of_part(types: Types, key: str | int) -> Types:
    """The note of one item of an array, or of one field of an object."""
    return types.get(f".{key}") if type(types) is dict else None


def of_parts(parts: Iterable[tuple[str | int | None, Types]]) -> Types:
    """The note of an array or an object whose parts have these notes."""
    return {f".{key}": types for key, types in parts if types} or None


def overlaid(types: Types, changes: Types) -> Types:
    """The notes of a value after an edit that has the notes `changes`."""
    if not (type(types) is dict and type(changes) is dict) or changes.keys() & {KIND, CLASS}:
        return changes
    return types | {key: overlaid(types.get(key), part) for key, part in changes.items()}
