"""A model is shown only the head and the tail of a long result, and a tool to read the rest.

The cut is made as the result joins the history, so it comes before the next reservation. Offsets
count characters.
"""

import re

from attrs import evolve

from exagent._native import measure
from exagent.core.rules.tokens import BYTES_PER_TOKEN, token_bound
from exagent.values.files import File
from exagent.values.messages import Cut, Message, ToolResult, ToolSpec
from exagent.values.normalise import Json, normalise, text_of

MAX_RESULT = 20_000
"""The tokens past which a result is cut, unless its tool says otherwise."""
NOTE_BYTES = 200
AROUND_A_MATCH = 200
MAX_MATCHES = 50

READER = ToolSpec(
    "read_long_result",
    "Read on in a tool's result that was too long to show whole, or search it.",
    {
        "type": "object",
        "properties": {
            "call_id": {"type": "string", "description": "The id that the cut result names."},
            "offset": {"type": "integer", "description": "The character to start at."},
            "length": {"type": "integer", "description": "The most characters to read."},
            "search": {"type": "string", "description": "List where this plain text occurs."},
        },
        "required": ["call_id"],
        "additionalProperties": False,
    },
)
READER_TOKENS = token_bound([READER.name, READER.description, READER.schema])


def shortened(result: ToolResult, max_result: int | None) -> ToolResult:
    """The result as a model is shown it. Its files are all kept."""
    limit = (MAX_RESULT if max_result is None else max_result) * BYTES_PER_TOKEN
    if not limit or measure(result.content) <= limit:
        return result
    parts = result.parts
    text = "\n".join(map(str, parts))
    if len(data := text.encode()) <= limit:
        return result
    half = (limit - NOTE_BYTES) // 2
    head, tail = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    shown = (
        f"{head}\n[Characters {len(head)} to {len(text) - len(tail)} of {len(text)} are left out. "
        f'To read or search them, call {READER.name} with call_id "{result.call_id}".]\n{tail}'
    )
    files = [part for part in parts if isinstance(part, File)]
    content = normalise([shown, *files]) if files else shown
    return evolve(result, content=content, cut=Cut(result.content, limit))


def whole(message: Message) -> Message:
    """The message as it was before any cut."""
    if type(message) is ToolResult and message.cut:
        return evolve(message, content=message.cut.whole, cut=None)
    return message


def read(cut: Cut, args: Json) -> str:
    """The answer to a call of the reader. Raises `ValueError` if its arguments are wrong."""
    text, room = text_of(cut.whole), cut.limit - NOTE_BYTES
    offset, length = _number(args, "offset", 0), _number(args, "length", room)
    offset = max(0, len(text) + offset) if offset < 0 else offset
    if offset >= len(text) or length < 0:
        raise ValueError(f"The result has {len(text)} characters.")
    if search := args.get("search"):
        return _matches(text, str(search), offset, room)
    page = _first_bytes(text[offset : offset + min(length, room)], room)
    return f"[Characters {offset} to {offset + len(page)} of {len(text)}]\n{page}"


def _number(args: Json, name: str, default: int) -> int:
    try:
        return int(args.get(name) or default)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a whole number.") from None


def _matches(text: str, search: str, offset: int, room: int) -> str:
    """Each line that has the text, whatever its case, or as much of it as is near."""
    pattern, found = re.compile(re.escape(search[:1000]), re.IGNORECASE), list[str]()
    while match := pattern.search(text, offset):
        near = max(0, match.start() - AROUND_A_MATCH)
        start = max(near, text.rfind("\n", near, match.start()) + 1)
        rest = text[match.end() : match.end() + AROUND_A_MATCH].partition("\n")[0]
        line = f"{start}: {text[start : match.end()]}{rest}"
        if found and (len(found) == MAX_MATCHES or measure(line) > room):
            return "\n".join([*found, f"[There are more. Search again with offset {offset}.]"])
        found.append(_first_bytes(line, room))
        offset, room = match.end() + len(rest), room - measure(line)
    return "\n".join(found) or "The text does not occur."


def _first_bytes(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
