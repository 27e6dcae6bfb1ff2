"""An agent's guards: functions or agents that say whether a message or an answer may pass."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from exagent.definitions.context import Context
from exagent.definitions.delegation import AgentOrFlow
from exagent.definitions.signatures import Binder, binder, layers
from exagent.definitions.uses import returns_only_none
from exagent.values.errors import DefinitionError
from exagent.values.messages import Message
from exagent.values.normalise import normalise
from exagent.values.tool_outcomes import ToolFailed

GuardOption: TypeAlias = Callable[..., Any] | AgentOrFlow[bool] | None


class Guard:
    """One guard. Only True lets its subject pass, so that a mistake in it lets nothing through."""

    def __init__(self, given: object, subject: Literal["input", "output"], owner: str) -> None:
        self._subject, self._label = subject, f"The {subject} guard of {owner}"
        if isinstance(given, AgentOrFlow):
            if getattr(given, "output", bool) is not bool:
                raise DefinitionError(
                    f"{self._label} must have output=bool, where True lets the {subject} pass. For "
                    "another verdict, give a function that asks the agent with `ctx.run`."
                )
            self._bind: Binder = lambda ctx, values: partial(_ask, ctx, given, values[subject])
        elif callable(given):
            called = next(filter(inspect.isfunction, layers(given)), None)
            if called and returns_only_none(called):
                raise DefinitionError(f"{self._label} returns nothing. End it with `return True`.")
            self._bind = binder(given, [subject, "messages"])
        else:
            raise DefinitionError(f"{self._label} must be a function or an agent, not {given!r}.")

    def bind(self, ctx: Context, value: object, messages: Sequence[Message]) -> Callable[[], Any]:
        return self._bind(ctx, {self._subject: value, "messages": messages})

    def require(self, verdict: object) -> None:
        if verdict is not True:
            mistake = f" It must return True or False, not {type(verdict).__name__}."
            raise ToolFailed(f"{self._label} has refused it.{'' if verdict is False else mistake}")


async def _ask(ctx: Context, judge: AgentOrFlow[Any], value: object) -> object:
    return await ctx.run(judge, normalise(value) if judge.definition[0] == "agent" else value)
