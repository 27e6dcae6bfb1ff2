"""This process's copy of one session."""

from typing import Any

from exagent.coordination.turn_runs import TurnRecord
from exagent.core.multi_run.session import SessionState
from exagent.core.rules.repeats import all_writes
from exagent.core.types.job import Write
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import AgentOrFlow
from exagent.journal.kinds import SESSION


class SessionRecord(TurnRecord[SessionState]):
    """A session, with what its open run must know of earlier ones."""

    kind = SESSION
    keeps_failed_turns = True

    async def writes_of_this_turn(self, state: SessionState) -> list[Write]:
        """Those of its earlier runs, which have ended without success."""
        found = await self.writes_of(state.failed, all_writes)
        return [write for writes in found.values() for write in writes]

    async def catalog(self, agent: AgentOrFlow[Any], state: SessionState) -> Catalog:
        """The agent's definitions, with the writes that the open run may not repeat unasked."""
        doubtful, made = await self.writes_of(state.doubtful), await self.writes_of_this_turn(state)
        unknown = [write for writes in doubtful.values() for write in writes]
        landed = [each for each in made if not (each.result and each.result.status == "unknown")]
        catalog = Catalog(agent)
        catalog.recall(unknown_writes=unknown + landed)
        return catalog
