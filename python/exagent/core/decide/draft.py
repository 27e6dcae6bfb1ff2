"""A decision under construction. It never leaves `transition`."""

from exagent._native import digest
from exagent.core.folding.builder import StateBuilder
from exagent.core.reduce import apply
from exagent.core.rules.byte_budget import DETAIL_TEXT
from exagent.core.types.agenda import BLANK
from exagent.core.types.events import Event, Raised, Tick
from exagent.core.types.job import Job
from exagent.core.types.node import ROOT, Node
from exagent.core.types.policy import Definition, NodePolicy, Policy, with_its_tools
from exagent.core.types.state import State
from exagent.core.types.waits import Stall, WaitReason
from exagent.core.types.work import Decision, Work
from exagent.values.errors import InvariantViolated
from exagent.values.normalise import Json
from exagent.values.text import clip


class Draft(StateBuilder):
    """The events and the work of one decision so far, with the state that they lead to.

    Emitting an event can replace a node or a job with a changed copy, so read it from `state` again
    afterwards.
    """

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
        self.stalls: list[Stall] = []
        """The branches that were found unable to move."""
        self.fresh: list[int] = []
        """The nodes that have yet to be visited in this decision, such as new children."""
        self.visited = ROOT
        """The node that is being visited."""
        self.draining = False
        """Whether an ancestor of the node that is being visited admits nothing more."""

    def emit(self, event: Event) -> None:
        apply(self, event)
        self.events.append(event)

    def definition_of(self, node: Node) -> Definition:
        """The key in the policy under which the node's tools are."""
        return with_its_tools(self.policy, node.definition, node.id)

    def policy_of(self, node: Node) -> NodePolicy:
        return self.policy[self.definition_of(node)]

    def wake_at(self, time: int, *, backs_off: bool = False) -> None:
        """Visit the present node again at this time. If it `backs_off`, the run stays running."""
        self.agenda = self.agenda.with_sleeper(self.visited, time, backs_off=backs_off)

    def stall(self, why: WaitReason, detail: str, at: int | None = None) -> None:
        """Note that the visited node cannot move. `at` is the node whose limit is in the way."""
        node = self.visited if at is None else at
        self.stalls.append(Stall(why=why, node=node, detail=clip(detail, DETAIL_TEXT)))

    def request(
        self,
        job: Job,
        why: WaitReason,
        detail: str,
        *,
        approves: str | None = None,
        schema: Json = None,
        disputed: int | None = None,
    ) -> Raised:
        """Make, but do not emit, the event that asks a person about this job."""
        state = self.state
        if why.request is None:
            raise InvariantViolated(f"live: no request can end the wait for {why.reason}")
        prefix = f"{state.lifetime}-{len(state.pending) + len(state.decided) + 1:06}"
        # The checksum keeps a slip in typing an id from naming another request.
        checksum = digest([prefix, job.id, job.attempts, approves])[:6]
        return Raised(
            job=job.id,
            request=f"{prefix}-{checksum}",
            kind=why.request,
            detail=clip(detail, DETAIL_TEXT),
            digest=approves,
            schema=schema,
            disputed=disputed,
        )

    @property
    def alarm(self) -> int | None:
        """The next time at which the run must be looked at, even if it has stopped."""
        state, alarm = self.state, self.agenda.alarm
        if state.deadline is None and state.next_expiry is None:
            return alarm
        return min(each for each in (alarm, state.deadline, state.next_expiry) if each is not None)

    def decision(self, *, as_owner: bool) -> Decision:
        going_on = as_owner and self.state.status == "running" and not self.state.halt
        has_news = len(self.events) > 1  # A tick alone is not worth storing.
        events, builder = (self.events, self) if has_news else ([], StateBuilder(self.before))
        builder.state.agenda = self.agenda if going_on else None
        alarm = self.alarm if going_on else None
        if going_on and self.state.grant:
            alarm = min(self.state.lapses_at, alarm or self.state.lapses_at)
        return Decision(events, self.work, alarm, builder.finish())
