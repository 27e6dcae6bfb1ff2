"""Turns what users' code and models return or raise into results that can be stored."""

import json
import logging
import math
from collections.abc import Container
from typing import get_args

from exagent.core import Amount, Asked, Crashed, Omitted, Refused, Result, Returned, Unavailable
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.definitions.typed_values import HAS_SECRET, types_of
from exagent.models.prices import Pricing
from exagent.values.budget import Usage
from exagent.values.digits import digits_in, read_number
from exagent.values.errors import InvalidInput, first_of
from exagent.values.messages import Finish, ModelResponse, ToolCall
from exagent.values.money import to_pico
from exagent.values.normalise import Json, as_text, normalise, omitted, salvage
from exagent.values.runs import Question
from exagent.values.text import clip, without_credentials
from exagent.values.tool_outcomes import (
    ContextOverflow,
    Impossible,
    Misaligned,
    ModelError,
    ModelRetry,
    ModelUnavailable,
    NeedsHuman,
    NotCalled,
    Outdated,
    Reported,
    SafetyViolation,
    StaleReasoning,
    ToolFailed,
)
from exagent.values.type_notes import SECRET

YEAR = 365 * 24 * 3600
FINISHES = get_args(Finish)
_DECODER = json.JSONDecoder(strict=False, parse_float=read_number)

logger = logging.getLogger("exagent")


def value(returned: object, *, is_for_code: bool = False) -> Returned | Omitted:
    """The result for a value. It stays a success even if the value cannot be stored.

    One that `is_for_code`, and not for a model, is stored with its types.
    """
    try:
        return _with_types(returned, salvage(returned), is_for_code)
    except Exception as error:
        return Omitted(omitted(error))


def whole_value(returned: object, *, is_for_code: bool) -> Returned | Omitted | None:
    """Like `value`, but None if a part cannot be stored, as a lazy one cannot."""
    try:
        return _with_types(returned, normalise(returned), is_for_code)
    except Exception:
        return None


def _with_types(returned: object, stored: Json, is_for_code: bool) -> Returned | Omitted:
    if not is_for_code:
        return Returned(stored)
    if (types := types_of(returned, stored)) == SECRET:
        return Omitted(omitted(InvalidInput(HAS_SECRET)))
    return Returned(stored, types=types)


def failure(error: BaseException, *, from_model: bool) -> Result:
    if isinstance(error, ModelUnavailable) and from_model:
        wait = 0 if math.isnan(error.retry_after) else min(max(error.retry_after, 0), YEAR)
        return Unavailable(
            error=_text(error),
            transient=bool(error.transient),
            retry_after_ms=round(wait * 1000),
            sent=bool(error.sent),
        )
    if isinstance(error, ModelError) and from_model:
        if isinstance(error, Misaligned):
            return Refused("unsafe", _text(error))
        if isinstance(error, ContextOverflow):
            return Refused("overflow", _text(error))
        return Refused("stale" if isinstance(error, StaleReasoning) else "failed", _text(error))
    if isinstance(error, NeedsHuman) and not from_model:
        parts = map(stored, (error.options, error.risk, error.cost, error.action))
        return Asked(Question(normalise(str(error)), *parts))
    if isinstance(error, ModelRetry | ToolFailed | Impossible | SafetyViolation):
        return refusal(error)
    return Crashed(_typed_text(error), ended=True)


def refusal(error: BaseException) -> Refused:
    """The result for an exception from code that changes nothing, or that says it has not."""
    match error:
        case ModelRetry():
            return Refused("retry", _text(error))
        case Outdated():
            return Refused("outdated", _text(error))
        case Reported():
            return Refused("reported", _text(error))
        case NotCalled():
            return Refused("failed", _text(error), unexpected=True)
        case ToolFailed():
            return Refused("failed", _text(error))
        case Impossible():
            return Refused("impossible", _text(error), stored(error.evidence))
        case SafetyViolation():
            return Refused("unsafe", _text(error))
        case _:
            logger.error("A hook, validator or other pure function raised", exc_info=error)
            return Refused("failed", _typed_text(error), unexpected=True)


def response(reply: ModelResponse, used_ids: Container[str] = ()) -> ModelResponse:
    """A model's reply, as it can be stored.

    A call loses an id that is in `used_ids`, and the core then gives it a new one.
    """
    if not isinstance(reply, ModelResponse) or reply.finish not in FINISHES:
        raise TypeError(f"a model returns a ModelResponse, not {clip(repr(reply), 100)}")
    calls = tuple([_call(call, used_ids) for call in reply.calls])
    content = as_text(normalise(reply.content)) if reply.content else ""
    thinking = as_text(normalise(reply.thinking)) if reply.thinking else ""
    native = None if reply.native is None else normalise(reply.native)
    return ModelResponse(content, calls, finish=reply.finish, thinking=thinking, native=native)


def usage(reported: Usage | None, price: Pricing | None) -> Amount | None:
    """What a request cost. If that is unknown it is None, and the reservation is charged."""
    if reported is None or reported.accuracy == "unknown":
        return None
    counts = (
        reported.input_tokens,
        reported.output_tokens,
        reported.cached_tokens,
        reported.cache_write_tokens,
    )
    for count in counts:
        if type(count) is not int or not 0 <= count < 2**40:
            return None
    try:
        cost = to_pico(price.cost(reported)) if price else 0
    except ValueError:  # The counts contradict each other.
        return None
    is_estimated, is_priced = reported.accuracy == "estimated", price and price.covers(reported)
    return Amount(
        steps=1,
        picodollars=cost,
        estimated=int(is_estimated),
        unpriced=int(not is_priced),
        input_tokens=reported.input_tokens,
        output_tokens=reported.output_tokens,
        cached_tokens=reported.cached_tokens,
        cache_write_tokens=reported.cache_write_tokens,
    )


def _call(call: ToolCall, used_ids: Container[str]) -> ToolCall:
    id = clip(str(call.id or ""), 512)
    args, digits = _arguments(call.args)
    id = "" if id in used_ids else id
    return ToolCall(clip(str(call.name), 128), args, id, digits=digits or call.digits)


def _arguments(args: object) -> tuple[Json, Json]:
    """The arguments and their digits. Those that cannot be read are kept as text."""
    try:
        parsed = args
        for _ in range(2):  # Some models encode them twice, and leave line breaks as they are.
            if isinstance(parsed, str):
                parsed = _DECODER.decode(parsed.strip() or "null")
        stored = {} if parsed is None else normalise(parsed)
        return stored, normalise(digits) if (digits := digits_in(parsed)) else None
    except (RecursionError, ValueError) as error:
        return normalise(args if isinstance(args, str) else f"(unreadable: {error})"), None


def stored(item: object) -> Json:
    """The value as JSON, or a marker."""
    result = value(item)
    return result.value if isinstance(result, Returned) else result.marker


def _text(error: BaseException) -> str:
    try:
        text = without_credentials(str(error)[: 4 * ERROR_TEXT])
        return clip(text, ERROR_TEXT) or type(error).__name__
    except Exception:
        return type(error).__name__


def _typed_text(error: BaseException) -> str:
    error = first_of(error)
    name, text = type(error).__name__, _text(error)
    return clip(text if text == name else f"{name}: {text}", ERROR_TEXT)
