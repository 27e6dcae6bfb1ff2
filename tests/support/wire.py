"""Each provider's wire format, from the server's side: what it refuses, and how it answers."""

import json
import pkgutil
import re
from dataclasses import dataclass
from typing import get_type_hints

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass
class Say:
    """A reply in no particular format. A call is an id, a name and its arguments as text."""

    text: str = ""
    calls: tuple = ()
    cut: bool = False
    usage: tuple | None = (10, 5)
    """All input, the output, and optionally how much of that input was cached."""
    thinking: str = ""
    """It comes signed, with `signed(thinking)`."""


def signed(thinking):
    return f"sig/{thinking[::-1]}=="


def pieces(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def require(holds, problem):
    if not holds:
        raise ValueError(problem)


def refuse_for_current_models(request, parameters):
    """Tests name an imaginary model, unless they want the rules of the providers' current ones."""
    if not request["model"].startswith(("gpt-6", "claude-")):
        return False
    known = get_type_hints(pkgutil.resolve_name(parameters)).keys() | {"stream"}
    require(request.keys() <= known, f"unknown parameters: {request.keys() - known}")
    require(not request.keys() & {"temperature", "top_p"}, "sampling cannot be set")
    return True


def check_schema(schema):
    require(schema.get("type") == "object", "a tool's schema must be of an object")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum"}, "a union at the top")


class Pairs:
    def __init__(self):
        self.awaited, self.seen = [], set()

    def call(self, id, name, arguments):
        require(id and id not in self.seen, "a call's id is empty or repeated")
        require(NAME.fullmatch(name), "a call's name is illegal")
        require(isinstance(arguments, dict), "a call's arguments are no object")
        self.seen.add(id)
        self.awaited.append(id)

    def result(self, id):
        require(id in self.awaited, "a result has no call")
        self.awaited.remove(id)

    def other(self):
        require(not self.awaited, "a call has no result")


class Chat:
    path = "/v1/chat/completions"

    def check(self, request):
        require(request.get("tools") or "tool_choice" not in request, "tool_choice needs tools")
        parameters = "openai.types.chat.completion_create_params:CompletionCreateParamsBase"
        if refuse_for_current_models(request, parameters):
            require("tools" not in request, "to use function tools, use /v1/responses")
        for tool in request.get("tools", ()):
            check_schema(tool["function"]["parameters"])
        pairs = Pairs()
        for message in request["messages"]:
            if message["role"] == "tool":
                require(isinstance(message["content"], str), "a tool message holds only text")
                pairs.result(message["tool_call_id"])
                continue
            pairs.other()
            require(message["content"] or "tool_calls" in message, "a message is empty")
            for number, call in enumerate(message.get("tool_calls", ())):
                function = call["function"]
                pairs.call(call["id"], function["name"], json.loads(function["arguments"]))
                is_signed = number or "gemini" not in request["model"] or "extra_content" in call
                require(is_signed, "Function call is missing a thought_signature")
        pairs.other()

    def reply(self, say):
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in say.calls
        ]
        message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
        if say.thinking:
            message["reasoning_content"] = say.thinking
            signature = {"google": {"thought_signature": signed(say.thinking)}}
            (calls[0] if calls else message)["extra_content"] = signature
        finish = "length" if say.cut else "tool_calls" if calls else "stop"
        usage = say.usage and {
            "prompt_tokens": say.usage[0],
            "completion_tokens": say.usage[1],
            "total_tokens": sum(say.usage[:2]),
            "prompt_tokens_details": {"cached_tokens": sum(say.usage[2:])},
        }
        about = {"id": "1", "object": "chat.completion", "created": 1, "model": "small"}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return about | {"choices": [choice], "usage": usage}

    def events(self, say):
        reply = self.reply(say)
        (choice,) = reply["choices"]
        deltas = [{"role": "assistant", "extra_content": choice["message"].get("extra_content")}]
        deltas += [{"reasoning_content": piece} for piece in pieces(say.thinking)]
        deltas += [{"content": piece} for piece in pieces(say.text)]
        for index, call in enumerate(choice["message"]["tool_calls"] or ()):
            head = call | {"index": index, "function": {"name": call["function"]["name"]}}
            rest = pieces(call["function"]["arguments"] or "")
            parts = [head, *({"index": index, "function": {"arguments": each}} for each in rest)]
            deltas += [{"tool_calls": [part]} for part in parts]
        chunks = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
        ]
        chunks.append(
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        )
        return [*chunks, {"choices": [], "usage": reply["usage"]}, "[DONE]"]

    def unfinished(self, say):
        return self.events(say)[:-3]

    def error_event(self):
        return {"error": {"message": "The server had an error", "type": "server_error"}}

    def overflow(self):
        return {"error": {"message": "Too many tokens.", "code": "context_length_exceeded"}}


class Responses:
    path = "/v1/responses"

    def check(self, request):
        parameters = "openai.types.responses.response_create_params:ResponseCreateParamsBase"
        refuse_for_current_models(request, parameters)
        require(request.get("max_output_tokens", 16) >= 16, "the cap is below the minimum")
        for tool in request.get("tools", ()):
            if tool["type"] == "function":
                check_schema(tool["parameters"])
        pairs, items = Pairs(), request["input"]
        for item, after in zip(items, [*items[1:], {}], strict=True):
            kind = item.get("type", "message")
            if kind == "function_call":
                pairs.call(item["call_id"], item["name"], json.loads(item["arguments"]))
            elif kind == "function_call_output":
                pairs.result(item["call_id"])
            elif kind == "reasoning":
                require(item["encrypted_content"] == signed(item["summary"][0]["text"]), "forged")
                require(after.get("id"), "reasoning was given without its following item")
            elif item["role"] == "user":
                pairs.other()
                require(item["content"], "a message is empty")
        pairs.other()

    def reply(self, say):
        output = []
        if say.thinking:
            summary = [{"type": "summary_text", "text": say.thinking}]
            secret = {"encrypted_content": signed(say.thinking)}
            output.append({"type": "reasoning", "id": "rs_1", "summary": summary, **secret})
        if say.text:
            content = [{"type": "output_text", "text": say.text}]
            output.append(
                {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
            )
        for id, name, arguments in say.calls:
            call = {"call_id": id, "name": name, "arguments": arguments}
            output.append({"type": "function_call", "id": f"fc_{id}", **call})
        usage = say.usage and {
            "input_tokens": say.usage[0],
            "output_tokens": say.usage[1],
            "input_tokens_details": {"cached_tokens": sum(say.usage[2:])},
        }
        status = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {"status": "completed", "output": output, "usage": usage} | (
            status if say.cut else {}
        )

    def events(self, say):
        reply, events = self.reply(say), [{"type": "response.created", "response": {}}]
        for item in reply["output"]:
            kind, text = {
                "reasoning": ("reasoning_summary_text", say.thinking),
                "message": ("output_text", say.text),
                "function_call": ("function_call_arguments", item.get("arguments") or ""),
            }[item["type"]]
            events.append({"type": "response.output_item.added", "item": item})
            events += [{"type": f"response.{kind}.delta", "delta": each} for each in pieces(text)]
            events.append({"type": "response.output_item.done", "item": item})
        return [*events, {"type": f"response.{reply['status']}", "response": reply}]

    def unfinished(self, say):
        return self.events(say)[:-1]

    def error_event(self):
        failed = {"status": "failed", "error": {"code": "server_error", "message": "It failed"}}
        return {"type": "response.failed", "response": failed}

    overflow = Chat.overflow


class Messages:
    path = "/v1/messages"

    def check(self, request):
        parameters = "anthropic.types.beta.message_create_params:MessageCreateParamsBase"
        if refuse_for_current_models(request, parameters):
            choice = request.get("tool_choice", {}).get("type")
            require(choice not in ("any", "tool"), "a call cannot be forced")
        for tool in request.get("tools", ()):
            if "type" not in tool:
                check_schema(tool["input_schema"])
        require(request["max_tokens"] > request.get("thinking", {}).get("budget_tokens", 0), "cap")
        require(all(block["text"].strip() for block in request.get("system", ())), "empty system")
        roles = [message["role"] for message in request["messages"]]
        require(roles == (["user", "assistant"] * len(roles))[: len(roles)], "roles alternate")
        pairs = Pairs()
        for message in request["messages"]:
            require(message["content"], "a message is empty")
            if message["role"] == "assistant":
                pairs.other()
            for block in message["content"]:
                self._check_block(block, pairs)
        pairs.other()

    def _check_block(self, block, pairs):
        if block["type"] == "tool_use":
            require(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), "an id has illegal characters")
            pairs.call(block["id"], block["name"], block["input"])
        elif block["type"] == "tool_result":
            pairs.result(block["tool_use_id"])
            for inner in block["content"]:
                self._check_block(inner, Pairs())
        elif block["type"] == "thinking":
            require(block["signature"] == signed(block["thinking"]), "forged")
        elif block["type"] == "text":
            require(block["text"].strip(), "text content blocks must be non-empty")

    def reply(self, say):
        content = []
        if say.thinking:
            signature = signed(say.thinking)
            content.append({"type": "thinking", "thinking": say.thinking, "signature": signature})
            content.append({"type": "redacted_thinking", "data": signature * 2})
        content += [{"type": "text", "text": say.text}] * bool(say.text)
        for id, name, arguments in say.calls:
            try:
                input = json.loads(arguments)
            except (TypeError, ValueError):
                input = {}
            content.append({"type": "tool_use", "id": id, "name": name, "input": input})
        cached = sum((say.usage or ())[2:])
        usage = say.usage and {
            "input_tokens": say.usage[0] - cached,
            "output_tokens": say.usage[1],
            "cache_read_input_tokens": cached,
        }
        reason = "max_tokens" if say.cut else "tool_use" if say.calls else "end_turn"
        return {"type": "message", "content": content, "stop_reason": reason, "usage": usage}

    def events(self, say):
        reply, arguments = self.reply(say), iter(call[2] or "" for call in say.calls)
        opening = reply["usage"] and reply["usage"] | {"output_tokens": 1}
        message = reply | {"content": [], "stop_reason": None, "usage": opening}
        events = [{"type": "message_start", "message": message}, {"type": "ping"}]
        for index, block in enumerate(reply["content"]):
            texts = {key: block[key] for key in ("text", "thinking", "signature") if key in block}
            empty = block | dict.fromkeys(texts, "") | ({"input": {}} if "input" in block else {})
            texts |= {"partial_json": next(arguments)} if "input" in block else {}
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [
                {"type": "content_block_delta", "index": index, "delta": {field: piece}}
                for field, text in texts.items()
                for piece in pieces(text)
            ]
            events.append({"type": "content_block_stop", "index": index})
        closing = say.usage and {"output_tokens": say.usage[1], "input_tokens": None}
        delta = {"stop_reason": reply["stop_reason"]}
        events.append({"type": "message_delta", "delta": delta, "usage": closing})
        return [*events, {"type": "message_stop"}]

    unfinished = Responses.unfinished

    def error_event(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}

    def overflow(self):
        message = "prompt is too long: 215400 tokens > 200000 maximum"
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


FORMATS = {"OpenAIChat": Chat(), "OpenAIResponses": Responses(), "Anthropic": Messages()}
