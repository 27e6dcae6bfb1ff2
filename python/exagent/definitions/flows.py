"""Flows: `Pipeline`, `Router`, `Parallel`, `Map` and `Loop`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeAlias, TypedDict, Unpack

from attrs import field, frozen

from exagent._native import digest
from exagent.core import Definition, FlowPolicy, NodePolicy, StepPolicy, limits_of
from exagent.core.types.events import NodeKind
from exagent.definitions.declared import Classes, classes_in
from exagent.definitions.delegation import AgentOrFlow, Runnable, may_write, versions_of
from exagent.definitions.permissions import check_rules, read_rules
from exagent.definitions.reach import reached_from
from exagent.definitions.signatures import Positional, hints_of, positional
from exagent.definitions.tool_options import check_name
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.tools import as_tool
from exagent.definitions.tree import identify
from exagent.definitions.typed_values import Unrebuilt
from exagent.definitions.versions import version_of
from exagent.values.budget import Budget
from exagent.values.errors import DefinitionError
from exagent.values.normalise import as_text, normalise
from exagent.values.text import clip, name

StepLike: TypeAlias = Runnable | Callable[..., Any]
OnError: TypeAlias = Literal["fail_fast", "collect"]


class FlowOptions(TypedDict, total=False):
    """The keyword options that every kind of flow takes."""

    budget: Budget | None
    permissions: Mapping[str, str] | None
    version: str | int | None
    """A part of the flow's shape, so that changing it keeps new code from resuming old runs."""


def as_runnable(item: StepLike) -> Runnable:
    """Return a step as something to run. A bare function becomes a tool, by default a write."""
    return item if isinstance(item, AgentOrFlow) else as_tool(item)


class Outputs(dict[str, Any]):
    """The outputs of a pipeline's earlier steps, by name. An index works too: `outputs[-1]`.

    One that cannot be rebuilt raises only if it is read, since most functions read only a few.
    """

    def __getitem__(self, key: str) -> Any:
        if isinstance(output := super().__getitem__(key), Unrebuilt):
            raise output
        return output

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(outputs)` and `**outputs` read each by its key."""
        return super().__iter__()

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __missing__(self, key: object) -> Any:
        if not isinstance(key, int):
            raise KeyError(f"{key}: the earlier steps are {', '.join(self) or 'none'}")
        return self[list(self)[key]]


@frozen
class Step:
    """A step of a flow. In a `Pipeline`, `input(first_input, outputs)` may give its input."""

    runs: StepLike
    input: Callable[..., Any] | None = field(default=None, kw_only=True)
    name: str | None = field(default=None, kw_only=True)
    """The step's key in `outputs`. By default it is the name of what the step runs."""
    version: str | int | None = field(default=None, kw_only=True)
    """A part of the flow's shape, if it is given."""


class Flow(AgentOrFlow):
    """The base class of flows, which run agents, tools and other flows in a fixed pattern.

    A flow is only a definition. It is run, resumed and made into a tool just as an agent is.
    """

    kind: ClassVar[NodeKind]
    budget: Budget | None = None
    permissions: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self,
        name: str,
        steps: Sequence[tuple[object, "Step | StepLike"]],
        options: FlowOptions,
        *,
        helper: tuple[str, StepLike | None] = ("", None),
        width: int = 0,
        on_error: OnError = "fail_fast",
        rounds: int = 0,
    ) -> None:
        self.name, self._defined_at = check_name(self.kind, name), time.time()
        self.budget, (role, helping) = options.get("budget"), helper
        self._require(not options.keys() - FlowOptions.__optional_keys__, "has an unknown option")
        self._require(isinstance(self.budget, Budget | None), "needs a Budget as its budget")
        self._require(on_error in ("fail_fast", "collect"), "needs 'fail_fast' or 'collect'")
        self._require(steps, "has no steps")
        full = [step if isinstance(step, Step) else Step(step) for _, step in steps]
        mappers = {index: step.input for index, step in enumerate(full) if step.input is not None}
        self._require(self.kind == "pipeline" or not mappers, "is no pipeline, so takes no `input`")
        keys = [
            step.name if key is None else key for (key, _), step in zip(steps, full, strict=True)
        ]
        self._children = [as_runnable(step.runs) for step in full]
        self.functions: dict[int | None, Positional] = {
            index: positional(mapper, 2) for index, mapper in mappers.items()
        }
        """Each step's `input` function, by the step's index. The key None holds `select`, `merge`
        or `until`, if that is a plain function."""
        plan = [
            StepPolicy(key, identify(child), index in mappers)
            for index, (key, child) in enumerate(zip(self._keys(keys), self._children, strict=True))
        ]
        self._callbacks = [*mappers.values()]
        shape = [f"the kind {self.kind}{_at(options.get('version'))}", f"on_error={on_error}"]
        shape += (_line(step) + _at(given.version) for step, given in zip(plan, full, strict=True))
        helper_policy: StepPolicy | bool = helping is not None
        if isinstance(helping, (AgentOrFlow, Tool)):
            self._require(role != "until", "needs a plain function as `until`")
            self._children.append(helping)
            helper_policy = StepPolicy(role, identify(helping))
            shape.append(_line(helper_policy))
        elif helping is not None:
            self.functions[None] = positional(helping, 1)
            self._callbacks.append(helping)
            shape.append(f"a function as {role}")
        flow = FlowPolicy(
            steps=tuple(plan),
            shape=shape,
            helper=helper_policy,
            width=width,
            collects=on_error == "collect",
            rounds=rounds,
        )
        self.permissions = dict(options.get("permissions") or {})
        rules = read_rules(self.permissions)
        self.policy = NodePolicy(flow=flow, limits=limits_of(self.budget), rules=rules)
        self._hints = [*map(hints_of, self._callbacks)]
        check_rules(self)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    @property
    def definition(self) -> Definition:
        return self.kind, self.name

    @property
    def children(self) -> list[Runnable]:
        return self._children

    @cached_property
    def classes(self) -> Classes:
        """What the hints of its functions declare."""
        return classes_in(hint for hints in self._hints for hint in hints().values())

    @property
    def may_write(self) -> bool:
        return any(map(may_write, self._children))

    def made_of(self) -> list[object]:
        return [*self._children, *self._callbacks]

    def versions(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for child in self._children:
            found |= versions_of(child)
        if self._callbacks:
            found[f"a function of {self.name}"] = self._version_of_callbacks
        return found

    @cached_property
    def _version_of_callbacks(self) -> str:
        return digest(
            [
                [version_of(each), reached_from(each, loaded_by=self._defined_at).parts]
                for each in self._callbacks
            ]
        )

    def _keys(self, given: Sequence[object]) -> list[str]:
        """Return each step's key. The default is the step's name, and `name#2` if that repeats."""
        keys, uses = [], Counter[str]()
        for key, child in zip(given, self._children, strict=True):
            if key is None:
                uses[key := identify(child)[1]] += 1
                key += f"#{uses[key]}" if uses[key] > 1 else ""
            keys.append(name("A branch's name", as_text(normalise(key))))
        twice = [key for key, count in Counter(map(str.casefold, keys)).items() if count > 1]
        self._require(not twice, f"has two steps named {''.join(twice[:1])!r}")
        return keys

    def _require(self, holds: object, problem: str) -> None:
        if not holds:
            raise DefinitionError(f"The {self.kind} {self.name} {problem}.")


class Pipeline(Flow):
    """A flow that runs its steps in order.

    Each step takes the output of the step before it, unless it is a `Step` with an `input`.
    """

    kind = "pipeline"

    def __init__(
        self, name: str, steps: Iterable["Step | StepLike"], **options: Unpack[FlowOptions]
    ) -> None:
        super().__init__(name, [(None, step) for step in _listed(name, steps)], options)


class Router(Flow):
    """A flow that runs the one branch that `select(input)` names."""

    kind = "router"

    def __init__(
        self,
        name: str,
        *,
        select: StepLike,
        branches: "Mapping[Any, Step | StepLike] | Iterable[Step | StepLike]",
        **options: Unpack[FlowOptions],
    ) -> None:
        if select is None:
            raise DefinitionError(f"The router {name} needs a `select`.")
        super().__init__(name, _keyed(name, branches), options, helper=("select", select))


class Parallel(Flow):
    """A flow that runs every branch on the same input.

    Its output is the branches' outputs by name, or what `merge` makes of them.
    """

    kind = "parallel"

    def __init__(
        self,
        name: str,
        branches: "Mapping[Any, Step | StepLike] | Iterable[Step | StepLike]",
        *,
        merge: "StepLike | None" = None,
        concurrency: int = 4,
        on_error: OnError = "fail_fast",
        **options: Unpack[FlowOptions],
    ) -> None:
        steps, width = _keyed(name, branches), _count(name, "concurrency", concurrency)
        super().__init__(
            name, steps, options, helper=("merge", merge), width=width, on_error=on_error
        )


class Map(Flow):
    """A flow that runs one step on each item of an input list, concurrently like `Parallel`.

    Its output is the list of the step's outputs, or what `merge` makes of that list.
    """

    kind = "map"

    def __init__(
        self,
        name: str,
        step: "Step | StepLike",
        *,
        merge: "StepLike | None" = None,
        concurrency: int = 4,
        on_error: OnError = "fail_fast",
        **options: Unpack[FlowOptions],
    ) -> None:
        steps, width = [(None, step)], _count(name, "concurrency", concurrency)
        super().__init__(
            name, steps, options, helper=("merge", merge), width=width, on_error=on_error
        )


class Loop(Flow):
    """A flow that runs `body` on its own last output, until `until(output)` is true.

    It fails if that has not happened after `max_rounds`. With no `until`, it runs exactly
    `max_rounds` times.
    """

    kind = "loop"

    def __init__(
        self,
        name: str,
        body: "Step | StepLike",
        *,
        until: Callable[..., Any] | None = None,
        max_rounds: int = 10,
        **options: Unpack[FlowOptions],
    ) -> None:
        rounds = _count(name, "max_rounds", max_rounds)
        super().__init__(name, [(None, body)], options, helper=("until", until), rounds=rounds)


def _line(step: StepPolicy) -> str:
    kind, name = step.definition
    alias = f" as {step.key}" if step.key != name else ""
    return f"the {'mapped ' if step.maps else ''}{kind} {name}{alias}"


def _at(version: object) -> str:
    if version is not None and type(version) not in (str, int, float):
        raise DefinitionError(f"A version is a text or a number, not {version!r}.")
    return "" if version is None else f" at version {clip(str(version), 100)}"


def _listed(flow: str, steps: Iterable[Any]) -> list[Any]:
    if not isinstance(steps, Iterable) or isinstance(steps, str | set):
        raise DefinitionError(f"The steps of {flow} must be a list, not {steps!r}.")
    return list(steps)


def _keyed(flow: str, branches: Any) -> list[tuple[object, StepLike]]:
    if isinstance(branches, Mapping):
        return [("null" if key is None else key, step) for key, step in branches.items()]
    return [(None, step) for step in _listed(flow, branches)]


def _count(flow: str, option: str, value: int) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise DefinitionError(f"{option} of {flow} must be a whole number above 0, not {value!r}.")
    return value
