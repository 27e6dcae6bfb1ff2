"""`as_tool`, which turns an agent or a flow into a tool whose calls run as child nodes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypedDict, Unpack

from attrs import evolve
from typing_extensions import TypeVar

from exagent._native import digest
from exagent.core import Definition
from exagent.core.types.policy import NodePolicy, ToolPolicy, fingerprints
from exagent.definitions.approval import ApprovalOption
from exagent.definitions.declared import Classes
from exagent.definitions.reach import Composite
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tools import FunctionTool
from exagent.definitions.typed_values import types_of
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError, ExAgentError
from exagent.values.normalise import Json
from exagent.values.type_notes import Types

T_co = TypeVar("T_co", covariant=True, default=Any)
In_contra = TypeVar("In_contra", contravariant=True, default=Any)


class DelegationOptions(TypedDict, total=False):
    """The options of `as_tool` that mean what they do for `@tool`."""

    approval: ApprovalOption
    concurrent: bool
    repeatable: bool
    final: bool
    background: bool
    max_result: int | None
    model_retries: int | None


class AgentOrFlow(Composite, Generic[T_co, In_contra]):
    """The base class of agents, flows and workflows, with the types of their output and input."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def budget(self) -> Budget | None: ...
        @property
        def permissions(self) -> Mapping[str, str]: ...
        @property
        def classes(self) -> Classes: ...

    @property
    def children(self) -> "list[Runnable]":
        raise NotImplementedError

    @property
    def steps(self) -> "list[Runnable]":
        """All that it is known to run as a child, including what a workflow's code names."""
        return self.children

    @property
    def team(self) -> "Sequence[AgentOrFlow]":
        """All that its node can be run by."""
        return [self]

    @property
    def definition(self) -> Definition:
        raise NotImplementedError

    @property
    def may_write(self) -> bool:
        """Whether it has a tool whose write must not be repeated unasked."""
        raise NotImplementedError

    def versions(self) -> dict[str, str]:
        """The version of each tool at or below it, under a name that a person would know."""
        raise NotImplementedError

    def gate(self) -> NodePolicy:
        """The policy of the node that stands for this step where a permission names it."""
        name, versions = self.definition[1], self.versions()
        call = ToolPolicy(
            contract=digest([*self.definition, versions])[:32],
            parts=fingerprints(versions),
            schema={"type": "object", "properties": {"input": {}}, "additionalProperties": False},
            effect="read",
            delegate=self.definition,
        )
        return NodePolicy(tools={name: call})

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        input: Any = None,
        on_exhausted: Literal["stop", "report"] = "stop",
        **options: Unpack[DelegationOptions],
    ) -> "Delegation":
        """Return a tool that hands a task to this agent or flow.

        The tool takes one argument: the text `prompt`, or `input` if a type is given for that.
        With `on_exhausted="report"`, the model is told when the child's own budget is spent.
        """
        return Delegation(self, name, description, input, on_exhausted, options)


Runnable: TypeAlias = AgentOrFlow | Tool


def may_write(runnable: Runnable) -> bool:
    if isinstance(runnable, AgentOrFlow):
        return runnable.may_write
    policy = runnable.policy
    return policy.starts_writes or (policy.effect == "write" and not policy.repeatable)


def versions_of(step: Runnable) -> dict[str, str]:
    if isinstance(step, AgentOrFlow):
        return step.versions()
    return {f"the step {step.spec.name}": step.policy.contract}


class Delegation(FunctionTool[..., Any], Composite):
    """A tool whose calls are carried out by an agent or a flow, as a child node of the run."""

    def __init__(
        self,
        child: AgentOrFlow,
        name: str | None,
        description: str | None,
        input_type: Any,
        on_exhausted: str,
        options: DelegationOptions,
    ) -> None:
        kind, own_name = child.definition
        if unknown := options.keys() - DelegationOptions.__optional_keys__:
            raise DefinitionError(f"as_tool has no option {min(unknown)!r}.")
        if on_exhausted not in ("stop", "report"):
            raise DefinitionError(f"on_exhausted is 'stop' or 'report', not {on_exhausted!r}.")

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
            version=f"{kind} {own_name}",
            **options,
        )
        self.child, self._reports_exhaustion = child, on_exhausted == "report"
        self._is_for_code = input_type is not None and kind != "agent"

    def made_of(self) -> list[object]:
        return [self.child]

    def input_types(self, given: Json, args: Json) -> Types:
        """The types of the child's input, if that is for a flow's code and not for a model."""
        if not self._is_for_code:
            return None
        return types_of(self._rebuild(given, args)["input"], args["input"])

    def _reached(self) -> dict[str, str]:
        return self.child.versions()

    def _make_policy(self, settle_ms: int | None) -> ToolPolicy:
        policy = evolve(
            super()._make_policy(settle_ms),
            delegate=self.child.definition,
            starts_writes=self.child.may_write,
            reports_exhaustion=self._reports_exhaustion,
        )
        return evolve(policy, validate=None) if self._is_for_code else policy
