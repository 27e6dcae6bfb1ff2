"""Checks each call of a model, tool or reconciler at the moment when it starts."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from exagent.core import Event, State
from exagent.core.audit.pairs import check_pairs
from exagent.core.types import events
from exagent.definitions.context import Context
from exagent.testing.simulation.process import EPOCH, LEASE, Process
from exagent.values.errors import InvariantViolated
from exagent.values.messages import ModelRequest
from exagent.values.normalise import Json

if TYPE_CHECKING:
    from exagent.testing.simulation.world import World

OLDEST_LOOK_MS = LEASE * 1000 // 2
LONGEST_QUEUE_MS = 100
EXCLUDED = "zed"
"""Whom the policies of these worlds exclude."""


class Starts:
    """The calls of a process are told apart by their idempotency keys. A model's have none."""

    def __init__(self, world: "World") -> None:
        self._world, self._require = world, world.witness.require
        self._unused: Counter[tuple[Process, str]] = Counter()
        """The intents that no call has started under."""
        self._admitted: dict[tuple[Process, str], State] = {}
        self._halted_ms: int | None = None
        self._has_looked: object = None
        """The last call to a thread in which the store was asked for news."""
        self.contracts: dict[str, str] = {}
        """The version of the tool that each request for approval is about."""
        self.approved: list[tuple[str, str | None, Json, str]] = []
        """The key, the version of the tool and the arguments of each approval, and its giver."""

    def committed(self, process: Process, event: Event, state: State) -> None:
        if isinstance(event, events.Halted) and self._halted_ms is None:
            self._halted_ms = self._world.ms
        elif isinstance(event, events.Raised) and event.kind == "approval":
            checked = state.tool_job(event.job).checked
            self.contracts[event.request] = checked.contract if checked else ""
        elif isinstance(event, events.Intent):
            job = state.jobs[event.job]
            call = process, "" if job.kind == "model" else state.key(job)
            self._unused[call] += 1
            self._admitted[call] = state

    def looked(self, process: Process) -> None:
        self._has_looked = process.doing

    def invoked(
        self,
        ctx: Context[Process],
        contract: str | None = None,
        args: Any = None,
        approvers: int = 1,
    ) -> None:
        """A tool or a reconciler has been called. One that needs approval says what with."""
        self._check(ctx.deps, ctx.idempotency_key)
        call = ctx.idempotency_key, contract, args
        people = {each[3].lower().replace(" ", "") for each in self.approved if each[:3] == call}
        is_approved = len(people - {EXCLUDED}) >= approvers
        self._require(is_approved or not contract, f"approved: too few have approved {args}")

    def model_invoked(self, process: Process, request: ModelRequest) -> None:
        self._check(process, "")
        try:
            check_pairs(request.messages)
        except InvariantViolated as violation:
            self._require(False, str(violation))

    def _check(self, process: Process, key: str) -> None:
        world, require = self._world, self._require
        world.note(
            "called", process, key=key, name=f"job {key.split('-')[1]}" if key else "a model"
        )
        self._unused[process, key] -= 1
        if self._unused[process, key] < 0:
            require(False, "intent-first: a call has started with no intent")
            return
        then, halted_ms = self._admitted[process, key], self._halted_ms
        require(process.name not in world.declared, "silent: it was declared dead")
        require(then.fence == world.state.fence, "timely: a deposed owner has started a call")
        is_late = then.deadline is not None and EPOCH + world.ms >= then.deadline
        require(not is_late, "timely: a call has started after the deadline")
        is_heeded = halted_ms is None or world.ms - halted_ms <= OLDEST_LOOK_MS
        require(is_heeded, "timely: a call has started long after a cancel")
        if (call := process.doing) and process.awake_ms - call.submitted_at > LONGEST_QUEUE_MS:
            require(self._has_looked is call, "timely: a call that waited has not looked again")
