"""`Agent`: a model, its instructions and its tools."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from attrs import field, frozen

from exagent.core.events import Rules
from exagent.core.ledger import Limits, limits_of
from exagent.core.policy import Definition, ModelPolicy, NodePolicy
from exagent.core.turns import token_bound
from exagent.definitions.context import Context
from exagent.definitions.delegation import Delegating, Delegation, Runnable
from exagent.definitions.permissions import read_rules
from exagent.definitions.signatures import Binder, binder
from exagent.definitions.tools import Tool, as_tool, check_name
from exagent.definitions.tree import definitions_in
from exagent.models import Model, OpenAIChat
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError
from exagent.values.messages import ToolSpec
from exagent.values.normalise import clip, normalise

PROVIDERS = {"openai": OpenAIChat}


def _model(model: Model | str) -> Model:
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        if provider.strip().lower() in PROVIDERS and name.strip():
            return PROVIDERS[provider.strip().lower()](name)
    elif isinstance(model, Model):
        return model
    known = ", ".join(f"'{provider}:<name>'" for provider in PROVIDERS)
    raise DefinitionError(f"A model is a Model or one of {known}, not {model!r}.")


def _tools(tools: Iterable[Runnable | Callable[..., Any]]) -> tuple[Tool, ...]:
    if not isinstance(tools, Iterable):
        raise DefinitionError(f"tools is a list of tools, not {tools!r}.")
    return tuple(
        each.as_tool() if isinstance(each, Delegating) else as_tool(each) for each in tools
    )


def _copy(mapping: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise DefinitionError(f"permissions and settings are dicts, not {mapping!r}.")
    return dict(mapping or {})


@frozen(eq=False)
class Agent(Delegating):
    """An inert definition. Any number of runs and runtimes may share one."""

    name: str
    model: Model = field(converter=_model)
    instructions: str | Callable[[Context], str | Awaitable[str]] = field(default="", kw_only=True)
    """Text, or a function of the context that is called before each model request."""
    tools: tuple[Tool, ...] = field(default=(), converter=_tools, kw_only=True)
    verify: Callable[..., Any] | None = field(default=None, kw_only=True)
    """Takes `ctx` and `output` by name, checks the outside world, and returns its evidence."""
    permissions: Mapping[str, str] = field(default=None, converter=_copy, kw_only=True)
    budget: Budget | None = field(default=None, kw_only=True)
    max_steps: int | None = field(default=50, kw_only=True)
    settings: Mapping[str, Any] = field(default=None, converter=_copy, kw_only=True, repr=False)
    """Sent with each model request. `max_tokens` is also what the budget reserves for output."""
    on_tool_error: Literal["fail", "report"] = field(default="fail", kw_only=True)
    output_retries: int = field(default=2, kw_only=True)
    no_progress: int | None = field(default=5, kw_only=True)
    """Stop for a person after this many turns of the same calls with the same results."""

    def __attrs_post_init__(self) -> None:
        check_name("agent", self.name)
        text = isinstance(self.instructions, str) or callable(self.instructions)
        for option, value, valid, wanted in (
            ("instructions", self.instructions, text, "text or a function"),
            ("budget", self.budget, isinstance(self.budget, Budget | None), "a Budget"),
            ("max_steps", self.max_steps, _count(self.max_steps, 1), "at least 1"),
            ("max_tokens", self.max_tokens, _count(self.max_tokens, 1), "at least 1"),
            ("no_progress", self.no_progress, _count(self.no_progress, 2), "at least 2"),
            ("output_retries", self.output_retries, type(self.output_retries) is int, "a count"),
            (
                "on_tool_error",
                self.on_tool_error,
                self.on_tool_error in ("fail", "report"),
                "'fail' or 'report'",
            ),
            (
                "settings",
                "stream or n",
                not {"stream", "n"} & self.settings.keys(),
                "for one whole reply",
            ),
        ):
            if not valid:
                raise DefinitionError(
                    f"{option} of agent {self.name} must be {wanted}, not {value!r}."
                )
        names = [tool.spec.name for tool in self.tools]
        if len(self.tools_by_name) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise DefinitionError(f"Agent {self.name} has two tools named {twice!r}.")
        _ = self.rules, self.verifier, definitions_in(self)  # So that a mistake shows now.

    @property
    def definition(self) -> Definition:
        return "agent", self.name

    @property
    def children(self) -> list[Runnable]:
        return [tool.child for tool in self.tools if isinstance(tool, Delegation)]

    @property
    def max_tokens(self) -> Any:
        return self.settings.get("max_completion_tokens", self.settings.get("max_tokens"))

    @cached_property
    def rules(self) -> Rules:
        return read_rules(self.permissions)

    @cached_property
    def verifier(self) -> Binder | None:
        return None if self.verify is None else binder(self.verify, ["output"])

    @cached_property
    def tools_by_name(self) -> dict[str, Tool]:
        return {tool.spec.name: tool for tool in self.tools}

    @cached_property
    def specs(self) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in self.tools)

    @cached_property
    def fixed_instructions(self) -> str:
        return normalise(self.instructions) if isinstance(self.instructions, str) else ""

    @property
    def policy(self) -> NodePolicy:
        """Not cached: a tool may be given its reconciler after the agent was declared."""
        return NodePolicy(
            limits=self._limits,
            max_steps=self.max_steps,
            tools={name: tool.policy for name, tool in self.tools_by_name.items()},
            model=self._model_policy,
            rules=self.rules,
            computes_instructions=callable(self.instructions),
            verifies=self.verify is not None,
            reports_errors=self.on_tool_error == "report",
            output_retries=self.output_retries,
            no_progress=self.no_progress,
        )

    @cached_property
    def _limits(self) -> Limits:
        return limits_of(self.budget)

    @cached_property
    def _model_policy(self) -> ModelPolicy:
        model = self.model
        specs = sum(token_bound([spec.name, spec.description, spec.schema]) for spec in self.specs)
        if self.settings:  # Such as a `response_format`, which is input too.
            specs += token_bound(normalise(repr(self.settings)))
        return ModelPolicy(
            name=clip(model.name, 128),
            effect=model.effect,
            rates=model.price.rates if model.price else None,
            max_tokens=self.max_tokens,
            preamble_tokens=model.overhead_tokens + token_bound(self.fixed_instructions) + specs,
        )


def _count(value: object, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)
