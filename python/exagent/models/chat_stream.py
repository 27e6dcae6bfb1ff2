"""Assembles a Chat Completions stream, in the several ways that servers cut one up."""

from collections import defaultdict
from typing import Literal

from attrs import Factory, define

from exagent.models import quirks
from exagent.models.failures import ProviderError
from exagent.models.wire import is_whole_json
from exagent.values.messages import Emit
from exagent.values.normalise import Json, as_text

THINKING = ("reasoning_content", "reasoning")
OPEN, CLOSE = "<think>", "</think>"


def split_content(content: Json) -> tuple[str, str]:
    """Split content into its text and its thinking. Mistral sends both in one list of parts."""
    if not isinstance(content, list):
        return as_text(content or ""), ""
    thoughts = (split_content(part["thinking"])[0] for part in content if "thinking" in part)
    return "".join(part["text"] for part in content if part["type"] == "text"), "".join(thoughts)


def finish_reason(choice: Json) -> str:
    """Return why the choice ended, preferring the upstream provider's reason if that is a filter.

    OpenRouter may report an error when the provider behind it has filtered the response.
    """
    native = (choice.get("native_finish_reason") or "").lower()
    return native if native in quirks.FILTERED else (choice.get("finish_reason") or "").lower()


def split_tagged(content: str) -> tuple[str, str]:
    """Split content into text and thinking, for a server that leaves `<think>` tags in it."""
    if not content.lstrip().startswith(OPEN):
        return content, ""
    thinking, _, text = content.lstrip().removeprefix(OPEN).partition(CLOSE)
    return text.lstrip(), thinking


class _TaggedDeltas:
    """A streaming `split_tagged`, which emits each piece of content as text or as thinking."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._held = emit, ""
        self._place: Literal["start", "thinking", "after", "text"] = "start"

    def take(self, piece: str) -> None:
        held, self._held = self._held + piece, ""
        if self._place == "start":
            if held.lstrip().startswith(OPEN):
                self._place, held = "thinking", held.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(held.lstrip()):
                self._held, held = held, ""
            else:
                self._place = "text"
        if self._place == "thinking":
            thinking, has_closed, held = held.partition(CLOSE)
            if has_closed:
                self._place = "after"
            else:  # Hold back the last characters, which may be the start of the closing tag.
                thinking, self._held = thinking[: -len(CLOSE)], thinking[-len(CLOSE) :]
            if thinking:
                self._emit.thinking(thinking)
        if self._place == "after" and (held := held.lstrip()):
            self._place = "text"
        if held:
            self._emit.text(held)

    def flush(self) -> None:
        if self._held:
            (self._emit.thinking if self._place == "thinking" else self._emit.text)(self._held)


@define
class _Call:
    """A tool call that is being assembled from the pieces of a stream."""

    number: int
    id: str = ""
    name: str = ""
    arguments: list[str] = Factory(list)
    signature: Json = None


class ChatStream:
    """An `Assembler` that builds a Chat Completions reply from the chunks of its stream."""

    def __init__(self, emit: Emit | None) -> None:
        self._emit, self._deltas = emit, emit and _TaggedDeltas(emit)
        self.has_ended = False
        self._model_and_tier: dict[str, Json] = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._details: list[Json] = []
        self._extra: Json = None
        self._reason: str | None = None
        self._usage: Json = None

    def feed(self, event: Json) -> None:
        if error := event if event.get("object") == "error" else event.get("error"):
            raise ProviderError(error, has_begun=bool(self._texts or self._calls))
        # Keep the last usage, because Gemini repeats its running total on every chunk. Groq used to
        # send it only under `x_groq`.
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        for key in ("model", "service_tier"):
            self._model_and_tier[key] = event.get(key) or self._model_and_tier.get(key)
        self.has_ended = bool(self._reason and event.get("usage") and not event.get("choices"))
        # Azure's first chunk and OpenAI's last chunk have no choices.
        for choice in event.get("choices") or ():
            if error := choice.get("error"):
                raise ProviderError(error, has_begun=True)
            self._usage = choice.get("usage") or self._usage  # Moonshot puts the usage here.
            self._reason = finish_reason(choice) or self._reason
            for field, value in (choice.get("delta") or {}).items():
                if value:
                    self._take(field, value, choice["delta"])

    def reply(self, *, said_done: bool) -> Json | None:
        if not self._is_whole(said_done):
            return None
        if self._deltas:
            self._deltas.flush()
        for call in self._calls:
            if self._emit and call.arguments == ["{}"]:
                self._emit.arguments(call.number, call.name, "{}")
        message: Json = {field: "".join(pieces) for field, pieces in self._texts.items()}
        if thought := message.pop("thinking", ""):
            text = {"type": "text", "text": message.get("content", "")}
            message["content"] = [{"type": "thinking", "thinking": thought}, text]
        message |= {"reasoning_details": self._details, "extra_content": self._extra}
        message["tool_calls"] = [
            {
                "id": call.id,
                "function": {"name": call.name, "arguments": "".join(call.arguments)},
                "extra_content": call.signature,
            }
            for call in self._calls
        ]
        return {
            "choices": [{"message": message, "finish_reason": self._reason}],
            "usage": self._usage,
            **self._model_and_tier,
        }

    def _is_whole(self, said_done: bool) -> bool:
        """Whether the stream delivered the whole response.

        A server may leave out the finish reason, `[DONE]` or the usage, but always sends one of the
        first two. A gateway may add `[DONE]` to a broken stream, so without a finish reason the
        calls' arguments must also be complete.
        """
        if self._reason:
            return True
        arguments = ["".join(call.arguments) or "{}" for call in self._calls]
        may_lack_arguments = "{}" in arguments and not self._usage
        are_whole = all(map(is_whole_json, arguments)) and not may_lack_arguments
        return said_done and bool(self._texts or self._calls) and are_whole

    def _take(self, field: str, value: Json, delta: Json) -> None:
        if field == "content":
            text, thought = (value, "") if type(value) is str else split_content(value)
            if thought:
                self._think("thinking", thought, show=True)
            if text:
                self._texts[field].append(text)
                if self._deltas:
                    self._deltas.take(text)
        elif field in THINKING:  # Some servers send the same text under both names.
            self._think(field, value, show=field == THINKING[0] or not delta.get(THINKING[0]))
        elif field == "tool_calls":
            for piece in value:
                self._take_call(piece)
        elif field == "reasoning_details":
            for detail in value:
                self._take_detail(detail)
        elif field == "refusal":
            self._texts[field].append(value)
        elif field == "extra_content":
            self._extra = value

    def _think(self, field: str, text: str, *, show: bool) -> None:
        self._texts[field].append(text)
        if self._emit and show:
            self._emit.thinking(text)

    def _take_call(self, piece: Json) -> None:
        function, index, id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        name, arguments = function.get("name"), function.get("arguments")
        call = self._by_index.get(index)
        if call is None or _is_another(call, id, name, arguments):
            call = _Call(len(self._calls))
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call
        call.id, call.name = call.id or id or "", call.name or name or ""
        call.signature = piece.get("extra_content") or call.signature
        if text := as_text(arguments or ""):
            if call.arguments == ["{}"] and text.strip():  # The "{}" was only a placeholder.
                call.arguments.clear()
            call.arguments.append(text)
            if self._emit and call.arguments != ["{}"]:
                self._emit.arguments(call.number, call.name, text)

    def _take_detail(self, detail: Json) -> None:
        """Add a piece of `reasoning_details` to the last block, or start a new block with it.

        OpenRouter sends a block of reasoning in pieces, with the signature in the last piece.
        """
        last = self._details[-1] if self._details else {}
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not same or "data" in detail or last.get("signature"):
            self._details.append(detail)
            return
        for key, value in detail.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value


def _is_another(call: _Call, id: str | None, name: str | None, arguments: Json) -> bool:
    """Whether a streamed piece starts a new call, instead of continuing `call`.

    The index and the id cannot decide this alone. Gemini gives its calls no index, or all the same
    index, and sometimes no id. Other servers repeat the name, or make up a new id, on every piece
    of one call.
    """
    if not (name and call.name):
        return False
    if name != call.name or (id and call.id and id != call.id):
        return True
    if call.arguments == ["{}"] and id and id == call.id:
        return False
    has_ended = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return has_ended and as_text(arguments or "").lstrip().startswith("{")
