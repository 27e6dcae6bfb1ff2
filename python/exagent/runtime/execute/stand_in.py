"""What may answer in place of a run's models and tools, as `exagent.testing.replay` does."""

from typing import Protocol

from exagent.core import Attempt, Finished, State


class StandIn(Protocol):
    """Knows what each attempt is to come to."""

    async def answer(self, work: Attempt, state: State) -> Finished | None:
        """None if the work is to be carried out after all."""

    def now(self, work: Attempt, state: State, told: int) -> int | None:
        """What `ctx.now` gives once the attempt has been told of so many children's ends."""
