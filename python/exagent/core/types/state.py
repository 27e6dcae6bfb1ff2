"""The state of a run, which is the fold of its journal.

A run is a tree of nodes. An open agent or tool has a batch of jobs: one model request, the tool
calls of one response, or one verification. A job is carried out by attempts, each an effect with an
intent and an outcome, or else by a child node. A flow has only children.
"""

import math
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from attrs import Factory, field, frozen
from rpds import HashTrieMap, HashTrieSet

from exagent.core.types.agenda import Agenda
from exagent.core.types.copy_on_write import Editable, editable
from exagent.core.types.events import Decided, Declined, Granted, Halted, Raised, Sealed
from exagent.core.types.job import Job, ParentJob, ToolJob
from exagent.core.types.ledger import Amount, Limits, Use
from exagent.core.types.node import ROOT, AgentNode, Arrival, Node
from exagent.values.errors import IllegalEvent
from exagent.values.log import Log
from exagent.values.normalise import Json
from exagent.values.runs import FINAL, DecisionInfo, Request, Status
from exagent.values.type_notes import Types

Charges: TypeAlias = dict[tuple[int, str], Amount]
"""What was spent on each day since the epoch, by each model. Tools have "" for a model."""


class Stop(NamedTuple):
    """What tells a new stop from a return to the same one, as after another try at an outage."""

    status: Status
    reason: str | None
    is_looping: bool
    job_count: int
    retries: int


@frozen(kw_only=True)
class Pending:
    """A request that waits for a person's decision."""

    raised: Raised
    request: Request
    """The request as users see it."""
    after_end: bool
    """Whether every unknown attempt of the job had ended when the request was raised."""


@editable
class State(Editable):
    """Everything that is known about one run. It is frozen: `reduce` gives the next one."""

    id: str = ""
    lifetime: str = ""
    """Tells this run from any earlier one that had its id. It is empty until the run is created."""
    context: Json = None
    context_types: Types = None
    deadline: int | None = None
    trace: str | None = None
    parent: str | None = None
    """The conversation or session that the run is a turn of."""
    labels: dict[str, str] = Factory(dict)
    imported_digest: str = ""
    """A digest of the history that it was begun with, if any."""
    starts_at: int | None = None
    """The time that it was submitted for, until an owner has found that it has come."""

    # Its `ctx.state`
    user_state: Json = Factory(dict)
    first_user_state: Json = Factory(dict)
    patches: int = 0
    """How many calls have changed it."""
    patched_at: "HashTrieMap[str, int]" = HashTrieMap()
    """For each of its keys: what `patches` was after the latest change under that."""

    # Why it has stopped, or is about to
    status: Status = "ready"
    reason: str | None = None
    detail: str = ""
    alarm: int | None = None
    """When resuming would help, even if nobody has acted."""
    stopped_ms: int = 0
    """When it last stopped, on the wall clock."""
    stopped_at: int = ROOT
    """The node that the run waits for, or whose limit is in the way."""
    last_stop: tuple[int, Stop] | None = None
    """Its latest stop other than `ready`, and the number of the decision that first came to it."""
    halt: Halted | None = None
    """A cancel, a deadline or a safety violation. It ends the run once nothing is in flight."""
    retries: int = 0
    """How often it has failed and been retried."""
    sealed: Sealed | None = None
    owes_outcome: bool = False
    """Whether it is a background call whose conversation has yet to take its outcome."""

    # Its owner
    owner: str = ""
    fence: int = 0
    """How many owners the run has had. The store refuses commits under an earlier fence."""
    crashes: int = 0
    """How often the run has been taken from a lost owner since a job last finished."""
    crashes_in_looking: int = 0
    """Those with only a reconciler in flight. They no longer count once it has answered."""

    # Its clocks, in milliseconds
    now: int = 0
    """The wall clock at the latest decision, whoever made it."""
    owner_wall_ms: int = 0
    """The owner's wall clock at its latest decision."""
    owner_steady_ms: int = 0
    """The owner's monotonic clock at the same moment."""
    active_ms: int = 0
    """How long it has had an owner, and has not been resting. `Budget(seconds=)` limits this."""

    # The limits that belong to the whole run
    byte_limit: int = 0
    slot: int = 0
    """The bytes that every effect reserves for its result."""
    bytes: int = 0
    """An upper bound for what the journal holds."""
    reserved_bytes: int = 0
    """The bytes that open nodes and jobs have set aside."""
    step_floor: int = 0
    """The steps that `extend` has granted. No agent's `max_steps` counts as lower than this."""
    max_steps: dict[str, int | None] = Factory(dict)
    """The lowest `max_steps` that code has given each agent below the root, by name."""
    unlifted: frozenset[str] = frozenset()
    """The agents to which `step_floor` does not apply, because a deploy has since lowered them."""

    asked: Limits = Factory(dict)
    """The lowest limits that its callers have given. Only lower ones change anything."""

    # Its accounts
    accounts: tuple[str, ...] = ()
    grant: Granted | None = None
    """The grant that new work draws on."""
    lapses_at: int = 0
    """When the owner is to relinquish that grant."""
    grants: "HashTrieMap[str, dict[str, Use]]" = HashTrieMap()
    """What has become of every grant, by its id and then by account."""
    declined: "HashTrieMap[int, tuple[Declined, int]]" = HashTrieMap()
    """For each node that an account has declined: why, and when to ask again.

    That time is 0 for what an earlier owner was told, which is kept until the account grants more.
    """
    declines: int = 0
    """How many owners in a row have been declined. Each makes the wait for the next longer."""

    # Its usage
    charges: Charges = Factory(dict)
    tallied: Charges = Factory(dict)
    """Those that it had when it last had no owner, which are in the store's totals."""

    # What has happened outside
    changes: int = 0
    """How often a write may have landed, or the run has changed owners. What a predicate or a hook
    said of a call holds only while this stays the same."""
    alone: int | None = None
    """The latest job to have started among those that run alone."""
    alone_at: int = 0
    """What `changes` was when such a job last ended."""
    doubted: "HashTrieSet[int]" = HashTrieSet()
    """The jobs that have doubts, or that are done while a retry is still in flight."""

    # Its tree
    decisions: int = 0
    """How many decisions have been stored."""
    nodes: "HashTrieMap[int, Node]" = HashTrieMap()
    jobs: "HashTrieMap[int, Job]" = HashTrieMap()
    """The jobs of the present batches, and older ones with an attempt in flight or in doubt."""
    job_count: int = 0
    shapes: "HashTrieMap[str, list[str]]" = HashTrieMap()
    """The steps of each flow, by its name. No later code may change them under this run."""

    # Its waits and signals
    open_waits: int = 0
    signals: "HashTrieMap[str, tuple[Arrival, ...]]" = HashTrieMap()
    """The signals of each name that no wait has taken, oldest first."""
    signal_ids: "HashTrieSet[tuple[str, str]]" = HashTrieSet()
    """The name and the id of every signal that has come with an id."""

    # Its requests, by id
    pending: "HashTrieMap[str, Pending]" = HashTrieMap()
    decided: "HashTrieMap[str, Decided | None]" = HashTrieMap()
    """The requests that are over. One that was withdrawn, and not decided, has None."""
    verdicts: Log[DecisionInfo] = Log()
    expiries: "HashTrieMap[int, int]" = HashTrieMap()
    """How many of the open requests expire at each time."""
    next_expiry: int | None = None

    agenda: Agenda | None = field(default=None, eq=False, repr=False)
    """The owner's cache of which nodes to visit. It is never stored."""

    @property
    def root(self) -> Node:
        return self.nodes[ROOT]

    @property
    def is_resting(self) -> bool:
        """Whether it has a wait, and nothing in flight."""
        return self.open_waits > 0 and not self.root.in_flight

    @property
    def may_retry(self) -> bool:
        return self.status == "failed" and not (self.halt or self.sealed)

    @property
    def is_over(self) -> bool:
        """Whether it has ended for good, so that not even a retry can move it."""
        return self.status in FINAL and not self.may_retry

    def agent(self, id: int) -> AgentNode:
        """The node with this id, which must be an agent."""
        if not isinstance(node := self.nodes[id], AgentNode):
            raise IllegalEvent(f"node {id} of run {self.id!r} is not an agent")
        return node

    def tool_job(self, id: int) -> ToolJob:
        """The job with this id, which must be a tool call."""
        if not isinstance(job := self.jobs[id], ToolJob):
            raise IllegalEvent(f"job {id} of run {self.id!r} is not a tool call")
        return job

    def parent_job(self, id: int) -> ParentJob:
        """The job with this id, which must be one that can have children."""
        if not isinstance(job := self.jobs[id], ParentJob):
            raise IllegalEvent(f"job {id} of run {self.id!r} can have no children")
        return job

    def steps_allowed(self, node: Node) -> float:
        """An agent's `max_steps`, as `extend` has lifted it."""
        floor = 0 if node.scope + node.name in self.unlifted else self.step_floor
        return math.inf if node.max_steps is None else max(node.max_steps, floor)

    def lineage(self, node: Node) -> list[Node]:
        """The node, and then each of its ancestors."""
        nodes = [node]
        while node.parent is not None:
            nodes.append(node := self.nodes[node.parent])
        return nodes

    def elapsed(self, node: Node) -> int:
        """The milliseconds that count against the node's `seconds`.

        A child is charged only while it has effects in flight, so its waits cost it nothing.
        """
        if node.id == ROOT:
            return self.active_ms
        return node.busy_ms + (self.active_ms - node.busy_since if node.in_flight else 0)

    def open_children(self, node: Node) -> list[Node]:
        if not node.open_children:
            return []
        # The search begins with the newest, which are the most likely to be open.
        children = (self.nodes[id] for id in reversed(node.children))
        found = islice((child for child in children if child.status == "open"), node.open_children)
        return [*found][::-1]

    def open_subtree(self, node: Node) -> list[Node]:
        """The open nodes at and below this one, with children before their parents."""
        below = [each for child in self.open_children(node) for each in self.open_subtree(child)]
        return [*below, node] if node.status == "open" else []

    def path(self, node: Node) -> str:
        return "/".join(reversed([each.label for each in self.lineage(node)]))

    def batch(self, node: Node) -> list[Job]:
        return [*map(self.jobs.__getitem__, node.jobs)]

    def calls(self, node: Node) -> list[ToolJob]:
        """The node's batch if that is one of tool calls, and otherwise nothing."""
        batch: list[Any] = [*map(self.jobs.__getitem__, node.jobs)]
        return batch if batch and isinstance(batch[0], ToolJob) else []

    def all_jobs(self) -> list[Job]:
        return sorted(self.jobs.values(), key=lambda job: job.id)

    def key(self, job: Job) -> str:
        """The job's idempotency key, which is the same for all its attempts."""
        return f"{self.lifetime}-{job.id}"


EMPTY = State()
"""The state before a run's first event."""
