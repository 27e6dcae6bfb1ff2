"""What a provider's HTTP error means for a run."""

import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from exagent.values.messages import Effect
from exagent.values.normalise import as_text
from exagent.values.signals import ModelError, ModelUnavailable


def status_failure(
    status: int, body: object, headers: Mapping[str, str], effect: Effect
) -> ModelError | ModelUnavailable:
    text = as_text(body)
    message = f"HTTP {status}: {body.get('message', text) if isinstance(body, dict) else text}"
    if status in (401, 402, 403) or "insufficient_quota" in text:
        return ModelUnavailable(message, transient=False)
    if status in (408, 409, 429) or status >= 500:
        # A gateway that gave up says nothing about what the provider behind it did.
        sent = status in (502, 504) or (effect != "read" and status not in (429, 503, 529))
        return ModelUnavailable(message, retry_after=_retry_after(headers), sent=sent)
    return ModelError(message)


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "")
    try:
        return float(value)
    except ValueError:
        date = parsedate_tz(value)
        return mktime_tz(date) - time.time() if date else 0
