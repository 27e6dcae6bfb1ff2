"""Inside a run, calling a tool as a function must not get round its approval, cost or effect."""

import threading
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from exagent.core.rules.authority import is_restricted, permission
from exagent.core.types.node import ROOT
from exagent.core.types.state import State
from exagent.core.types.work import Attempt, CallModel, CallTool, Computation, EffectWork
from exagent.definitions.project import Project
from exagent.definitions.reach import Reached
from exagent.values.errors import DefinitionError

if TYPE_CHECKING:
    from exagent.definitions.catalog import Catalog
    from exagent.definitions.tools import FunctionTool

AnyTool: TypeAlias = "FunctionTool[..., Any]"

CURRENT_CALLER: ContextVar["Caller | None"] = ContextVar("caller", default=None)
_in_flight: set["Caller"] = set()


def running_tool() -> "AnyTool | None":
    caller = CURRENT_CALLER.get()
    return caller.tool if caller else None


class Caller:
    """The user's code that does one piece of work. Enter it in that work's own task."""

    __slots__ = ("_catalog", "_state", "_work")

    def __init__(
        self, work: EffectWork | Computation, catalog: "Catalog", state: Callable[[], State]
    ) -> None:
        self._work, self._catalog, self._state = work, catalog, state

    def __enter__(self) -> None:
        CURRENT_CALLER.set(self)
        _in_flight.add(self)

    def __exit__(self, *_: object) -> None:
        _in_flight.discard(self)

    @property
    def tool(self) -> "AnyTool | None":
        """The tool that is running, if this is a call of one."""
        if not isinstance(work := self._work, CallTool):
            return None
        tool = self._catalog.tools.get(work.definition, {}).get(work.call.name)
        return cast(AnyTool, tool) if hasattr(tool, "wraps") else None

    def may_have_sent(self, callee: AnyTool) -> bool:
        """Whether this may be what has called the tool on this thread, which has no context."""
        objects = [
            it for each in self._reaches() if callee.is_named_in(each) for it in each.objects
        ]
        if not objects:
            return False
        entry = _entry_of_thread(callee)
        reached = (each.__code__ for each in objects if type(each) is FunctionType)
        return entry is None or any(_contains(code, entry) for code in reached)

    def _reaches(self) -> list[Reached]:
        """What the code that may be running for this work reaches."""
        if isinstance(work := self._work, CallTool):
            job = self._state().jobs.get(work.job)
            return [self.tool.reach] if self.tool and job and not job.waiting else []
        agent = None if isinstance(work, CallModel) else self._catalog.agents.get(work.definition)
        return agent.reach_of_callbacks if agent else []

    def check(self, callee: AnyTool) -> None:
        """Raise unless this code may call the tool. Only a tool's code may write."""
        name, caller, effect = callee.spec.name, "A hook or another function of a run", "read"
        if running := self.tool:
            if running.wraps(callee) or running.overrides(callee):
                return
            caller, effect = f"The tool {running.spec.name}", running.effect
        if callee.approval:
            why = "needs approval"
        elif callee.max_picodollars:
            why = "costs money"
        elif effect == "read" and callee.effect != "read":
            why = "is no read"
        elif self._is_restricted(name):
            why = "is restricted by a permission"
        else:
            return
        raise DefinitionError(
            f"{caller} cannot call {name} directly, because {name} {why}. Use `await ctx.run({name}"
            ", {...})` in a read or an idempotent tool, or make it a step. To wrap it, use "
            "`functools.wraps` or `partial`. To share its code, move that to a plain function."
        )

    def _is_restricted(self, name: str) -> bool:
        """A tool that the run lacks is merely a helper, unless a rule names it."""
        work, state, catalog = self._work, self._state(), self._catalog
        job = state.jobs.get(work.job) if isinstance(work, Attempt) else None
        node = state.nodes[job.node if job else getattr(work, "node", ROOT)]
        if any(name in tools for tools in list(catalog.tools.values())):
            return permission(state, node, catalog.policy, name) != "allow"
        return is_restricted(state, node, catalog.policy, name)


def check_direct_call(callee: AnyTool) -> None:
    """A pool's thread has no context, so there any running code that names `callee` is suspect."""
    if caller := CURRENT_CALLER.get():
        caller.check(callee)
    elif threading.current_thread() is not threading.main_thread():
        for suspect in list(_in_flight):
            if suspect.may_have_sent(callee):
                suspect.check(callee)


def _entry_of_thread(callee: AnyTool) -> CodeType | None:
    """The outermost code of the project on this thread. None if it was sent straight to a tool."""
    project = Project(str(callee.__module__).partition(".")[0], loaded_by=0)
    frames = [frame for frame, _ in traceback.walk_stack(None) if project.has(frame.f_globals)]
    return frames[-1].f_code if frames else None


def _contains(code: CodeType, other: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return code is other or any(_contains(each, other) for each in inner)
