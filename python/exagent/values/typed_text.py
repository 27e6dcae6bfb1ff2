"""Reads values as people type them, in a shell or in a form."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json


def json_or_text(text: str) -> Json:
    """JSON if it is that, and otherwise the text itself."""
    text = text.removeprefix("\ufeff").strip()
    try:
        value = json.loads(text, parse_float=_exactly)
    except (RecursionError, ValueError) as error:
        if text.startswith(("{", "[")):
            raise InvalidInput(f"this looks like JSON, but is not valid: {error}") from None
        return text
    # A receipt such as 12e34, or an amount such as 1.50, would not survive being a float.
    return text if isinstance(value, float) and repr(value) != text else value


def _exactly(number: str) -> float | str:
    """A number that a float would round stays text, which a `Decimal` is read from."""
    with suppress(ArithmeticError):  # Not even a `Decimal` has room for its exponent.
        if Decimal(repr(float(number))) == Decimal(number):
            return float(number)
    return number


def json_object(text: str) -> Json:
    if not isinstance(value := json_or_text(text), dict):
        raise InvalidInput('give a JSON object, such as {"cents": 100}')
    return value


def count(text: str) -> int:
    grouped = re.fullmatch(r"\s*[1-9]\d{0,2}(,\d{3})+\s*", text)
    try:
        return int(text.replace(",", "") if grouped else text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a whole number") from None


def duration(text: str) -> timedelta:
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([a-z]+)\s*", text.lower())
    if match and text.rstrip().endswith("M"):
        raise InvalidInput(f"{text!r} could be minutes or months: write {match[1]}min, or days")
    if not (
        match
        and match[2] != "ms"
        and units.get(match[2][0], "-").startswith(match[2].removesuffix("s"))
    ):
        raise InvalidInput(f"{text!r} is not a time such as 30d, 12h or 0s")
    return timedelta(**{units[match[2][0]]: float(match[1])})


def moment_or_age(text: str) -> date | timedelta:
    """A time that names no zone is in UTC, as the days of usage are."""
    if not re.match(r"\s*\d{4}-", text):
        return duration(text)
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InvalidInput(f"{text!r} is not a date such as 2027-01-31") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def labels_in(texts: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        label, equals, value = text.partition("=")
        if not equals:
            raise InvalidInput(f"{text!r} is not NAME=VALUE, such as user=u7")
        if labels.setdefault(label, value) != value:
            raise InvalidInput("a label can have only one value")
    return labels
