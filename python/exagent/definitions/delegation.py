"""`as_tool`: a call that is carried out by a child node."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from attrs import evolve
from typing_extensions import TypeVar

from exagent.core.types.policy import Definition
from exagent.definitions.tools import FunctionTool, Tool
from exagent.values.budget import Budget
from exagent.values.errors import ExAgentError

T_co = TypeVar("T_co", covariant=True, default=Any)


class AgentOrFlow(Generic[T_co]):
    """An agent or a flow, and the type of its output."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def budget(self) -> Budget | None: ...

    @property
    def children(self) -> "list[Runnable]":
        raise NotImplementedError

    @property
    def definition(self) -> Definition:
        raise NotImplementedError

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        input: Any = None,
        approval: bool | Callable[..., Any] = False,
    ) -> "Delegation":
        """A tool of one argument: the text `prompt`, or else `input`, of the type that is given."""
        return Delegation(self, name, description, input, approval)


Runnable: TypeAlias = AgentOrFlow | Tool


class Delegation(FunctionTool[..., Any]):
    def __init__(
        self,
        child: AgentOrFlow,
        name: str | None,
        description: str | None,
        input_type: Any,
        approval: bool | Callable[..., Any],
    ) -> None:
        kind, own_name = child.definition

        def on_prompt(prompt: str) -> None:
            raise ExAgentError(f"A delegation runs only inside a run: use rt.run on {own_name}.")

        def on_input(input: Any) -> None:
            on_prompt("")

        on_input.__annotations__["input"] = input_type
        super().__init__(
            on_prompt if input_type is None else on_input,
            name=name or own_name,
            description=description or f"Hand a task to {own_name}, and get its answer.",
            effect="read",  # So that it runs beside reads and other delegations.
            approval=approval,
            version=f"{kind} {own_name}",
        )
        self.child = child
        self.policy = evolve(self.policy, delegate=child.definition)
