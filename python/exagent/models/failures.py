"""What a provider's error means for a run."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from exagent.values.messages import Effect
from exagent.values.normalise import Json, as_text
from exagent.values.signals import ContextOverflow, ModelError, ModelUnavailable, StaleReasoning
from exagent.values.text import clip

# Only OpenAI has codes for these. The others say it in words, each in its own.
OVERFLOW = re.compile(
    r"context.(length|window|size|limit)|prompt is too long|maximum number of tokens allowed"
    r"|reduce the length|maximum prompt length|request_too_large|string_above_max_length",
    re.I,
)
STALE = re.compile(r"invalid_encrypted_content|signature.*thinking|thinking.*(signature|modified)")
NO_ACCESS = re.compile(
    r"insufficient_quota|credit balance is too low|API usage limits|API_KEY_INVALID"
    r"|API key not valid|pass a valid API key",
)
REFUSALS = (
    "invalid_request_error",
    "invalid_prompt",
    "request_too_large",
    "context_length_exceeded",
)


def status_failure(
    status: int, body: Json, headers: Mapping[str, str], effect: Effect
) -> ModelError | ModelUnavailable:
    text = as_text(body)
    message = f"HTTP {status}: {_message(body)}"
    if status in (401, 402, 403) or NO_ACCESS.search(text):
        return ModelUnavailable(message, transient=False)
    if "tool_use_failed" in text:  # Groq refuses its own model's bad call. Another may be good.
        return ModelUnavailable(message, sent=True)
    if status in (408, 409, 429) or status >= 500:
        # A gateway that gave up says nothing about what the provider behind it did.
        sent = status in (502, 504) or (effect != "read" and status not in (429, 503, 529))
        return ModelUnavailable(message, retry_after=_retry_after(headers), sent=sent)
    return _refusal(message, text) if status != 413 else ContextOverflow(message)


def inner_failure(error: Json, *, has_begun: bool) -> ModelError | ModelUnavailable:
    """An error inside a 200. Once a response `has_begun`, the request was accepted, and is paid."""
    text, message = as_text(error), f"The provider reported an error: {_message(error)}"
    details = error if isinstance(error, dict) else {}
    codes = [details.get(key) for key in ("type", "code", "status_code")]
    if not has_begun and NO_ACCESS.search(text):
        return ModelUnavailable(message, transient=False)
    refused = any(code in (*REFUSALS, 400, 413) for code in codes) and "tool_use_failed" not in text
    if refused and not has_begun:
        return _refusal(message, text)
    return ModelUnavailable(message, sent=True)


def _refusal(message: str, text: str) -> ModelError:
    kind = ContextOverflow if OVERFLOW.search(text) else ModelError
    return (StaleReasoning if STALE.search(text) else kind)(message)


def _message(body: Json) -> str:
    """Gemini wraps its error in a list."""
    inner = body[0] if isinstance(body, list) and body else body
    inner = inner.get("error") or inner if isinstance(inner, dict) else inner
    return clip(as_text(inner.get("message") or inner if isinstance(inner, dict) else inner), 1500)


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) / unit
    date = parsedate_tz(headers.get("retry-after", ""))
    return mktime_tz(date) - time.time() if date else 0
