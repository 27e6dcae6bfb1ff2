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
    """Subclass this to inherit the defaults. Calls stay with their results whatever it says."""

    max_messages: int | None = None
    max_tokens: int | None = None
    """`keep` is asked when a request would show more than either."""
    instructions: str | None = None
    """If set, a model is told this, and its summary stands for what is left out."""
    model: Model | None = None
    """That model, if it is not the agent's own."""

    def keep(self, messages: Sequence[Message]) -> int | Awaitable[int]:
        """How many of the newest to go on showing. By default, what fills half of the limits."""
        most = min(len(messages), self.max_messages // 2 if self.max_messages else len(messages))
        if self.max_tokens:
            room = self.max_tokens * BYTES_PER_TOKEN // 2
            for count in range(most):
                if (room := room - message_bound(messages[-1 - count])) < 0:
                    return count
        return most


class Window(Compaction):
    """Leaves out the oldest messages. With no limit, only when the provider refuses a request."""

    def __init__(self, *, messages: int | None = None, tokens: int | None = None) -> None:
        for limit in (messages, tokens):
            if not (limit is None or (type(limit) is int and limit > 0)):
                raise DefinitionError(f"A compaction's limit is a count above 0, not {limit!r}.")
        self.max_messages, self.max_tokens = messages, tokens


class Summariser(Window):
    """A window, and a summary of what it has left out. Each summary is a budgeted request."""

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
