"""Whatever is left out of a history, the model still learns which writes have happened.

The writes before a compaction's window are kept as rows of a tool's name, a status, the arguments
and a count. Only the latest have rows of their own, so the list does not grow with the history.
"""

from collections import Counter
from collections.abc import Iterable

from attrs import evolve

from exagent.values.messages import CallStatus, Message, ModelResponse, ToolResult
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


def with_other_content(result: ToolResult, text: str) -> ToolResult:
    """The result with this text in place of its content, after what became of the call."""
    outcome = OUTCOMES.get(result.status) or (PARTLY_DONE if result.wrote else "")
    return evolve(result, content=f"{outcome} {text}".strip())


def writes_in(messages: Iterable[Message]) -> Json:
    rows, calls = [], {}
    for message in messages:
        if type(message) is ModelResponse:
            calls = {call.id: call for call in message.calls}
        elif type(message) is ToolResult and message.wrote:
            args = clip(as_text(calls[message.call_id].args), SHOWN_ARGUMENTS)
            rows.append([message.name, message.status, args, 1])
    return condensed(rows)


def condensed(rows: Json) -> Json:
    """The rows, with all but the latest counted by tool and status."""
    older = Counter[tuple[str, str]]()
    for name, status, _, count in rows[:-MAX_LISTED]:
        older[name, status] += count
    return [*([*key, "", count] for key, count in older.items()), *rows[-MAX_LISTED:]]


def note_about(rows: Json) -> str:
    lines = (
        f"- {name} {args or f'({count} earlier calls)'}: {status}"
        for name, status, args, count in rows
    )
    return "\n".join([HEADING, *lines]) if rows else ""
