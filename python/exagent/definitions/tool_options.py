"""The options of `@tool`, and their checks."""

import math
import re
from collections.abc import Callable
from typing import Any, TypedDict, get_args

from exagent.core.types.events import Handling
from exagent.definitions.approval import Approval, ApprovalOption
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect
from exagent.values.money import Dollars

LEAST_RESULT = 100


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
    final: bool
    background: bool
    max_result: int | None
    model_retries: int | None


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
        "final": (lambda v: type(v) is bool, "True or False"),
        "background": (lambda v: type(v) is bool, "True or False"),
        "max_result": (
            lambda v: v is None or (type(v) is int and v >= LEAST_RESULT),
            f"a number of tokens of at least {LEAST_RESULT}, or None",
        ),
        "model_retries": (
            lambda v: v is None or (type(v) is int and v >= 0),
            "a whole number of at least 0, or None",
        ),
        "version": (lambda v: type(v) in (str, int, float), "a text or a number"),
    }
    for option, value in options.items():
        if option in checks and not checks[option][0](value):
            wanted = checks[option][1]
            raise DefinitionError(f"{option} of the tool {name} must be {wanted}, not {value!r}.")
    if options.get("final") and options.get("background"):
        raise DefinitionError(f"The tool {name} cannot be final and also run in the background.")


def handling_of(options: Options) -> Handling | None:
    most = options["max_result"] or 0 if "max_result" in options else None
    handling = Handling(max_result=most, is_final=options.get("final", False))
    return None if handling == Handling() else handling


def model_retries_of(options: Options) -> float | None:
    if "model_retries" not in options:
        return None
    return math.inf if options["model_retries"] is None else options["model_retries"]
