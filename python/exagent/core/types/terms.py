"""What a request for approval stores beside its call: who must decide, and what they are told."""

from attrs import frozen

from exagent.values.messages import Effect


@frozen
class Terms:
    """What a tool's approval policy comes to for one call."""

    approvers: int
    excluded: list[str]
    """The names that may not approve."""
    expires_ms: int | None
    """How long a request may wait."""
    summary: str


@frozen
class Briefing:
    """What an approver is told of a call, besides its arguments."""

    description: str
    effect: Effect | None
    """None for a delegation, since what it does is up to its child."""
    max_picodollars: int
    said: str
    earlier_call: str
