"""Says what today's code would make of a stored run, without running any of it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from exagent.core.rules.authority import permission, what_changed
from exagent.core.rules.compatibility import check_definitions
from exagent.core.types.job import ToolJob
from exagent.core.types.policy import Policy, ToolPolicy
from exagent.core.types.results import Asked
from exagent.core.types.state import State
from exagent.values.errors import DefinitionChanged, UnknownPrice


class Finding(NamedTuple):
    """One thing that resuming a run would refuse, deny or ask about again."""

    kind: Literal["refused", "asks_again", "denied"]
    detail: str


def check_deploy(state: State, policy: Policy) -> Iterator[Finding]:
    """Yield what resuming would refuse, deny or ask about again.

    Children of `ctx.run` are left out, because only their tool supplies their code.
    """
    if state.halt:  # It will only be closed, which takes no code.
        return
    try:
        check_definitions(state, policy)
    except (DefinitionChanged, UnknownPrice) as error:
        yield Finding("refused", str(error))
        return
    for job in state.all_jobs():
        node = state.nodes[job.node]
        if job.done or node.scope or node.status != "open":
            continue
        if not (isinstance(job, ToolJob) and (job.checked or job.approvals)):
            continue
        name, where = job.call.name, state.path(node)
        tool = policy[node.definition].tools.get(name)
        if tool is None or job.open_children or not _may_be_attempted(job, tool):
            continue
        ruling = permission(state, node, policy, name)
        if ruling == "deny":
            yield Finding("denied", f"The permissions now deny {name} at {where}.")
        elif job.gated and tool.contract not in _versions_covered(job):
            was = "approved" if job.approvals else "asked about"
            yield Finding("asks_again", f"{name} at {where} was {was}. {what_changed(job, tool)}")
        elif not job.gated and (tool.gated or ruling == "ask"):
            yield Finding("asks_again", f"{name} at {where} now needs approval.")


def _may_be_attempted(job: ToolJob, tool: ToolPolicy) -> bool:
    """A write in flight is waited for, an unknown one reconciled, and a question answered."""
    is_under_way = job.intent is not None and tool.effect == "write"
    return not is_under_way and job.may_repeat(tool.effect) and type(job.last) is not Asked


def _versions_covered(job: ToolJob) -> list[str]:
    """Those that have been approved, and the one that the call was last validated against."""
    return [each.contract for each in (*job.approvals, job.checked) if each]
