"""Keeps the digits that a model wrote, which a float may round, for a `Decimal` to be made of."""

from typing import Any


class Written(float):
    """A float that remembers the text that it was read from."""

    text: str


def read_number(text: str) -> float:
    """The `parse_float` for JSON that a model wrote."""
    if repr(value := float(text)) == text:
        return value
    written = Written(value)
    written.text = text
    return written


def digits_in(value: Any) -> Any:
    """The text of each `Written` in a value, nested by key and index. None if there is none."""
    if type(value) is Written:
        return value.text
    if type(value) not in (dict, list):
        return None
    parts = value.items() if type(value) is dict else enumerate(value)
    return {str(key): found for key, part in parts if (found := digits_in(part))} or None


def with_digits(value: Any, digits: Any) -> Any:
    """Put back what `digits_in` found, wherever the number is still the same."""
    if type(digits) is str:
        return read_number(digits) if type(value) is float and value == float(digits) else value
    if digits and type(value) is dict:
        return {key: with_digits(part, digits.get(key)) for key, part in value.items()}
    if digits and type(value) is list:
        return [with_digits(part, digits.get(str(index))) for index, part in enumerate(value)]
    return value
