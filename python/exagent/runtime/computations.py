"""The part of `execute` that calls users' pure functions: validators, hooks and flows' helpers."""

import asyncio
from collections.abc import Awaitable
from inspect import isawaitable
from typing import Any

from attrs import evolve

from exagent._native import canonical
from exagent.core.observations import (
    Answered,
    Evaluated,
    Inspected,
    Instructed,
    Validated,
    Validation,
)
from exagent.core.results import Refused, Responded, Returned
from exagent.core.work import Computation, Evaluate, Inspect, Instruct, Keep, Parse, Validate
from exagent.definitions.agent import NOT_SETTINGS, Agent
from exagent.definitions.flows import Outputs
from exagent.models.model import CAPS
from exagent.runtime import intake
from exagent.runtime.host import invoke
from exagent.runtime.ports import Ports
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelRequest, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.signals import ModelRetry

CALLBACK_SECONDS = 300


async def compute(work: Computation, ports: Ports) -> Answered:
    time = ports.host.time
    match work:
        case Validate():
            calls = [await _check(work, job, call, ports) for job, call in work.calls]
            return Validated(time(), work.node, tuple(calls))
        case Instruct():
            brief = await _guarded(_brief(work, ports))
            return Instructed(time(), work.node, *([brief] if type(brief) is Refused else brief))
        case Inspect():
            agent = ports.catalog.agents[work.definition]
            found = [(job, await _guarded(_inspect(agent, it, ports))) for job, it in work.jobs]
            return Inspected(time(), work.node, tuple(found))
        case Parse() | Keep() | Evaluate():
            value = await _guarded(_evaluate(work, ports))
            return Evaluated(time(), work.node, work.turn, value)


def pass_on_shutdown(error: BaseException) -> None:
    """The user's code may raise anything, even `CancelledError`. Our own end is not its failure."""
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        raise error
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise error


async def _guarded(computing: Awaitable[Any], seconds: float | None = CALLBACK_SECONDS) -> Any:
    """Its value, or a `Refused`. It changes nothing, so at its timeout it is simply given up."""
    try:
        async with asyncio.timeout(seconds):
            return await computing
    except BaseException as error:
        pass_on_shutdown(error)
        return intake.refusal(error)


async def _check(work: Validate, job: int, call: ToolCall, ports: Ports) -> Validation:
    tool, agent = (
        ports.catalog.tools[work.definition][call.name],
        ports.catalog.agents.get(work.definition),
    )

    async def check() -> Validation:
        given = tool.policy.mend(call.args)
        for hook in agent.chains.before_tool if agent and isinstance(given, dict) else ():
            shown = evolve(call, args=copy_json(given))
            returned = await invoke(hook(ports.ctx(), {"call": shown}))
            if not isinstance(returned, dict | None):
                raise TypeError(
                    f"before_tool returns a dict or None, not {type(returned).__name__}"
                )
            given = normalise(shown.args if returned is None else returned)
        try:
            args, gated = await invoke(tool.check, ports.ctx(), given)
        except InvalidInput as error:
            raise ModelRetry(str(error)) from None
        gated = await gated if isawaitable(gated) else gated
        gated = True if gated is None else gated  # A predicate that has forgotten its `return`.
        hooked = None if canonical(given) == canonical(call.args) else given
        return Validation(job, call.args, args, bool(gated), hooked=hooked)

    found = await _guarded(check(), tool.timeout)
    return found if type(found) is Validation else Validation(job, call.args, problem=found)


async def _brief(work: Instruct, ports: Ports) -> tuple[str, list[str] | None, Json]:
    agent = ports.catalog.agents[work.definition]
    text = (
        await invoke(agent.instructions, ports.ctx())
        if callable(agent.instructions)
        else agent.instructions
    )
    first = request = evolve(
        agent.request, messages=work.messages, step=work.step, instructions=text
    )
    for hook in agent.chains.before_model:
        request = evolve(request, settings=dict(request.settings))  # A copy, which it may change.
        request = await invoke(hook(ports.ctx(), {"request": request})) or request
        if not isinstance(request, ModelRequest):
            raise TypeError(f"before_model returns a request or None, not {type(request).__name__}")
    if not isinstance(request.instructions, str):
        raise TypeError(f"instructions must be text, not {type(request.instructions).__name__}")
    names = [spec.name for spec in request.tools]
    settings = dict.fromkeys(first.settings) | dict(request.settings)
    changed = {key: value for key, value in settings.items() if value != first.settings.get(key)}
    kept = evolve(request, instructions=text, tools=first.tools, settings=first.settings) == first
    if not (kept and all(spec in first.tools for spec in request.tools)):
        raise TypeError("before_model may change only instructions and settings, and drop tools")
    if unfit := changed.keys() & {*CAPS, *NOT_SETTINGS}:
        raise TypeError(f"before_model may not change the setting {min(unfit)!r}")
    for model in agent.models if changed else ():
        model.extras(request.settings)  # It raises for settings that cannot be sent.
    offered = None if len(set(names)) == len(first.tools) else names
    return normalise(request.instructions), offered, normalise(changed) or None


async def _inspect(
    agent: Agent[Any], subject: ModelResponse | tuple[ToolCall, ToolResult], ports: Ports
) -> Returned | Responded | None:
    """Hooks get copies, so one that changes its copy in place has that effect and no other."""
    if isinstance(subject, ModelResponse):
        response = intake.response(subject)
        for hook in agent.chains.after_model:
            returned = await invoke(hook(ports.ctx(), {"response": response}))
            if isinstance(returned, str):
                returned = evolve(response, content=returned)
            response = intake.response(response if returned is None else returned)
        response = evolve(response, finish=subject.finish, native=subject.native)
        return None if response == subject else Responded(response)
    call, result = subject
    content = result.content
    for hook in agent.chains.after_tool:
        shown = evolve(result, content=copy_json(content))
        given = {"call": evolve(call, args=copy_json(call.args)), "result": shown}
        returned = await invoke(hook(ports.ctx(), given))
        returned = shown if returned is None else returned
        content = normalise(returned.content if isinstance(returned, ToolResult) else returned)
    return None if canonical(content) == canonical(result.content) else Returned(content)


async def _evaluate(work: Parse | Keep | Evaluate, ports: Ports) -> Json:
    if isinstance(work, Evaluate):
        flow = ports.catalog.flows[work.definition]
        values = [copy_json(each) for each in work.args]  # Copies, which it may change.
        if flow.kind == "pipeline":
            values[1] = Outputs(values[1])
        function = flow.functions[work.turn if flow.kind == "pipeline" else None]
        returned = await invoke(function(ports.ctx(), values))
        return bool(returned) if flow.kind == "loop" else normalise(returned)
    agent = ports.catalog.agents[work.definition]
    if isinstance(work, Parse):
        return agent.typed and await invoke(agent.typed.accept, work.answer)
    kept = agent.compaction and await invoke(agent.compaction.keep, work.messages)
    if type(kept) is not int or kept < 0:
        raise TypeError(f"a compaction's keep returns a count, not {kept!r}")
    return kept
