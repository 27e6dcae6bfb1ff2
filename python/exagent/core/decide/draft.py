"""A decision under construction. It never leaves `transition`."""

from exagent._native import digest
from exagent.core.folding.builder import StateBuilder
from exagent.core.reduce import apply
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.types.agenda import BLANK
from exagent.core.types.events import Event, Raised, Stopped, Tick
from exagent.core.types.policy import Policy
from exagent.core.types.state import ROOT, Job, State
from exagent.core.types.work import Decision, Work
from exagent.values.normalise import Json
from exagent.values.runs import RequestKind, Status
from exagent.values.text import clip


class Draft(StateBuilder):
    """A node or job that was read before an event may be out of date after it: read it again."""

    __slots__ = (
        "agenda",
        "before",
        "draining",
        "events",
        "fresh",
        "policy",
        "stalls",
        "visited",
        "work",
    )

    def __init__(self, state: State, tick: Tick, policy: Policy) -> None:
        StateBuilder.__init__(self, state)
        apply(self, tick)
        self.before = state
        self.policy = policy
        self.events: list[Event] = [tick]
        self.work: list[Work] = []
        self.agenda = state.agenda or BLANK
        self.stalls: list[Stopped] = []
        """Why each branch that cannot move cannot."""
        self.fresh: list[int] = []
        """Nodes that are still to have their first visit."""
        self.visited = ROOT
        self.draining = False
        """Whether an ancestor of the node that is being visited admits nothing more."""

    def emit(self, event: Event) -> None:
        apply(self, event)
        self.events.append(event)

    def wake_at(self, time: int, *, backs_off: bool = False) -> None:
        self.agenda = self.agenda.with_sleeper(self.visited, time, backs_off=backs_off)

    def stall(self, status: Status, reason: str, detail: str, at: int | None = None) -> None:
        """`at` is the node whose limit is in the way, if it is not the one being visited."""
        node = self.visited if at is None else at
        self.stalls.append(Stopped(status, reason, clip(detail, DETAIL_TEXT), None, node))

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

    @property
    def alarm(self) -> int | None:
        alarm, deadline = self.agenda.alarm, self.state.deadline
        return deadline if alarm is None else alarm if deadline is None else min(alarm, deadline)

    def decision(self, *, as_owner: bool) -> Decision:
        going_on = as_owner and self.state.status == "running" and not self.state.halt
        # A tick alone is not worth storing.
        events, builder = (
            (self.events, self) if len(self.events) > 1 else ([], StateBuilder(self.before))
        )
        builder.state.agenda = self.agenda if going_on else None
        return Decision(events, self.work, self.alarm if going_on else None, builder.finish())
