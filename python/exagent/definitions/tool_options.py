"""The options of `@tool`, and their checks."""

import math
import re
from collections.abc import Callable
from typing import Any, TypedDict, get_args

from exagent.definitions.approval import Approval, ApprovalOption
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect
from exagent.values.money import Dollars


class Options(TypedDict, total=False):
    """The keyword options of `@tool`. The docstring of `tool` explains them."""

    name: str
    description: str
    effect: Effect
    approval: ApprovalOption
    timeout: float | None
    retries: int
    concurrent: bool
    repeatable: bool
    max_usd: Dollars
    version: str | int


def check_name(kind: str, name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        return name
    raise DefinitionError(
        f"The name of every {kind} is 1 to 64 letters, digits, _ and -, not {name!r}."
    )


def legal(name: str) -> str:
    """A name from elsewhere, with only the characters that ours may have."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def check_options(name: str, options: Options) -> None:
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise DefinitionError(f"The tool {name} has no option {unknown[0]!r}.")
    checks: dict[str, tuple[Callable[[Any], object], str]] = {
        "effect": (lambda v: v in get_args(Effect), "'read', 'idempotent' or 'write'"),
        "approval": (
            lambda v: type(v) in (bool, Approval) or (callable(v) and v is not Approval),
            "True, False, a function or an Approval(...)",
        ),
        "timeout": (lambda v: v is None or (is_number(v) and v), "seconds above 0, or None"),
        "retries": (lambda v: type(v) is int and v >= 0, "a whole number of at least 0"),
        "concurrent": (lambda v: type(v) is bool, "True or False"),
        "repeatable": (lambda v: type(v) is bool, "True or False"),
        "version": (lambda v: type(v) in (str, int, float), "a text or a number"),
    }
    for option, value in options.items():
        if option in checks and not checks[option][0](value):
            wanted = checks[option][1]
            raise DefinitionError(f"{option} of the tool {name} must be {wanted}, not {value!r}.")
