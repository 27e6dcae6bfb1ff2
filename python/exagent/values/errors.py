"""The errors that exagent raises."""


class ExAgentError(Exception):
    """The base of every exagent error."""


class InvalidInput(ExAgentError, ValueError):
    """An argument is malformed or past a limit. Nothing was changed."""


class DefinitionError(ExAgentError, ValueError):
    """An agent, tool or model is declared in a way that cannot work."""


class ReadOnly(DefinitionError, TypeError):
    """Code has changed `ctx.context`, or `ctx.state` where no change can be stored."""


class UnknownPrice(DefinitionError):
    """A run has a `usd` budget, and its model has no known price."""


class DefinitionChanged(ExAgentError):
    """This code lacks something that the stored run needs. Nothing was changed."""


class ToolsUnavailable(ExAgentError):
    """A tool server could not be reached, so the run was not taken up. Nothing was changed."""


class NotFound(ExAgentError, LookupError):
    """There is no such run, request or database."""


class Pruned(NotFound):
    """The run was pruned, and its id cannot be used again."""


class RunConflict(ExAgentError):
    """The id belongs to a run with another agent, input or context."""


class RunBusy(ExAgentError):
    """The run has a live owner."""


class LeaseLost(RunBusy):
    """Another owner took the run over while this one was driving it."""


class StillAlive(ExAgentError):
    """A process cannot be declared dead, because it was seen within its lease."""


class DeclaredDead(ExAgentError):
    """This process has been declared dead, so it starts nothing more. Start another."""


class QueueFull(ExAgentError):
    """As many messages or signals are waiting as may. This one was not taken."""

    reason = "capacity_budget"


class OutOfTurn(ExAgentError):
    """It is not this participant's turn, or the session is paused or closed. Nothing changed."""


class RunError(ExAgentError):
    """The output of a run, or of a child of `ctx.run`, that has not succeeded was asked for."""

    def __init__(
        self,
        message: str = "",
        *,
        status: str = "failed",
        reason: str | None = None,
        detail: str = "",
    ) -> None:
        super().__init__(message)
        self.status, self.reason, self.detail = status, reason, detail


class AlreadyDecided(ExAgentError):
    """The request was decided otherwise, or no longer applies."""


class MayStillLand(ExAgentError):
    """`NOT_DONE` was refused, because the write could land after the operator looked."""


class NotAuthorized(ExAgentError):
    """The runtime's `authorize` function refused an operator's call."""


class StoreError(ExAgentError):
    """The store cannot be used."""


class StoreUnavailable(StoreError):
    """The store did not answer, or could not write. A commit may or may not have landed."""


class StoreBusy(StoreUnavailable):
    """Another process held the store's write lock for too long."""


class CorruptJournal(StoreError):
    """Stored data is damaged or incomplete."""


class NewerFormat(StoreError):
    """The data was written by a later version of exagent."""


class MigrationNeeded(StoreError):
    """The database has an earlier format, and cannot be migrated now. Nothing was changed."""


class ForeignDatabase(StoreError):
    """The file is not an exagent database."""


class IllegalEvent(ExAgentError):
    """`reduce` was given an event that the state cannot accept."""


class InvariantViolated(ExAgentError):
    """A state breaks one of exagent's invariants."""


def first_of(error: BaseException) -> BaseException:
    """The first error in a group, whose own text says only how many there are."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
