"""Pydantic AI's own suite for durable engines. Each recovery is from a prefix of the journal."""

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from exagent import AsyncRuntime, RunError, _native
from exagent.core import EMPTY, fold
from exagent.integrations.pydantic_ai import Durability
from exagent.journal.audit import audit_store
from exagent.journal.indexes import entries_of
from exagent.journal.kinds import run_listing
from exagent.journal.record import read, request_rows
from exagent.journal.store import ExportedRecord, Key
from exagent.runtime.storage.open import open_store
from tests.integrations.peers.pydantic_ai import durable

KEY = Key("default", "run")


class Engine:
    name = "exagent"

    def __init__(self, durability):
        self.durability = durability

    async def run(self, agent, prompt):
        self.workflow, store = durable(agent), open_store(":memory:")
        async with AsyncRuntime(store) as rt:
            run = await rt.run(self.workflow, prompt, id=KEY.id)
        self.head, self.commits = store.read(KEY)
        return report(store, run)

    async def recover(self, run, *, after=None):
        """Resume the run in a new store, as if its process had died when that many steps had ended.

        Even the whole record lacks the workflow's own end, so the agent's loop is always replayed.
        """
        store = open_store(":memory:")
        store.restore([self.prefix(len(run.units) if after is None else after)])
        async with AsyncRuntime(store, agents=[self.workflow]) as rt:
            assert (await rt.get(KEY.id)).status != "succeeded"
            return report(store, await rt.resume(KEY.id))

    def prefix(self, steps):
        state = EMPTY
        for revision, events in read(KEY, "", b"", 0, self.head, self.commits):
            state, commits = fold(state, events), self.commits[:revision]
            if sum(node.status == "succeeded" for node in state.nodes.values()) >= steps:
                break
        tip, _ = _native.verify(_native.origin(state.lifetime), commits)
        head = self.head._replace(
            listing=run_listing(state), tip=tip, revision=len(commits), lease_until=0
        )
        return ExportedRecord(head, commits, request_rows(state), entries_of(KEY, state))


def report(store, run):
    assert [problem for _, problem in audit_store(store) if problem] == []
    steps = [node for node in run.nodes if node.parent is not None]
    units = [node.label for node in steps if node.status == "succeeded"]
    failed = [node.label for node in steps if node.status == "failed"]
    try:
        return EngineRun(run.id, run.output, units, failed=failed)
    except RunError as error:
        return EngineRun(run.id, error, units, failed=failed)


class Absent(AbstractCapability):
    """Stands where the suite puts an engine's capability, and does nothing."""

    engine_spec = Durability.engine_spec


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestAnUnchangedAgent(DurableEngineSuite):
    @pytest.fixture
    def engine(self):
        return Engine(Absent)


class TestAnAgentBuiltWithTheCapability(DurableEngineSuite):
    @pytest.fixture
    def engine(self):
        return Engine(Durability)
