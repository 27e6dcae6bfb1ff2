"""`Agent`: a model, its instructions and its tools."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from attrs import evolve, field, frozen
from typing_extensions import TypeForm, TypeVar

from exagent._native import digest
from exagent.core import (
    CompactionPolicy,
    Definition,
    Hooking,
    NodePolicy,
    ToolPolicy,
    limits_of,
)
from exagent.core.types.events import Rules
from exagent.core.types.policy import fingerprints
from exagent.definitions.compaction import Compaction
from exagent.definitions.context import Context
from exagent.definitions.declared import Classes, classes_in
from exagent.definitions.delegation import AgentOrFlow, Delegation, Runnable, may_write
from exagent.definitions.guards import Guard, GuardOption
from exagent.definitions.handoffs import Handoff, as_handoffs
from exagent.definitions.hooks import TAKES, Chains, Hooks, as_hooks
from exagent.definitions.model_policies import model_policy
from exagent.definitions.permissions import check_rules, read_rules
from exagent.definitions.reach import Reached, reached_from
from exagent.definitions.signatures import Binder, binder, layers
from exagent.definitions.tool_options import check_name
from exagent.definitions.tool_protocols import Tool, ToolServer
from exagent.definitions.tools import as_tool
from exagent.definitions.toolsets import Toolset
from exagent.definitions.uses import returns_only_none
from exagent.models import Model
from exagent.models.model import CAPS
from exagent.models.names import as_model
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError
from exagent.values.messages import OUTPUT_TOOL, ModelRequest
from exagent.values.normalise import normalise

if TYPE_CHECKING:
    from exagent.definitions.outputs import Output

T_co = TypeVar("T_co", covariant=True, default=str)

Source: TypeAlias = Toolset | ToolServer

NOT_SETTINGS = frozenset({"stream", "n", "extra_headers"})


def _models(models: Iterable[Model | str]) -> tuple[Model, ...]:
    return tuple(map(as_model, [models] if isinstance(models, str | Model) else models))


def _tools(tools: Iterable[Runnable | Source | Callable[..., Any]]) -> tuple[Tool | Source, ...]:
    if not isinstance(tools, Iterable):
        raise DefinitionError(f"tools is a list of tools, not {tools!r}.")
    return tuple(map(_tool, tools))


def _tool(item: Runnable | Source | Callable[..., Any]) -> Tool | Source:
    if isinstance(item, AgentOrFlow):
        return item.as_tool()
    if isinstance(item, Toolset) or (isinstance(item, ToolServer) and not callable(item)):
        return item
    return as_tool(item)


def _copy(mapping: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise DefinitionError(f"permissions and settings are dicts, not {mapping!r}.")
    return dict(mapping or {})


@frozen(eq=False)
class Agent(AgentOrFlow[T_co]):
    """The definition of an agent: a model, its instructions and its tools.

    It holds no state of a run, so any number of runs and runtimes may share it.
    """

    name: str
    model: Model = field(converter=as_model)
    instructions: str | Callable[[Context], str | Awaitable[str]] = field(default="", kw_only=True)
    """Text, or a function of the context that is called before each model request."""
    tools: tuple[Tool | Source, ...] = field(default=(), converter=_tools, kw_only=True)
    handoffs: tuple[Handoff, ...] = field(default=(), converter=as_handoffs, kw_only=True)
    """The agents that the model may pass the history to."""
    output: TypeForm[T_co] = field(default=cast(Any, str), kw_only=True)
    """The type of the answer."""
    output_mode: Literal["tool", "native"] = field(default="tool", kw_only=True)
    hooks: tuple[Hooks, ...] = field(default=(), converter=as_hooks, kw_only=True)
    fallbacks: tuple[Model, ...] = field(default=(), converter=_models, kw_only=True)
    """The models to try, in order, when `model` is unavailable."""
    compaction: Compaction | None = field(default=None, kw_only=True)
    verify: Callable[..., Any] | None = field(default=None, kw_only=True)
    """A function that checks the answer against the outside world and returns its evidence. It
    takes `ctx` and `output` by name."""
    input_guard: GuardOption = field(default=None, kw_only=True)
    """An agent, or a function of `ctx` and `input`, that must give True for each user's message."""
    output_guard: GuardOption = field(default=None, kw_only=True)
    """The same for the answer, which a function takes as `output`."""
    permissions: Mapping[str, str] = field(default=None, converter=_copy, kw_only=True)
    budget: Budget | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=50, kw_only=True)
    settings: Mapping[str, Any] = field(default=None, converter=_copy, kw_only=True, repr=False)
    """The settings sent with each model request. The budget reserves `max_tokens` for output."""
    on_tool_error: Literal["fail", "report"] = field(default="fail", kw_only=True)
    output_retries: int = field(default=2, kw_only=True)
    no_progress: int | None = field(default=5, kw_only=True)
    """Stop for a person after this many turns of the same calls with the same results."""

    def __attrs_post_init__(self) -> None:
        check_name("agent", self.name)
        cap, compaction = self.model.output_cap(self.settings), self.compaction
        is_text = isinstance(self.instructions, str) or callable(self.instructions)
        for option, valid, wanted in (
            ("instructions", is_text, "text or a function"),
            ("budget", isinstance(self.budget, Budget | None), "a Budget"),
            ("max_steps", _count(self.max_steps, 1), "at least 1"),
            ("no_progress", _count(self.no_progress, 2), "at least 2"),
            ("output_retries", type(self.output_retries) is int, "a count"),
            ("output_mode", self.output_mode in ("tool", "native"), "'tool' or 'native'"),
            ("on_tool_error", self.on_tool_error in ("fail", "report"), "'fail' or 'report'"),
            (
                "compaction",
                compaction is None or isinstance(compaction, Compaction),
                "a Compaction",
            ),
        ):
            if not valid:
                self._refuse(option, wanted, getattr(self, option))
        if not _count(cap, 1):
            self._refuse("max_tokens", "at least 1", cap)
        if unfit := sorted(NOT_SETTINGS & self.settings.keys()):
            self._refuse("settings", "for one whole reply, and hold no headers", unfit[0])
        self.check_names(tool for tool in self.tools if isinstance(tool, Tool))
        # Evaluate these now, so that a mistake in the definition fails early.
        _ = self.rules, self.verifier, self.chains, self.guards
        check_rules(self)

    def check_names(self, tools: Iterable[Tool]) -> None:
        names = [tool.spec.name for tool in tools] + ([OUTPUT_TOOL] if self.typed else [])
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DefinitionError(f"Agent {self.name} has two tools named {twice!r}.")

    def _refuse(self, option: str, wanted: str, value: object) -> None:
        raise DefinitionError(f"{option} of agent {self.name} must be {wanted}, not {value!r}.")

    @property
    def definition(self) -> Definition:
        return "agent", self.name

    @property
    def children(self) -> list[Runnable]:
        return [tool.child for tool in self.tools if isinstance(tool, Delegation)]

    @cached_property
    def team(self) -> "list[Agent[Any]]":
        """This agent, and all that its handoffs can lead to."""
        found: list[Agent[Any]] = [self]
        for member in found:
            found += (each.agent for each in member.handoffs if each.agent not in found)
        return found

    @cached_property
    def has_background_tools(self) -> bool:
        tools = (tool for each in self.team for tool in each.own_tools)
        return any(each.toolsets for each in self.team) or any(t.policy.background for t in tools)

    @property
    def may_write(self) -> bool:
        has_others = any(each.servers or each.toolsets for each in self.team)
        return has_others or any(may_write(tool) for each in self.team for tool in each.own_tools)

    def made_of(self) -> Sequence[object]:
        return [*self.tools, *(part for it in self.handoffs for part in (it.tool, it.agent))]

    def versions(self) -> dict[str, str]:
        return {name: it for each in self.team for name, it in each._own_versions().items()}

    def _own_versions(self) -> dict[str, str]:
        tools = self.policy.tools.items()
        found = {f"the tool {name} of {self.name}": tool.contract for name, tool in tools}
        if servers := [getattr(each, "version", "") for each in self.servers]:
            found[f"a server of {self.name}"] = digest(servers)
        if self.toolsets:
            found[f"a toolset of {self.name}"] = digest([each.version for each in self.toolsets])
        return found

    @cached_property
    def rules(self) -> Rules:
        return read_rules(self.permissions)

    @cached_property
    def verifier(self) -> Binder | None:
        if self.verify is None:
            return None
        called = next(filter(inspect.isfunction, layers(self.verify)), None)
        if called and returns_only_none(called):
            raise DefinitionError(
                f"The verifier of agent {self.name} returns nothing, so it would reject every "
                "answer. End it with `return True`, or return its evidence."
            )
        return binder(self.verify, ["output"])

    @cached_property
    def guards(self) -> dict[str, Guard]:
        given: Any = {"input": self.input_guard, "output": self.output_guard}
        return {on: Guard(it, on, self.name) for on, it in given.items() if it is not None}

    @cached_property
    def reach_of_callbacks(self) -> list[Reached]:
        """What its instructions, its checks and its hooks reach."""
        hooks = (getattr(each, point) for each in self.hooks for point in TAKES)
        callbacks = filter(
            callable, (self.instructions, self.verify, self.input_guard, self.output_guard, *hooks)
        )
        return [reached_from(each, loaded_by=math.inf) for each in callbacks]

    @cached_property
    def classes(self) -> Classes:
        """What its output type declares."""
        return classes_in([self.output])

    @cached_property
    def chains(self) -> Chains:
        return Chains(self.hooks)

    @cached_property
    def typed(self) -> "Output | None":
        if self.output in (None, str):
            return None
        from exagent.definitions.outputs import Output  # pydantic is slow to import.

        return Output(self.output, native=self.output_mode == "native")

    @cached_property
    def own_tools(self) -> list[Tool]:
        """Its handoffs count, so this is not read before all the agents have been defined."""
        tools = [tool for tool in self.tools if isinstance(tool, Tool)]
        if self.handoffs:
            if len({each.agent.name for each in self.handoffs}) < len(self.handoffs):
                raise DefinitionError(f"Agent {self.name} has two handoffs to one agent.")
            self.check_names(tools := [*tools, *(each.tool for each in self.handoffs)])
        return tools

    @cached_property
    def toolsets(self) -> list[Toolset]:
        return [each for each in self.tools if isinstance(each, Toolset)]

    @cached_property
    def servers(self) -> list[ToolServer]:
        return [each for each in self.tools if not isinstance(each, Tool | Toolset)]

    @cached_property
    def tools_by_name(self) -> dict[str, Tool]:
        return {tool.spec.name: tool for tool in self.own_tools}

    @cached_property
    def request(self) -> ModelRequest:
        """The template for this agent's requests, which has everything but the messages."""
        output, specs = self.typed, [tool.spec for tool in self.own_tools]
        by_tool = output if output and not output.is_native else None
        return ModelRequest(
            messages=(),
            instructions=normalise(self.instructions) if isinstance(self.instructions, str) else "",
            tools=(*specs, by_tool.spec) if by_tool else tuple(specs),
            settings=self.settings,
            output_schema=output.spec.schema if output and output.is_native else None,
            must_call=bool(by_tool and not by_tool.takes_text),
        )

    @cached_property
    def summary_request(self) -> ModelRequest:
        compaction, is_own = self.compaction, self.summarisers == self.models
        caps = {name: cap for name, cap in self.settings.items() if name in CAPS and is_own}
        return ModelRequest(
            messages=(),
            step=0,
            instructions=(compaction and compaction.instructions) or "",
            settings=caps,
        )

    @cached_property
    def models(self) -> tuple[Model, ...]:
        return (self.model, *self.fallbacks)

    @cached_property
    def summarisers(self) -> tuple[Model, ...]:
        if self.compaction is None or self.compaction.instructions is None:
            return ()
        return (self.compaction.model,) if self.compaction.model else self.models

    @property
    def policy(self) -> NodePolicy:
        """The agent's definition in the form that the core reads.

        It is not cached, because a tool may be given its reconciler after the agent was declared.
        """
        tools = {name: self.hooked(tool.policy) for name, tool in self.tools_by_name.items()}
        return self._policy if tools == self._policy.tools else evolve(self._policy, tools=tools)

    @cached_property
    def _policy(self) -> NodePolicy:
        model, *fallbacks = (model_policy(model, self.request) for model in self.models)
        chains, compaction = self.chains, self.compaction
        return NodePolicy(
            limits=limits_of(self.budget),
            max_steps=self.max_steps,
            tools={name: self.hooked(tool.policy) for name, tool in self.tools_by_name.items()},
            model=model,
            fallbacks=tuple(fallbacks),
            rules=self.rules,
            prepares_requests=bool(
                callable(self.instructions) or chains.before_model or self.toolsets
            ),
            handoffs={each.agent.name: each.filter is not None for each in self.handoffs},
            lists_tools=bool(self.toolsets),
            guards_input="input" in self.guards,
            hooked=Hooking(
                responses=bool(chains.after_model),
                results=bool(chains.after_tool),
                all_statuses=bool(chains.after_tool),
                answers="output" in self.guards,
            ),
            output=self.typed.contract if self.typed else "",
            compaction=None
            if compaction is None
            else CompactionPolicy(
                max_messages=compaction.max_messages,
                max_tokens=compaction.max_tokens,
                summarisers=tuple(model_policy(m, self.summary_request) for m in self.summarisers),
            ),
            verifies=self.verify is not None,
            reports_errors=self.on_tool_error == "report",
            output_retries=self.output_retries,
            no_progress=self.no_progress,
        )

    def hooked(self, tool: ToolPolicy) -> ToolPolicy:
        """A tool's policy under this agent's `before_tool` hooks."""
        if not self.chains.version:
            return tool
        contract = digest([tool.contract, self.chains.version])[:32]
        parts = {**tool.parts, **fingerprints({"the before_tool hook": self.chains.version})}
        return evolve(
            tool,
            contract=contract,
            parts=parts,
            validate=None,
            judges=tool.judges or self.chains.judges,
        )


def _count(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)
