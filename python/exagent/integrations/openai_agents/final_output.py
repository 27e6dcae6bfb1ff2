"""Lets a tool's result end the run, but never a denial or a note that is meant for the model."""

import inspect
from dataclasses import replace
from typing import Any

from agents import FunctionToolResult, RunContextWrapper, ToolsToFinalOutputResult

from exagent.integrations.openai_agents.entry import ENTRY


async def final_output(
    behavior: Any, context: RunContextWrapper[Any], given: list[FunctionToolResult]
) -> ToolsToFinalOutputResult:
    """`behavior` is the agent's own `tool_use_behavior`."""
    if any(each.status != "succeeded" for each in ENTRY.get().results.values()):
        return ToolsToFinalOutputResult(is_final_output=False)
    results = [*map(_without_note, given)]
    if callable(behavior):
        decided: Any = behavior(context, results)
        chosen: ToolsToFinalOutputResult = (
            await decided if inspect.isawaitable(decided) else decided
        )
        return chosen
    if behavior != "stop_on_first_tool":
        names = set(behavior.get("stop_at_tool_names", ()))
        results = [each for each in results if names & {each.tool.name, each.tool.qualified_name}]
    return ToolsToFinalOutputResult(bool(results), results[0].output if results else None)


def _without_note(result: FunctionToolResult) -> FunctionToolResult:
    own = ENTRY.get().results.get(getattr(result.run_item, "call_id", ""))
    return replace(result, output=own.value) if own and own.note else result
