"""Keeps what an agent's hooks may have replaced out of the events that readers get."""

from exagent.core.encoding import codec
from exagent.core.reduce import reduce
from exagent.core.rules.call_results import works_for_hooked_call
from exagent.core.types.events import Computed, Decided, Event, Late, Opened, Outcome, Reviewed
from exagent.core.types.job import Job, ToolJob
from exagent.core.types.results import Crashed, Omitted, Refused, Responded, Returned
from exagent.core.types.state import State
from exagent.core.types.verdicts import Answer, Landed
from exagent.values.normalise import Json

WITHHELD = {"withheld": "An agent's hooks see this first. Ask for the raw events to read it."}
WITH_CONTENT = (Returned, Omitted, Responded, Refused, Crashed, Answer, Landed)


class Screen:
    """Describes the events of one run, all of which it must be given in order.

    An outcome is committed before its hooks run, so it is always withheld. The `review` event then
    shows what they passed, or what they put in its place.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def describe(self, event: Event) -> Json:
        state, data = self._state, codec.describe(event)
        self._state = reduce(state, event)
        if isinstance(event, Outcome | Late | Decided):
            job = state.jobs[event.job]
            field = "verdict" if isinstance(event, Decided) else "result"
            if isinstance(getattr(event, field), WITH_CONTENT) and _is_for_hooks(state, job):
                data[field] = {"type": data[field]["type"], **WITHHELD}
        elif isinstance(event, Opened) and self._state.nodes[event.node].works_for_guard:
            data["input"] = WITHHELD
        elif isinstance(event, Reviewed):
            job = state.jobs[event.job]
            if works_for_hooked_call(state, job.node) or _may_be_answer(state, job):
                data.pop("instead", None)
            elif event.instead is None:
                result = job.result if isinstance(job, ToolJob) else None
                data["passed"] = result.content if result else codec.describe(job.last)
        elif isinstance(event, Computed) and (
            works_for_hooked_call(state, event.node) or state.nodes[event.node].hooked.answers
        ):
            data = {"type": data["type"], "node": event.node, **WITHHELD}
        return data


def _is_for_hooks(state: State, job: Job) -> bool:
    hooked = state.nodes[job.node].hooked
    is_own = hooked.responses if job.kind == "model" else hooked.results and job.kind == "tool"
    return is_own or _may_be_answer(state, job) or works_for_hooked_call(state, job.node)


def _may_be_answer(state: State, job: Job) -> bool:
    """Whether its outcome may be an answer that a guard has yet to pass."""
    is_final = isinstance(job, ToolJob) and job.handling.is_final
    return state.nodes[job.node].hooked.answers and (is_final or job.kind == "model")
