"""What is particular to Anthropic's API."""

import json
from decimal import Decimal

import exagent
from exagent import Agent, Budget, ModelRequest, ToolSpec, Usage, tool
from exagent.models import Anthropic
from tests.support.provider import Raw
from tests.support.wire import Say

USAGE = {"input_tokens": 10, "output_tokens": 5}


@tool
def pay():
    return "paid"


def test_the_prefix_is_cached_unless_that_is_turned_off(provider):
    provider.replies += [Say("Hi")] * 2
    for cache in (True, False):
        exagent.run(
            Agent("a", provider.model("Anthropic", cache=cache), instructions="Help."), "Go"
        )
    assert [json.dumps(each).count("cache_control") for each in provider.requests] == [2, 0]


def test_cache_reads_and_writes_have_their_list_prices():
    model = Anthropic("claude-haiku-4-5")
    counts = {
        "input_tokens": 10,
        "output_tokens": 0,
        "cache_read_input_tokens": 2000,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_1h_input_tokens": 100},
    }
    usage = model.meter({"content": [], "stop_reason": "end_turn", "usage": counts})
    fresh = model.price.cost(Usage(input_tokens=1))
    assert usage.input_tokens == 2310
    assert model.price.cost(usage) / fresh == 10 + Decimal(2000) / 10 + 200 * Decimal("1.25") + 200
    assert model.price.rates.input == 2 * fresh * 10**12


def test_common_settings_go_under_its_own_names():
    settings = {"stop": "END", "reasoning_effort": "low", "parallel_tool_calls": False}
    request = ModelRequest([], tools=(ToolSpec("t", "", {}),), settings=settings)
    body = json.loads(Anthropic("m", cache=False).encode(request, stream=False))
    assert body.keys() & settings.keys() == set()
    assert (body["stop_sequences"], body["output_config"]) == (["END"], {"effort": "low"})
    assert body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}


def test_the_cap_leaves_room_for_thinking_even_when_the_budget_lowers_it(provider):
    provider.replies += [Say("Hi")] * 3
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}
    for tokens in (None, 6000, 2500):
        agent = Agent("a", provider.model("Anthropic"), settings=thinking)
        assert exagent.run(agent, "Go", budget=Budget(tokens=tokens)).output == "Hi"
    assert [each["thinking"]["type"] for each in provider.requests] == ["enabled"] * 2 + [
        "disabled"
    ]


def test_a_paused_turn_is_sent_back_as_it_is(provider):
    blocks = [
        {"type": "text", "text": "Searching."},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}},
    ]
    provider.replies += [
        Raw({"content": blocks, "stop_reason": "pause_turn", "usage": USAGE}),
        Say("Found."),
    ]
    search = {"type": "web_search_20250305", "name": "web_search"}
    agent = Agent("a", provider.model("Anthropic"), tools=[pay], settings={"tools": [search]})
    assert exagent.run(agent, "Go").output == "Found."
    assert provider.requests[1]["messages"][-1] == {"role": "assistant", "content": blocks}
    assert [each["name"] for each in provider.requests[1]["tools"]] == ["pay", "web_search"]


def test_no_tool_runs_after_a_stop_reason_that_disowns_the_response(provider):
    call = [{"type": "tool_use", "id": "t", "name": "pay", "input": {}}]
    for reason in ("refusal", "model_context_window_exceeded", "schema_enforcement_failed", None):
        provider.replies.append(Raw({"content": call, "stop_reason": reason, "usage": USAGE}))
        run = exagent.run(Agent("a", provider.model("Anthropic", retries=0), tools=[pay]), "Go")
        assert (run.status in ("failed", "needs_human"), run.usage.tool_calls) == (True, 0)


def test_a_type_that_its_own_format_would_empty_is_refused(provider):
    agent = Agent("a", provider.model("Anthropic"), output=dict[str, int], output_mode="native")
    assert ("output_mode='tool'" in exagent.run(agent, "Go").detail, provider.requests) == (
        True,
        [],
    )
