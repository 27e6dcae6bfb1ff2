"""`Handoff`: a tool with which a model passes its history to another agent."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from attrs import evolve

from exagent._native import digest
from exagent.core import Handling, ToolPolicy
from exagent.definitions.approval import ApprovalOption
from exagent.definitions.delegation import AgentOrFlow
from exagent.definitions.signatures import positional
from exagent.definitions.tool_options import Options
from exagent.definitions.tools import FunctionTool
from exagent.values.errors import DefinitionError

if TYPE_CHECKING:
    from exagent.definitions.agent import Agent

Target: TypeAlias = "Agent[Any] | Callable[[], Agent[Any]]"


class Handoff:
    """A way to another agent. For one that is defined later, give a function that returns it.

    filter: takes the list of messages, after any `ctx`, and returns those for the agent to see.
    on_handoff: a function or a tool that runs first. The model fills in its arguments.
    name, description, approval: those of the tool, which by default is `transfer_to_<agent>`.
    """

    def __init__(
        self,
        agent: Target,
        *,
        filter: Callable[..., Any] | None = None,
        on_handoff: Callable[..., Any] | None = None,
        name: str | None = None,
        description: str | None = None,
        approval: ApprovalOption | None = None,
    ) -> None:
        is_function = callable(agent) and not isinstance(agent, FunctionTool)
        self._target = agent if is_function else _checked(agent)
        for option, value in (("filter", filter), ("on_handoff", on_handoff)):
            if not (value is None or callable(value)):
                raise DefinitionError(f"{option} of a handoff must be a function, not {value!r}.")
        self.filter = positional(filter, 1) if filter else None
        self._on_handoff = on_handoff
        given = {"name": name, "description": description, "approval": approval}
        self._options = cast(Options, {k: v for k, v in given.items() if v is not None})

    @cached_property
    def agent(self) -> "Agent[Any]":
        if not callable(self._target):
            return self._target
        try:
            return _checked(self._target())
        except (NameError, TypeError) as error:
            raise DefinitionError(f"A handoff's function gives no agent: {error}") from error

    @cached_property
    def tool(self) -> "Transfer":
        to = self.agent.name
        options = Options(
            name=f"transfer_to_{to}"[:64],
            description=f"Hand the conversation to {to}, which then answers in your place.",
        )
        if self._on_handoff is None:
            options.update(Options(effect="read", version=f"handoff to {to}"))
        elif not isinstance(self._on_handoff, FunctionTool):
            options.update(Options(repeatable=True))  # Agents may pass a conversation to and fro.
        return Transfer(self._on_handoff or _nothing, to, {**options, **self._options})


class Transfer(FunctionTool[..., Any]):
    """The tool of a handoff. Once a call of it has succeeded, the other agent goes on."""

    def __init__(self, function: Callable[..., Any], to: str, options: Options) -> None:
        self._to = to
        ordinary: Options = {**options, "final": False, "background": False}
        super().__init__(function, **ordinary)

    def _make_policy(self, settle_ms: int | None) -> ToolPolicy:
        policy = super()._make_policy(settle_ms)
        return evolve(
            policy,
            contract=digest([policy.contract, self._to])[:32],
            handling=evolve(policy.handling or Handling(), hands_to=self._to),
        )


def as_handoffs(given: Iterable["Handoff | Target"]) -> tuple[Handoff, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise DefinitionError(f"handoffs is a list of agents, not {_described(given)}.")
    return tuple(each if isinstance(each, Handoff) else Handoff(each) for each in given)


async def _nothing() -> None:
    pass


def _checked(agent: object) -> "Agent[Any]":
    if isinstance(agent, AgentOrFlow) and agent.definition[0] == "agent":
        return cast("Agent[Any]", agent)
    raise DefinitionError(
        f"A handoff leads to an Agent, not to {_described(agent)}. For one that is defined later, "
        "give a function that returns it, such as `lambda: triage`."
    )


def _described(value: object) -> str:
    return "the {} {}".format(*value.definition) if isinstance(value, AgentOrFlow) else repr(value)
