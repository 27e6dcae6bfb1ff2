"""Model steps: requests that another framework sends, and that exagent reserves, caps and settles.

Each is an agent of one request. So it is retried, waits out an outage, gets a larger cap when one
of exagent's has cut it off, and is streamed and traced, as any agent's request is.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import cached_property
from typing import Any, NamedTuple, cast

import attrs
from attrs import Factory, evolve, frozen

from exagent.adapters.variables import adopt
from exagent.core import AgentNode, NodePolicy
from exagent.core.rules.tokens import token_bound
from exagent.definitions.agent import Agent
from exagent.definitions.context import Context, steps_of
from exagent.definitions.tool_options import legal
from exagent.models.extras import Extras, extras_of
from exagent.models.failures import UNSENT, ProviderError
from exagent.models.metering import UNCOUNTED, Metered
from exagent.models.model import Model
from exagent.models.prices import Pricing
from exagent.models.quirks import TOOLS_WITHOUT_FEE
from exagent.values.budget import Usage
from exagent.values.messages import Effect, ModelRequest, ModelResponse
from exagent.values.normalise import Json, copy_json, normalise
from exagent.values.tool_outcomes import ModelError, ModelFailure, ModelUnavailable

Send = Callable[[ModelRequest], Awaitable[ModelResponse]]

CONNECTION_ERRORS = ("APIConnectionError", "TransportError", "ConnectionError", "TimeoutError")
"""The names of the classes with which SDKs and HTTP clients say that no reply came."""


@frozen
class ModelInfo:
    """What exagent must know of a framework's model, and of the settings of one request."""

    name: str
    price: Pricing | None = None
    max_tokens: int | None = None
    """The output cap that the framework's own settings give."""
    provider: str = "custom"
    settings: Mapping[str, Json] = Factory(dict)
    """What may add to the bill, as the provider's API spells it: a tier, or server-side tools."""
    effect: Effect = "read"
    has_fallback: bool = False
    """Whether the framework has another model to try. An outage then fails the step at once, where
    it would otherwise be retried and waited out."""
    overhead_tokens: int = 1024
    """The most tokens that the provider adds to a prompt."""
    account: str | None = None
    """An account that the request draws on, besides those of its run."""


class _Counted(NamedTuple):
    """A prompt whose tokens a provider has counted."""

    prompt: Sequence[Json]
    tokens: int


class ModelSteps:
    """Sends the model requests of one loop. Make a new one each time that the loop is entered."""

    def __init__(self, ctx: Context) -> None:
        self._steps = steps_of(ctx, "run")
        self._counted: dict[tuple[str, str], _Counted] = {}

    async def request(
        self, agent: str, model: ModelInfo, prompt: Sequence[object], send: Send
    ) -> ModelResponse:
        """Give the agent's next response, from the journal or else from `await send(request)`.

        `prompt` is all that is sent, part by part: instructions, tools and each message. `send`
        must pass on `request.max_tokens`, and may stream to `request.emit`. It returns the usage,
        any text, and as `native` the JSON from which the framework's response can be rebuilt. Its
        `finish` is "length" if the cap was reached. Raises `RunError` if the request fails.
        """
        name, parts = legal(agent)[:64], normalise(prompt)
        bound = _Bound(model, parts, self._counted.get((name, model.name)))
        step = _OneRequestAgent(name, _OneRequest(model, send, bound), max_steps=None)
        node = await self._steps.node(step, "", self._steps.numbered(name))
        if node.status != "succeeded":
            raise self._steps.error_for(node)
        node = cast(AgentNode, node)
        if node.counted_tokens:
            self._counted[name, model.name] = _Counted(parts, node.counted_tokens)
        response = cast(ModelResponse, node.history[-1])
        return evolve(response, native=copy_json(response.native))


class _Bound(NamedTuple):
    """What the input of a request can be bounded by. That is put off, since a replay needs none."""

    model: ModelInfo
    prompt: Sequence[Json]
    counted: _Counted | None

    def tokens(self) -> int:
        """The provider's last count and the bytes of what is new, or else the bytes of it all."""
        old = self.counted.prompt if self.counted else ()
        new = (part for n, part in enumerate(self.prompt) if n >= len(old) or part != old[n])
        base = self.counted.tokens if self.counted else self.model.overhead_tokens
        return base + sum(map(token_bound, new))


class _OneRequestAgent(Agent[str]):
    """The node of a model step."""

    @cached_property
    def policy(self) -> NodePolicy:
        return evolve(super().policy, is_one_request=True)


class _OneRequest(Model):
    """A model that answers with whatever a framework's own request comes to."""

    def __init__(self, info: ModelInfo, send: Send, bound: _Bound) -> None:
        self.name, self.provider, self.effect = info.name, info.provider, info.effect
        self.account = info.account
        self._info, self._send, self._bound, self._variables = info, send, bound, copy_context()

    @cached_property
    def overhead_tokens(self) -> int:  # type: ignore[override]
        return self._bound.tokens()

    @property
    def price(self) -> Pricing | None:
        return self._info.price

    def output_cap(self, settings: Mapping[str, Any]) -> int | None:
        return self._info.max_tokens

    def extras(self, settings: Mapping[str, Any]) -> Extras:
        return extras_of(self.name, self._info.settings)

    async def respond(self, request: ModelRequest) -> ModelResponse:
        adopt(self._variables)
        try:
            return await self._respond(request)
        except ModelUnavailable as outage:
            if not self._info.has_fallback:
                raise
            failure = ModelError(str(outage))
            failure.usage = UNCOUNTED if outage.sent else None
            raise failure from None

    async def _respond(self, request: ModelRequest) -> ModelResponse:
        try:
            response = await self._send(request)
        except ModelFailure:
            raise
        except Exception as error:
            if (refusal := _refusal_in(error)) is None:
                raise _outage_in(error) or error from error.__cause__
            # A refused request has cost nothing, and our default cap may be above the model's.
            if self._info.max_tokens is None and 0 < refusal.largest_cap < (
                request.max_tokens or 0
            ):
                self._info = evolve(self._info, max_tokens=refusal.largest_cap)
                return await self._respond(request.replace(max_tokens=refusal.largest_cap))
            raise refusal.failure(self.effect) from None
        # The framework deals with any ending but one that is due to a cap of exagent's.
        is_our_cap = request.max_tokens not in (None, self._info.max_tokens)
        finish = "length" if response.finish == "length" and is_our_cap else "stop"
        usage = response.usage and self._metered(response.usage)
        return evolve(response, calls=(), finish=cast(Any, finish), usage=usage)

    def _metered(self, usage: Usage) -> Usage | None:
        """Frameworks give zeros for a count that is missing, and do not count server-side tools."""
        if not usage.input_tokens:
            return None
        if not self._info.settings:
            return usage
        extras, counts = (
            self.extras({}),
            attrs.asdict(usage, filter=lambda f, _: hasattr(Usage, f.name)),
        )
        tools = {k: most or 1 for k, most in extras.tools.items() if k not in TOOLS_WITHOUT_FEE}
        return Metered(**counts, tier=extras.tier, tools=tools)


def _causes(error: BaseException | None) -> Iterator[Any]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _refusal_in(error: Exception) -> ProviderError | None:
    """The SDKs' errors for an HTTP status all have these attributes. The innermost has the most."""
    for cause in reversed([*_causes(error)]):
        if type(getattr(cause, "status_code", None)) is int:
            headers = getattr(getattr(cause, "response", None), "headers", None)
            return ProviderError(getattr(cause, "body", None), cause.status_code, headers)
    return None


def _outage_in(error: Exception) -> ModelUnavailable | None:
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if kinds.isdisjoint(CONNECTION_ERRORS):
        return None
    return ModelUnavailable(f"{type(error).__name__}: {error}", sent=kinds.isdisjoint(UNSENT))
