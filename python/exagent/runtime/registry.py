"""The definitions that a runtime can find again, given only a stored run."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from exagent.core import AgentNode, Definition, State, view
from exagent.core.read.view import Journal
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import declared_by
from exagent.definitions.delegation import Runnable
from exagent.definitions.flows import as_runnable
from exagent.definitions.tree import definitions_in, identify
from exagent.definitions.typed_values import restore
from exagent.journal.store import Key
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.runs import Run

if TYPE_CHECKING:
    from exagent.definitions.outputs import Output

MAX_REMEMBERED = 100_000


class DefinitionRegistry:
    """The agents, flows and tools that a runtime was given or has driven."""

    def __init__(self, agents: Iterable[Runnable | Callable[..., Any]]) -> None:
        if not isinstance(agents, Iterable):
            raise InvalidInput(f"agents must be a list, not {agents!r}.")
        self.given: dict[Definition, Runnable] = {}
        self._roots: dict[Key, Runnable] = {}
        self._outputs: dict[tuple[str, str], Output] = {}
        self._latest: dict[Definition, Runnable] = {}
        for runnable in map(as_runnable, agents):
            if self.given.setdefault(identify(runnable), runnable) is not runnable:
                raise DefinitionError("There are two {}s named {!r}.".format(*identify(runnable)))
            self.learn_output_type(runnable)

    def learn_output_type(self, root: Runnable) -> None:
        """Remember what a definition declares, so that `view` can rebuild its outputs."""
        self._latest[identify(root)] = root
        for agent in root.team if isinstance(root, Agent) else ():
            if agent.typed:
                self._outputs[agent.name, agent.typed.contract] = agent.typed

    def remember_definition(self, key: Key, root: Runnable | None) -> None:
        """Remember which definition this process last used for the run, or with None forget it.

        The name alone is not enough, because two tenants may have different agents with one name.
        """
        self._roots.pop(key, None)
        if root:
            self._roots[key] = root
            if len(self._roots) > MAX_REMEMBERED:
                del self._roots[next(iter(self._roots))]

    def root(self, key: Key, wanted: Definition) -> Runnable | None:
        driven = self._roots.get(key)
        return driven if driven and identify(driven) == wanted else self.given.get(wanted)

    def view(self, state: State, journal: Journal | None = None) -> Run[Any]:
        """The run as users see it, with a typed output rebuilt if its definition is at hand."""
        run, root = view(state, journal), state.root
        if state.context_types:
            run = evolve(run, context=restore(state.context, state.context_types))
        if run.status != "succeeded" or (isinstance(root, AgentNode) and root.assigned):
            return run
        if output := self._outputs.get((root.holder, root.output_contract)):
            return evolve(run, output=output.load(root.output, root.recipe, root.output_types))
        if not root.output_types:
            return run
        known = self._latest.get(root.origin)
        declared = partial(declared_by, definitions_in(known).values() if known else ())
        return evolve(run, output=restore(root.output, root.output_types, declared, "plain"))
