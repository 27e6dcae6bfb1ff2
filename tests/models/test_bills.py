"""The ledger has what the provider bills, and a request reserves for all of it."""

from decimal import Decimal

import genai_prices
import pytest

import exagent
from exagent import Agent, Budget, DefinitionError, Hooks, Price, UnknownPrice, tool
from exagent.models.prices import list_price
from tests.support.provider import Raw, stream
from tests.support.wire import FORMATS, Say

CLAUDE, GPT = "claude-opus-5-6", "gpt-6.2-sol"
HOMES = {  # Only keys into the table of prices: every request goes to loopback.
    CLAUDE: "https://api.anthropic.com",
    GPT: "https://api.openai.com/v1",
    "anthropic/claude-sonnet-4.5": "https://openrouter.ai/api/v1",
}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture
def listed(provider):
    def model(api, name=None, **options):
        name = name or (CLAUDE if api == "Anthropic" else GPT)
        return provider.model(api, name, price=list_price(name, HOMES[name]), **options)

    return model


def billed(name, tier=None, **counts):
    usage, home = genai_prices.Usage(**counts), HOMES.get(name, HOMES[CLAUDE])
    return genai_prices.calc_price(
        usage, name, provider_api_url=home, price_context=tier
    ).total_price


def reply(api, counts=(1000, 100), usage=None, **fields):
    body = FORMATS[api].reply(Say("ok", usage=counts)) | fields
    return Raw(body | {"usage": body["usage"] | (usage or {})})


def usage_of(model, **options):
    return exagent.run(Agent("a", model, **options), "Go").usage


@pytest.mark.parametrize(
    "counts",
    [
        {"prompt_cache_hit_tokens": 600},
        {"cached_tokens": 600},
        {"num_cached_tokens": 600},
        {"prompt_token_details": {"cached_tokens": 600}},
        {"cache_read_input_tokens": 600},
        {"cache_read_input_tokens": 600, "prompt_tokens": 400},
    ],
)
def test_cached_tokens_count_under_each_vendors_name(provider, counts):
    provider.replies.append(reply("OpenAIChat", usage=counts))
    usage = usage_of(provider.model())
    assert (usage.input_tokens, usage.cached_tokens, usage.usd) == (1000, 600, Decimal("0.00066"))


def test_usage_counts_where_a_stream_puts_it_in_its_choice(provider):
    last = {"finish_reason": "stop", "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    provider.replies.append(stream([{"choices": [{"delta": {"content": "ok"}, **last}]}, "[DONE]"]))
    assert usage_of(provider.model(stream=True)).tokens == 9


@pytest.mark.parametrize("streamed", [False, True])
def test_every_iteration_counts_at_its_own_models_price(provider, listed, streamed):
    passes = [
        {"type": "compaction", "input_tokens": 50_000, "output_tokens": 300},
        {"type": "message", "input_tokens": 400, "output_tokens": 40},
        {"type": "advisor_message", "model": "claude-fable-5-2"}
        | {"input_tokens": 800, "output_tokens": 900},
        {"type": "message", "input_tokens": 600, "output_tokens": 60},
    ]
    events = FORMATS["Anthropic"].events(Say("ok", usage=(1000, 100)))
    events[-2]["usage"]["iterations"] = passes
    whole = reply("Anthropic", usage={"iterations": passes})
    provider.replies.append(stream(events) if streamed else whole)
    usage = usage_of(listed("Anthropic", stream=streamed))
    advice = billed("claude-fable-5-2", input_tokens=800, output_tokens=900)
    assert (usage.input_tokens, usage.output_tokens) == (51_800, 1300)
    assert usage.usd == billed(CLAUDE, input_tokens=51_000, output_tokens=400) + advice


@pytest.mark.parametrize(
    ("api", "settings", "reported", "tier"),
    [
        ("OpenAIResponses", {}, {"service_tier": "priority"}, {"service_tier": "priority"}),
        ("OpenAIResponses", {"service_tier": "fast"}, {"service_tier": "default"}, None),
        ("OpenAIChat", {"service_tier": "fast"}, {}, {"service_tier": "fast"}),
        ("Anthropic", {"speed": "fast"}, {"usage": {"speed": "fast"}}, {"speed": "fast"}),
        ("Anthropic", {}, {"usage": {"service_tier": "priority"}}, None),
    ],
)
def test_a_request_is_priced_at_the_tier_that_served_it(
    provider, listed, api, settings, reported, tier
):
    provider.replies.append(reply(api, **reported))
    model = listed(api)
    usd = billed(model.name, tier, input_tokens=1000, output_tokens=100)
    assert usage_of(model, settings=settings).usd == usd


@pytest.mark.parametrize(
    "settings", [{"web_search_options": {}}, {"extra_body": {"web_search_options": {}}}]
)
def test_a_search_that_no_reply_reports_is_charged(provider, settings):
    provider.replies.append(reply("OpenAIChat"))
    model = provider.model(price=Price(input=0, output=0, server_tool="0.01"))
    assert usage_of(model, settings=settings).usd == Decimal("0.01")


def test_the_size_of_the_history_is_that_of_the_last_pass(provider):
    passes = [
        {"type": "compaction", "input_tokens": 150_000},
        {"type": "message", "input_tokens": 900},
    ]
    first = FORMATS["Anthropic"].reply(Say(calls=[("c", "step", '{"n": 1}')]))
    first["usage"]["iterations"] = passes
    provider.replies += [Raw(first), Say("ok")]
    agent = Agent("a", provider.model("Anthropic"), tools=[step])
    assert exagent.run(agent, "Go", budget=Budget(tokens=170_000)).output == "ok"


def test_a_pass_before_a_fallback_has_the_price_of_its_own_model(provider, listed):
    counts, other = {"input_tokens": 1000, "output_tokens": 10}, "claude-fable-5-2"
    passes = [("message", CLAUDE), ("message", other), ("fallback_message", other)]
    iterations = [{"type": kind, "model": model, **counts} for kind, model in passes]
    provider.replies.append(reply("Anthropic", usage={"iterations": iterations}))
    assert usage_of(listed("Anthropic")).usd == billed(CLAUDE, **counts) + 2 * billed(
        other, **counts
    )


def test_a_tier_counts_in_a_stream(provider, listed):
    events = FORMATS["OpenAIChat"].events(Say("ok", usage=(1000, 100)))
    provider.replies.append(stream([events[0] | {"service_tier": "priority"}, *events[1:]]))
    standard = billed(GPT, input_tokens=1000, output_tokens=100)
    assert usage_of(listed("OpenAIChat", stream=True)).usd == 2 * standard


def to_the_cap(api, bills, tier, searches=0):
    """A model that calls a tool for ever, and spends all that each request lets it."""

    def answer(request):
        cap = request.get("max_tokens") or request["max_output_tokens"]
        counts = {"input_tokens": 100, "output_tokens": cap, "web_searches": searches}
        bills.append(billed(request["model"], tier, **counts))
        call = (f"c{len(bills)}", "step", f'{{"n": {len(bills)}}}')
        body = FORMATS[api].reply(Say(calls=[call], usage=(100, cap))) | tier
        body["usage"] |= tier | {"server_tool_use": {"web_search_requests": searches}}
        return Raw(body)

    return [answer] * 50


@tool(effect="read")
def step(n: int):
    return n


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize(
    ("api", "settings", "tier", "searches"),
    [
        ("OpenAIResponses", {}, {"service_tier": "priority"}, 0),
        ("OpenAIResponses", {"service_tier": "ultrafast"}, {"service_tier": "ultrafast"}, 0),
        ("Anthropic", {"speed": "fast"}, {"speed": "fast"}, 0),
        ("Anthropic", {"tools": [SEARCH | {"max_uses": 2}]}, {}, 2),
    ],
)
def test_a_dollar_buys_no_more_than_a_dollar(
    provider, listed, api, settings, tier, searches, by_hook
):
    provider.replies += to_the_cap(api, bills := [], tier, searches)
    hooks = Hooks(before_model=lambda request: request.replace(settings=settings))
    options = {"hooks": hooks} if by_hook else {"settings": settings}
    run = exagent.run(Agent("a", listed(api), tools=[step], **options), "Go", budget=Budget(usd=1))
    assert (run.reason, run.usage.usd) == ("cost_budget", sum(bills))
    assert Decimal("0.6") < sum(bills) <= 1


def test_fees_that_do_not_fit_the_budget_start_nothing(provider):
    model = provider.model("Anthropic", price=Price(0, 0, server_tool="0.01"))
    agent = Agent("a", model, settings={"tools": [SEARCH | {"max_uses": 20}]})
    provider.replies.append(
        reply("Anthropic", usage={"server_tool_use": {"web_search_requests": 7}})
    )
    assert exagent.run(agent, "Go", budget=Budget(usd="0.19")).reason == "cost_budget"
    assert exagent.run(agent, "Go", budget=Budget(usd="0.20")).usage.usd == Decimal("0.07")


def test_openais_searches_are_counted(provider, listed):
    searches = [{"type": "web_search_call", "action": {"type": a}} for a in ("search", "open_page")]
    items = [*searches, {"type": "file_search_call"}, *reply("OpenAIResponses").body["output"]]
    own_count = {"tool_usage": {"web_search": {"num_requests": 3}}}
    provider.replies += [reply("OpenAIResponses", output=items, **more) for more in ({}, own_count)]
    for count in (1, 3):
        used = {"web_searches": count, "storage_searches": 1}
        usd = billed(GPT, input_tokens=1000, output_tokens=100, **used)
        assert usage_of(listed("OpenAIResponses")).usd == usd


def test_openrouters_own_word_on_the_cost_is_taken(provider, listed):
    provider.replies.append(reply("OpenAIChat", usage={"cost": 0.0123}))
    assert usage_of(listed("OpenAIChat", "anthropic/claude-sonnet-4.5")).usd == Decimal("0.0123")


CODE = {"type": "code_interpreter", "container": {"type": "auto"}}


@pytest.mark.parametrize(
    ("api", "settings", "cause"),
    [
        ("Anthropic", {"tools": [SEARCH]}, "max_uses"),
        ("OpenAIResponses", {"tools": [{"type": "web_search_preview"}]}, "max_tool_calls"),
        ("OpenAIResponses", {"tools": [{"type": "mcp"}]}, "max_tool_calls"),
        ("Anthropic", {"tools": [{"type": "web_fetch_20260209"}]}, "max_uses"),
        ("OpenAIResponses", {"tools": [CODE], "max_tool_calls": 1}, "fee of .* 'code_interpreter'"),
        ("OpenAIResponses", {"service_tier": "scale"}, "no list price for service_tier='scale'"),
        ("OpenAIResponses", {"prompt_cache_options": {"ttl": "12h"}}, "no list price"),
        ("Anthropic", {"tools": [{"type": "advisor_20260301", "max_uses": 1}]}, "advisor"),
        ("Anthropic", {"extra_body": {"fallbacks": "default"}}, "fallbacks"),
    ],
)
def test_what_cannot_be_priced_is_refused_before_it_is_sent(provider, listed, api, settings, cause):
    budget = Budget(usd=100)
    for own, agents in ((settings, {}), ({}, settings)):
        with pytest.raises(UnknownPrice, match=cause):
            exagent.run(Agent("a", listed(api, settings=own), settings=agents), "Go", budget=budget)
    hooks = Hooks(before_model=lambda request: request.replace(settings=settings))
    run = exagent.run(Agent("a", listed(api), hooks=hooks), "Go", budget=budget)
    assert (run.reason, provider.requests) == ("hook_error", [])


def test_with_no_budget_a_fee_that_is_not_known_makes_the_cost_unknown(provider, listed):
    items = [{"type": "code_interpreter_call"}, *reply("OpenAIResponses").body["output"]]
    provider.replies += [reply("OpenAIResponses", output=items), reply("OpenAIResponses")]
    used, unused = (usage_of(listed("OpenAIResponses"), settings={"tools": [CODE]}) for _ in "12")
    assert (used.usd, used.tokens, unused.usd > 0) == (None, 1100, True)


def test_tools_with_no_fee_need_no_price(provider):
    provider.replies.append(Say("ok"))
    tools = [{"type": f"{kind}_20260209"} for kind in ("tool_search_tool_bm25", "bash")]
    tools.append({"type": "web_fetch_20260209", "max_uses": 2})
    agent = Agent("a", provider.model("Anthropic"), settings={"tools": tools})
    assert exagent.run(agent, "Go", budget=Budget(usd=1)).output == "ok"


def test_several_replies_to_one_request_are_refused_wherever_they_are_asked_for(provider):
    with pytest.raises(DefinitionError, match="'n'"):
        provider.model(settings={"n": 8})
    with pytest.raises(DefinitionError, match="'n'"):
        exagent.run(Agent("a", provider.model(), settings={"extra_body": {"n": 8}}), "Go")
