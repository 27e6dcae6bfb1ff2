"""An agent's guardrails are reads, so that a verdict is paid for once and holds on replay."""

from collections.abc import Awaitable, Callable
from typing import Any

from agents import GuardrailFunctionOutput, InputGuardrail, OutputGuardrail
from pydantic_core import to_jsonable_python

from exagent.adapters import ToolTable
from exagent.integrations.openai_agents.entry import ENTRY
from exagent.integrations.openai_agents.refusals import check_no_runner


def input_step(guardrail: InputGuardrail[Any], table: ToolTable) -> InputGuardrail[Any]:
    def run(context: Any, agent: Any, input: Any) -> Awaitable[Any]:
        return guardrail.run(agent, input, context)

    # Beside the first turn, its verdict might come after a write.
    check = _as_step(guardrail, run, table)
    return InputGuardrail(check, guardrail.get_name(), run_in_parallel=False)


def output_step(guardrail: OutputGuardrail[Any], table: ToolTable) -> OutputGuardrail[Any]:
    return OutputGuardrail(_as_step(guardrail, guardrail.run, table), guardrail.get_name())


def _as_step(
    guardrail: InputGuardrail[Any] | OutputGuardrail[Any],
    run: Callable[[Any, Any, Any], Awaitable[Any]],
    table: ToolTable,
) -> Callable[[Any, Any, Any], Awaitable[GuardrailFunctionOutput]]:
    name, function = guardrail.get_name(), guardrail.guardrail_function
    check_no_runner(name, function, table.options(name))
    step = table.step(name, function, {}, defaults={"effect": "read"})

    async def check(context: Any, agent: Any, subject: Any) -> GuardrailFunctionOutput:
        async def judge(_: object) -> object:
            verdict = (await run(context, agent, subject)).output
            info = to_jsonable_python(verdict.output_info, fallback=str)
            return {"output_info": info, "tripwire_triggered": bool(verdict.tripwire_triggered)}

        return GuardrailFunctionOutput(**await ENTRY.get().ctx.run(step.with_function(judge), {}))

    return check
