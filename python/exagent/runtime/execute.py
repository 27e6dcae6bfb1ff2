"""`execute`: the only place that calls a model, a tool or any other function of the user's."""

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias

from attrs import Factory, frozen

from exagent.core.ledger import Amount
from exagent.core.observations import (
    Evaluated,
    Finished,
    Instructed,
    Validated,
    Validation,
)
from exagent.core.results import Crashed, NotFoundDone, Refused, Responded, Result, Suspended
from exagent.core.work import (
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    Computation,
    EffectWork,
    Evaluate,
    Instruct,
    Validate,
    Work,
)
from exagent.definitions.catalog import Catalog
from exagent.definitions.context import Context
from exagent.definitions.flows import Outputs
from exagent.definitions.tools import Tool
from exagent.runtime import intake
from exagent.runtime.host import Host, invoke
from exagent.runtime.nursery import Nursery, Suspension
from exagent.values.errors import DefinitionError, InvalidInput
from exagent.values.messages import ModelRequest, ToolCall
from exagent.values.money import to_pico
from exagent.values.normalise import Json, clip, copy_json, normalise
from exagent.values.signals import NOT_DONE, Done, ModelRetry

Answer: TypeAlias = Finished | Validated | Instructed | Evaluated

CALLBACK_SECONDS = 300

logger = logging.getLogger("exagent")


@frozen
class Ports:
    """What the work of one run may use."""

    host: Host
    catalog: Catalog
    run_id: str
    context: Json
    deps: object
    nursery: Nursery
    interrupted: dict[asyncio.Task[Any] | None, Result] = Factory(dict)
    """Tasks that their owner has cancelled, with the result that each must then give."""

    def ctx(self, work: Work | None = None) -> Context:
        context = copy_json(self.context) if self.context else {}
        key = work.key if isinstance(work, Attempt) else ""
        answers = work.answers if type(work) is CallVerifier else ()
        spawn = partial(self.nursery.run, work) if type(work) is CallTool else None
        return Context(self.run_id, context, self.deps, key, answers, spawn)


def execute(work: EffectWork | Computation, ports: Ports) -> Awaitable[Answer]:
    """Whatever the user's code does, this gives an observation."""
    match work:
        case CallModel() | CallTool() | CallReconciler() | CallVerifier():
            return _attempt(work, ports)
        case Validate():
            return _validate(work, ports)
        case Instruct():
            return _instruct(work, ports)
        case Evaluate():
            return _evaluate(work, ports)


def timeout_of(work: EffectWork | Computation, catalog: Catalog) -> float | None:
    match work:
        case CallModel():
            return catalog.agents[work.definition].model.timeout
        case CallTool() | CallReconciler():
            return catalog.tools[work.definition][work.call.name].timeout
        case CallVerifier():
            return CALLBACK_SECONDS
        case Validate() | Instruct() | Evaluate():
            return None  # They change nothing, so each simply gives up by itself.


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
    agent = ports.catalog.agents[work.definition]
    request = ModelRequest(
        work.messages,
        work.step,
        agent.fixed_instructions if work.instructions is None else work.instructions,
        agent.specs,
        work.cap,
        agent.settings,
        work.input_bound,
    )
    response = await invoke(agent.model.respond, request)
    return Responded(intake.response(response)), intake.usage(response.usage, agent.model.price)


async def _call(
    work: CallTool | CallReconciler | CallVerifier, ctx: Context, ports: Ports
) -> Result:
    if isinstance(work, CallVerifier):
        verifier = ports.catalog.agents[work.definition].verifier
        if verifier is None:
            raise DefinitionError(f"{work.definition[1]} has no verifier.")
        evidence = await invoke(verifier(ctx, {"output": work.output}))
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
    _pass_on_shutdown(error)
    if isinstance(error, Suspension) or (
        isinstance(error, BaseExceptionGroup) and error.subgroup(Suspension)
    ):
        return Suspended()
    result = intake.failure(error, from_model=isinstance(work, CallModel))
    if isinstance(result, Crashed):
        name = work.call.name if isinstance(work, CallTool | CallReconciler) else work.definition[1]
        logger.error("In run %r, %s raised an exception", ports.run_id, name, exc_info=error)
    return result


async def _validate(work: Validate, ports: Ports) -> Validated:
    tools = ports.catalog.tools[work.definition]
    calls = [await _check(job, call, tools[call.name], ports) for job, call in work.calls]
    return Validated(ports.host.time(), work.node, tuple(calls))


async def _check(job: int, call: ToolCall, tool: Tool, ports: Ports) -> Validation:
    try:
        async with asyncio.timeout(tool.timeout):
            args, gated = await invoke(tool.check, ports.ctx(), call.args)
            gated = await gated if isawaitable(gated) else gated
        return Validation(job, call.args, args, bool(gated))
    except InvalidInput as error:
        return Validation(job, call.args, problem=_refusal(ModelRetry(str(error))))
    except BaseException as error:
        return Validation(job, call.args, problem=_refusal(error))


async def _instruct(work: Instruct, ports: Ports) -> Instructed:
    instructions = ports.catalog.agents[work.definition].instructions
    try:
        if callable(instructions):
            async with asyncio.timeout(CALLBACK_SECONDS):
                instructions = await invoke(instructions, ports.ctx())
        if not isinstance(instructions, str):
            raise TypeError(f"instructions must be text, not {type(instructions).__name__}")
    except BaseException as error:
        return Instructed(ports.host.time(), work.node, _refusal(error))
    return Instructed(ports.host.time(), work.node, normalise(instructions))


async def _evaluate(work: Evaluate, ports: Ports) -> Evaluated:
    flow = ports.catalog.flows[work.definition]
    values = [copy_json(each) for each in work.args]  # Copies, which it may change.
    if flow.kind == "pipeline":
        values[1] = Outputs(values[1])
    try:
        function = flow.functions[work.turn if flow.kind == "pipeline" else None]
        async with asyncio.timeout(CALLBACK_SECONDS):
            returned = await invoke(function(ports.ctx(), values))
        value = bool(returned) if flow.kind == "loop" else normalise(returned)
    except BaseException as error:
        value = _refusal(error)
    return Evaluated(ports.host.time(), work.node, work.turn, value)


def _refusal(error: BaseException) -> Refused:
    _pass_on_shutdown(error)
    return intake.refusal(error)


def _pass_on_shutdown(error: BaseException) -> None:
    """The user's code may raise anything, even `CancelledError`. Our own end is not its failure."""
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        raise error
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise error
