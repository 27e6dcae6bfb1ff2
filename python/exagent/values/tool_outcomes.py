"""What tools, verifiers, reconcilers and models raise or return to steer a run.

Raised in a tool, each exception in `CHANGED_NOTHING` asserts that the tool changed nothing.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Final

from attrs import frozen

from exagent.values.budget import Usage
from exagent.values.errors import ExAgentError


class ModelRetry(ExAgentError):
    """Tell the model what was wrong, so that it can correct itself."""


class ToolFailed(ExAgentError):
    """The call failed, and trying again would not help."""


class Outdated(ToolFailed):
    """A validator no longer gives the arguments that were stored, so the tool was not called."""


class Reported(ToolFailed):
    """The model is told of this failure, whatever the agent's `on_tool_error`."""


class Impossible(ExAgentError):
    """The task cannot be done. The node fails, and `evidence` is stored."""

    def __init__(self, message: str = "", evidence: object = None) -> None:
        super().__init__(message)
        self.evidence = evidence


class SafetyViolation(ExAgentError):
    """Stop the whole run as failed."""


class NeedsHuman(ExAgentError):
    """Ask a person. In a tool, the answer becomes the tool's result; it authorises nothing."""

    def __init__(
        self,
        question: str,
        *,
        options: Sequence[object] = (),
        risk: object = None,
        cost: object = None,
        action: object = None,
    ) -> None:
        super().__init__(question)
        self.options, self.risk, self.cost, self.action = options, risk, cost, action


CHANGED_NOTHING = (ModelRetry, ToolFailed, Impossible, SafetyViolation, NeedsHuman)


class ModelFailure(ExAgentError):
    """The base of what a model raises for a request that gave no response."""

    usage: Usage | None = None
    """Set if the provider had begun to work, which is then charged."""


class ModelError(ModelFailure):
    """The provider refused this request and would refuse it again. The node fails."""


class SafetyStop(ModelError):
    """The provider's safety system refused this request, so no other model is asked either."""


class Misaligned(SafetyStop):
    """The provider's monitor has stopped the agent. The whole run fails, as a safety violation."""


class ContextOverflow(ModelError):
    """The request is too long for the model. With a compaction, a shorter one is tried."""


class OverRateAllowance(ContextOverflow):
    """The request is too long for the account's rate limit. If it cannot be cut, an outage."""


class StaleReasoning(ModelError):
    """The provider no longer accepts the reasoning in the history. It is then left out."""


class ModelUnavailable(ModelFailure):
    """The provider cannot serve requests now.

    `transient` says that trying again soon may help, `retry_after` says in how many seconds, and
    `sent` says that the provider may have done the work, so the attempt is charged.
    """

    def __init__(
        self, message: str, *, transient: bool = True, retry_after: float = 0, sent: bool = False
    ) -> None:
        super().__init__(message)
        self.transient, self.retry_after, self.sent = transient, retry_after, sent


@frozen
class Done:
    """An uncertain write did land, and this is its result."""

    value: object = None


class NotDone(Enum):
    """An uncertain write did not land."""

    NOT_DONE = "NOT_DONE"

    def __repr__(self) -> str:
        return self.name


NOT_DONE: Final = NotDone.NOT_DONE
