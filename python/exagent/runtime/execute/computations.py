"""The part of `execute` that calls users' pure functions: validators, hooks and flows' helpers."""

import asyncio
from collections.abc import Awaitable
from inspect import isawaitable
from typing import Any

from attrs import evolve

from exagent._native import canonical
from exagent.core import (
    Computation,
    Evaluate,
    Evaluated,
    Inspect,
    Inspected,
    Instruct,
    Instructed,
    Keep,
    Parse,
    Refused,
    Responded,
    Returned,
    Validate,
    Validated,
    Validation,
)
from exagent.core.types.observations import Answered
from exagent.definitions.agent import NOT_SETTINGS, Agent
from exagent.definitions.flows import Outputs
from exagent.models.model import CAPS
from exagent.runtime.execute import results
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.host.machine import invoke
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelRequest, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.tool_outcomes import ModelRetry

CALLBACK_SECONDS = 300


async def compute(work: Computation, env: ExecutionEnv) -> Answered:
    time = env.host.time
    match work:
        case Validate():
            calls = [await _check(work, job, call, env) for job, call in work.calls]
            return Validated(time(), work.node, tuple(calls))
        case Instruct():
            prepared = await _guarded(_prepare_request(work, env))
            return Instructed(
                time(), work.node, *([prepared] if type(prepared) is Refused else prepared)
            )
        case Inspect():
            agent = env.catalog.agents[work.definition]
            found = [(job, await _guarded(_inspect(agent, it, env))) for job, it in work.jobs]
            return Inspected(time(), work.node, tuple(found))
        case Parse() | Keep() | Evaluate():
            value = await _guarded(_evaluate(work, env))
            return Evaluated(at=time(), node=work.node, token=work.token, value=value)


def pass_on_shutdown(error: BaseException) -> None:
    """Raise the error again if it comes from our own shutdown, and so is no failure of the
    user's."""
    if isinstance(error, GeneratorExit | KeyboardInterrupt):
        raise error
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise error


async def _guarded(computing: Awaitable[Any], seconds: float | None = CALLBACK_SECONDS) -> Any:
    """The value of a computation, or a `Refused`. It changes nothing, so it can be given up."""
    try:
        async with asyncio.timeout(seconds):
            return await computing
    except BaseException as error:
        pass_on_shutdown(error)
        return results.refusal(error)


async def _check(work: Validate, job: int, call: ToolCall, env: ExecutionEnv) -> Validation:
    tool = env.catalog.tools[work.definition][call.name]
    agent = env.catalog.agents.get(work.definition)

    async def check() -> Validation:
        given = tool.policy.mend(call.args)
        for hook in agent.chains.before_tool if agent and isinstance(given, dict) else ():
            shown = evolve(call, args=copy_json(given))
            returned = await invoke(hook(env.ctx(), {"call": shown}))
            if not isinstance(returned, dict | None):
                raise TypeError(
                    f"before_tool returns a dict or None, not {type(returned).__name__}"
                )
            given = normalise(shown.args if returned is None else returned)
        try:
            args, gated = await invoke(tool.check, env.ctx(), given)
        except InvalidInput as error:
            raise ModelRetry(str(error)) from None
        gated = await gated if isawaitable(gated) else gated
        gated = True if gated is None else gated  # The predicate has forgotten its `return`.
        hooked = None if canonical(given) == canonical(call.args) else given
        return Validation(
            job=job, given=call.args, args=args, gated=bool(gated), replacement=hooked
        )

    found = await _guarded(check(), tool.timeout)
    return (
        found
        if type(found) is Validation
        else Validation(job, call.args, gated=False, problem=found)
    )


async def _prepare_request(work: Instruct, env: ExecutionEnv) -> tuple[str, list[str] | None, Json]:
    agent = env.catalog.agents[work.definition]
    text = (
        await invoke(agent.instructions, env.ctx())
        if callable(agent.instructions)
        else agent.instructions
    )
    first = request = evolve(
        agent.request, messages=work.messages, step=work.step, instructions=text
    )
    for hook in agent.chains.before_model:
        request = evolve(request, settings=dict(request.settings))  # The hook may change this.
        request = await invoke(hook(env.ctx(), {"request": request})) or request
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
    agent: Agent[Any], subject: ModelResponse | tuple[ToolCall, ToolResult], env: ExecutionEnv
) -> Returned | Responded | None:
    """Hooks get copies, so one that changes its copy in place has that effect and no other."""
    if isinstance(subject, ModelResponse):
        response = results.response(subject)
        for hook in agent.chains.after_model:
            returned = await invoke(hook(env.ctx(), {"response": response}))
            if isinstance(returned, str):
                returned = evolve(response, content=returned)
            response = results.response(response if returned is None else returned)
        response = evolve(response, finish=subject.finish, native=subject.native)
        return None if response == subject else Responded(response)
    call, result = subject
    content = result.content
    for hook in agent.chains.after_tool:
        shown = evolve(result, content=copy_json(content))
        given = {"call": evolve(call, args=copy_json(call.args)), "result": shown}
        returned = await invoke(hook(env.ctx(), given))
        returned = shown if returned is None else returned
        content = normalise(returned.content if isinstance(returned, ToolResult) else returned)
    return None if canonical(content) == canonical(result.content) else Returned(content)


async def _evaluate(work: Parse | Keep | Evaluate, env: ExecutionEnv) -> Json:
    if isinstance(work, Evaluate):
        flow = env.catalog.flows[work.definition]
        values = [copy_json(each) for each in work.args]  # The function may change these.
        if flow.kind == "pipeline":
            values[1] = Outputs(values[1])
        function = flow.functions[work.token if flow.kind == "pipeline" else None]
        returned = await invoke(function(env.ctx(), values))
        return bool(returned) if flow.kind == "loop" else normalise(returned)
    agent = env.catalog.agents[work.definition]
    if isinstance(work, Parse):
        return agent.typed and await invoke(agent.typed.accept, work.answer)
    kept = agent.compaction and await invoke(agent.compaction.keep, work.messages)
    if type(kept) is not int or kept < 0:
        raise TypeError(f"a compaction's keep returns a count, not {kept!r}")
    return kept
