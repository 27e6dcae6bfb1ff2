"""The state of a run: the fold of its journal.

A run is a tree of nodes. An open agent or tool has a batch of jobs: one model request, the tool
calls of one response, or one verification. A job is carried out by attempts, each an effect with an
intent and an outcome, or else by a child node. A flow has only children.
"""

from itertools import islice
from typing import Literal

from attrs import Factory, field, frozen
from rpds import HashTrieMap, HashTrieSet

from exagent.core.types.agenda import Agenda
from exagent.core.types.copy_on_write import editable
from exagent.core.types.events import (
    NO_HOOKS,
    Checked,
    Compacted,
    Computed,
    Decided,
    Halted,
    Hooking,
    Intent,
    ModelIntent,
    NodeKind,
    Raised,
    RequestPrepared,
    Rules,
    Steered,
)
from exagent.core.types.ledger import ZERO, Amount, Limits
from exagent.core.types.results import Refused, Result
from exagent.values.log import Log
from exagent.values.messages import Effect, History, ToolCall, ToolResult
from exagent.values.normalise import Json
from exagent.values.runs import Request, Status

ROOT = 0


@frozen
class Doubt:
    """An attempt that is not a read, and whose outcome is unknown."""

    attempt: int
    effect: Effect
    owner: str
    charged: int
    ended_at: int | None
    ruling: Literal["open", "landed", "not_landed", "disputed"] = "open"
    """A resolved attempt is remembered for as long as it could still prove the ruling wrong."""


@frozen
class Approval:
    digest: str
    contract: str
    edited: Json
    """The arguments that were shown, with the approver's changes, if there were any."""


@editable
class Job:
    id: int
    node: int
    kind: Literal["model", "tool", "verify"]
    call: ToolCall | None = None
    reserved_bytes: int = 0
    """Bytes reserved for what this job may still have to store."""
    checked: Checked | None = None
    gated: bool = False
    """Once a call has had to ask, no change of code lets it run unasked."""
    approval: Approval | None = None
    note: str = ""
    """What the model must be told beside the result."""
    attempts: int = 0
    intent: Intent | None = None
    """The attempt in flight."""
    started_by: str = ""
    last: Result | None = None
    """What the latest attempt came to, until it has been dealt with."""
    last_at: int = 0
    failures: int = 0
    cut: int = 0
    """The cap that its latest reply spent, if that was cut off."""
    doubts: tuple[Doubt, ...] = ()
    consulted: tuple[int, bool] | None = None
    """The fence under which the reconciler was last asked, and whether it was trusted."""
    finding: Result | None = None
    """The reconciler's last answer, if that settled nothing."""
    cleared: int = 0
    """How often it has failed and the reconciler found that nothing landed."""
    request: str | None = None
    answers: tuple[Json, ...] = ()
    children: "HashTrieMap[str | None, int]" = HashTrieMap()
    """The nodes that work for this call, by key."""
    open_children: int = 0
    waiting: bool = False
    """In flight, but without its slot."""
    done: bool = False
    result: ToolResult | None = None
    awaits_hooks: bool = False
    """Done, but it waits for the agent's hooks."""
    veto: Refused | None = None
    """A hook has failed on it, so it stays held."""
    prompt: ModelIntent | None = None
    """The latest, since a person last asked for another try."""
    overflows: int = 0
    had_outage: bool = False
    """Some model was down in a way that time may mend."""

    @property
    def unknown(self) -> list[Doubt]:
        return [doubt for doubt in self.doubts if doubt.ruling == "open"]

    def doubt(self, attempt: int) -> Doubt | None:
        return next((doubt for doubt in self.doubts if doubt.attempt == attempt), None)

    @property
    def given(self) -> Json:
        """The arguments before validation."""
        hooked = self.checked and self.checked.given
        return self.call and self.call.args if hooked is None else hooked

    @property
    def args(self) -> Json:
        """The arguments that the tool would be given."""
        given, changes = self.given, self.checked and self.checked.args
        return given | changes if changes else given


@editable
class Node:
    id: int
    parent: int | None
    kind: NodeKind
    name: str
    input: Json
    limits: Limits
    max_steps: int | None
    rules: Rules
    key: str | None = None
    job: int | None = None
    scope: str = ""
    width: int = 0
    output_contract: str = ""
    busy_ms: int = 0
    """The time that it has had effects in flight, up to the run's active time `busy_since`."""
    busy_since: int = 0
    status: Literal["open", "succeeded", "failed"] = "open"
    output: Json = None
    evidence: Json = None
    reason: str | None = None
    detail: str = ""
    jobs: range = range(0)
    unfinished: int = 0
    spent: Amount = ZERO
    """With `held`: the totals of this node and all below it."""
    reserved: Amount = ZERO
    steps: int = 0
    """This agent's own model requests."""
    responses: int = 0
    spent_cap: int = 0
    """The largest output cap that a response has spent. Later requests get a larger one."""
    history: History = Log()
    history_tokens: int = 0
    """An upper bound, for what a request would show."""
    counted_tokens: int = 0
    """The part of that which a provider has counted."""
    call_ids: "HashTrieSet[str]" = HashTrieSet()
    prepared: RequestPrepared | None = None
    is_prepared: bool = False
    """Whether that is for the coming request."""
    hooked: Hooking = NO_HOOKS
    past: int = 0
    """How many messages of a conversation come before its history."""
    inbox: tuple[Steered, ...] = ()
    heard: tuple[str, ...] = ()
    window: Compacted | None = None
    summary: str = ""
    summarised: int = 0
    """The position up to which the summary stands for the messages."""
    overflows: int = 0
    """Since the last response."""
    objections: int = 0
    strikes: dict[str, int] = Factory(dict)
    """For each tool, in how many turns it was called wrongly since it was last called well."""
    last_turn: Json = None
    repeats: int = 0

    children: Log[int] = Log()
    open_children: int = 0
    busy_children: int = 0
    """Those with an effect in flight at or below them."""
    paused_children: int = 0
    pauses: int = 0
    """How many nodes at or below this one are paused."""
    paused: bool = False
    draining: bool = False
    failed_child: int | None = None
    """The first in definition order."""
    computed: Computed | None = None

    @property
    def definition(self) -> tuple[NodeKind, str]:
        return self.kind, self.scope + self.name

    @property
    def in_flight(self) -> int:
        return self.reserved.slots

    @property
    def recipe(self) -> Json:
        """For rebuilding a typed output."""
        return self.computed.recipe if self.computed else None

    @property
    def label(self) -> str:
        return self.name if self.key in (None, self.name) else f"{self.name}[{self.key}]"


@frozen
class Pending:
    raised: Raised
    request: Request
    after_end: bool
    """Every unknown attempt of the job had ended when this was raised."""


@editable
class State:
    id: str = ""
    lifetime: str = ""
    context: Json = None
    deadline: int | None = None
    trace: str | None = None
    parent: str | None = None
    status: Status = "ready"
    reason: str | None = None
    detail: str = ""
    alarm: int | None = None
    stopped_at: int = ROOT
    halt: Halted | None = None

    owner: str = ""
    fence: int = 0
    crashes: int = 0
    """Takeovers since a job last finished."""

    now: int = 0
    owner_wall_ms: int = 0
    """With `steady`: the owner's clocks at its last decision."""
    owner_steady_ms: int = 0
    active_ms: int = 0

    byte_limit: int = 0
    slot: int = 0
    bytes: int = 0
    """An upper bound of what the journal holds."""
    reserved_bytes: int = 0
    """The bytes reserved by open nodes and jobs."""
    step_floor: int = 0
    """No agent's `max_steps` counts as lower than the steps that `extend` granted."""

    nodes: "HashTrieMap[int, Node]" = HashTrieMap()
    jobs: "HashTrieMap[int, Job]" = HashTrieMap()
    """Those in a batch, and finished ones that still have an attempt in flight or in doubt."""
    job_count: int = 0
    pending: "HashTrieMap[str, Pending]" = HashTrieMap()
    decided: "HashTrieMap[str, Decided | None]" = HashTrieMap()
    """Requests that are over. One that was withdrawn has None."""
    shapes: "HashTrieMap[str, list[str]]" = HashTrieMap()
    agenda: Agenda | None = field(default=None, eq=False, repr=False)

    @property
    def root(self) -> Node:
        return self.nodes[ROOT]

    def lineage(self, node: Node) -> list[Node]:
        """The node, then each of its ancestors."""
        nodes = [node]
        while node.parent is not None:
            nodes.append(node := self.nodes[node.parent])
        return nodes

    def elapsed(self, node: Node) -> int:
        """A child's time runs only with its effects, so its waits are free whatever others do."""
        if node.id == ROOT:
            return self.active_ms
        return node.busy_ms + (self.active_ms - node.busy_since if node.in_flight else 0)

    def open_children(self, node: Node) -> list[Node]:
        """Found from the end, where the open ones mostly are."""
        if not node.open_children:
            return []
        children = (self.nodes[id] for id in reversed(node.children))
        found = islice((child for child in children if child.status == "open"), node.open_children)
        return [*found][::-1]

    def open_subtree(self, node: Node) -> list[Node]:
        """The open nodes at and below this one, children before their parents."""
        below = [each for child in self.open_children(node) for each in self.open_subtree(child)]
        return [*below, node] if node.status == "open" else []

    def path(self, node: Node) -> str:
        return "/".join(reversed([each.label for each in self.lineage(node)]))

    def batch(self, node: Node) -> list[Job]:
        return [*map(self.jobs.__getitem__, node.jobs)]

    def all_jobs(self) -> list[Job]:
        return sorted(self.jobs.values(), key=lambda job: job.id)

    def key(self, job: Job) -> str:
        """The idempotency key."""
        return f"{self.lifetime}-{job.id}"


EMPTY = State()
