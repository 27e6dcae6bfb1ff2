"""Arguments are validated before any effect, and again whenever their tool has changed."""

from exagent._native import canonical, measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import admit_bytes, compute
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe
from exagent.core.rules import byte_budget
from exagent.core.rules.authority import permission
from exagent.core.types.events import Checked
from exagent.core.types.observations import Validation
from exagent.core.types.policy import NO_TOOL, NodePolicy, ToolPolicy
from exagent.core.types.results import Refused
from exagent.core.types.state import Job, Node
from exagent.core.types.work import Validate
from exagent.values.errors import InvalidInput
from exagent.values.messages import ToolCall
from exagent.values.normalise import Json
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry


def check_batch(draft: Draft, node: Node, jobs: list[Job], policy: NodePolicy) -> bool:
    """Check the calls that need none of the user's code, and ask for the rest. True if all are."""
    asked = []
    for job in jobs:
        if (call := job.call) is None or job.done or job.intent:
            continue
        tool = policy.tools.get(call.name, NO_TOOL)
        if (
            not _needs_check(job, tool)
            or permission(draft.state, node, draft.policy, call.name) == "deny"
        ):
            continue
        if tool.validate is None and tool is not NO_TOOL:
            asked.append((job.id, call))
        elif not _record(draft, job, tool, _validate(job, call, tool, policy)):
            return False
    if asked:
        compute(draft, Validate(node.definition, node.id, tuple(asked)))
    return not asked


def record_validation(draft: Draft, validation: Validation) -> None:
    state = draft.state
    job = state.jobs.get(validation.job)
    if job is None or job.call is None or job.done or state.halt:
        return
    tool = draft.policy[state.nodes[job.node].definition].tools.get(job.call.name, NO_TOOL)
    edited_since = canonical(validation.given) != canonical(job.call.args)
    if _needs_check(job, tool) and not edited_since:
        draft.visited = job.node
        _record(draft, job, tool, validation)


def is_current(job: Job, tool: ToolPolicy) -> bool:
    return job.checked is not None and job.checked.contract == tool.contract


def _needs_check(job: Job, tool: ToolPolicy) -> bool:
    if is_current(job, tool):
        return False
    standing = attempts.standing(job, tool.effect, tool.retries)
    if job.checked and standing == "invalid":
        return job.last is job.checked.problem
    return standing == "due"


def _validate(job: Job, call: ToolCall, tool: ToolPolicy, policy: NodePolicy) -> Validation:
    if tool.validate is None:
        known = ", ".join(policy.tools) or "none"
        problem = f"There is no tool named {call.name!r}. The tools are: {known}."
    else:
        try:
            given = tool.mend(call.args)
            mended = None if given is call.args else given
            return Validation(job.id, call.args, tool.validate(given), tool.gated, hooked=mended)
        except (InvalidInput, ModelRetry) as error:
            problem = str(error)
    return Validation(
        job.id, call.args, problem=Refused("retry", clip(problem, byte_budget.ERROR_TEXT))
    )


def _record(draft: Draft, job: Job, tool: ToolPolicy, found: Validation) -> bool:
    """False if it does not fit the byte budget, for now."""
    shared, slot = tool.concurrent or tool.effect == "read", draft.state.slot
    problem, hooked = found.problem, found.hooked
    args = None if problem else _changes(found.given if hooked is None else hooked, found.args)
    event = Checked(job.id, tool.contract, args, found.gated, shared, problem, hooked)
    size = byte_budget.CLOSE if args is problem is hooked is None else measure(event)
    if size > slot:
        problem = Refused("retry", f"The arguments take {size} bytes, and the limit is {slot}.")
        event, size = (
            Checked(job.id, tool.contract, None, False, shared, problem),
            byte_budget.CLOSE,
        )
    if not admit_bytes(draft, size):
        return False
    draft.emit(event)
    if problem:
        halt_if_unsafe(draft, problem)
    return True


def _changes(given: Json, args: Json) -> Json:
    """The canonical forms are compared as well, because 1 == True."""
    if args == given and canonical(args) == canonical(given):
        return None
    return {k: v for k, v in args.items() if k not in given or canonical(v) != canonical(given[k])}
