"""Ways to keep a long history within a model's context."""

from collections.abc import Awaitable, Sequence
from typing import Protocol, runtime_checkable

from exagent.core.rules.tokens import BYTES_PER_TOKEN, message_bound
from exagent.models import Model
from exagent.models.names import as_model
from exagent.values.errors import DefinitionError
from exagent.values.messages import Message

INSTRUCTIONS = (
    "You are given the earlier part of an assistant's work, which it will not see again. "
    "Summarise it so that the assistant can carry on: what was asked, what was found, what has "
    "been done and must not be repeated, and what is left. Keep names, ids and figures exact."
)


@runtime_checkable
class Compaction(Protocol):
    """A policy for which messages of a long history the model is still shown.

    Subclass it to inherit the defaults. A tool call is never separated from its result, whatever
    `keep` returns.
    """

    max_messages: int | None = None
    max_tokens: int | None = None
    """`keep` is called when a request would exceed `max_messages` or `max_tokens`."""
    instructions: str | None = None
    """If these are set, a model follows them to write a summary that replaces what is left out."""
    model: Model | None = None
    """The model that writes the summary. None means the agent's own model."""

    def keep(self, messages: Sequence[Message]) -> int | Awaitable[int]:
        """Return how many of the newest messages to keep. By default they fill half the limits."""
        most = min(len(messages), self.max_messages // 2 if self.max_messages else len(messages))
        if self.max_tokens:
            room = self.max_tokens * BYTES_PER_TOKEN // 2
            for count in range(most):
                if (room := room - message_bound(messages[-1 - count])) < 0:
                    return count
        return most


class Window(Compaction):
    """A compaction that leaves out the oldest messages.

    With no limit, it does so only when the provider refuses a request as too long.
    """

    def __init__(self, *, messages: int | None = None, tokens: int | None = None) -> None:
        for limit in (messages, tokens):
            if not (limit is None or (type(limit) is int and limit > 0)):
                raise DefinitionError(f"A compaction's limit is a count above 0, not {limit!r}.")
        self.max_messages, self.max_tokens = messages, tokens


class Summariser(Window):
    """A `Window` that also shows a summary of the messages that it has left out.

    Each summary is a model request, and counts against the budget.
    """

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        messages: int | None = None,
        tokens: int | None = None,
        instructions: str = INSTRUCTIONS,
    ) -> None:
        super().__init__(messages=messages, tokens=tokens)
        self.model, self.instructions = None if model is None else as_model(model), instructions
