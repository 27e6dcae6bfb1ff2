"""What a request's settings add to its bill: a pricier tier, server-side tools, extra passes."""

import re
from collections.abc import Iterator, Mapping

from attrs import Factory, frozen

from exagent.models import quirks
from exagent.values.errors import DefinitionError
from exagent.values.normalise import Json

TOKENS_PER_USE = 10_000
"""The tokens reserved for the result of one use of a server-side tool. This is an estimate, because
only the provider knows the real size."""


@frozen(kw_only=True)
class Extras:
    """An upper bound on what a request may use beyond one pass over its input and output cap."""

    tier: Mapping[str, str] = Factory(dict)
    """The settings that choose among a model's prices, such as `service_tier`."""
    tools: Mapping[str, int | None] = Factory(dict)
    """How often each server-side tool may be used. None means that there is no limit."""
    uses: int = 0
    """How many uses of server-side tools, in total, to reserve tokens for."""
    passes: int = 1
    """How often the model may read the request and write up to its cap."""
    searches_unasked: bool = False
    """Whether each request makes one search, which its reply may not report."""
    unbounded: str = ""
    """The name of a setting whose cost no price can put a bound on, or "" if there is none."""


NO_EXTRAS = Extras()


def extras_of(model: str, body: Mapping[str, Json]) -> Extras:
    """Return the `Extras` of `body`, the settings as they are sent to any of the three APIs."""
    for setting in ("n", "best_of"):
        if body.get(setting) not in (None, 1):
            raise DefinitionError(f"A run takes one reply, so {model} cannot be given {setting!r}.")
    tier = {name: str(body[name]) for name in quirks.TIER_SETTINGS if body.get(name)}
    if (body.get("prompt_cache_options") or {}).get("ttl") not in (None, "30m"):
        tier["prompt_cache_options.ttl"] = body["prompt_cache_options"]["ttl"]
    has_search_options = body.get("web_search_options") is not None
    searches_unasked = has_search_options or bool(quirks.SEARCHING_MODEL.search(model))
    tools = dict(_server_tools(body)) | ({"web_search": 1} if searches_unasked else {})
    uses = body.get("max_tool_calls") if tools else 0  # This limit covers all tools together.
    uses = uses or sum(limit or 1 for limit in tools.values())
    unbounded = [name for name in quirks.UNBOUNDED_SETTINGS if body.get(name)]
    unbounded += ["advisor"] * ("advisor" in tools) + re.findall(":online", model)
    compacts = "compact" in str(body.get("context_management") or "") or "compaction" in body
    return Extras(
        tier=tier,
        tools={kind: n for kind, n in tools.items() if kind not in quirks.SMALL_TOOLS},
        uses=uses,
        passes=1 + uses + compacts,
        searches_unasked=searches_unasked,
        unbounded=unbounded[0] if unbounded else "",
    )


def tool_kind(type: str) -> str:
    """Return a tool's type without its version or suffix.

    For example, `web_search_20250305`, `web_search_preview` and `web_search_call` all give
    `web_search`.
    """
    kind = re.sub(r"(_preview|_call|_tool_\w+|_use|_\d[\d_]*)+$", "", type)
    return "code_execution" if kind.endswith("code_execution") else kind


def _server_tools(body: Mapping[str, Json]) -> Iterator[tuple[str, int | None]]:
    for tool in body.get("tools") or ():
        if (kind := tool_kind(tool.get("type") or "custom")) not in quirks.CLIENT_TOOLS:
            yield kind, tool.get("max_uses") or body.get("max_tool_calls")
