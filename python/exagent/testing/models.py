"""Models that answer from a function or a script."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeAlias

from exagent.core.rules.tokens import BYTES_PER_TOKEN
from exagent.models import Model
from exagent.models.prices import Pricing
from exagent.runtime.host.machine import invoke
from exagent.values.budget import Usage
from exagent.values.errors import DefinitionError
from exagent.values.messages import OUTPUT_TOOL, Effect, ModelRequest, ModelResponse, ToolCall
from exagent.values.normalise import as_text, salvage
from exagent.values.tool_outcomes import ModelError

Reply: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | ModelResponse

CALL_TOKENS = 16


class FunctionModel(Model):
    """A model that answers with what `function(request)` returns: text, calls or a response.

    Usage is estimated, unless the function returns a `ModelResponse`: then it is that response's
    usage, or unknown if it has none. In a stream, an answer arrives a word at a time.
    """

    def __init__(
        self,
        function: Callable[[ModelRequest], Reply | Awaitable[Reply]],
        *,
        name: str = "function",
        price: Pricing | None = None,
        effect: Effect = "read",
        account: str | None = None,
    ) -> None:
        self.account = account
        self.name, self.effect, self._price, self._function = name, effect, price, function

    @property
    def price(self) -> Pricing | None:
        return self._price

    async def respond(self, request: ModelRequest) -> ModelResponse:
        reply = await invoke(self._function, request)
        if isinstance(reply, ModelResponse):
            return reply
        parts = reply if isinstance(reply, (list, tuple)) else [reply]
        text, calls = "", []
        for part in parts:
            if isinstance(part, ToolCall):
                if not isinstance(part.name, str):
                    raise ModelError(f"A ToolCall takes a tool's name, not {part.name!r}.")
                calls.append(part)
            elif isinstance(part, str):
                text += part
            else:
                raise ModelError(f"A reply is text, a ToolCall or a list of them, not {reply!r}.")
        if request.emit:
            for word in re.findall(r"\s*\S+|\s+", text):
                request.emit.text(word)
            for index, call in enumerate(calls):
                is_answer = call.name == OUTPUT_TOOL
                for word in re.findall(r"\s*\S+|\s+", as_text(salvage(call.args))) * is_answer:
                    request.emit.arguments(index, call.name, word)
        output = len(text) // BYTES_PER_TOKEN + CALL_TOKENS * len(calls) + 1
        usage = Usage(
            input_tokens=request.input_bound // BYTES_PER_TOKEN,
            output_tokens=min(output, request.max_tokens or output),
            accuracy="estimated",
        )
        return ModelResponse(text, tuple(calls), usage=usage)


class ScriptedModel(FunctionModel):
    """A model that answers from a fixed list of replies.

    It picks the reply by the request's `step`, so it continues correctly after a restart.
    """

    def __init__(
        self,
        script: Iterable[Reply],
        *,
        name: str = "scripted",
        price: Pricing | None = None,
        account: str | None = None,
    ) -> None:
        if isinstance(script, str | ToolCall | ModelResponse):
            raise DefinitionError("A script is a list of replies, even if there is only one.")
        replies = list(script)

        async def next_reply(request: ModelRequest) -> Reply:
            if request.step >= len(replies):
                raise ModelError(f"The script ran out after {len(replies)} replies.")
            return replies[request.step]

        super().__init__(next_reply, name=name, price=price, account=account)
