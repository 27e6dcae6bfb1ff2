"""Whatever is left out of a history, the model still learns which writes have happened.

The writes before a compaction's window are kept as rows of a tool's name, a status, the arguments
and a count. Only the latest have rows of their own, so the list does not grow with the history.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from attrs import evolve

from exagent.values.messages import CallStatus, Message, ModelResponse, ToolCall, ToolResult
from exagent.values.normalise import Json, as_text
from exagent.values.text import clip

MAX_LISTED = 40
SHOWN_ARGUMENTS = 160
HEADING = "These calls changed something, and are among the earlier messages that are left out:"
OUTCOMES: dict[CallStatus, str] = {
    "succeeded": "The call succeeded.",
    "unknown": "It is not known whether this took effect.",
    "not_executed": "The call was not run.",
    "denied": "The call was denied.",
}
PARTLY_DONE = "It had already made writes, which stand."
PARTLY_UNKNOWN = "It had begun a write, and nobody knows whether that has taken effect."


def with_other_content(result: ToolResult, text: str) -> ToolResult:
    """The result with this text in place of its content, after what became of the call."""
    outcome = OUTCOMES.get(result.status) or (PARTLY_DONE if result.wrote else "")
    if result.wrote and result.status != "succeeded" and PARTLY_UNKNOWN in result.text:
        outcome = PARTLY_UNKNOWN
    return evolve(result, content=f"{outcome} {text}".strip(), cut=None)


def calls_that_wrote(messages: Iterable[Message]) -> Iterator[tuple[ToolCall, ToolResult]]:
    calls = {}
    for message in messages:
        if type(message) is ModelResponse:
            calls = {call.id: call for call in message.calls}
        elif type(message) is ToolResult and message.wrote:
            yield calls[message.call_id], message


def writes_in(messages: Iterable[Message]) -> Json:
    return rows_for(calls_that_wrote(messages))


def rows_for(writes: Iterable[tuple[ToolCall, ToolResult]]) -> Json:
    rows = [
        [result.name, result.status, clip(as_text(call.args), SHOWN_ARGUMENTS), 1]
        for call, result in writes
    ]
    return condensed(rows)


def condensed(rows: Json) -> Json:
    """The rows, with all but the latest counted by tool and status."""
    older = Counter[tuple[str, str]]()
    for name, status, _, count in rows[:-MAX_LISTED]:
        older[name, status] += count
    return [*([*key, "", count] for key, count in older.items()), *rows[-MAX_LISTED:]]


def note_about(rows: Json, heading: str = HEADING) -> str:
    lines = (
        f"- {name} {args or f'({count} earlier calls)'}: {status}"
        for name, status, args, count in rows
    )
    return "\n".join([heading, *lines]) if rows else ""
