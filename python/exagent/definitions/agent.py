"""`Agent`: a model, its instructions and its tools."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, cast

from attrs import evolve, field, frozen
from typing_extensions import TypeForm, TypeVar

from exagent._native import digest
from exagent.core import (
    CompactionPolicy,
    Definition,
    Hooking,
    ModelPolicy,
    NodePolicy,
    ToolPolicy,
    limits_of,
)
from exagent.core.rules.tokens import token_bound
from exagent.core.types.events import Rules
from exagent.core.types.policy import fingerprints
from exagent.definitions.compaction import Compaction
from exagent.definitions.context import Context
from exagent.definitions.declared import Classes, classes_in
from exagent.definitions.delegation import AgentOrFlow, Delegation, Runnable, may_write
from exagent.definitions.hooks import TAKES, Chains, Hooks, as_hooks
from exagent.definitions.permissions import check_rules, read_rules
from exagent.definitions.reach import Reached, reached_from
from exagent.definitions.signatures import Binder, binder, layers
from exagent.definitions.tool_options import check_name
from exagent.definitions.tool_protocols import Tool, Toolset
from exagent.definitions.tools import as_tool, is_tool
from exagent.definitions.uses import returns_only_none
from exagent.models import Model
from exagent.models.extras import TOKENS_PER_USE
from exagent.models.model import CAPS, account_of
from exagent.models.names import as_model
from exagent.models.prices import OWN_PRICE
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError, UnknownPrice
from exagent.values.messages import OUTPUT_TOOL, ModelRequest
from exagent.values.normalise import normalise
from exagent.values.text import clip

if TYPE_CHECKING:
    from exagent.definitions.outputs import Output

T_co = TypeVar("T_co", covariant=True, default=str)

NOT_SETTINGS = frozenset({"stream", "n", "extra_headers"})


def _models(models: Iterable[Model | str]) -> tuple[Model, ...]:
    return tuple(map(as_model, [models] if isinstance(models, str | Model) else models))


def _tools(tools: Iterable[Runnable | Toolset | Callable[..., Any]]) -> tuple[Tool | Toolset, ...]:
    if not isinstance(tools, Iterable):
        raise DefinitionError(f"tools is a list of tools, not {tools!r}.")
    return tuple(map(_tool, tools))


def _tool(item: Runnable | Toolset | Callable[..., Any]) -> Tool | Toolset:
    if isinstance(item, AgentOrFlow):
        return item.as_tool()
    return item if isinstance(item, Toolset) and not callable(item) else as_tool(item)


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
    tools: tuple[Tool | Toolset, ...] = field(default=(), converter=_tools, kw_only=True)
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
        names = [tool.spec.name for tool in self.own_tools] + ([OUTPUT_TOOL] if self.typed else [])
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DefinitionError(f"Agent {self.name} has two tools named {twice!r}.")
        # Evaluate these now, so that a mistake in the definition fails early.
        _ = self.rules, self.verifier, self.chains
        check_rules(self)

    def _refuse(self, option: str, wanted: str, value: object) -> None:
        raise DefinitionError(f"{option} of agent {self.name} must be {wanted}, not {value!r}.")

    @property
    def definition(self) -> Definition:
        return "agent", self.name

    @property
    def children(self) -> list[Runnable]:
        return [tool.child for tool in self.tools if isinstance(tool, Delegation)]

    @property
    def may_write(self) -> bool:
        return bool(self.toolsets) or any(map(may_write, self.own_tools))

    def made_of(self) -> Sequence[object]:
        return self.tools

    def versions(self) -> dict[str, str]:
        tools = self.policy.tools.items()
        found = {f"the tool {name} of {self.name}": tool.contract for name, tool in tools}
        if servers := [getattr(each, "version", "") for each in self.toolsets]:
            found[f"a server of {self.name}"] = digest(servers)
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
    def reach_of_callbacks(self) -> list[Reached]:
        """What its instructions, its verifier and its hooks reach."""
        hooks = (getattr(each, point) for each in self.hooks for point in TAKES)
        callbacks = filter(callable, (self.instructions, self.verify, *hooks))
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
        return [tool for tool in self.tools if is_tool(tool)]

    @cached_property
    def toolsets(self) -> list[Toolset]:
        return [each for each in self.tools if not is_tool(each)]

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
        tools = {name: self._hooked(tool.policy) for name, tool in self.tools_by_name.items()}
        return self._policy if tools == self._policy.tools else evolve(self._policy, tools=tools)

    @cached_property
    def _policy(self) -> NodePolicy:
        model, *fallbacks = (_model_policy(model, self.request) for model in self.models)
        chains, compaction = self.chains, self.compaction
        return NodePolicy(
            limits=limits_of(self.budget),
            max_steps=self.max_steps,
            tools={name: self._hooked(tool.policy) for name, tool in self.tools_by_name.items()},
            model=model,
            fallbacks=tuple(fallbacks),
            rules=self.rules,
            prepares_requests=callable(self.instructions) or bool(chains.before_model),
            hooked=Hooking(
                responses=bool(chains.after_model),
                results=bool(chains.after_tool),
                all_statuses=bool(chains.after_tool),
            ),
            output=self.typed.contract if self.typed else "",
            compaction=None
            if compaction is None
            else CompactionPolicy(
                max_messages=compaction.max_messages,
                max_tokens=compaction.max_tokens,
                summarisers=tuple(_model_policy(m, self.summary_request) for m in self.summarisers),
            ),
            verifies=self.verify is not None,
            reports_errors=self.on_tool_error == "report",
            output_retries=self.output_retries,
            no_progress=self.no_progress,
        )

    def _hooked(self, tool: ToolPolicy) -> ToolPolicy:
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


def _model_policy(model: Model, request: ModelRequest) -> ModelPolicy:
    preamble: list[object] = [[spec.name, spec.description, spec.schema] for spec in request.tools]
    # Settings can be input too, such as a `response_format`.
    preamble += filter(None, [request.output_schema, request.settings and repr(request.settings)])
    tokens = sum(map(token_bound, [request.instructions, *normalise(preamble)]))
    return _under_settings(model, request.settings, model.overhead_tokens + tokens, changed={})


def _under_settings(
    model: Model, own: Mapping[str, Any], preamble_tokens: int, changed: Mapping[str, Any]
) -> ModelPolicy:
    """Return the model's policy under the agent's `own` settings, with a hook's changes applied.

    A value of None in `changed` removes that setting.
    """
    settings = {key: value for key, value in {**own, **changed}.items() if value is not None}
    extras, rates, why_unpriced = model.extras(settings), None, OWN_PRICE
    try:
        rates = model.price.rates_for(extras) if model.price else None
    except UnknownPrice as error:
        why_unpriced = str(error)
    return ModelPolicy(
        name=clip(model.name, 128),
        effect=model.effect,
        retries=model.retries,
        rates=rates,
        why_unpriced=why_unpriced,
        account=account_of(model),
        max_tokens=model.output_cap(settings),
        default_cap=model.default_cap(settings),
        preamble_tokens=preamble_tokens,
        passes=extras.passes,
        added_tokens=extras.uses * TOKENS_PER_USE,
        with_settings=partial(_under_settings, model, own, preamble_tokens),
    )


def _count(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)
