"""What an effect can come to, and what a person can decide."""

from typing import Literal, TypeAlias

from attrs import frozen

from exagent.values.messages import ModelResponse
from exagent.values.normalise import Json
from exagent.values.runs import Question


@frozen
class Returned:
    """A tool or verifier returned, or a reconciler found the write done."""

    value: Json


@frozen
class Omitted:
    """As `Returned`, but the value could not be stored, so a marker describes it."""

    marker: Json


@frozen
class Responded:
    response: ModelResponse


@frozen
class Refused:
    """It asserted that nothing happened."""

    why: Literal[
        "retry", "failed", "impossible", "unsafe", "outdated", "reported", "overflow", "stale"
    ]
    error: str
    evidence: Json = None


@frozen
class Asked:
    """It asserted that nothing happened, and asked a person."""

    question: Question


@frozen
class Unavailable:
    """A provider could not serve the request. The fields are those of `ModelUnavailable`."""

    error: str
    transient: bool
    retry_after_ms: int
    sent: bool


@frozen
class Crashed:
    """It raised or timed out, so anything may have happened. A thread may not have `ended`."""

    error: str
    ended: bool


@frozen
class Lost:
    """Its owner died or left. It has `ended` only if that is proven."""

    ended: bool


@frozen
class Suspended:
    """A tool was waiting in `ctx.run`, and cannot now go on. It will be entered again."""

    wants_bytes: int = 0
    """What its child lacked, if that was the cause."""


@frozen
class NotStarted:
    """The intent was committed, but the owner did not invoke it."""


@frozen
class NotFoundDone:
    """A reconciler answered `NOT_DONE`."""


Success: TypeAlias = Returned | Omitted | Responded
SUCCESSES = (Responded, Returned, Omitted)
Result: TypeAlias = (
    Success | Refused | Asked | Unavailable | Crashed | Lost | Suspended | NotStarted | NotFoundDone
)


def inconclusive(result: Result) -> bool:
    """Whether the attempt may or may not have changed the outside world."""
    return isinstance(result, Crashed | Lost | Suspended) or (
        isinstance(result, Unavailable) and result.sent
    )


def has_ended(result: Result) -> bool:
    return result.ended if isinstance(result, Crashed | Lost) else True


@frozen
class Accepted:
    """A valid output. Where its JSON alone cannot rebuild it, validating `recipe` does."""

    value: Json
    recipe: Json = None


@frozen
class Approve:
    args: Json = None
    """The arguments that the approver changed."""


@frozen
class Deny:
    reason: str = ""
    stop: bool = False


@frozen
class Answer:
    value: Json


@frozen
class Landed:
    value: Json


@frozen
class NotLanded:
    force: bool = False


Verdict: TypeAlias = Approve | Deny | Answer | Landed | NotLanded
