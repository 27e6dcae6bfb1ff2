"""`execute`: the only place that calls a model, a tool or any other function of the user's."""

import asyncio
import logging
from collections.abc import Awaitable

from attrs import evolve

from exagent.core.ledger import Amount
from exagent.core.observations import Finished
from exagent.core.results import Crashed, NotFoundDone, Responded, Result, Suspended
from exagent.core.work import (
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    Computation,
    EffectWork,
)
from exagent.definitions.catalog import Catalog
from exagent.definitions.context import Context
from exagent.models import Model
from exagent.runtime import intake
from exagent.runtime.computations import CALLBACK_SECONDS, compute, pass_on_shutdown
from exagent.runtime.host import invoke
from exagent.runtime.nursery import Suspension
from exagent.runtime.ports import Answer, Ports
from exagent.values.errors import DefinitionError
from exagent.values.messages import OUTPUT_TOOL, Emit, ModelRequest
from exagent.values.money import to_pico
from exagent.values.normalise import clip
from exagent.values.signals import NOT_DONE, Done, ModelRetry

logger = logging.getLogger("exagent")


def execute(work: EffectWork | Computation, ports: Ports) -> Awaitable[Answer]:
    """Whatever the user's code does, this gives an observation."""
    return _attempt(work, ports) if isinstance(work, Attempt) else compute(work, ports)


def timeout_of(work: EffectWork | Computation, catalog: Catalog) -> float | None:
    match work:
        case CallModel():
            return model_of(work, catalog).timeout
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
    if brief := work.brief:
        offered = (*(brief.tools or ()), OUTPUT_TOOL)
        settings = {**base.settings, **(brief.settings or {})}
        base = evolve(
            base,
            instructions=brief.instructions or "",
            tools=tuple(t for t in base.tools if brief.tools is None or t.name in offered),
            settings={key: value for key, value in settings.items() if value is not None},
        )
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


async def _attempt(work: EffectWork, ports: Ports) -> Finished:
    ctx, used = None, None
    try:
        if isinstance(work, CallModel):
            result, used = await _call_model(work, ports)
        else:
            ctx = ports.ctx(work)
            result = await _call(work, ctx, ports)
    except BaseException as error:
        result = _failure(error, work, ports)
    if ctx and ctx.charged is not None:
        used = Amount(picodollars=to_pico(ctx.charged))
    return Finished(ports.host.time(), work.job, work.attempt, result, used)


async def _call_model(work: CallModel, ports: Ports) -> tuple[Result, Amount | None]:
    model = model_of(work, ports.catalog)
    emit = ports.narrator.deltas(work.job) if ports.narrator else None
    response = await invoke(model.respond, request_of(work, ports.catalog, emit))
    return Responded(intake.response(response)), intake.usage(response.usage, model.price)


async def _call(
    work: CallTool | CallReconciler | CallVerifier, ctx: Context, ports: Ports
) -> Result:
    if isinstance(work, CallVerifier):
        agent = ports.catalog.agents[work.definition]
        if agent.verifier is None:
            raise DefinitionError(f"{agent.name} has no verifier.")
        output = agent.typed.load(work.output) if agent.typed else work.output
        evidence = await invoke(agent.verifier(ctx, {"output": output}))
        if evidence is False:
            raise ModelRetry("The answer did not pass verification.")
        return intake.value(evidence)
    tool = ports.catalog.tools[work.definition][work.call.name]
    if isinstance(work, CallTool):
        return intake.value(await invoke(tool.bind(ctx, work.call.args, work.args)))
    finding = await invoke(tool.bind_reconciler(ctx, work.call.args, work.args))
    if isinstance(finding, Done):
        return intake.value(finding.value)
    if finding is NOT_DONE:
        return NotFoundDone()
    raise TypeError(f"a reconciler returns Done(value) or NOT_DONE, not {clip(repr(finding), 100)}")


def _failure(error: BaseException, work: EffectWork, ports: Ports) -> Result:
    if not isinstance(error, GeneratorExit) and asyncio.current_task() in ports.interrupted:
        return ports.interrupted[asyncio.current_task()]
    pass_on_shutdown(error)
    if isinstance(error, Suspension) or (
        isinstance(error, BaseExceptionGroup) and error.subgroup(Suspension)
    ):
        return Suspended()
    result = intake.failure(error, from_model=isinstance(work, CallModel))
    if isinstance(result, Crashed):
        name = work.call.name if isinstance(work, CallTool | CallReconciler) else work.definition[1]
        logger.error("In run %r, %s raised an exception", ports.run_id, name, exc_info=error)
    return result
