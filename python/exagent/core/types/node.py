"""A node is one agent, tool, flow or wait in the tree of a run."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from attrs import Factory
from rpds import HashTrieMap, HashTrieSet

from exagent.core.types.copy_on_write import Editable, editable
from exagent.core.types.events import (
    NO_HOOKS,
    Assigned,
    Compacted,
    Computed,
    Hooking,
    Needs,
    NodeKind,
    RequestPrepared,
    Rules,
    Signalled,
    Source,
    Steered,
)
from exagent.core.types.job import Job, Write
from exagent.core.types.ledger import ZERO, Amount, Limits
from exagent.core.types.results import Omitted, Returned
from exagent.values.log import Log
from exagent.values.messages import OUTPUT_TOOL, CallStatus, Cut, History, ModelResponse, ToolCall
from exagent.values.normalise import Json
from exagent.values.type_notes import Types

ROOT = 0
"""The id of a run's first node."""


class Sequel(NamedTuple):
    """What a call that has succeeded asks of its agent, in place of another model request."""

    hands_to: str | None
    answer: Returned | Omitted | None = None


class Detour(NamedTuple):
    """A call that a turn has sent to the background."""

    job: int
    agent: str
    assignment: Assigned
    args: Json
    """The arguments as they were validated."""
    needs: Needs


class Rewind(NamedTuple):
    """Where a node stood before it gave up a batch, so that a retry can put it back there."""

    decision: int
    """The number of the decision in which it did so."""
    batch: range
    history: History
    history_tokens: int
    last_write: Write | None
    is_warned: bool
    sequel: Sequel | None
    jobs: "HashTrieMap[int, Job]" = HashTrieMap()
    """The jobs of that batch which have left the state, as they last were."""


class Strikes(NamedTuple):
    """How one tool was called wrongly since it was last called well."""

    steps: int
    recent: tuple[str, ...]
    """A digest of the arguments of each of the latest of those calls."""
    same: int
    """In how many steps the latest mistake was made."""


class Arrival(NamedTuple):
    """A signal, with the time and the number of the decision that took it in."""

    at: int
    decision: int
    signal: Signalled


@editable
class Node(Editable):
    """A tool or a flow, and all that an agent has in common with those."""

    id: int
    parent: int | None
    kind: NodeKind
    name: str
    definition: tuple[NodeKind, str]
    """Its key in the policy: its kind, and its name after any `scope`. A handoff changes it."""
    input: Json
    input_types: Types = None

    opened_ms: int = 0
    """The wall clock when it was opened."""

    call: ToolCall | None = None
    """The call of a model that it was opened for, which may since have left the state."""
    response: int | None = None
    """For a child of `ctx.run` that carries out a model's call: which response had that call."""
    note: str = ""
    """What that model must be told beside the output, such as that an approver edited the call."""

    # Its place in the tree
    works_for_guard: bool = False
    key: str | None = None
    """What its parent calls it, such as the name of a step. A delegate has none."""
    job: int | None = None
    """The tool call that it works for, if it is a delegate or a child of `ctx.run`."""
    source: Source | None = None
    """Where its input came from, if the journal already held that."""
    scope: str = ""
    """The prefix of its name in the policy, if a `ctx.run` brought its definition."""

    # Its authority, as it was when the node opened or its limits last changed
    limits: Limits = Factory(dict)
    declared: Limits = Factory(dict)
    """The lowest limits that its definition has given. Only lower ones change anything."""
    max_steps: int | None = None
    rules: Rules = Factory(list)
    later_rules: Rules | None = None
    """Those of the agent that it was last handed to, which apply as well."""

    # Its ledger, which includes all the nodes below it
    spent: Amount = ZERO
    reserved: Amount = ZERO
    busy_ms: int = 0
    """How long it has had effects in flight, not counting the present stretch."""
    busy_since: int = 0
    """The run's `active_ms` when the present stretch began."""

    has_written: bool = False
    """Whether a call at or below it has changed the outside world, or may have."""
    last_write: Write | None = None
    """A tool's own call, if that wrote. For an agent, the latest call of an earlier batch that
    wrote, unless the user has spoken since."""

    # Its end
    status: Literal["open", "succeeded", "failed"] = "open"
    closed_ms: int = 0
    """The wall clock when it last ended."""
    output_contract: str = ""
    """A digest of the schema of its output, if that is typed."""
    computed: Computed | None = None
    """What a flow's function last returned, or an agent's validated answer."""
    output: Json = None
    output_types: Types = None
    evidence: Json = None
    reason: str | None = None
    detail: str = ""
    unexpected: bool = False
    """Whether `detail` has the text of an exception, which a model is not to read."""
    rewind: Rewind | None = None

    # Its present batch of jobs, which a flow does not have
    jobs: range = range(0)
    unfinished: int = 0
    hooked: Hooking = NO_HOOKS
    """Which outcomes must wait for hooks."""

    # Its children
    children: Log[int] = Log()
    """A retry may drop a child from these, for another in its place."""
    open_children: int = 0
    busy_children: int = 0
    """How many children have an effect in flight at or below them."""
    draining: bool = False
    """Whether nothing more is admitted below it, because it is about to end."""
    remaps: bool = False
    """After a retry: whether its last child waits while that one's input is computed again."""
    failed_child: int | None = None
    """The first child, in the order of definition, that has failed."""

    # For fans, which are `Parallel` and `Map`, and the nodes below them
    width: int = 0
    """How many children may work at once, or 0 if this is no fan."""
    paused: bool = False
    """Whether it has given up its place in the fans above it while it waits."""
    pauses: int = 0
    """How many nodes at or below it are paused."""
    paused_children: int = 0
    """How many children have a paused node at or below them."""

    @property
    def origin(self) -> tuple[NodeKind, str]:
        """The definition that it was opened with."""
        return self.kind, self.scope + self.name

    @property
    def holder(self) -> str:
        """The name of the agent that has it now."""
        return self.definition[1].removeprefix(self.scope)

    @property
    def label(self) -> str:
        if self.key and self.key.startswith(f"{self.name}#") and self.job is not None:
            return self.key
        return self.name if self.key in (None, self.name) else f"{self.name}[{self.key}]"

    @property
    def in_flight(self) -> int:
        """How many effects are in flight at or below it."""
        return self.reserved.slots

    @property
    def recipe(self) -> Json:
        """What a typed output is rebuilt from, if its JSON alone will not do."""
        return self.computed.recipe if self.computed else None


@editable
class WaitNode(Node):
    """A sleep, or a wait for a signal. Its input is the signal's name and its length, if any."""

    until: int | None = None
    in_place: bool = False
    taken: Arrival | None = None

    @property
    def signal(self) -> str | None:
        name: str | None = self.input["signal"]
        return name

    def begin(self, now: int) -> None:
        self.until = None if self.input["ms"] is None else now + self.input["ms"]


@editable
class AgentNode(Node):
    """A node that has a model and a history."""

    # Its history
    history: History = Log()
    past: int = 0
    """How many messages of a conversation come before `history`."""
    imported: int = 0
    """How many messages of `history` came from its caller."""
    task: int = 0
    """The position of the message that every request shows."""
    restated: tuple[range, ...] = ()
    """The parts of `history` that handoffs' filters have made. Only models read those."""
    cuts: "HashTrieMap[str, Cut]" = HashTrieMap()
    """The results that are too long to show whole, by the ids of their calls."""
    call_ids: "HashTrieSet[str]" = HashTrieSet()
    inbox: tuple[Steered, ...] = ()
    """Steering messages that are to join the history before the next request."""
    heard: tuple[str, ...] = ()
    """The ids of the steering messages that have joined the history."""

    # Its handoffs and guards
    sequel: Sequel | None = None
    has_moved: bool = False
    """Whether it was handed off in this run."""
    responses_of: dict[str, int] = Factory(dict)
    """What `responses` was for each agent when that one handed off."""
    inputs: tuple[Json, ...] = ()
    """What the user has said in this run."""
    inputs_passed: dict[str, int] = Factory(dict)
    """For each agent: how many of those its guard has passed."""
    unpassed: tuple[int, ...] = ()
    """Where `history` has answers that were not accepted, if a guard must pass what people read."""
    answer_passed: tuple[str, ...] = ()
    """The agents whose guards have passed the present answer."""

    # Its background calls
    detours: tuple[Detour, ...] = ()
    assigned: ToolCall | None = None
    """The one call that it is to make, if its run is a background call."""

    # Its writes
    is_warned: bool = False
    """Whether the model has been told that it was repeating `last_write`."""
    found_out: "HashTrieMap[str, bool]" = HashTrieMap()
    """For each call that ended as unknown and was resolved later, by its id: whether it landed."""
    found_out_below: "HashTrieMap[str, bool]" = HashTrieMap()
    """The same for the calls whose children ended as unknown: whether any of those landed."""

    # Its model requests
    steps: int = 0
    """How many requests it has been charged for, not counting those of its children."""
    responses: int = 0
    history_tokens: int = 0
    """An upper bound for the tokens of the history, as the next request would show it."""
    counted_tokens: int = 0
    """The part of `history_tokens` that a provider has counted."""
    spent_cap: int = 0
    """The largest output cap that a response has used up. Later requests get a larger one."""
    prepared: RequestPrepared | None = None
    """The latest computed instructions, with what hooks changed in that request."""
    is_prepared: bool = False
    """Whether `prepared` is for the coming request, and not for an earlier one."""
    prepared_from: Json = None
    """What `ctx.state` was then, from which its toolsets gave the tools of that request."""

    # Compaction
    window: Compacted | None = None
    left_out: Json = ()
    """The writes that lie before the window. See `rules/left_out.py`."""
    summary: str = ""
    summarised: int = 0
    """The position in the history up to which `summary` stands for the messages."""
    overflows: int = 0
    """How often the window was shrunk after an overflow, since the last response."""

    # Signs that it is getting nowhere
    objections: int = 0
    """How many of its answers have been sent back."""
    strikes: dict[str, Strikes] = Factory(dict)
    last_calls: Sequence[tuple[str, Json, CallStatus, Json]] = ()
    """The name, arguments, status and result of each call of the last step."""
    repeats: int = 0
    """How many steps in a row have had those same calls and results."""

    @property
    def proposal(self) -> Json:
        """The answer that is being judged, before any type: a final tool's result, or a text."""
        answer = self.sequel and self.sequel.answer
        return answer.value if isinstance(answer, Returned) else self.history[-1].content

    @property
    def output_call(self) -> ToolCall | None:
        """The call that gives a typed answer, if the latest message is a response that has one."""
        if self.output_contract and type(last := self.history[-1]) is ModelResponse:
            return next((call for call in last.calls if call.name == OUTPUT_TOOL), None)
        return None
