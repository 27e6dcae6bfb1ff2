"""A tool's result as the journal stores it, and as LangChain is given it again."""

import json
from typing import Any

from langchain_core.messages import (
    BaseMessage,
    ToolCall,
    ToolMessage,
    convert_to_messages,
    message_to_dict,
    messages_from_dict,
)
from langgraph.types import Command, Overwrite, Send

from exagent.adapters import CallResult

TAG = "langchain_object"
"""The one key of a dict that stands for an object. Its value is the kind and then the fields."""

CLASSES: dict[str, tuple[type, tuple[str, ...]]] = {
    "command": (Command, ("graph", "update", "goto")),
    "send": (Send, ("node", "arg")),
    "overwrite": (Overwrite, ("value",)),
}


def stored(output: Any) -> object:
    """A plain text is stored as it is, as a reconciler or a person would give it."""
    if not isinstance(output, ToolMessage):
        return {TAG: ["outputs", _packed(output if isinstance(output, list) else [output])]}
    extras = output.artifact is not None or output.additional_kwargs or output.response_metadata
    if isinstance(output.content, str) and output.status == "success" and not extras:
        return output.content
    return stored([output])


def rebuilt(result: CallResult, call: ToolCall, message_id: str) -> Any:
    """What the tool node expects of this call: a message, a command or a list of them."""
    value = result.value
    if result.status != "succeeded":
        # The text may quote an earlier result, whose artifact and state are not for the model.
        told, is_quoted, _ = value.partition(f'{{"{TAG}"')
        told += "(as given above)" * bool(is_quoted)
        outputs = [ToolMessage(told, tool_call_id=call["id"], status="error")]
    elif isinstance(value, dict) and TAG in value:
        outputs = _unpacked(value[TAG][1])
    else:
        is_text = isinstance(value, str)
        text = value if is_text else json.dumps(value, ensure_ascii=False, default=str)
        outputs = [ToolMessage(text, tool_call_id=call["id"])]
    for n, message in enumerate(each for output in outputs for each in _messages_in(output)):
        message.id = message.id or f"{message_id}-{n}"
        if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
            message.name = message.name or call["name"]
            _add_note(message, result.note)
    return outputs[0] if len(outputs) == 1 else outputs


def _add_note(message: ToolMessage, note: str) -> None:
    if note and isinstance(message.content, str):
        message.content = f"{message.content}\n\n{note}"
    elif note:
        message.content = [*message.content, {"type": "text", "text": note}]


def _messages_in(output: Any) -> list[BaseMessage]:
    if isinstance(output, BaseMessage):
        return [output]
    update = output.update
    if not (isinstance(update, dict) and isinstance(update.get("messages"), list)):
        return []
    update["messages"] = messages = convert_to_messages(update["messages"])
    return messages


def _packed(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        return {TAG: ["message", message_to_dict(value)]}
    for kind, (cls, fields) in CLASSES.items():
        if isinstance(value, cls):
            return {TAG: [kind, {name: _packed(getattr(value, name)) for name in fields}]}
    if isinstance(value, dict):
        return {key: _packed(each) for key, each in value.items()}
    return [*map(_packed, value)] if isinstance(value, list | tuple) else value


def _unpacked(value: Any) -> Any:
    match value:
        case {"langchain_object": ["message", fields]}:
            return messages_from_dict([fields])[0]
        case {"langchain_object": [str(kind), fields]} if kind in CLASSES:
            return CLASSES[kind][0](**_unpacked(fields))
        case dict():
            return {key: _unpacked(each) for key, each in value.items()}
        case list():
            return [*map(_unpacked, value)]
        case _:
            return value
