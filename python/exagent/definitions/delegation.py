"""`as_tool`, which turns an agent or a flow into a tool whose calls run as child nodes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from attrs import evolve
from typing_extensions import TypeVar

from exagent.core import Definition
from exagent.definitions.tools import FunctionTool, Tool
from exagent.values.budget import Budget
from exagent.values.errors import ExAgentError

T_co = TypeVar("T_co", covariant=True, default=Any)


class AgentOrFlow(Generic[T_co]):
    """The base class of agents and flows. Its type parameter is the type of the output."""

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
        """Return a tool that hands a task to this agent or flow.

        The tool takes one argument: the text `prompt`, or `input` if a type is given for that.
        """
        return Delegation(
            self, name=name, description=description, input_type=input, approval=approval
        )


Runnable: TypeAlias = AgentOrFlow | Tool


class Delegation(FunctionTool[..., Any]):
    """A tool whose calls are carried out by an agent or a flow, as a child node of the run."""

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
            effect="read",  # As a read, it can run concurrently with reads and other delegations.
            approval=approval,
            version=f"{kind} {own_name}",
        )
        self.child = child
        self.policy = evolve(self.policy, delegate=child.definition)
