"""Lists all that a request sends, in the parts by which its input is bounded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agents import AgentOutputSchemaBase, FunctionTool, Handoff, Tool

from exagent import File, InvalidInput


def preamble(
    instructions: str | None,
    tools: Sequence[Tool],
    handoffs: Sequence[Handoff[Any, Any]],
    output: AgentOutputSchemaBase | None,
) -> object:
    functions = [each for each in tools if isinstance(each, FunctionTool)]
    return [
        instructions,
        [[each.qualified_name, each.description, each.params_json_schema] for each in functions],
        [[each.tool_name, each.tool_description, each.input_json_schema] for each in handoffs],
        None if output is None or output.is_plain_text() else output.json_schema(),
    ]


def part_for(item: Any, reasoning_tokens: Mapping[str, int]) -> object:
    """The item, with a `File` for each thing in it whose tokens may exceed its bytes."""
    if item.get("type") == "item_reference" or item.keys() <= {"id", "type"}:
        raise InvalidInput("An item that the provider has stored has no known size. Send it whole.")
    if item.get("type") == "reasoning":
        tokens = reasoning_tokens.get(item.get("id"), 0)
        return [item, File(b"reasoning", "text/plain", tokens=tokens)]
    lists = (key for key in ("content", "output") if isinstance(item.get(key), list))
    return {**item, **{key: [*_contents(item[key])] for key in lists}}


def _contents(contents: list[Any]) -> Iterator[object]:
    for each in contents:
        kind = each.get("type") if isinstance(each, dict) else None
        if kind == "input_image":
            # The end of its address tells one image from another, and leaves out inline bytes.
            yield File(b"", "image/png", url=str(each.get("image_url") or each)[-100:])
        else:
            yield each
        if kind == "input_file":
            yield File(b"", "application/pdf", url="unknown")
