"""The policy is what `transition` needs to know about today's code. It is never stored."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from attrs import Factory, field, frozen

from exagent._native import digest
from exagent.core.types.events import NO_HOOKS, Handling, Hooking, NodeKind, Rules
from exagent.core.types.job import Write
from exagent.core.types.ledger import Amount, Limits
from exagent.core.types.terms import Terms
from exagent.values.digits import with_digits
from exagent.values.messages import Cut, Effect, Message, ToolCall
from exagent.values.normalise import Json, normalise
from exagent.values.text import clip

Definition: TypeAlias = tuple[NodeKind, str]
"""The kind and the name of an agent, tool or flow, by which a stored node finds today's code."""

COLLECTS = "on_error=collect"
"""The line in the shape of a flow that collects its children's failures."""
MAX_PARTS = 100
DEFAULT_CAP = 8192
"""The output tokens that are reserved when the agent's settings give no `max_tokens`."""


@frozen(kw_only=True)
class ToolPolicy:
    """What the core knows about one tool."""

    contract: str
    """A digest of the version of the tool. An approval holds only while this stays the same."""
    parts: Mapping[str, str] = Factory(dict)
    """A short digest of each thing that `contract` covers, by name, to say which has changed."""
    schema: Json = None
    description: str = ""
    effect: Effect = "write"
    retries: int = 2
    last_wait_ms: int = 0
    """The least wait before the last of those retries."""
    concurrent: bool = False
    repeatable: bool = False
    """Whether a model may make the same write again unasked."""
    max_picodollars: int = 0
    settle_ms: int | None = None
    """How long after an attempt has ended its write can still land.

    None if there is no reconciler.
    """
    mend: Callable[[Json], Json] = lambda given: given
    """Repairs a model's slips in the arguments, or returns the same object. It must be pure."""
    validate: Callable[..., Json] | None = lambda args, types=None: args
    """Returns the arguments with their defaults, or raises `ModelRetry`. It must be pure and quick.
    Arguments that have types get those as a second value. If this is None, the driver is asked to
    `Validate`, and says whether each call is gated."""
    gated: bool = False
    """Whether every call needs approval."""
    terms: Terms | None = None
    """Those of every call that `validate` passes."""
    starts_writes: bool = False
    """Whether it is no write but its children may write, as a delegate's may."""
    judges: bool = False
    """Whether `Validate` looks at the world, as a predicate or a hook may. It is then asked for
    again when a call is due, if a write has landed or the run has stopped since."""
    delegate: Definition | None = None
    """The agent or flow that carries the call out, with the call's one argument as its input."""
    reports_exhaustion: bool = False
    """Whether the model is told when the delegate's own budget is spent, and the run goes on."""
    handling: Handling | None = None
    model_retries: float | None = None
    """How many steps in a row may call it wrongly. If None, only the same mistake counts."""
    background: bool = False
    aliases: tuple[str, ...] = ()
    """Other names that permissions may know the tool by, if it had to be renamed."""
    reservation: Amount = field(init=False)

    @reservation.default
    def _reservation(self) -> Amount:
        effects = int(self.effect != "read")
        return Amount(slots=1, tool_calls=1, effects=effects, picodollars=self.max_picodollars)

    @property
    def is_shared(self) -> bool:
        """Whether a call may run at the same time as its neighbours in a batch."""
        if self.handling and (self.handling.is_final or self.handling.hands_to):
            return False
        return self.concurrent or (
            self.effect == "read" and not (self.judges and self.starts_writes)
        )

    @property
    def runs_alone(self) -> bool:
        """Whether a call waits for all others like it in the run, so as to be judged by them."""
        return self.judges and self.effect != "read" and not self.concurrent

    def mended(self, call: ToolCall) -> Json:
        """The call's arguments after `mend`. They are the same object if nothing was changed."""
        if call.digits is None:
            return self.mend(call.args)
        exact = normalise(self.mend(with_digits(call.args, call.digits)))
        return call.args if exact == call.args else exact


def last_wait_ms(effect: Effect, retries: int | None = None) -> int:
    """A read that has the default retries outlasts a blip of two seconds."""
    return 2500 if effect == "read" and retries is None else 0


def fingerprints(parts: Mapping[str, Json]) -> dict[str, str]:
    """What `ToolPolicy.parts` has for these values. Past `MAX_PARTS`, they share one entry."""
    items = [*parts.items()]
    if rest := dict(items[MAX_PARTS:]):
        items[MAX_PARTS:] = [("other code that it reaches", rest)]
    return {clip(name, 100): digest(value)[:8] for name, value in items}


NO_TOOL = ToolPolicy(contract="", validate=None)
"""Stands in for a tool that a model has called, but that does not exist."""


@frozen(kw_only=True)
class Rates:
    """The most that one token can cost, and the most that a request can add, in picodollars."""

    input: int
    output: int
    fees: int = 0
    version: str


@frozen(kw_only=True)
class ModelPolicy:
    """What the core knows about one model."""

    name: str
    effect: Effect = "read"
    retries: int = 2
    rates: Rates | None = None
    why_unpriced: str = ""
    account: str | None = None
    max_tokens: int | None = None
    """The output cap that the user has set."""
    default_cap: int | None = None
    """The first cap when the user has set none, if the provider always needs one."""
    preamble_tokens: int = 0
    """An upper bound for what is sent beside the history and any computed instructions."""
    passes: int = 1
    """How often the provider may read a request and write up to its cap, between its own tools."""
    added_tokens: int = 0
    """The input tokens that are reserved for what the provider's own tools add."""
    with_settings: Callable[[Json], "ModelPolicy"] | None = field(default=None, eq=False)
    """Returns the policy under the settings that a hook has changed. It must be pure."""

    def reservation(self, input_bound: int, cap: int) -> Amount:
        """The most that a request can come to."""
        rates, output = self.rates, cap * self.passes
        input = input_bound * self.passes + self.added_tokens
        price = input * rates.input + output * rates.output + rates.fees if rates else 0
        return Amount(
            slots=1,
            steps=1,
            input_tokens=input,
            output_tokens=output,
            picodollars=price,
            unpriced=0 if rates else 1,
        )


@frozen(kw_only=True)
class CompactionPolicy:
    """When an agent's history is too long to show whole."""

    max_messages: int | None = None
    max_tokens: int | None = None
    summarisers: tuple[ModelPolicy, ...] = ()
    """The model that sums up what is left out, and its fallbacks."""


@frozen
class StepPolicy:
    """One step or branch of a flow."""

    key: str
    definition: Definition
    maps: bool = False
    """Whether a function computes the step's input."""


@frozen(kw_only=True)
class FlowPolicy:
    """What the core knows about one flow."""

    steps: tuple[StepPolicy, ...]
    shape: list[str]
    """The steps as lines of text, which are stored so that a change can be found and shown."""
    helper: StepPolicy | bool = False
    """The flow's selector, merge or `until`: a node, True for a function, or False for none."""
    width: int = 0
    collects: bool = False
    """Whether a child's failure becomes part of the output, and does not fail the flow."""
    rounds: int = 0

    @property
    def definitions(self) -> list[Definition]:
        steps = (*self.steps, self.helper)
        return [step.definition for step in steps if isinstance(step, StepPolicy)]


class Background(NamedTuple):
    """What a turn must know of its conversation in order to send a call to the background."""

    open: Sequence[Write]
    """The calls whose outcomes the model has yet to read."""
    room: int
    """How many more it may send."""


@frozen(kw_only=True)
class NodePolicy:
    """What the core knows about one agent, tool or flow."""

    limits: Limits = Factory(dict)
    max_steps: int | None = None
    flow: FlowPolicy | None = None
    tools: Mapping[str, ToolPolicy] = Factory(dict)
    model: ModelPolicy | None = None
    fallbacks: tuple[ModelPolicy, ...] = ()
    rules: Rules = Factory(list)
    prepares_requests: bool = False
    """Whether the agent computes its instructions, or has a hook before the model."""
    hooked: Hooking = NO_HOOKS
    output: str = ""
    """A digest of the output's schema, if it has one."""
    compaction: CompactionPolicy | None = None
    past: Sequence[Message] = ()
    """The earlier messages of the conversation that the run is a turn of."""
    unknown_writes: Sequence[Write] = ()
    """The calls of earlier runs that a model may not repeat unasked: those that are still unknown,
    and the writes of a session's failed tries at this turn."""
    past_cuts: Mapping[str, Cut] = Factory(dict)
    """The long results in `past`, by the ids of their calls."""
    background: Background | None = None
    """None unless the run is a turn of a conversation."""
    handoffs: Mapping[str, bool] = Factory(dict)
    """For each agent that it may hand off to: whether a filter comes between."""
    lists_tools: bool = False
    """Whether it has toolsets. Each of its nodes then has a policy of its own: see `listed_as`."""
    guards_input: bool = False
    is_one_request: bool = False
    """Whether the agent stands for one request of a loop that a tool runs. Any reply then ends it,
    and no permission names it."""
    verifies: bool = False
    reports_errors: bool = False
    """Whether a tool's failure is told to the model, and does not fail the agent."""
    output_retries: int = 2
    no_progress: int | None = 5
    """After this many identical steps in a row, the run stops for a person."""

    @property
    def models(self) -> list[ModelPolicy]:
        summarisers = self.compaction.summarisers if self.compaction else ()
        return [model for model in (self.model, *self.fallbacks, *summarisers) if model]

    @property
    def definitions(self) -> list[Definition]:
        """The definitions of the children that this node can open, and of its handoffs."""
        delegates = [tool.delegate for tool in self.tools.values() if tool.delegate]
        successors: list[Definition] = [("agent", name) for name in self.handoffs]
        return self.flow.definitions if self.flow else delegates + successors


Policy: TypeAlias = Mapping[Definition, NodePolicy]


def listed_as(definition: Definition, node: int) -> Definition:
    """The key of an agent with the tools that its toolsets have given to this node."""
    return definition[0], f"{definition[1]}@{node}"


def with_its_tools(policy: Policy, definition: Definition, node: int) -> Definition:
    """The key under which the tools of a node are."""
    if policy[definition].lists_tools and (own := listed_as(definition, node)) in policy:
        return own
    return definition
