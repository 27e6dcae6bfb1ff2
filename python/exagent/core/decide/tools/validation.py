"""Arguments are validated before any effect, and again whenever their tool has changed.

A predicate or a hook may look at the world, so its call is also judged again when it is due, if the
world may have changed since. That can refuse or gate the call, but never lets it off. Such calls
write one at a time in a run, unless they are `concurrent`, so that each is judged by all that came
before it.
"""

from attrs import evolve

from exagent._native import canonical, measure
from exagent.core.decide import attempts
from exagent.core.decide.admission import compute, emit_or_stall, queue_for_turn
from exagent.core.decide.draft import Draft
from exagent.core.decide.outcomes import halt_if_unsafe
from exagent.core.decide.tools import served
from exagent.core.rules.authority import is_approved, permission
from exagent.core.rules.blocked import in_turn
from exagent.core.rules.byte_budget import ERROR_TEXT, largest_value
from exagent.core.rules.long_results import READER
from exagent.core.rules.model_calls import calls_before
from exagent.core.types.events import Checked, Replaced
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Validation
from exagent.core.types.policy import NO_TOOL, NodePolicy, ToolPolicy
from exagent.core.types.results import Refused
from exagent.core.types.state import State
from exagent.core.types.work import Asking, ToValidate, Validate
from exagent.values.errors import InvalidInput
from exagent.values.messages import ToolCall
from exagent.values.normalise import Json
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelRetry


def check_batch(draft: Draft, node: Node, jobs: list[ToolJob], policy: NodePolicy) -> bool:
    """Validate the calls that need none of the user's code, and ask the driver for the rest.

    Returns whether every call that needs it has now been validated.
    """
    asked, is_put_off = [], False
    for job in jobs:
        if job.done or job.intent:
            continue
        tool = policy.tools.get(job.call.name, NO_TOOL)
        if not _needs_check(job, tool):
            continue
        if tool is NO_TOOL and job.call.name == READER.name and served.offers_reader(node, policy):
            if not served.read_long_result(draft, node, job, policy):
                return False
            continue
        if permission(draft.state, node, draft.policy, job.call.name) == "deny":
            continue
        if (
            tool.judges
            and not tool.is_shared
            and (node.in_flight or calls_before(draft.state, node))
        ):
            is_put_off = True  # An earlier call could land while this is being judged.
        elif tool.validate is None and tool is not NO_TOOL:
            asked.append(ToValidate(job.id, job.call, job.types))
        elif not _record(draft, job, tool, _validate(job, tool, policy)):
            return False
    if asked:
        compute(
            draft,
            Validate(
                draft.definition_of(node),
                node.id,
                token=Asking(draft.state.changes, again=False),
                calls=tuple(asked),
            ),
        )
    return not (asked or is_put_off)


def is_stale(state: State, job: ToolJob, tool: ToolPolicy) -> bool:
    """Whether a call could start, but for the world having changed since it was judged.

    A tool that has children is under way, and is not judged by what they have done.
    """
    if not tool.judges or job.judged_at == state.changes or job.children or job.request or job.done:
        return False
    is_cleared = is_current(job, tool) and (not job.gated or is_approved(state, job))
    return is_cleared and attempts.next_action(job, tool.effect, tool.retries) == "attempt"


def must_queue(draft: Draft, node: Node) -> bool:
    """Whether a call that runs alone must wait for another, which is in flight or being judged."""
    judging = draft.agenda.judging
    is_being_judged = (
        judging is not None and judging != node.id and judging in draft.agenda.computing
    )
    if is_taken := is_being_judged or _is_one_alone_in_flight(draft.state):
        queue_for_turn(draft)
    return is_taken


def judge_again(draft: Draft, node: Node, first: ToolJob) -> None:
    """Ask about a stale call that is due, and about those that may run beside it."""
    state, tools = draft.state, draft.policy_of(node).tools
    if tools[first.call.name].runs_alone:
        draft.agenda = draft.agenda._replace(judging=node.id)
    jobs = map(state.tool_job, range(first.id, node.jobs.stop))
    calls = tuple(
        ToValidate(job.id, job.call, job.given_types, job.given_call.args)
        if _is_fixed(job)
        else ToValidate(job.id, job.call, job.types)
        for job in in_turn(jobs)
        if is_stale(state, job, tools.get(job.call.name, NO_TOOL))
    )
    compute(
        draft,
        Validate(
            draft.definition_of(node), node.id, token=Asking(state.changes, again=True), calls=calls
        ),
    )


def record_validation(draft: Draft, validation: Validation, token: Asking) -> None:
    """Record one answer to `Validate`, unless the call has moved on since it was asked for."""
    state = draft.state
    job = state.jobs.get(validation.job)
    if not isinstance(job, ToolJob) or job.done or job.intent or state.halt:
        return
    if canonical(validation.given) != canonical(job.call.args):  # It has been edited.
        return
    tool = draft.policy_of(state.nodes[job.node]).tools.get(job.call.name, NO_TOOL)
    draft.visited = job.node
    is_overtaken = tool.runs_alone and token.changes < state.alone_at
    if validation.instead:
        if _needs_check(job, tool) or (token.again and is_stale(state, job, tool)):
            _replace(draft, job, tool, validation.instead)
    elif not token.again:
        if _needs_check(job, tool):
            _record(draft, job, tool, validation, stale=is_overtaken)
    elif token.changes > job.judged_at and is_stale(state, job, tool) and not is_overtaken:
        if job.checked and _is_fixed(job):
            _emit(
                draft,
                evolve(
                    job.checked,
                    gated=validation.gated,
                    problem=validation.problem,
                    stale=None,
                    terms=validation.terms,
                ),
            )
        else:
            _record(draft, job, tool, validation)


def is_current(job: ToolJob, tool: ToolPolicy) -> bool:
    """Whether the call was validated against today's version of its tool."""
    return job.checked is not None and job.checked.contract == tool.contract


def _replace(draft: Draft, job: ToolJob, tool: ToolPolicy, instead: ToolCall) -> None:
    """The new call is then validated and authorised as any other, hooks included."""
    if not job.may_be_replaced:
        why = "has already been replaced" if job.asked_for else "has been shown or attempted"
        problem = f"before_tool cannot send this call to {instead.name}: it {why}."
    elif measure(instead.args) > largest_value(draft.state):
        problem = f"before_tool has given {instead.name} more than the run has room for."
    else:
        emit_or_stall(draft, Replaced(job.id, instead))
        return
    found = Validation(job.id, job.call.args, gated=False, problem=Refused("failed", problem))
    _record(draft, job, tool, found)


def _is_fixed(job: ToolJob) -> bool:
    """Whether a call's arguments have been shown or attempted."""
    return job.gated or job.attempts > 0


def _is_one_alone_in_flight(state: State) -> bool:
    job = None if state.alone is None else state.jobs.get(state.alone)
    return job is not None and job.intent is not None and not job.waiting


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
            given = tool.mended(call)
            args = tool.validate(given) if job.types is None else tool.validate(given, job.types)
            mended = None if given is call.args else given
            return Validation(
                job.id, call.args, args, gated=tool.gated, replacement=mended, terms=tool.terms
            )
        except (InvalidInput, ModelRetry) as error:
            problem = str(error)
    refusal = Refused("retry", clip(problem, ERROR_TEXT))
    return Validation(job=job.id, given=call.args, gated=False, problem=refusal)


def _record(
    draft: Draft, job: ToolJob, tool: ToolPolicy, found: Validation, stale: bool = False
) -> bool:
    """Emit `Checked`. Returns False if that does not fit the byte budget for now."""
    given = found.given if found.replacement is None else found.replacement
    event = Checked(
        job=job.id,
        contract=tool.contract,
        args=None if found.problem else _changes(given, found.args),
        gated=found.gated,
        shared=tool.is_shared,
        problem=found.problem,
        given=found.replacement,
        types=found.types,
        given_types=found.replacement_types,
        repeatable=tool.repeatable or None,
        alone=tool.runs_alone or None,
        stale=stale or None,
        terms=found.terms,
        handling=tool.handling,
    )
    has_values = event.args or event.given or event.problem or event.types
    if has_values and (size := measure(event)) > (room := largest_value(draft.state)):
        problem = Refused("retry", f"The arguments take {size} bytes, and the limit is {room}.")
        event = evolve(
            event, args=None, gated=False, problem=problem, given=None, types=None, given_types=None
        )
    return _emit(draft, event)


def _emit(draft: Draft, event: Checked) -> bool:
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
