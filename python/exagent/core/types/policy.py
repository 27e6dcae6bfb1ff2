"""What the core needs to know about today's code. It is never stored."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from attrs import Factory, field, frozen

from exagent.core.types.events import NO_HOOKS, Hooking, NodeKind, Rules
from exagent.core.types.ledger import Amount, Limits
from exagent.values.messages import Effect, Message
from exagent.values.normalise import Json

Definition: TypeAlias = tuple[NodeKind, str]


@frozen(kw_only=True)
class ToolPolicy:
    contract: str
    """A digest of the tool's schema, version and effect class, and of when it asks."""
    schema: Json = None
    effect: Effect = "write"
    retries: int = 2
    concurrent: bool = False
    max_picodollars: int = 0
    settle_ms: int | None = None
    """None if the tool has no reconciler."""
    mend: Callable[[Json], Json] = lambda given: given
    """Gives what the model clearly meant, or else the same object. It must be pure and quick."""
    validate: Callable[[Json], Json] | None = lambda args: args
    """Gives the arguments with their defaults, or raises `ModelRetry`. It must be pure and quick.
    With None, the driver is asked to `Validate` instead, and says whether each call is gated."""
    gated: bool = False
    delegate: Definition | None = None
    """The node that carries the call out, on its one argument."""
    aliases: tuple[str, ...] = ()
    """Other names that permissions may know it by, if it had to be renamed."""
    hold: Amount = field(init=False)

    @hold.default
    def _hold(self) -> Amount:
        return Amount(1, 0, 1, int(self.effect != "read"), picodollars=self.max_picodollars)


NO_TOOL = ToolPolicy(contract="", validate=None)


@frozen(kw_only=True)
class Rates:
    """The most that one token can cost, and the most that a request can add, in picodollars."""

    input: int
    output: int
    fees: int = 0
    version: str


@frozen(kw_only=True)
class ModelPolicy:
    name: str
    effect: Effect = "read"
    retries: int = 2
    rates: Rates | None = None
    why_unpriced: str = ""
    max_tokens: int | None = None
    """The output cap that the user has set."""
    default_cap: int | None = None
    """The cap to begin with otherwise, if the provider needs one even where no budget does."""
    preamble_tokens: int = 0
    """An upper bound for what is sent beside the history and any computed instructions."""
    passes: int = 1
    """How often the provider may read a request and write up to its cap, between its own tools."""
    added_tokens: int = 0
    """Reserved for what those tools add to the input."""
    with_settings: Callable[[Json], "ModelPolicy"] | None = field(default=None, eq=False)
    """Gives the policy under the settings that a hook has changed. It must be pure and quick."""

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
    max_messages: int | None = None
    max_tokens: int | None = None
    summarisers: tuple[ModelPolicy, ...] = ()
    """The model that sums up what is left out, and its fallbacks."""


@frozen
class StepPolicy:
    key: str
    definition: Definition
    maps: bool = False


@frozen(kw_only=True)
class FlowPolicy:
    steps: tuple[StepPolicy, ...]
    shape: list[str]
    """The same, as lines that a person can compare."""
    helper: StepPolicy | bool = False
    """The selector, merge or test for the last round: a node, or True for a function."""
    width: int = 0
    collects: bool = False
    rounds: int = 0

    @property
    def definitions(self) -> list[Definition]:
        steps = (*self.steps, self.helper)
        return [step.definition for step in steps if isinstance(step, StepPolicy)]


@frozen(kw_only=True)
class NodePolicy:
    limits: Limits = Factory(dict)
    max_steps: int | None = None
    flow: FlowPolicy | None = None
    tools: Mapping[str, ToolPolicy] = Factory(dict)
    model: ModelPolicy | None = None
    fallbacks: tuple[ModelPolicy, ...] = ()
    rules: Rules = Factory(list)
    prepares_requests: bool = False
    """It computes its instructions, or has a hook before the model."""
    hooked: Hooking = NO_HOOKS
    output: str = ""
    """A digest of the output's schema, if it has one."""
    compaction: CompactionPolicy | None = None
    past: Sequence[Message] = ()
    """The earlier messages of the conversation that the run is a turn of."""
    verifies: bool = False
    reports_errors: bool = False
    output_retries: int = 2
    no_progress: int | None = 5

    @property
    def models(self) -> list[ModelPolicy]:
        summarisers = self.compaction.summarisers if self.compaction else ()
        return [model for model in (self.model, *self.fallbacks, *summarisers) if model]

    @property
    def definitions(self) -> list[Definition]:
        """The children that it can open."""
        delegates = [tool.delegate for tool in self.tools.values() if tool.delegate]
        return self.flow.definitions if self.flow else delegates


Policy: TypeAlias = Mapping[Definition, NodePolicy]
