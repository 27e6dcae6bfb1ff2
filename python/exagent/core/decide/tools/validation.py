"""Arguments are validated before any effect, and again whenever their tool has changed."""

from attrs import evolve

from exagent._native import canonical, measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import compute, emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe
from exagent.core.rules.authority import permission
from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.core.types.events import Checked
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Validation
from exagent.core.types.policy import NO_TOOL, NodePolicy, ToolPolicy
from exagent.core.types.results import Refused
from exagent.core.types.work import Validate
from exagent.values.errors import InvalidInput
from exagent.values.normalise import Json
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry


def check_batch(draft: Draft, node: Node, jobs: list[ToolJob], policy: NodePolicy) -> bool:
    """Validate the calls that need none of the user's code, and ask the driver for the rest.

    Returns whether every call that needs it has now been validated.
    """
    asked = []
    for job in jobs:
        if job.done or job.intent:
            continue
        tool = policy.tools.get(job.call.name, NO_TOOL)
        if not _needs_check(job, tool):
            continue
        if permission(draft.state, node, draft.policy, job.call.name) == "deny":
            continue
        if tool.validate is None and tool is not NO_TOOL:
            asked.append((job.id, job.call))
        elif not _record(draft, job, tool, _validate(job, tool, policy)):
            return False
    if asked:
        compute(draft, Validate(definition=node.definition, node=node.id, calls=tuple(asked)))
    return not asked


def record_validation(draft: Draft, validation: Validation) -> None:
    """Record one answer to `Validate`, unless the call has ended or been edited since."""
    state = draft.state
    job = state.jobs.get(validation.job)
    if not isinstance(job, ToolJob) or job.done or state.halt:
        return
    tool = draft.policy[state.nodes[job.node].definition].tools.get(job.call.name, NO_TOOL)
    edited_since = canonical(validation.given) != canonical(job.call.args)
    if _needs_check(job, tool) and not edited_since:
        draft.visited = job.node
        _record(draft, job, tool, validation)


def is_current(job: ToolJob, tool: ToolPolicy) -> bool:
    """Whether the call was validated against today's version of its tool."""
    return job.checked is not None and job.checked.contract == tool.contract


def _needs_check(job: ToolJob, tool: ToolPolicy) -> bool:
    if is_current(job, tool):
        return False
    if not (job.checked or job.attempts):
        return True
    action = attempts.next_action(job, tool.effect, tool.retries)
    return action == "attempt" or (action == "tell_model" and job.failed_validation)


def _validate(job: ToolJob, tool: ToolPolicy, policy: NodePolicy) -> Validation:
    call = job.call
    if tool.validate is None:
        names = ", ".join(policy.tools) or "none"
        problem = f"There is no tool named {call.name!r}. The tools are: {names}."
    else:
        try:
            given = tool.mend(call.args)
            mended = None if given is call.args else given
            return Validation(
                job.id, call.args, tool.validate(given), gated=tool.gated, replacement=mended
            )
        except (InvalidInput, ModelRetry) as error:
            problem = str(error)
    refusal = Refused("retry", clip(problem, ERROR_TEXT))
    return Validation(job=job.id, given=call.args, gated=False, problem=refusal)


def _record(draft: Draft, job: ToolJob, tool: ToolPolicy, found: Validation) -> bool:
    """Emit `Checked`. Returns False if that does not fit the byte budget for now."""
    given = found.given if found.replacement is None else found.replacement
    event = Checked(
        job=job.id,
        contract=tool.contract,
        args=None if found.problem else _changes(given, found.args),
        gated=found.gated,
        shared=tool.concurrent or tool.effect == "read",
        problem=found.problem,
        given=found.replacement,
    )
    has_values = event.args or event.given or event.problem
    if has_values and (size := measure(event)) > (slot := draft.state.slot):
        problem = Refused("retry", f"The arguments take {size} bytes, and the limit is {slot}.")
        event = evolve(event, args=None, gated=False, problem=problem, given=None)
    if not emit_or_stall(draft, event):
        return False
    if event.problem:
        halt_if_unsafe(draft, event.problem)
    return True


def _changes(given: Json, args: Json) -> Json:
    """The arguments that validation added or changed. Python's `==` alone takes 1 for True."""
    if args == given and canonical(args) == canonical(given):
        return None
    return {k: v for k, v in args.items() if k not in given or canonical(v) != canonical(given[k])}
