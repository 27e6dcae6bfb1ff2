"""The part of `execute` that calls users' pure functions: validators, hooks and flows' helpers."""

import asyncio
from collections.abc import Awaitable
from inspect import isawaitable
from typing import Any, cast

from attrs import evolve

from exagent._native import canonical
from exagent.core import (
    Computation,
    Draw,
    Drawn,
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
from exagent.core.types.node import ROOT
from exagent.core.types.observations import Answered
from exagent.core.types.work import ToValidate
from exagent.definitions.agent import NOT_SETTINGS, Agent
from exagent.definitions.approval import terms_of
from exagent.definitions.delegation import Delegation
from exagent.definitions.flows import Flow, Outputs
from exagent.definitions.typed_values import Declared, Typed, Unrebuilt, keep, restore
from exagent.models.model import CAPS
from exagent.runtime.execute import results
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.host.machine import invoke
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelRequest, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.tool_outcomes import ModelRetry
from exagent.values.type_notes import FROM_MODEL, of_part, overlaid

CALLBACK_SECONDS = 300


async def compute(work: Computation, env: ExecutionEnv) -> Answered:
    time = env.host.time
    match work:
        case Validate():
            calls = [await _check(work, each, env) for each in work.calls]
            return Validated(time(), work.node, work.token, tuple(calls))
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
            value, types = value if type(value) is Typed else (value, None)
            return Evaluated(time(), work.node, work.token, value, types)
        case Draw():
            answer = await env.draw(work)
            return Drawn(time(), work.node, answer)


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


async def _check(work: Validate, asked: ToValidate, env: ExecutionEnv) -> Validation:
    job, call, types, fixed = asked
    tool = env.tool(work.definition, call.name, types)
    agent = env.catalog.agents.get(work.definition)

    async def check() -> Validation:
        given, added = tool.policy.mended(call), None
        for hook in agent.chains.before_tool if agent and isinstance(given, dict) else ():
            shown = evolve(call, args=restore(given, added, env.catalog.declared, "plain"))
            returned = await invoke(hook(env.ctx(), {"call": shown}))
            if not isinstance(returned, dict | None):
                raise TypeError(
                    f"before_tool returns a dict or None, not {type(returned).__name__}"
                )
            given, added = keep(shown.args if returned is None else returned)
        given, added = (given, added) if fixed is None else (fixed, None)
        given_types = added and overlaid({FROM_MODEL: True} if types is None else types, added)
        receiver = env.tool(work.definition, call.name, given_types) if added else tool
        try:
            args, judged = await invoke(receiver.check, env.ctx(), given)
        except InvalidInput as error:
            raise ModelRetry(str(error)) from None
        parts = judged if isinstance(judged, dict) else {"when": judged}
        parts = {part: await it if isawaitable(it) else it for part, it in parts.items()}
        hooked = None if canonical(given) == canonical(call.args) else given
        found = Validation(
            job,
            call.args,
            args,
            gated=parts["when"] is None or bool(parts["when"]),  # None is a forgotten `return`.
            terms=terms_of(parts),
            replacement=hooked,
            replacement_types=given_types,
        )
        if isinstance(tool, Delegation):
            found = evolve(found, types=await invoke(tool.input_types, given, args))
        return found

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
        response, chains = results.response(subject), agent.chains
        for hook, only_watches in zip(chains.after_model, chains.only_watches, strict=True):
            before = results.response(response) if only_watches else None
            returned = await invoke(hook(env.ctx(), {"response": response}))
            if isinstance(returned, str):
                returned = evolve(response, content=returned)
            response = results.response(response if returned is None else returned)
            if before and response != before:
                raise TypeError("after_model has changed the response, though it `only_watches`")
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
        flow = cast(Flow, env.catalog.flows[work.definition])
        stored, declared = [*map(Typed, work.args, work.types)], env.catalog.declared
        if flow.kind == "pipeline":
            values = [restore(*stored[0], declared), _outputs(stored[1], declared)]
        else:
            values = [restore(*stored[0], declared)]
        function = flow.functions[work.token if flow.kind == "pipeline" else None]
        returned = await invoke(function(env.ctx(), values))
        return bool(returned) if flow.kind == "loop" else keep(returned)
    agent = env.catalog.agents[work.definition]
    if isinstance(work, Parse):
        return agent.typed and await invoke(agent.typed.accept, work.answer, work.node != ROOT)
    kept = agent.compaction and await invoke(agent.compaction.keep, work.messages)
    if type(kept) is not int or kept < 0:
        raise TypeError(f"a compaction's keep returns a count, not {kept!r}")
    return kept


def _outputs(stored: Typed, declared: Declared) -> Outputs:
    outputs = Outputs()
    for key, output in stored.json.items():
        try:
            outputs[key] = restore(output, of_part(stored.types, key), declared)
        except Unrebuilt as refusal:
            outputs[key] = refusal
    return outputs
