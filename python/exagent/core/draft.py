"""A decision under construction. It never leaves `transition`."""

from exagent._native import digest
from exagent.core.edit import Edit
from exagent.core.events import Event, Raised, Stopped, Tick
from exagent.core.policy import Policy
from exagent.core.reduce import apply
from exagent.core.room import DETAIL_TEXT
from exagent.core.state import Job, State
from exagent.core.work import Decision, Work
from exagent.values.normalise import Json, clip
from exagent.values.runs import RequestKind, Status


class Draft(Edit):
    """A node or job that was read before an event may be out of date after it: read it again."""

    __slots__ = ("alarm", "before", "busy", "events", "policy", "stalls", "work")

    def __init__(self, state: State, tick: Tick, policy: Policy) -> None:
        Edit.__init__(self, state)
        apply(self, tick)
        self.before = state
        self.policy = policy
        self.events: list[Event] = [tick]
        self.work: list[Work] = []
        self.alarm = state.deadline
        self.busy = False
        """A computation or a short wait is under way, so the run must not stop."""
        self.stalls: list[Stopped] = []
        """Why each branch that cannot move cannot."""

    def emit(self, event: Event) -> None:
        apply(self, event)
        self.events.append(event)

    def wake_at(self, time: int) -> None:
        self.alarm = time if self.alarm is None else min(self.alarm, time)

    def stall(self, status: Status, reason: str, detail: str) -> None:
        self.stalls.append(Stopped(status, reason, clip(detail, DETAIL_TEXT)))

    def request(
        self,
        job: Job,
        kind: RequestKind,
        detail: str,
        approves: str | None = None,
        schema: Json = None,
        disputed: int | None = None,
    ) -> Raised:
        """A request with a new id. Its last part keeps a typing slip from naming another one."""
        state = self.state
        prefix = f"{state.lifetime}-{len(state.pending) + len(state.decided) + 1:06}"
        id = f"{prefix}-{digest([prefix, job.id, job.attempts, approves])[:6]}"
        return Raised(job.id, id, kind, clip(detail, DETAIL_TEXT), approves, schema, disputed)

    def decision(self) -> Decision:
        if len(self.events) == 1:
            return Decision([], self.work, self.alarm, self.before)
        return Decision(self.events, self.work, self.alarm, self.finish())
