"""On a real Temporal dev server, with workers in real processes."""

import asyncio

import pytest
from temporalio.client import Client, WorkflowFailureError

from exagent.integrations.temporal import RunRef, RunWorkflow
from tests.support import scripted, until
from tests.support.servers import Temporal

APP = """
    import asyncio
    from temporalio.client import Client
    from temporalio.worker import Worker
    from exagent.integrations.temporal import Activities, RunWorkflow

    @tool(approval=lambda ctx: ctx.run_id == "gated")
    def pay(ctx: Context):
        log(ctx.run_id)
        if ctx.run_id == "r":
            die_once()

    @pay.reconcile(settle=0)
    def find(ctx: Context):
        return Done("paid") if ctx.run_id in ledger() else NOT_DONE

    agent = Agent("agent", ScriptedModel([ToolCall("pay"), "ok"]), tools=[pay])

    async def serve(address, db):
        async with AsyncRuntime(db, agents=[agent], lease=1) as rt:
            await Worker(
                await Client.connect(address),
                task_queue=os.getcwd(),
                workflows=[RunWorkflow],
                activities=Activities(rt).all,
                max_concurrent_activities=1,
                max_cached_workflows=0,
            ).run()
"""


@pytest.fixture(scope="module")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def call():
    with asyncio.Runner() as runner:
        yield runner.run


class Fleet:
    def __init__(self, app, temporal, call):
        self.app, self.temporal, self.call = app, temporal, call
        self.client = call(Client.connect(temporal.address))
        app.deploy(APP)

    def worker(self):
        return self.app.start(
            f"asyncio.run(serve({self.temporal.address!r}, {str(self.app.db)!r}))"
        )

    def start(self, id, *, stored=True):
        if stored:
            self.app.operator.submit(scripted([]), "Go", id=id)
        queue, ref = str(self.app.folder.resolve()), RunRef(id, heartbeat=2)
        return self.call(
            self.client.start_workflow(RunWorkflow.run, ref, id=f"{queue}/{id}", task_queue=queue)
        )


def test_a_worker_that_is_killed_in_a_write_gives_one_write(shared_app, temporal, call):
    fleet = Fleet(shared_app, temporal, call)
    doomed, handle = fleet.worker(), fleet.start("r")
    assert doomed.result() == "killed"
    fleet.worker()
    result = call(handle.result())
    assert (result.status, result.output, shared_app.ledger) == ("succeeded", "ok", ["r"])


@pytest.mark.parametrize("ending", ["approved", "cancelled"])
def test_a_run_that_waits_holds_no_worker(app, temporal, call, ending):
    fleet = Fleet(app, temporal, call)
    fleet.worker()
    waiting = fleet.start("gated")
    (request,) = until(app.operator.pending)
    assert call(fleet.start("free").result()).output == "ok"  # On the worker's only slot.
    assert call(waiting.query(RunWorkflow.status)).reason == "approval"
    if ending == "approved":
        app.operator.approve(request.id, by="ops")
        call(waiting.signal(RunWorkflow.wake))
        assert (call(waiting.result()).output, app.ledger) == ("ok", ["free", "gated"])
    else:
        call(waiting.cancel())
        with pytest.raises(WorkflowFailureError):
            call(waiting.result())
        assert (app.operator.get("gated").status, app.ledger) == ("cancelled", ["free"])


def test_a_run_that_does_not_exist_fails_its_workflow(app, temporal, call):
    fleet = Fleet(app, temporal, call)
    fleet.worker()
    with pytest.raises(WorkflowFailureError) as raised:
        call(fleet.start("nobody", stored=False).result())
    assert raised.value.cause.cause.type == "NotFound"
