"""What an attempt can come to."""

from typing import Literal, TypeAlias

from attrs import field, frozen

from exagent.values.messages import ModelResponse
from exagent.values.normalise import Json
from exagent.values.runs import Question
from exagent.values.type_notes import Types


@frozen
class Returned:
    """A tool or a verifier returned, or a reconciler found that the write had landed."""

    value: Json
    types: Types = field(default=None, kw_only=True)
    changes: Json = field(default=None, kw_only=True)
    """What the call has changed in `ctx.state`. See `values/patches.py`."""


@frozen
class Omitted:
    """A success whose value could not be stored, so that a marker describes it."""

    marker: Json
    changes: Json = field(default=None, kw_only=True)


@frozen
class Responded:
    """A model replied."""

    response: ModelResponse


@frozen
class Refused:
    """The code that was called has failed, and asserts that it changed nothing."""

    why: Literal[
        "retry",  # The arguments or the answer were wrong, and the model is to try again.
        "failed",
        "impossible",  # The task cannot be done, so the node fails.
        "unsafe",  # The whole run must stop.
        "outdated",  # The tool has changed since the call was validated.
        "reported",  # The model is told of the error, whatever `on_tool_error` says.
        "overflow",  # The request is too long for the model.
        "stale",  # The provider no longer accepts the reasoning in the history.
    ]
    error: str
    evidence: Json = None
    unexpected: bool | None = field(default=None, kw_only=True)
    """`error` is the text of an exception that was not written for a model to read."""


@frozen
class Asked:
    """The code that was called has a question for a person, and asserts that it changed nothing."""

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
    """The call raised an unexpected exception or timed out, so anything may have happened."""

    error: str
    ended: bool
    """False if the call may still be running, as a thread does after its timeout."""


@frozen
class Lost:
    """The attempt's owner died or left before it recorded an outcome."""

    ended: bool
    """True only if it is proven that the attempt can no longer act."""


@frozen
class Suspended:
    """A tool was waiting in `ctx.run` when the run had to stop. It will be entered again."""

    wants_bytes: int = 0
    """If bytes were lacking: how many must be free before the tool is entered again."""
    seen: int | None = field(default=None, kw_only=True)
    """If it had nothing to do but wait: how many of its children had ended by then."""
    overtaken: bool | None = field(default=None, kw_only=True)
    """Instead, it is a read that changed a part of `ctx.state` which another call had changed."""


@frozen
class Diverged:
    """A tool that was entered again has not asked again for a child that may have written."""

    old: str
    """The key of that child."""
    new: Json
    """The name and the input of the child that it asked for instead. None if it returned."""


@frozen
class NotStarted:
    """The intent was committed, but the owner never invoked the effect."""


@frozen
class NotFoundDone:
    """A reconciler answered `NOT_DONE`."""


Success: TypeAlias = Returned | Omitted | Responded
SUCCESSES = (Responded, Returned, Omitted)
Result: TypeAlias = (
    Success
    | Refused
    | Asked
    | Unavailable
    | Crashed
    | Lost
    | Suspended
    | Diverged
    | NotStarted
    | NotFoundDone
)


def inconclusive(result: Result) -> bool:
    """Whether the attempt may or may not have changed the outside world."""
    return isinstance(result, Crashed | Lost | Suspended | Diverged) or (
        isinstance(result, Unavailable) and result.sent
    )


def has_ended(result: Result) -> bool:
    return result.ended if isinstance(result, Crashed | Lost) else True


@frozen
class Accepted:
    """A valid typed output. It is the answer to `Parse`, and never the result of an attempt."""

    value: Json
    recipe: Json = None
    """What to validate in order to rebuild the output, if its JSON alone will not do."""
    types: Types = None


def error_of(result: Result | None) -> str:
    """What went wrong, or "" if nothing did."""
    if isinstance(result, Refused | Crashed | Unavailable):
        return result.error
    is_cut_short = isinstance(result, Lost | Suspended | Diverged)
    return "It was interrupted before it returned." if is_cut_short else ""


UNEXPECTED = "It met an unexpected error."
"""What a model reads in place of an error that `is_unexpected`."""


def is_unexpected(result: Result | None) -> bool:
    return type(result) is Crashed or (type(result) is Refused and bool(result.unexpected))


def is_refused(result: Result | None, *whys: str) -> bool:
    """Whether the result is a `Refused`, for one of these causes."""
    return type(result) is Refused and result.why in whys
