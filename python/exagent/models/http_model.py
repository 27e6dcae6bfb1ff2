"""A model behind an official SDK: its options, its client, and one request, streamed or not.

The SDKs' typed methods walk the whole history on every request, and build an object for every
event. So requests go through their `post`, as bytes, and replies are read as plain JSON.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar, TypedDict, Unpack
from urllib.parse import urlsplit

from exagent.models.failures import status_failure
from exagent.models.model import Model, Service
from exagent.models.prices import Pricing, list_price
from exagent.models.wire import Assembler
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect, Emit, ModelRequest, ModelResponse
from exagent.values.normalise import Json, as_text
from exagent.values.signals import ModelError, ModelUnavailable
from exagent.values.text import clip

MAX_EVENT_BYTES = 32 << 20
NO_ENDPOINT = (404, 405, 501)
UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout")


class ModelOptions(TypedDict, total=False):
    base_url: str | None
    api_key: str | None
    price: Pricing | None
    effect: Effect
    timeout: float
    retries: int
    settings: Mapping[str, Any]
    """For this model alone. The agent's come on top."""
    headers: Mapping[str, str]
    stream: bool
    """Always, or never. By default a request is streamed when somebody watches it."""
    client: Callable[[], Any]
    """Makes an async client of the SDK's, such as `AsyncAzureOpenAI`: one for each event loop."""


class HttpModel(Model):
    sdk: ClassVar[str]
    """The package, which is also the name of the extra."""
    client_class: ClassVar[str]
    path: ClassVar[str]
    key_header: ClassVar = ("authorization", "Bearer ")
    if_no_endpoint: ClassVar = "Check its base_url."
    service: Service
    overhead_tokens = 512

    def __init__(self, name: str, **options: Unpack[ModelOptions]) -> None:
        kind, url = type(self).__name__, options.get("base_url")
        if find_spec(self.sdk) is None:
            raise DefinitionError(
                f"{kind} needs the {self.sdk} package: install exagent with its extra "
                f"`{self.sdk}`, or run `pip install {self.sdk}`."
            )
        if unknown := options.keys() - ModelOptions.__optional_keys__:
            raise DefinitionError(f"{kind} has no option {min(unknown)!r}.")
        if url is not None and urlsplit(url.strip()).scheme not in ("http", "https"):
            raise DefinitionError(f"base_url must start with http:// or https://, not {url!r}.")
        if not callable(options.get("client", type)):
            raise DefinitionError("client is a function that makes one: client=lambda: Async...().")
        self._sample = options["client"]() if "client" in options else None
        self.name, self._options, self.provider = name.strip(), options, self.service.name
        self.effect, self.timeout = options.get("effect", "read"), options.get("timeout", 600)
        self.retries = options.get("retries", 2)
        self.overhead_tokens += len(repr(options.get("settings", "")).encode())
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Any, object]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def encode(self, request: ModelRequest, *, stream: bool) -> bytes:
        raise NotImplementedError

    def decode(self, reply: Json) -> ModelResponse:
        raise NotImplementedError

    def assembler(self, emit: Emit | None) -> Assembler:
        raise NotImplementedError

    @cached_property
    def price(self) -> Pricing | None:
        return self._options.get("price") or list_price(self.name, self.url)

    @property
    def url(self) -> str:
        given = str(self._sample.base_url) if self._sample else self._options.get("base_url")
        return (given or self._default_url).strip().rstrip("/")

    @cached_property
    def origin(self) -> str:
        """Whom stored reasoning may go back to."""
        return f"{self.path} {urlsplit(self.url).netloc.rpartition('@')[2]} {self.name}"

    def settings_with(self, agents: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._options.get("settings", {}), **agents}

    def output_cap(self, settings: Mapping[str, Any]) -> int | None:
        own = super().output_cap(self._options.get("settings", {}))
        return own if (cap := super().output_cap(settings)) is None else cap

    async def respond(self, request: ModelRequest) -> ModelResponse:
        try:
            return await self._respond(request)
        except (ModelError, ModelUnavailable) as error:
            client_key = getattr(self._sample, "api_key", None)
            for secret in (self._key, client_key, *self._options.get("headers", {}).values()):
                # Some servers echo it. A shorter one is only a placeholder.
                if isinstance(secret, str) and len(secret := secret.split(" ")[-1]) >= 8:
                    error.args = (str(error).replace(secret, "[API key]"),)
            raise error from None

    @property
    def _default_url(self) -> str:
        url = os.environ.get(f"{self.service.prefix}_BASE_URL", "")
        return url.strip().rstrip("/") or self.service.url

    @property
    def _is_default(self) -> bool:
        return self.url in (self.service.url, self._default_url)

    @property
    def _key(self) -> str:
        found = os.environ.get(f"{self.service.prefix}_API_KEY", "") if self._is_default else ""
        return (self._options.get("api_key") or found).strip()

    async def _respond(self, request: ModelRequest) -> ModelResponse:
        import httpx2

        sdk, client, reply = import_module(self.sdk), await self._client(), None
        stream = self._options.get("stream", request.emit is not None)
        content = self.encode(request, stream=stream)
        # The clients for Azure and Bedrock rewrite the body, so they need it as an object.
        body = {"body": json.loads(content)} if "client" in self._options else {"content": content}
        try:
            answer = await client.post(self.path, cast_to=httpx2.Response, stream=stream, **body)
            async with aclosing(answer):
                if stream and "json" not in answer.headers.get("content-type", ""):
                    reply = await self._assemble(answer, request.emit)
                else:
                    reply = json.loads(await answer.aread())
            return self.decode(reply)
        except sdk.APIStatusError as error:
            status, headers = error.status_code, error.response.headers
            failure = status_failure(status, error.body, headers, self.effect)
            if status in NO_ENDPOINT and "model" not in str(failure).lower():
                message = f"{failure}. The server has no {self.path}. {self.if_no_endpoint}"
                failure = ModelUnavailable(message, transient=False)
            raise failure from None
        except (sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error.__cause__ or error if isinstance(error, sdk.APIError) else error
            host, sent = urlsplit(self.url).hostname, type(cause).__name__ not in UNSENT
            raise ModelUnavailable(f"{host}: {cause!r}", sent=sent) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            shown = clip(repr(error) if reply is None else as_text(reply), 500)
            message = f"The reply from {self.path} is not in its format: {shown}"
            raise ModelUnavailable(message, sent=True) from None

    async def _assemble(self, answer: Any, emit: Emit | None) -> Json:
        from httpx2 import EventSource

        assembler, said_done = self.assembler(emit), False
        events: Any = aiter(EventSource(answer, MAX_EVENT_BYTES))
        async with aclosing(events):
            async for event in events:
                if event.data.startswith("[DONE]"):
                    said_done = True
                elif event.data:
                    assembler.feed(json.loads(event.data))
        if (reply := assembler.reply(said_done=said_done)) is None:
            raise ModelUnavailable("The stream ended before its last event.", sent=True)
        return reply

    async def _client(self) -> Any:
        """A client's connections belong to one event loop, and one model may serve several."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            if not (self._key or self._sample) and self.url == self.service.url:
                advice = f"Set {self.service.prefix}_API_KEY, or pass api_key= to the model."
                raise ModelUnavailable(f"There is no API key. {advice}", transient=False)
            keeper = self._keep_client(loop)
            self._clients[loop] = (await anext(keeper), keeper)
        return self._clients[loop][0]

    async def _keep_client(self, loop: asyncio.AbstractEventLoop) -> AsyncIterator[Any]:
        """A generator, because asyncio finalises those when their loop shuts down."""
        sdk, headers = import_module(self.sdk), self._options.get("headers", {})
        terms = {"max_retries": 0, "timeout": sdk.Timeout(None, connect=min(10, self.timeout / 2))}
        if "client" in self._options:
            client = self._options["client"]().with_options(default_headers=headers, **terms)
        else:
            headers = {**self._withheld(sdk), **headers}
            client = getattr(sdk, self.client_class)(
                base_url=self.url, api_key=self._key or "none", default_headers=headers, **terms
            )
        try:
            yield client
        finally:
            self._clients.pop(loop, None)
            await client.close()

    def _withheld(self, sdk: Any) -> dict[str, Any]:
        """The SDK adds headers from the environment. Like its key, they are for its provider."""
        if self._is_default and self.service.name == self.sdk:
            return {}
        lines = os.environ.get(f"{self.sdk.upper()}_CUSTOM_HEADERS", "").splitlines()
        names = [line.partition(":")[0].strip() for line in lines if ":" in line]
        header, scheme = self.key_header
        return {
            name: scheme + (self._key or "none") if name.lower() == header else sdk.Omit()
            for name in (*names, "OpenAI-Organization", "OpenAI-Project")
        }
