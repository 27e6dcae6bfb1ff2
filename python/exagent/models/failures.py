"""Decides what a provider's error means for a run. The patterns that it uses are in `quirks`."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from exagent.models import quirks
from exagent.values.messages import Effect
from exagent.values.normalise import Json, as_text
from exagent.values.text import clip
from exagent.values.tool_outcomes import (
    ContextOverflow,
    Misaligned,
    ModelError,
    ModelFailure,
    ModelUnavailable,
    OverRateAllowance,
    SafetyStop,
    StaleReasoning,
)

MESSAGES = ("error", "errors", "message", "msg", "detail", "raw")
CODES = ("code", "type", "error_code", "error_type", "status", "status_code", "reason", "quotaId")
PLACES = ("param", "paths")
NESTED = ("metadata", "details", "violations", "innererror", "headers")
"""The keys under which an error nests more fields. Only these and the keys above are read, because
other fields may quote the request or the model's output."""
NO_ACCESS = (401, 402, 403, 404, 405, 407, 410, 451, 501, 505)
NO_ENDPOINT = (404, 405, 501)
UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout")
"""The errors with which an HTTP client says that a request never left."""
SECONDS = {"h": 3600, "m": 60, "s": 1}


class ProviderError(Exception):
    """An error as a provider gave it: with an HTTP `status`, or else inside a 200 response.

    `has_begun` means that the response had started, so the request was accepted and is paid for.
    """

    def __init__(
        self,
        body: Json,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        has_begun: bool = False,
    ) -> None:
        self._fields = fields = list(_fields(body, "error"))
        messages = dict.fromkeys(text for key, text in fields if key in MESSAGES)
        summary = clip(": ".join(messages) or as_text(body or "no message"), 1500)
        super().__init__(
            f"HTTP {status}: {summary}" if status else f"The provider reported: {summary}"
        )
        codes = [text for key, text in fields if key in CODES]
        self.words = "\n".join([*(messages or [summary]), *codes])
        self.has_begun, self._is_inner, self._headers = has_begun, status is None, headers or {}
        self.status = status or self._inner_status(codes)

    @property
    def places(self) -> list[str]:
        """The parts of the request that the error names, such as `messages.2.content.0`."""
        named = [text for key, text in self._fields if key in PLACES]
        return re.findall(r"\b(?:messages|input)(?:\.\w+|\[\d+\])+", " ".join([*named, self.words]))

    @property
    def is_cap_spent(self) -> bool:
        generated = (text for key, text in self._fields if key == "failed_generation")
        return any(map(quirks.CAP_SPENT.match, generated)) or self._says(quirks.CAP_SPENT)

    @property
    def is_about_a_file(self) -> bool:
        """Whether the provider refused the request because of an image or a document.

        If so, the request cost nothing and had no effect, and may succeed without that file.
        """
        others = (quirks.MISALIGNED, quirks.BLOCKED, quirks.ACCOUNT, quirks.NO_MODEL)
        if self.has_begun or self.status not in (None, 400, 403, 404, 413, 415, 422, 500):
            return False
        if self._says(quirks.OVERFLOW) and not quirks.FILE.search(" ".join(self.places)):
            return False
        return self._says(quirks.FILE) and not any(map(self._says, others))

    @property
    def largest_cap(self) -> int:
        """The model's own limit, if the request was refused for a cap above it, or else 0."""
        found = quirks.CAP_TOO_LARGE.search(self.words)
        return int(next(filter(None, found.groups()))) if found else 0

    def is_missing_endpoint(self, model: str) -> bool:
        """Whether the server lacks the API's path, as opposed to lacking `model`."""
        names_it = re.search(rf"\b{re.escape(model)}\b", self.words)
        return self.status in NO_ENDPOINT and not (names_it or self._says(quirks.NO_MODEL))

    def failure(self, effect: Effect) -> ModelFailure:
        """Return the exception that tells the run what kind of failure this is."""
        message, status, wait = str(self), self.status, self._wait()
        if self._says(quirks.MISALIGNED):
            return Misaligned(message)
        if self._says(quirks.BLOCKED) and not self._says(quirks.OVERFLOW):
            return SafetyStop(message)
        if self.has_begun and effect != "read":  # The model's server-side tools may have acted.
            return ModelUnavailable(message, sent=True)
        if self._says(quirks.OVER_RATE_ALLOWANCE):
            return OverRateAllowance(message)
        may_pass = self._headers.get("x-should-retry")
        # OpenRouter's 402 with a retry delay is temporary.
        is_over_in_flight_budget = status == 402 and wait
        if self._says(quirks.ACCOUNT) or self._says(quirks.NO_MODEL) or status in NO_ACCESS:
            transient = may_pass == "true" or bool(is_over_in_flight_budget)
            return ModelUnavailable(
                message, transient=transient, retry_after=wait * transient, sent=self.has_begun
            )
        if self.largest_cap:
            return ModelError(message)
        if status == 413 or (status != 429 and self._says(quirks.OVERFLOW)):
            return ContextOverflow(message)
        if self._says(quirks.STALE):
            return StaleReasoning(message)
        is_bad_output = self._says(quirks.BAD_GENERATION)
        is_outage = status is None or status >= 500 or status in quirks.TRANSIENT_STATUSES
        if not (is_outage or is_bad_output or self.has_begun or may_pass == "true"):
            return ModelError(message)
        # After a gateway's 502 or 504, the provider behind it may still have done the work.
        may_have_worked = (
            status in (502, 504) or is_bad_output or self._is_inner or effect != "read"
        )
        sent = self.has_begun or (may_have_worked and status not in (429, 503, 529))
        return ModelUnavailable(message, transient=may_pass != "false", retry_after=wait, sent=sent)

    def _says(self, sign: re.Pattern[str]) -> bool:
        return bool(sign.search(self.words))

    def _inner_status(self, codes: list[str]) -> int | None:
        given = (int(code) for code in codes if re.fullmatch(r"[45]\d\d", code))
        implied = (status for status, sign in quirks.STATUSES.items() if self._says(sign))
        return next(given, None) or next(implied, None)

    def _wait(self) -> float:
        """Return the seconds that the provider asks us to wait, from the headers or the body."""
        for name, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                return float(self._headers[name]) / unit
        if date := parsedate_tz(self._headers.get("retry-after", "")):
            return mktime_tz(date) - time.time()
        hints = dict(self._fields)
        with suppress(KeyError, ValueError):  # OpenRouter gives the time, in milliseconds.
            return int(hints["X-RateLimit-Reset"]) / 1000 - time.time()
        found = quirks.WAIT.search(f"retryDelay {hints.get('retryDelay')}\n{self.words}")
        amounts = re.findall(r"(\d+(?:\.\d+)?) ?([a-z]+)", found[1].lower()) if found else []
        return sum(
            float(count) * (0.001 if unit[:3] in ("ms", "mil") else SECONDS.get(unit[0], 0))
            for count, unit in amounts
        )


def _fields(value: Json, key: str) -> Iterator[tuple[str, str]]:
    """Yield each text in an error with its key, including any upstream error a gateway quotes."""
    if isinstance(value, str) and key in MESSAGES and value.lstrip().startswith(("{", "[")):
        with suppress(RecursionError, ValueError):
            value = json.loads(value)
    if isinstance(value, list):  # Gemini wraps its error in a list.
        for item in value:
            yield from _fields(item, key)
    elif isinstance(value, dict):
        if key in (*MESSAGES, *NESTED):
            for inner, item in value.items():
                yield from _fields(item, inner)
    elif value not in (None, ""):
        yield key, clip(str(value), 4000)
