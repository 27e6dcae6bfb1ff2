"""Drives exagent runs on Temporal's workers.

Temporal schedules and retries. The journal stays the record of effects, so an activity that is
retried continues its run, and can repeat no write.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from exagent._native import measure
from exagent.async_runtime import AsyncRuntime
from exagent.values.errors import (
    CorruptJournal,
    DefinitionError,
    ExAgentError,
    NotAuthorized,
    NotFound,
    RunConflict,
)
from exagent.values.normalise import normalise
from exagent.values.runs import FINAL, Run

try:
    from temporalio import activity, workflow
    from temporalio.common import RetryPolicy
    from temporalio.exceptions import ActivityError, ApplicationError, CancelledError
except ImportError:
    raise DefinitionError(
        "This needs temporalio: install exagent with its extra `temporal`."
    ) from None

HOPELESS = (NotFound, CorruptJournal, NotAuthorized, RunConflict)
LONGEST_DRIVE = timedelta(days=365)
RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=30))
OUTPUT_BYTES = 256 << 10


@dataclass
class RunRef:
    """A reference to a run that is already stored, for example by `rt.submit`."""

    id: str
    namespace: str = "default"
    poll: float = 300
    """The most seconds between polls of a waiting run. The signal `wake` polls at once."""
    heartbeat: float = 30
    """The seconds without a heartbeat after which Temporal gives the run to another worker."""


@dataclass
class RunResult:
    """A run's status and output, as the activities and the workflow return them."""

    status: str
    reason: str | None
    detail: str
    output: Any = None
    """The output as JSON. It is None if it is too large for Temporal's history: use `rt.get`."""


class Activities:
    """The Temporal activities that drive and cancel runs.

    Give them to a worker as `activities=Activities(rt).all`. `rt` must have the runs' agents.
    """

    def __init__(self, runtime: AsyncRuntime) -> None:
        self._runtime = runtime
        self.all: list[Callable[..., Any]] = [self.drive, self.cancel]

    @activity.defn(name="exagent.drive")
    async def drive(self, ref: RunRef) -> RunResult:
        """Drive the run until it is final or stops.

        Cancelling this activity leaves the run `ready`, which is what a worker's shutdown needs.
        """
        return await self._attend(ref, lambda rt: rt.advance(ref.id))

    @activity.defn(name="exagent.cancel")
    async def cancel(self, ref: RunRef) -> RunResult:
        async def cancel(rt: AsyncRuntime) -> Run[Any]:
            await rt.cancel(ref.id, by="temporal", reason="Its workflow was cancelled.")
            return await rt.advance(ref.id)

        return await self._attend(ref, cancel)

    async def _attend(
        self, ref: RunRef, work: Callable[[AsyncRuntime], Awaitable[Run[Any]]]
    ) -> RunResult:
        async def beat() -> None:
            while True:
                activity.heartbeat()
                await asyncio.sleep(ref.heartbeat / 4)

        beating = asyncio.create_task(beat())
        try:
            run = await work(self._runtime.scoped(ref.namespace))
        except ExAgentError as error:
            # Errors outside `HOPELESS` are retried: a deploy may fix one such as missing code.
            is_hopeless = isinstance(error, HOPELESS)
            raise ApplicationError(
                str(error), type=type(error).__name__, non_retryable=is_hopeless
            ) from None
        finally:
            beating.cancel()
        output = normalise(run.output) if run.status == "succeeded" else None
        return RunResult(
            status=run.status,
            reason=run.reason,
            detail=run.detail,
            output=output if measure(output) <= OUTPUT_BYTES else None,
        )


# The sandbox is off because it cannot reload a native module. That is safe, because the workflow is
# deterministic and has no outside state.
@workflow.defn(name="exagent.run", sandboxed=False)
class RunWorkflow:
    """A Temporal workflow that drives one run, and ends when the run is final.

    While the run waits for a person, the workflow occupies no worker.
    """

    def __init__(self) -> None:
        self._is_woken, self._last = False, RunResult("ready", reason=None, detail="")

    @workflow.run
    async def run(self, ref: RunRef) -> RunResult:
        try:
            return await self._follow(ref)
        except (asyncio.CancelledError, ActivityError) as error:
            if isinstance(error, ActivityError) and not isinstance(error.cause, CancelledError):
                raise
            await asyncio.shield(_execute("exagent.cancel", ref))
            raise

    @workflow.signal
    def wake(self) -> None:
        """Continue the run without waiting for the next poll. Send this signal after a decision."""
        self._is_woken = True

    @workflow.query
    def status(self) -> RunResult:
        return self._last

    async def _follow(self, ref: RunRef) -> RunResult:
        pause = 1.0
        while not workflow.info().is_continue_as_new_suggested():
            self._is_woken = False
            self._last = await _execute("exagent.drive", ref)
            if self._last.status in FINAL:
                return self._last
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._is_woken, timeout=min(pause, ref.poll))
            pause = 1 if self._is_woken else min(2 * pause, ref.poll)
        return workflow.continue_as_new(ref)


async def _execute(name: str, ref: RunRef) -> RunResult:
    result: RunResult = await workflow.execute_activity(
        name,
        ref,
        result_type=RunResult,
        start_to_close_timeout=LONGEST_DRIVE,
        heartbeat_timeout=timedelta(seconds=ref.heartbeat),
        retry_policy=RETRIES,
    )
    return result
