"""Stores a tool's result so that the model reads what it would have read without a journal."""

from typing import Any

from agents import ToolOutputFileContent, ToolOutputImage, ToolOutputText
from agents.tool import ValidToolOutputPydanticModelsTypeAdapter

PARTS = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


def storable(value: Any) -> object:
    """The SDK shows a model the `str` of an object, which may leave out fields on purpose."""
    if is_parts(value):
        items = value if isinstance(value, list | tuple) else [value]
        parts = [it.model_dump(exclude_none=True) if isinstance(it, PARTS) else it for it in items]
        return parts[0]["text"] if [part["type"] for part in parts] == ["text"] else parts
    return value if _is_plain(value) else str(value)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def is_parts(value: object) -> bool:
    """Whether the SDK would send the value as texts, images and files."""
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(map(_is_part, items))


def _is_part(item: object) -> bool:
    if not (isinstance(item, dict) and "type" in item):
        return isinstance(item, PARTS)
    try:
        return bool(ValidToolOutputPydanticModelsTypeAdapter.validate_python(item))
    except ValueError:
        return False


def with_note(value: Any, note: str) -> object:
    if not is_parts(value):
        return f"{note}\n{value}"
    return [ToolOutputText(text=note), *(value if isinstance(value, list) else [value])]
