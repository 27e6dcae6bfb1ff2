"""Reads a request's usage from a reply, wherever each provider puts it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal

from attrs import Factory, frozen

from exagent.models import quirks
from exagent.models.extras import tool_kind
from exagent.values.budget import Usage
from exagent.values.digits import Written
from exagent.values.normalise import Json

TOKENS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "long_cache_write_tokens",
)


@frozen(kw_only=True)
class Metered(Usage):
    """A request's token counts, together with everything else that its price depends on."""

    model: str = ""
    """The model that the provider says has answered."""
    parts: tuple[tuple[str, Usage], ...] = ()
    """The model and the tokens of each pass, if the provider bills several. An empty name means the
    model that was requested."""
    tier: Mapping[str, str] = Factory(dict)
    tools: Mapping[str, int] = Factory(dict)
    """How often each server-side tool was used."""
    stated: Decimal | None = None
    """The cost in dollars, if the provider gives it."""


UNCOUNTED = Metered(accuracy="unknown")


def openai_usage(reply: Json) -> Metered:
    """Read the usage of a Chat Completions or Responses reply, from any compatible server."""
    usage, model = reply.get("usage") or {}, str(reply.get("model") or "")
    input = usage.get("prompt_tokens", usage.get("input_tokens"))
    output = usage.get("completion_tokens", usage.get("output_tokens"))
    if not input or output is None:  # Some servers report zeros when they did not count.
        return Metered(accuracy="unknown", model=model)
    read, written = _first(usage, quirks.CACHE_READS), _first(usage, quirks.CACHE_WRITES)
    # A gateway has passed on Anthropic's input count, which excludes the cached tokens.
    if read + written > input:
        input += read + written
    # Perplexity bills citations and reasoning on top of the completion.
    if "citation_tokens" in usage:
        output += (usage["citation_tokens"] or 0) + (usage.get("reasoning_tokens") or 0)
    tools = Counter(tool_kind(item["type"]) for item in reply.get("output") or () if _has_fee(item))
    for path in ("tool_usage.web_search.num_requests", "usage.num_search_queries"):
        if (searches := _at(reply, path)) is not None:  # Prefer OpenAI's or Perplexity's own count.
            tools["web_search"] = searches
    return Metered(
        input_tokens=input,
        # Some servers count reasoning tokens only in the total.
        output_tokens=max(output, (usage.get("total_tokens") or 0) - input),
        cached_tokens=read,
        cache_write_tokens=written,
        model=model,
        tier={"service_tier": tier} if (tier := reply.get("service_tier")) else {},
        tools=tools,
        stated=_stated(usage),
    )


def anthropic_usage(reply: Json) -> Metered:
    """Read the usage of a Messages API reply, summed over all its passes.

    The top-level counts leave out compactions, advisors and attempts that a fallback ended.
    """
    usage, model = reply.get("usage") or {}, str(reply.get("model") or "")
    passes = list(usage.get("iterations") or ())
    kinds = {each.get("type") for each in passes}
    if not kinds & {"message", "fallback_message"}:
        passes.append(usage)
    has_fallen_back = "fallback_message" in kinds
    parts = []
    for each in passes:
        is_own = each.get("type") == "message" and not has_fallen_back
        parts.append(("" if is_own else each.get("model") or "", _tokens(each)))
    totals: Json = {name: sum(getattr(part, name) for _, part in parts) for name in TOKENS}
    if not totals["input_tokens"] or usage.get("output_tokens") is None:
        return Metered(accuracy="unknown", model=model)
    blocks = (each for each in reply.get("content") or () if each["type"] == "server_tool_use")
    tools = Counter(tool_kind(block["name"]) for block in blocks)
    if (searches := _at(usage, "server_tool_use.web_search_requests")) is not None:
        tools["web_search"] = searches
    # `service_tier` is left out: it says which capacity was used, and changes no list price.
    tier = {name: usage[name] for name in ("speed", "inference_geo") if usage.get(name)}
    return Metered(**totals, model=model, parts=tuple(parts), tier=tier, tools=tools)


def context_tokens(reply: Json) -> int | None:
    """Return the input tokens of Anthropic's last pass, or None unless there were several passes.

    That count is the size of the history, which the total over all passes overstates.
    """
    passes = _at(reply, "usage.iterations") or ()
    own = [each for each in passes if each.get("type") in ("message", "fallback_message")]
    return _tokens(own[-1]).input_tokens if own and len(passes) > 1 else None


def _tokens(usage: Json) -> Usage:
    """Convert Anthropic's counts, whose `input_tokens` excludes cache reads and writes."""
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=(usage.get("input_tokens") or 0) + read + written,
        output_tokens=usage.get("output_tokens") or 0,
        cached_tokens=read,
        cache_write_tokens=written,
        long_cache_write_tokens=_at(usage, "cache_creation.ephemeral_1h_input_tokens") or 0,
    )


def _has_fee(item: Json) -> bool:
    """Whether an output item is a tool call that may have a fee. Opening a found page is free."""
    return item["type"].endswith("_call") and _at(item, "action.type") in (None, "search")


def _stated(usage: Json) -> Decimal | None:
    """Return the cost in dollars that the provider reports, if it reports one.

    If the user brings their own key to OpenRouter, the upstream provider's charge is added.
    """
    cost = _at(usage, "cost.total_cost") or usage.get("cost")
    if type(cost) not in (int, float, Written):
        return None
    upstream = usage.get("is_byok") and _at(usage, "cost_details.upstream_inference_cost")
    return Decimal(str(cost)) + Decimal(str(upstream or 0))


def _first(usage: Json, paths: Iterable[str]) -> int:
    return next((count for path in paths if (count := _at(usage, path))), 0)


def _at(value: Json, path: str) -> Json:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
