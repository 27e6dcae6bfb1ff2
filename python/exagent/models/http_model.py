"""A model behind an official SDK: one request, streamed or not.

The SDKs' typed methods walk the whole history on every request, and build an object for every
event. So requests go through their `post`, as bytes, and replies are read as plain JSON.
"""

import json
from collections.abc import Mapping
from contextlib import aclosing, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Unpack
from urllib.parse import urlsplit

from attrs import evolve

from exagent.models import quirks, refused_files, wire
from exagent.models.extras import Extras, extras_of
from exagent.models.failures import UNSENT, ProviderError
from exagent.models.metering import UNCOUNTED, Metered
from exagent.models.prices import Pricing, list_price
from exagent.models.sdk_model import ModelOptions, SdkModel
from exagent.values.digits import read_number
from exagent.values.errors import DefinitionError
from exagent.values.messages import Emit, ModelRequest, ModelResponse, UserMessage
from exagent.values.normalise import Json, as_text
from exagent.values.text import clip
from exagent.values.tool_outcomes import ModelError, ModelFailure, ModelUnavailable

if TYPE_CHECKING:
    from exagent.models.sse import Assembler

MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
MAX_MENDS = 8
"""The most times that one request is corrected and resent. Several may be needed, because a
provider may name only the first of the files that it refuses."""
GO_ON = UserMessage("Go on.")


class HttpModel(SdkModel):
    """The base of the HTTP adapters, which sends a request and handles the reply or the error.

    A subclass encodes the requests and decodes the replies of one API.
    """

    path: ClassVar[str]
    if_no_endpoint: ClassVar = "Check its base_url."
    overhead_tokens = 512

    def __init__(self, name: str, **options: Unpack[ModelOptions]) -> None:
        if find_spec(self.sdk) is None:
            raise DefinitionError(
                f"{type(self).__name__} needs the {self.sdk} package: install exagent with its "
                f"extra `{self.sdk}`, or run `pip install {self.sdk}`."
            )
        super().__init__(name, options)
        self.provider = quirks.VENDORS[self.vendor].convention if self.vendor else self.sdk
        self.effect, self.timeout = options.get("effect", "read"), options.get("timeout", 600)
        self.retries = options.get("retries", 2)
        self.extras({})  # Check the settings now, so that a mistake fails early.
        self.overhead_tokens += len(repr(options.get("settings", "")).encode())
        self._largest_cap = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        raise NotImplementedError

    def decode(self, reply: Json) -> ModelResponse:
        """Convert a reply to a response, without its usage.

        Raises `ProviderError` if the reply is an error, or says that the response failed part way.
        """
        raise NotImplementedError

    def meter(self, reply: Json) -> Metered:
        raise NotImplementedError

    def assembler(self, emit: Emit | None) -> "Assembler":
        raise NotImplementedError

    def streams(self, request: ModelRequest) -> bool:
        """Whether to stream this request. The `stream` option overrides this if it is set."""
        return request.emit is not None

    def has(self, quirk: quirks.Quirk) -> bool:
        return quirk.holds_for(self.vendor, self.name)

    @cached_property
    def price(self) -> Pricing | None:
        return self._options.get("price") or list_price(self.name, self.url)

    @cached_property
    def origin(self) -> str:
        """The API, host and model as one string. Stored reasoning is sent only to its origin."""
        return f"{self.path} {urlsplit(self.url).netloc.rpartition('@')[2]} {self.name}"

    def settings_with(self, agents: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._options.get("settings", {}), **agents}

    def output_cap(self, settings: Mapping[str, Any]) -> int | None:
        own = super().output_cap(self._options.get("settings", {}))
        return own if (cap := super().output_cap(settings)) is None else cap

    def extras(self, settings: Mapping[str, Any]) -> Extras:
        return extras_of(self.name, wire.body_of(self.settings_with(settings)))

    def timeout_for(self, cap: int | None) -> float:
        """Return a request's timeout. It grows with a large cap, unless the user set `timeout`."""
        length = 1 if "timeout" in self._options else (cap or 0) / quirks.LONGEST_UNSTREAMED
        return self.timeout * max(1, length)

    async def respond(self, request: ModelRequest) -> ModelResponse:
        try:
            return await self._respond(self._ready_for_a_reply(request))
        except ModelFailure as error:
            error.args = (self._without_secrets(str(error)),)
            raise error from None

    def _ready_for_a_reply(self, request: ModelRequest) -> ModelRequest:
        """Append "Go on." to a history that ends with a response which this model cannot continue.

        Only the model that paused a turn accepts a history that ends with a response.
        """
        last = request.messages[-1] if request.messages else None
        if isinstance(last, ModelResponse) and not wire.native_for(self.origin, last):
            return request.replace(messages=[*request.messages, GO_ON])
        return request

    async def _respond(self, request: ModelRequest) -> ModelResponse:
        """Send the request, and resend it if it is refused for a file or a cap that exagent chose.

        Such a refused request cost nothing and had no effect. It is resent without the file, or
        with the model's largest cap.
        """
        stream = self._options.get("stream", self.streams(request))
        emit, asked_cap = request.emit if stream else None, request.max_tokens or 0
        chose_cap = self.output_cap(request.settings) is None
        request = refused_files.with_notes(request, refused_files.recorded(request, self.origin))
        refused: dict[str, str] = {}
        for tries_left in reversed(range(MAX_MENDS + 1)):
            if chose_cap and self._largest_cap and self._largest_cap < asked_cap:
                request = request.replace(max_tokens=self._largest_cap)
            content, reply = self.encode(request, stream=stream), None
            try:
                reply = await self._post(content, emit, stream=stream)
                response = self._read(reply, request)
                break
            except ProviderError as error:
                if tries_left and chose_cap and 0 < error.largest_cap < (request.max_tokens or 0):
                    self._largest_cap = error.largest_cap
                elif tries_left and (blamed := refused_files.blamed(error, request, content)):
                    refused |= dict.fromkeys(blamed, clip(self._without_secrets(str(error)), 300))
                    request = refused_files.with_notes(request, refused)
                else:
                    response = self._after_error(error, reply, request)
                    break
        if response.finish == "length" and (request.max_tokens or 0) < asked_cap:
            # This is an error, not a "length" finish, so that no larger cap is tried.
            failure = ModelError(
                f"The response reached {self.name}'s limit of {request.max_tokens}."
            )
            failure.usage = response.usage
            raise failure
        return refused_files.record(response, self.origin, refused) if refused else response

    async def _post(self, content: bytes, emit: Emit | None, *, stream: bool) -> Json:
        import httpx2

        from exagent.models.sse import assemble

        sdk, client = import_module(self.sdk), await self._client()
        # The clients for Azure and Bedrock rewrite the body, so they need it as an object.
        body = {"body": json.loads(content)} if "client" in self._options else {"content": content}
        try:
            answer = await client.post(self.path, cast_to=httpx2.Response, stream=stream, **body)
            async with aclosing(answer):
                kind = answer.headers.get("content-type", "")
                if "event-stream" in kind or (stream and "json" not in kind):
                    return await assemble(answer, self.assembler(emit), sdk.APIConnectionError)
                return json.loads(await answer.aread(), parse_float=read_number)
        except sdk.APIStatusError as error:
            raise ProviderError(error.body, error.status_code, error.response.headers) from None
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ or error if isinstance(error, sdk.APIError) else error
            host, sent = urlsplit(self.url).hostname, type(cause).__name__ not in UNSENT
            raise ModelUnavailable(f"{host}: {cause!r}", sent=sent) from None
        except MALFORMED as error:
            raise self._malformed(repr(error)) from None

    def _read(self, reply: Json, request: ModelRequest) -> ModelResponse:
        try:
            response, usage = self.decode(reply), self._usage(reply, request)
        except MALFORMED:
            raise self._malformed(as_text(reply)) from None
        # Some servers report a normal stop even when the output cap cut the response off.
        is_spent = request.max_tokens is not None and usage.output_tokens >= request.max_tokens
        if is_spent and response.finish == "stop" and wire.is_unfinished(response):
            return evolve(response, finish="length", usage=usage)
        return evolve(response, usage=usage)

    def _usage(self, reply: Json, request: ModelRequest) -> Metered:
        """Return the reply's usage. A tier or search that it omits is taken from the request."""
        usage, extras = self.meter(reply), self.extras(request.settings)
        with_fee = {*quirks.LISTED_TOOLS, *extras.tools} - {"advisor", *quirks.TOOLS_WITHOUT_FEE}
        tools = {kind: count for kind, count in usage.tools.items() if kind in with_fee}
        if extras.searches_unasked:
            tools.setdefault("web_search", 1)
        return evolve(usage, tier={**extras.tier, **usage.tier}, tools=tools)

    def _after_error(
        self, error: ProviderError, reply: Json, request: ModelRequest
    ) -> ModelResponse:
        """Raise the error as a `ModelFailure`, unless it only says that the cap was reached."""
        usage = UNCOUNTED
        with suppress(*MALFORMED):
            usage = self._usage(reply, request)
        if error.is_cap_spent:
            return ModelResponse(finish="length", usage=usage)
        failure = error.failure(self.effect)
        if error.is_missing_endpoint(self.name):
            failure.args = (f"{failure}. The server has no {self.path}. {self.if_no_endpoint}",)
        if error.has_begun or usage.tokens:
            failure.usage = usage
        raise failure

    def _malformed(self, shown: str) -> ModelUnavailable:
        message = f"The reply from {self.path} is not in its format: {clip(shown, 500)}"
        return ModelUnavailable(message, sent=True)
