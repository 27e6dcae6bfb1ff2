"""The part of `execute` that calls users' pure functions: validators, hooks and flows' helpers."""

import asyncio
from collections.abc import Awaitable, Mapping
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
    Filter,
    Inspect,
    Inspected,
    Instruct,
    Instructed,
    Keep,
    Parse,
    Refused,
    Relist,
    Responded,
    Returned,
    Validate,
    Validated,
    Validation,
)
from exagent.core.types.node import ROOT
from exagent.core.types.observations import Answered
from exagent.core.types.work import ToValidate
from exagent.definitions.agent import Agent
from exagent.definitions.approval import terms_of
from exagent.definitions.delegation import Delegation
from exagent.definitions.flows import Flow, Outputs
from exagent.definitions.tool_protocols import Tool
from exagent.definitions.typed_values import Declared, Typed, Unrebuilt, keep, restore
from exagent.definitions.user_state import StateCopy
from exagent.runtime.execute import results
from exagent.runtime.execute.env import ExecutionEnv
from exagent.runtime.execute.preparing import list_tools, prepare_request
from exagent.runtime.host.machine import invoke
from exagent.values.errors import InvalidInput
from exagent.values.messages import ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.tool_outcomes import ModelRetry
from exagent.values.transcripts import messages_in, rows_of
from exagent.values.type_notes import FROM_MODEL, of_part, overlaid

CALLBACK_SECONDS = 300


async def compute(work: Computation, env: ExecutionEnv) -> Answered:
    time = env.host.time
    match work:
        case Validate():
            calls = [await _check(work, each, env) for each in work.calls]
            return Validated(time(), work.node, work.token, tuple(calls))
        case Instruct():
            prepared = await _guarded(prepare_request(work, env))
            return (
                Instructed(time(), work.node, prepared) if type(prepared) is Refused else prepared
            )
        case Inspect():
            agent = env.catalog.agents[work.definition]
            found = [(job, await _guarded(_inspect(agent, it, env))) for job, it in work.jobs]
            return Inspected(time(), work.node, tuple(found))
        case Parse() | Keep() | Filter() | Relist() | Evaluate():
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
            returned = await invoke(hook(env.ctx(work), {"call": shown}))
            if isinstance(returned, ToolCall) and returned.name != call.name:
                instead = _replacement(returned, env.catalog.tools[work.definition])
                return Validation(job, call.args, gated=False, instead=instead)
            returned = returned.args if isinstance(returned, ToolCall) else returned
            if not isinstance(returned, dict | None):
                raise TypeError(
                    f"before_tool returns a ToolCall, a dict or None, not {type(returned).__name__}"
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


def _replacement(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    if not (isinstance(call.name, str) and call.name in tools):
        raise TypeError(f"before_tool names {call.name!r}, and the tools are: {', '.join(tools)}")
    return ToolCall(call.name, normalise(call.args))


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


async def _evaluate(work: Parse | Keep | Filter | Relist | Evaluate, env: ExecutionEnv) -> Json:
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
    if isinstance(work, Relist):
        await list_tools(work, env, env.ctx(work, StateCopy(work.state, 0, may_change=False)))
        return None
    if isinstance(work, Filter):
        filter = next(it.filter for it in agent.handoffs if it.agent.name == work.to and it.filter)
        copies = messages_in(copy_json(rows_of(work.messages, "the history")))
        return rows_of(
            await invoke(filter(env.ctx(work), [copies])), "what a handoff's filter returns"
        )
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
