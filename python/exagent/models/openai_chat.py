"""The OpenAI Chat Completions API, which Ollama, vLLM, llama.cpp and OpenRouter also serve."""

import asyncio
import os
from collections.abc import AsyncIterator
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from exagent.models import chat_wire
from exagent.models.failures import status_failure
from exagent.models.model import Model
from exagent.models.prices import Pricing, list_price
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect, ModelRequest, ModelResponse
from exagent.values.signals import ModelError, ModelUnavailable

if TYPE_CHECKING:
    from openai import AsyncOpenAI

OPENAI_URL = "https://api.openai.com/v1"


class OpenAIChat(Model):
    """`OPENAI_API_KEY` is sent only to OpenAI, or to `OPENAI_BASE_URL`, never to a `base_url`."""

    overhead_tokens = 512

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        price: Pricing | None = None,
        effect: Effect = "read",
        timeout: float = 600,
    ) -> None:
        if find_spec("openai") is None:
            raise DefinitionError(
                "OpenAIChat needs the openai package: install the extra `openai`."
            )
        if base_url is not None and urlsplit(base_url.strip()).scheme not in ("http", "https"):
            raise DefinitionError(
                f"base_url must start with http:// or https://, not {base_url!r}."
            )
        self.name, self.effect, self.timeout = name.strip(), effect, timeout
        self._base_url, self._api_key, self._price = base_url, api_key, price
        self._clients: dict[asyncio.AbstractEventLoop, tuple[AsyncOpenAI, object]] = {}

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r})"

    @cached_property
    def price(self) -> Pricing | None:
        return self._price or list_price(self.name, self._url)

    @property
    def _url(self) -> str:
        return (self._base_url or _default_url()).strip().rstrip("/")

    @property
    def _key(self) -> str:
        is_default = self._url in (OPENAI_URL, _default_url())
        return (
            self._api_key or (os.environ.get("OPENAI_API_KEY", "") if is_default else "")
        ).strip()

    async def respond(self, request: ModelRequest) -> ModelResponse:
        try:
            return await self._send(request)
        except (ModelError, ModelUnavailable) as error:
            if len(self._key) >= 8:  # Some servers echo it. A shorter one is only a placeholder.
                error.args = (str(error).replace(self._key, "[API key]"),)
            raise error from None

    async def _send(self, request: ModelRequest) -> ModelResponse:
        import openai

        host = urlsplit(self._url).hostname or ""
        if not self._key and self._url == OPENAI_URL:
            raise ModelUnavailable("Set OPENAI_API_KEY, or pass api_key=.", transient=False)
        body = chat_wire.request(self.name, request, host)
        client = await self._client()
        try:
            # Not `chat.completions.create`, which walks the whole history on every request.
            reply = await client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            status, headers = error.status_code, error.response.headers
            raise status_failure(status, error.body, headers, self.effect) from None
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            unsent = type(cause).__name__ in ("ConnectError", "ConnectTimeout", "PoolTimeout")
            raise ModelUnavailable(f"{host}: {cause!r}", sent=not unsent) from None
        except ValueError as error:
            raise ModelUnavailable(f"{host} sent broken JSON: {error}", sent=True) from None
        return chat_wire.response(reply)

    async def _client(self) -> "AsyncOpenAI":
        """A client's connections belong to one event loop, and one model may serve several."""
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            keeper = self._keep_client(loop)
            self._clients[loop] = (await anext(keeper), keeper)
        return self._clients[loop][0]

    async def _keep_client(self, loop: asyncio.AbstractEventLoop) -> AsyncIterator["AsyncOpenAI"]:
        """A generator, because asyncio finalises those when their loop shuts down."""
        from openai import AsyncOpenAI, Timeout

        # Just under the runtime's own timeout, so that a hang counts as an outage.
        timeout = Timeout(self.timeout * 0.95, connect=min(10, self.timeout / 2))
        key = self._key or "none"
        client = AsyncOpenAI(base_url=self._url, api_key=key, max_retries=0, timeout=timeout)
        try:
            yield client
        finally:
            self._clients.pop(loop, None)
            await client.close()


def _default_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/") or OPENAI_URL
