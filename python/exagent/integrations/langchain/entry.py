"""The state of one entry into the loop. Runs share one graph, so a context variable holds it."""

from contextvars import ContextVar

from attrs import define

from exagent import Context, DefinitionError
from exagent.adapters import ModelSteps, Prices


@define
class Entry:
    ctx: Context
    agent: str
    steps: ModelSteps
    price: Prices
    has_asked: bool = False
    """Whether the agent's model has been asked yet."""
    has_fallback: bool = False
    """Whether middleware will try another model if the present request fails."""
    has_untold_call: bool = False
    """Whether a `return_direct` call has not succeeded, and the model has yet to hear of it."""
    refusal: DefinitionError | None = None
    """A mistake that must fail the run, even if the user's middleware has caught it."""


ENTRY: ContextVar[Entry | None] = ContextVar("langchain_entry", default=None)
"""It is None inside a step, where LangChain works as it does without us."""


def current_entry() -> Entry:
    if (entry := ENTRY.get()) is None:
        raise DefinitionError("Middleware must call its handler with the caller's `contextvars`.")
    return entry
