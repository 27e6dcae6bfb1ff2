"""Keeps which fields of pydantic models were never set, since an update often omits those."""

from collections.abc import Iterator
from typing import Any

UNSET = "unset"
"""The note that lists those fields, for each model in a value in turn."""


def unset_in(value: object) -> list[list[str]] | None:
    found = [
        sorted(type(each).model_fields.keys() - each.model_fields_set) for each in _models(value)
    ]
    return found if any(found) else None


def with_unset(value: Any, unset: list[list[str]] | None) -> Any:
    """Mark the fields of a value that has just been rebuilt, and return it."""
    for model, names in zip(_models(value) if unset else (), unset or (), strict=False):
        model.model_fields_set.difference_update(names)
    return value


def _models(value: Any) -> Iterator[Any]:
    if hasattr(type(value), "model_fields_set"):
        yield value
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _models(part)
