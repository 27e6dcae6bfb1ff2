"""What tools, verifiers, reconcilers and models raise or return to steer a run.

A tool that raises an exception in `CHANGED_NOTHING` asserts that it has changed nothing.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Final

from attrs import frozen

from exagent.values.budget import Usage
from exagent.values.errors import ExAgentError
from exagent.values.normalise import as_text, salvage


class ModelRetry(ExAgentError):
    """An error that tells the model what was wrong, so that the model can correct itself."""


class ToolFailed(ExAgentError):
    """The error for a tool call that failed, where a retry would not help."""


class Outdated(ToolFailed):
    """The error for a stored call that no longer fits its tool, so the tool was not called.

    Either a validator no longer gives the stored arguments, or an MCP server has changed the tool.
    """


class NotCalled(ToolFailed):
    """The error for an unexpected exception that came before a tool's own code was entered."""


class Reported(ToolFailed):
    """A tool failure that the model is told about, whatever the agent's `on_tool_error` is."""


class Impossible(ExAgentError):
    """The error for a task that cannot be done. The node fails, and `evidence` is stored."""

    def __init__(self, message: str = "", evidence: object = None) -> None:
        super().__init__(message)
        self.evidence = evidence


class SafetyViolation(ExAgentError):
    """An error that stops the whole run as failed."""


class NeedsHuman(ExAgentError):
    """An exception that asks a person a question.

    If a tool raises it, the answer becomes the tool's result. The answer authorises nothing.
    """

    def __init__(
        self,
        question: str,
        *,
        options: Sequence[object] = (),
        risk: object = None,
        cost: object = None,
        action: object = None,
    ) -> None:
        is_data = isinstance(question, dict | list)
        super().__init__(as_text(salvage(question)) if is_data else question)
        self.options, self.risk, self.cost, self.action = options, risk, cost, action


CHANGED_NOTHING = (ModelRetry, ToolFailed, Impossible, SafetyViolation, NeedsHuman)


class ModelFailure(ExAgentError):
    """The base of what a model raises for a request that gave no response."""

    usage: Usage | None = None
    """The usage to charge. It is set if the provider had begun to work on the request."""


class ModelError(ModelFailure):
    """The error for a request that the provider refused and would refuse again. The node fails."""


class SafetyStop(ModelError):
    """A refusal by the provider's safety system. No other model is asked either."""


class Misaligned(SafetyStop):
    """A stop of the agent by the provider's monitor. The whole run fails as a safety violation."""


class ContextOverflow(ModelError):
    """The error for a request that is too long for the model.

    If the agent has a compaction, a shorter request is tried.
    """


class OverRateAllowance(ContextOverflow):
    """The error for a request that is too long for the account's rate limit.

    If the request cannot be shortened, this is treated as an outage.
    """


class StaleReasoning(ModelError):
    """The error for reasoning in the history that the provider no longer accepts.

    The reasoning is then left out of the request.
    """


class ModelUnavailable(ModelFailure):
    """The error for a provider that cannot serve requests now.

    `transient` says that a retry may soon succeed, and `retry_after` says how many seconds to wait.
    `sent` says that the provider may have done the work, so the attempt is charged.
    """

    def __init__(
        self, message: str, *, transient: bool = True, retry_after: float = 0, sent: bool = False
    ) -> None:
        super().__init__(message)
        self.transient, self.retry_after, self.sent = transient, retry_after, sent


@frozen
class Done:
    """The verdict that an uncertain write did take effect, with `value` as its result."""

    value: object = None


class NotDone(Enum):
    """The type of `NOT_DONE`, the verdict that an uncertain write did not take effect."""

    NOT_DONE = "NOT_DONE"

    def __repr__(self) -> str:
        return self.name


NOT_DONE: Final = NotDone.NOT_DONE
