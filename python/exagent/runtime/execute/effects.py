"""`execute`, and the calls of models, tools, reconcilers and verifiers that it makes."""

import asyncio
import logging
from collections.abc import Awaitable, Sized
from functools import partial
from inspect import isawaitable
from typing import cast

from attrs import evolve

from exagent.core import (
    Amount,
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    Computation,
    Crashed,
    EffectWork,
    Finished,
    NotFoundDone,
    Omitted,
    Responded,
    Result,
    Returned,
    Suspended,
    Unavailable,
)
from exagent.core.rules.long_results import READER
from exagent.core.rules.tokens import MAX_OVERFLOWS, could_be_shorter
from exagent.core.types.results import NotStarted
from exagent.definitions.catalog import Catalog
from exagent.definitions.context import CURRENT_CONTEXT, Context
from exagent.definitions.signatures import was_not_entered
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.typed_values import Unrebuilt
from exagent.models import Model
from exagent.models.metering import Metered
from exagent.runtime.execute import lazy, results
from exagent.runtime.execute.computations import CALLBACK_SECONDS, compute, pass_on_shutdown
from exagent.runtime.execute.env import ExecutionEnv, WorkResult
from exagent.runtime.execute.preparing import with_tools
from exagent.runtime.execute.tickets import Ticket, Withdrawn
from exagent.runtime.execute.uncaught import NO_CAUSES
from exagent.values.errors import DefinitionError, RunError
from exagent.values.messages import OUTPUT_TOOL, Emit, ModelRequest, ModelResponse, ToolSpec
from exagent.values.money import to_pico
from exagent.values.normalise import Json, copy_json
from exagent.values.text import clip
from exagent.values.tool_outcomes import (
    CHANGED_NOTHING,
    NOT_DONE,
    ContextOverflow,
    Done,
    ModelFailure,
    ModelRetry,
    ModelUnavailable,
    NotCalled,
    OverRateAllowance,
    SafetyStop,
    StaleReasoning,
)

logger = logging.getLogger("exagent")


def execute(
    work: EffectWork | Computation, env: ExecutionEnv, ticket: Ticket
) -> Awaitable[WorkResult]:
    """Carry out the work. Whatever the user's code does, this comes to an observation."""
    return _attempt(work, env, ticket) if isinstance(work, Attempt) else compute(work, env)


def timeout_of(work: EffectWork | Computation, catalog: Catalog) -> float | None:
    match work:
        case CallModel():
            return model_of(work, catalog).timeout_for(work.cap)
        case CallTool() | CallReconciler():
            return catalog.tools[work.definition][work.call.name].timeout
        case CallVerifier():
            return CALLBACK_SECONDS
        case _:
            return None  # A computation gives up by itself.


def model_of(work: CallModel, catalog: Catalog) -> Model:
    agent = catalog.agents[work.definition]
    return (agent.summarisers if work.summarises else agent.models)[work.choice]


def request_of(work: CallModel, catalog: Catalog, emit: Emit | None = None) -> ModelRequest:
    agent = catalog.agents[work.definition]
    base = agent.summary_request if work.summarises else agent.request
    # Only the first request may force a call, since otherwise the agent could never answer.
    if work.step and base.settings and _forces_a_call(base.settings.get("tool_choice")):
        base = evolve(base, settings={k: v for k, v in base.settings.items() if k != "tool_choice"})
    if prepared := work.prepared:
        settings = {**base.settings, **(prepared.settings or {})}
        base = evolve(
            base,
            instructions=prepared.instructions or "",
            tools=base.tools if prepared.tools is None else _offered(work, prepared.tools, catalog),
            settings={key: value for key, value in settings.items() if value is not None},
        )
    if work.has_cuts:
        base = evolve(base, tools=with_tools(base.tools, [READER]))
    return ModelRequest(
        work.messages,
        work.step,
        base.instructions,
        base.tools,
        work.cap,
        base.settings,
        work.input_bound,
        base.output_schema,
        base.must_call,
        emit,
    )


def _offered(work: CallModel, names: list[str], catalog: Catalog) -> tuple[ToolSpec, ...]:
    agent, tools = catalog.agents[work.definition], catalog.tools[work.definition]
    own = (spec for spec in agent.request.tools if spec.name in names or spec.name == OUTPUT_TOOL)
    others = (name for name in names if name in tools and name not in agent.tools_by_name)
    return with_tools(tuple(own), [tools[name].spec for name in others])


def _forces_a_call(choice: Json) -> bool:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    return kind not in (None, "auto", "none", "allowed_tools")


async def _attempt(work: EffectWork, env: ExecutionEnv, ticket: Ticket) -> Finished:
    if (stand_in := env.child_waits.stand_in) and (
        answer := await stand_in.answer(work, env.state)
    ):
        return answer
    ctx, used, served_by, (causes, told) = None, None, "", NO_CAUSES
    seen = 0
    try:
        if isinstance(work, CallModel):
            result, used, served_by = await _call_model(work, env, ticket)
        else:
            CURRENT_CONTEXT.set(ctx := env.ctx(work))
            result = await _call(work, ctx, env, ticket)
            if (copy := ctx._state) and isinstance(result, Returned | Omitted):
                result, seen = evolve(result, changes=copy.changes(env.state.slot)), copy.patches
    except BaseException as error:
        result, (causes, told) = _failure(error, work, env), env.child_waits.causes_of(work, error)
    if ctx and env.child_waits.was_suspended(work):  # It may have caught its cancellation.
        result = Suspended()
    if ctx and ctx.charged is not None:
        used = Amount(picodollars=to_pico(ctx.charged))
    done = Finished(env.host.time(), work.job, work.attempt, result, used, served_by)
    if work.attempt == 1 and not (causes or seen):
        return done
    asked = env.child_waits.asked_by(work)
    return evolve(done, asked=asked, causes=causes, told=told, patches_seen=seen)


async def _call_model(
    work: CallModel, env: ExecutionEnv, ticket: Ticket
) -> tuple[Result, Amount | None, str]:
    """The result, its cost if that is known, and the model that the provider says has answered."""
    model = model_of(work, env.catalog)
    try:
        respond = partial(model.respond, request_of(work, env.catalog, env.emit_for(work)))
        reply = await ticket.call(respond)
    except ModelFailure as error:
        used = None
        if error.usage:  # With no count, the work that was begun is charged at its reservation.
            used = results.usage(error.usage, model.price) or Amount(unknown=1)
        return _failure(_outage_if_mendable(error, work, env.catalog), work, env), used, ""
    response = results.response(reply, env.catalog.call_ids)
    result = _summary(response, work, env.catalog) if work.summarises else Responded(response)
    served_by = reply.usage.model if isinstance(reply.usage, Metered) else ""
    return result, results.usage(reply.usage, model.price), served_by


def _outage_if_mendable(error: ModelFailure, work: CallModel, catalog: Catalog) -> ModelFailure:
    """Turn into an outage a refusal that says nothing against the run itself.

    The run can then go on with another model, or later.
    """
    if isinstance(error, OverRateAllowance):
        may_compact = catalog.agents[work.definition].compaction and work.attempt < MAX_OVERFLOWS
        if not (may_compact and could_be_shorter(work.messages)):
            return ModelUnavailable(str(error), transient=False)
    stands = isinstance(error, ModelUnavailable | SafetyStop | ContextOverflow | StaleReasoning)
    if stands or not work.choice:
        return error
    # The first model has not refused it, so the run can still go on when that one is back.
    name = model_of(work, catalog).name
    return ModelUnavailable(f"The fallback {name}: {error}", transient=False)


def _summary(response: ModelResponse, work: CallModel, catalog: Catalog) -> Result:
    model, is_cut = model_of(work, catalog), response.finish == "length"
    if response.content.strip():  # Most of a summary is better than none.
        return Responded(evolve(response, finish="stop") if is_cut else response)
    has_own_cap = model.output_cap(catalog.agents[work.definition].summary_request.settings)
    if response.finish == "filter" or (is_cut and work.cap and not has_own_cap):
        return Responded(response)  # A safety stop stands, and a cap of exagent's is raised.
    error = f"The summary by {model.name} is empty."
    return Unavailable(error, transient=True, retry_after_ms=0, sent=True)


async def _call(
    work: CallTool | CallReconciler | CallVerifier, ctx: Context, env: ExecutionEnv, ticket: Ticket
) -> Result:
    if isinstance(work, CallVerifier):
        return await (_guard if work.guard else _verify)(work, ctx, env, ticket)
    tool = env.tool(work.definition, work.call.name, work.types)
    is_for_code = work.types is not None and work.definition[0] in ("tool", "workflow")
    if isinstance(work, CallTool):
        returned = await _enter(tool, ctx, work, ticket)
        whole = results.whole_value(returned, is_for_code=is_for_code)
        if whole and not isawaitable(returned):
            return whole
        returned = await lazy.finished(returned, must_end=work.effect != "read")
        return results.value(returned, is_for_code=is_for_code)
    finding = await ticket.call(tool.bind_reconciler(ctx, work.call.args, work.args))
    if isinstance(finding, Done):
        return results.value(finding.value, is_for_code=is_for_code)
    if finding is NOT_DONE:
        return NotFoundDone()
    raise TypeError(f"a reconciler returns Done(value) or NOT_DONE, not {clip(repr(finding), 100)}")


async def _verify(work: CallVerifier, ctx: Context, env: ExecutionEnv, ticket: Ticket) -> Result:
    agent = env.catalog.agents[work.definition]
    if agent.verifier is None:
        raise DefinitionError(f"{agent.name} has no verifier.")
    output = agent.typed.load(work.output, work.recipe) if agent.typed else copy_json(work.output)
    drain = partial(lazy.drained, must_end=False)
    evidence = await ticket.call(agent.verifier(ctx, {"output": output}), drain)
    evidence = await lazy.finished(evidence, must_end=False)
    # An array or a table has no truth value, only a size.
    is_table = getattr(evidence, "ndim", 0) and isinstance(evidence, Sized)
    if not (len(cast(Sized, evidence)) if is_table else evidence):
        raise ModelRetry("The answer did not pass verification.")
    return results.value(evidence)


async def _guard(work: CallVerifier, ctx: Context, env: ExecutionEnv, ticket: Ticket) -> Result:
    guard = env.catalog.agents[work.definition].guards[work.guard or ""]
    if work.guard == "input":
        values = [*map(copy_json, work.output)]
    elif typed := env.catalog.agents[work.holder or work.definition].typed:
        values = [typed.load(work.output, work.recipe)]
    else:
        values = [copy_json(work.output)]
    for value in values:
        guard.require(
            await lazy.finished(
                await ticket.call(guard.bind(ctx, value, work.messages)), must_end=False
            )
        )
    return Returned(True)


async def _enter(tool: Tool, ctx: Context, work: CallTool, ticket: Ticket) -> object:
    """Call a tool. If its function was never entered, say that nothing has changed."""
    try:
        call = tool.bind(ctx, work.call.args, work.args)
    except CHANGED_NOTHING:
        raise
    except Exception as error:
        raise _not_called(error, work) from error
    try:
        # An iterator is drained on the tool's own thread, which its connection may be bound to.
        return await ticket.call(call, partial(lazy.drained, must_end=work.effect != "read"))
    except TypeError as error:
        if was_not_entered(call, error):
            raise _not_called(error, work) from error
        raise


def _not_called(error: Exception, work: CallTool) -> NotCalled:
    logger.error("The tool %s could not be called", work.call.name, exc_info=error)
    return NotCalled(
        f"Not called. {error}"
        if isinstance(error, Unrebuilt)
        else f"Not called, because of a {type(error).__name__}: {error}"
    )


def _failure(error: BaseException, work: EffectWork, env: ExecutionEnv) -> Result:
    if not isinstance(error, GeneratorExit) and asyncio.current_task() in env.interrupted:
        return env.interrupted[asyncio.current_task()]
    pass_on_shutdown(error)
    if isinstance(error, Withdrawn):
        return NotStarted()
    result = results.failure(error, from_model=isinstance(work, CallModel))
    if isinstance(result, Crashed) and not isinstance(error, RunError):  # That says it all.
        name = work.call.name if isinstance(work, CallTool | CallReconciler) else work.definition[1]
        logger.error("In run %r, %s raised an exception", env.run_id, name, exc_info=error)
    return result
