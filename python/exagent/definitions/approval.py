"""`Approval`, a tool's policy on who must approve which of its calls."""

import math
import re
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias
from uuid import UUID

from attrs import field, frozen

from exagent._native import canonical
from exagent.core import Terms
from exagent.core.rules.briefing import TEXT_BYTES
from exagent.core.rules.waits import LONGEST_WAIT_MS
from exagent.definitions.context import Context
from exagent.definitions.signatures import Binder
from exagent.definitions.uses import may_look_outside
from exagent.definitions.versions import version_of
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.normalise import Json
from exagent.values.text import clip, mend, name

NAN_AS_TEXT = re.compile(rb'[:,\[]" *[+-]?nan *"[,}\]]', re.I)
MAX_APPROVERS = 100
MAX_EXCLUDED = 1000

Findings: TypeAlias = dict[str, Any]
"""What each part of a policy comes to for one call. A value may have to be awaited."""


def _approvers(given: object) -> int:
    if type(given) is not int or not 1 <= given <= MAX_APPROVERS:
        raise DefinitionError(
            f"approvers must be a whole number from 1 to {MAX_APPROVERS}, not {given!r}. "
            "To let a call run unasked, use `when`."
        )
    return given


def _excluded(given: object) -> list[str]:
    """None is refused, since it is what a lookup of a missing user gives."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    people: list[object] = [*given] if is_many else [given]  # type: ignore[misc]
    if len(people) > MAX_EXCLUDED:
        raise DefinitionError(f"exclude may have {MAX_EXCLUDED} names, not {len(people)}.")
    texts = (str(each) if type(each) in (int, UUID) else each for each in people)
    try:
        return sorted({name("Each name in exclude", each) for each in texts})
    except InvalidInput as error:
        raise DefinitionError(f"{error}. To exclude nobody, give [].") from None


def _expires_ms(given: object) -> int | None:
    if given is None:
        return None
    if not (isinstance(given, timedelta) and 0 < given.total_seconds() * 1000 <= LONGEST_WAIT_MS):
        raise DefinitionError(f"expires must be a timedelta above 0, or None, not {given!r}.")
    return math.ceil(given.total_seconds() * 1000)


def _summary(given: object) -> str:
    if not isinstance(given, str):
        raise DefinitionError(f"summary must be text, not {clip(repr(given), 80)}.")
    if (size := len((text := mend(given)).encode())) > 4 * TEXT_BYTES:
        return f"{clip(text, 4 * TEXT_BYTES - 60)} (cut from {size} bytes: read the arguments)"
    return text


READERS: dict[str, Callable[[Any], Any]] = {
    "approvers": _approvers,
    "exclude": _excluded,
    "expires": _expires_ms,
    "summary": _summary,
}


def _once(given: Any) -> Any:
    return given if callable(given) else _excluded(given)


@frozen(kw_only=True, eq=False)
class Approval:
    """Which calls of a tool need approval, by whom and by when.

    Each part is a value, or a sync or async function that takes `ctx` and any of the tool's
    arguments by name. All but `when` also apply if a permission or a repeat is why a person is
    asked.
    """

    when: bool | Callable[..., bool | Awaitable[bool]] = True
    approvers: int | Callable[..., int | Awaitable[int]] = 1
    """How many different people must approve."""
    exclude: Iterable[str] | Callable[..., Any] = field(default=(), converter=_once)
    """The names that may not approve, such as that of the user who asks."""
    expires: timedelta | Callable[..., Any] | None = None
    """After this long, a request is denied."""
    summary: str | Callable[..., str | Awaitable[str]] = ""
    """What the call does, in words for those who approve."""

    def __attrs_post_init__(self) -> None:
        if not (type(self.when) is bool or callable(self.when)):
            raise DefinitionError(f"when must be True, False or a function, not {self.when!r}.")
        for part, read in READERS.items():
            if not callable(given := getattr(self, part)):
                read(given)


ApprovalOption: TypeAlias = bool | Callable[..., bool | Awaitable[bool]] | Approval


class ApprovalRule:
    """A tool's `approval` option, in whichever form that was given."""

    def __init__(self, option: ApprovalOption) -> None:
        self._parts: Findings = {"when": option}
        if isinstance(option, Approval):
            self._parts = {part: getattr(option, part) for part in ("when", *READERS)}
        self.functions = {part: it for part, it in self._parts.items() if callable(it)}
        self.always = self._parts["when"] is True
        versions = {part: version_of(function) for part, function in self.functions.items()}
        self.version: Json = (self._parts | versions)["when"]
        if isinstance(option, Approval):
            self.version = {part: str(it) for part, it in (self._parts | versions).items()}

    @property
    def fixed_terms(self) -> Terms | None:
        return None if self.functions else terms_of(self._parts)

    def may_look_outside(self, fields: Container[str]) -> bool:
        """The summary decides nothing, so it is no reason to judge a call again."""
        deciding = (it for part, it in self.functions.items() if part != "summary")
        return any(may_look_outside(function, fields) for function in deciding)

    def bound(
        self, bind: Callable[[Callable[..., Any]], Binder]
    ) -> Callable[[Context, Callable[[], dict[str, Any]], Json], Findings]:
        """A function of `ctx`, a call's Python values and its JSON, which gives its findings."""
        return partial(self._find, {part: bind(it) for part, it in self.functions.items()})

    def _find(
        self,
        binders: dict[str, Binder],
        ctx: Context,
        get_values: Callable[[], dict[str, Any]],
        args: Json,
    ) -> Findings:
        values = get_values() if binders else {}
        found = dict(self._parts)
        # A text that a function might read as NaN would pass its comparisons.
        is_suspect = "when" in binders and NAN_AS_TEXT.search(canonical(args))
        for part, bind in binders.items():
            found[part] = True if part == "when" and is_suspect else bind(ctx, values)()
        return found


def terms_of(found: Findings) -> Terms | None:
    if "approvers" not in found:
        return None
    return Terms(*(read(found[part]) for part, read in READERS.items()))
