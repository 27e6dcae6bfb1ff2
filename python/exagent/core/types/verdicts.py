"""What a person can decide about a request."""

from typing import TypeAlias

from attrs import frozen

from exagent.values.normalise import Json


@frozen
class Approve:
    """The call that was shown may run."""

    args: Json = None
    """The arguments that the approver changed, if any."""


@frozen
class Deny:
    """The call must not run. With `stop`, the run is cancelled as well."""

    reason: str = ""
    stop: bool = False


@frozen
class Answer:
    """The reply to a tool's or a verifier's question."""

    value: Json


@frozen
class Landed:
    """The unknown write took effect, and `value` stands for its result."""

    value: Json


@frozen
class NotLanded:
    """The unknown write did not take effect, so the call may run again."""

    force: bool = False
    """Accept this even though the attempt is not known to have ended."""


Verdict: TypeAlias = Approve | Deny | Answer | Landed | NotLanded
