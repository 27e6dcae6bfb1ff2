"""A model's options, its address, its key, and the SDK's client that reaches it."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, TypedDict
from urllib.parse import urlsplit

from exagent.models import quirks
from exagent.models.model import Model, Service, account_of
from exagent.models.prices import Pricing
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect
from exagent.values.tool_outcomes import ModelUnavailable


class ModelOptions(TypedDict, total=False):
    """The keyword options that all the built-in model adapters take."""

    base_url: str | None
    api_key: str | None
    price: Pricing | None
    account: str | None
    """An account that this model's requests draw on, as well as on those of their run."""
    effect: Effect
    timeout: float
    retries: int
    settings: Mapping[str, Any]
    """The settings for this model alone. The agent's settings override them."""
    headers: Mapping[str, str]
    stream: bool
    """True always streams and False never does. By default, a request is streamed if somebody
    watches it, or if its output cap is too large for Anthropic to serve unstreamed."""
    client: Callable[[], Any]
    """A function that makes one of the SDK's async clients, such as `AsyncAzureOpenAI`. Each event
    loop gets its own client."""


class SdkModel(Model):
    """The base of models that are reached through a provider's SDK client.

    A key or a header from the environment is sent only to the provider that it is meant for.
    """

    sdk: ClassVar[str]
    """The name of the SDK's package, which is also the name of exagent's extra for it."""
    client_class: ClassVar[str]
    key_header: ClassVar = ("authorization", "Bearer ")
    service: Service

    def __init__(self, name: str, options: ModelOptions) -> None:
        kind, url = type(self).__name__, options.get("base_url")
        if unknown := options.keys() - ModelOptions.__optional_keys__:
            raise DefinitionError(f"{kind} has no option {min(unknown)!r}.")
        if url is not None and urlsplit(url.strip()).scheme not in ("http", "https"):
            raise DefinitionError(f"base_url must start with http:// or https://, not {url!r}.")
        if not callable(options.get("client", type)):
            raise DefinitionError("client is a function that makes one: client=lambda: Async...().")
        self._sample = options["client"]() if "client" in options else None
        self.name, self._options = name.strip(), options
        self.account = options.get("account")
        account_of(self)
        self._clients: dict[asyncio.AbstractEventLoop, tuple[Any, object]] = {}

    @property
    def url(self) -> str:
        given = str(self._sample.base_url) if self._sample else self._options.get("base_url")
        return (given or self._default_url).strip().rstrip("/")

    @cached_property
    def vendor(self) -> str:
        """The server's key in `quirks.VENDORS`, or "" for a server that is not known."""
        host = urlsplit(self.url).hostname or ""
        for name, vendor in quirks.VENDORS.items():
            if re.search(f"(^|[.-])({vendor.host})$", host):
                return name
        return self.service.name if self.service.name in quirks.VENDORS.keys() - {self.sdk} else ""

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

    def _without_secrets(self, text: str) -> str:
        client_key = getattr(self._sample, "api_key", None)
        for secret in (self._key, client_key, *self._options.get("headers", {}).values()):
            # Some servers echo secrets. A value under 8 characters is only a placeholder.
            if isinstance(secret, str) and len(secret := secret.split(" ")[-1]) >= 8:
                text = text.replace(secret, "[API key]")
        return text

    async def _client(self) -> Any:
        """Return the SDK client for the running event loop, and make it on first use.

        A client's connections belong to one loop, and one model may be used from several.
        """
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            if not (self._key or self._sample) and self.url == self.service.url:
                advice = f"Set {self.service.prefix}_API_KEY, or pass api_key= to the model."
                raise ModelUnavailable(f"There is no API key. {advice}", transient=False)
            keeper = self._keep_client(loop)
            self._clients[loop] = (await anext(keeper), keeper)
        return self._clients[loop][0]

    async def _keep_client(self, loop: asyncio.AbstractEventLoop) -> AsyncIterator[Any]:
        """Yield a new client, and close it when the loop shuts down.

        This is an async generator because asyncio finalises those at a loop's shutdown.
        """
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
        """Return overrides that remove the headers which the SDK takes from the environment.

        Like the API key, those headers are meant only for the SDK's own provider.
        """
        if self._is_default and self.service.name == self.sdk:
            return {}
        lines = os.environ.get(f"{self.sdk.upper()}_CUSTOM_HEADERS", "").splitlines()
        names = [line.partition(":")[0].strip() for line in lines if ":" in line]
        header, scheme = self.key_header
        return {
            name: scheme + (self._key or "none") if name.lower() == header else sdk.Omit()
            for name in (*names, "OpenAI-Organization", "OpenAI-Project")
        }
