import csv
import json
from decimal import Decimal

import pytest

import exagent
from exagent import Agent, Budget, ModelRequest, Price, Runtime, Usage, tool
from exagent.models import OpenAIChat, chat_wire
from tests.support import shared, statuses
from tests.support.provider import Provider, completion

KEY = "sk-not-a-real-key"


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@tool(effect="read")
def lookup(order: str):
    """Fetch an order."""
    return {"order": order, "city": "Zürich"}


def agent(provider, **options):
    model = OpenAIChat("small", base_url=provider.url, api_key=KEY, price=Price(1, 2, "0.1"))
    return Agent("a", model, tools=[lookup], **options)


def test_a_tool_loop_on_the_wire(provider):
    provider.replies += [completion(calls=[("c1", "lookup", '{"order": "A"}')]), completion("Hi")]
    run = exagent.run(agent(provider, instructions="Help.", settings={"temperature": 0}), "Go")
    assert (run.output, run.usage.tokens, run.usage.usd) == ("Hi", 30, Decimal("0.00004"))
    request = provider.requests[1]
    assert [message["role"] for message in request["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert request["messages"][3]["content"] == '{"order":"A","city":"Zürich"}'
    assert request["tools"][0]["function"]["parameters"] == lookup.spec.schema
    assert (request["temperature"], "max_tokens" in request) == (0, False)


def test_one_model_serves_one_event_loop_after_another(provider):
    provider.replies += [completion("one"), completion("two")]
    same = agent(provider)
    assert [exagent.run(same, "Go").output for _ in range(2)] == ["one", "two"]


def test_the_history_stays_acceptable_whatever_the_model_sent(provider):
    provider.replies += [
        completion(calls=[("", "lookup", '{"order": '), (None, "no such.tool", None)]),
        completion(calls=[("c", "lookup", {"order": "A"}), ("c", "lookup", "[]")]),
        completion(""),
        completion("done"),
    ]
    run = exagent.run(agent(provider), "Go")
    assert (run.output, statuses(run).count("validation_error")) == ("done", 3)


def test_the_cap_is_sent_under_the_name_that_the_server_knows(provider):
    provider.replies.append(completion("Hi"))
    exagent.run(agent(provider), "Go", budget=Budget(tokens=2000))
    assert 64 < provider.requests[0]["max_tokens"] < 2000
    body = chat_wire.request("m", ModelRequest([], max_tokens=9), "api.openai.com")
    assert (body["max_completion_tokens"], "max_tokens" in body) == (9, False)


def test_cached_tokens_are_counted_once_at_their_own_price(provider):
    reply = completion("Hi", usage=(2010, 0))
    reply["usage"]["prompt_tokens_details"] = {"cached_tokens": 2000}
    provider.replies += [reply, completion("Hi", usage=None)]
    usage = exagent.run(agent(provider), "Go").usage
    assert (usage.input_tokens, usage.usd) == (2010, Decimal("0.00021"))
    assert exagent.run(agent(provider), "Go").usage.accuracy == "unknown"


def error(status, message="no", **headers):
    return status, {"error": {"message": message}}, headers


@pytest.mark.parametrize(
    ("replies", "reason", "charged"),
    [
        ([error(400)], "model_error", False),
        ([error(401)], "model_unavailable", False),
        ([error(429, "insufficient_quota")], "model_unavailable", False),
        ([error(429, **{"Retry-After": "864000"})], "model_unavailable", False),
        ([error(503)] * 3, "model_unavailable", False),
        ([None, b"{", {"error": "inside a 200"}], "model_unavailable", True),
        ([error(500), completion("Hi")], None, True),
        ([completion(calls=[("c", "lookup", '{"or')], finish="length")], "cut_off", True),
    ],
)
def test_each_failure_takes_exactly_the_requests_that_it_should(provider, replies, reason, charged):
    provider.replies += replies
    run = exagent.run(agent(provider), "Go")
    assert (run.reason, run.usage.tokens > 0) == (reason, charged)
    assert (len(provider.requests), run.usage.tool_calls) == (len(replies), 0)


def test_a_server_that_is_down_costs_nothing():
    with Provider() as provider:
        pass
    run = exagent.run(agent(provider), "Go")
    assert (run.reason, run.usage.tokens) == ("model_unavailable", 0)


def test_no_key_reaches_the_journal_or_a_log(provider, tmp_path, caplog):
    provider.replies.append(error(401, f"Incorrect API key: {KEY}"))
    with Runtime(tmp_path / "runs.db") as rt:
        assert "[API key]" in rt.run(agent(provider), "Go").detail
    assert KEY.encode() not in (tmp_path / "runs.db").read_bytes() + caplog.text.encode()


def test_the_key_in_the_environment_goes_only_to_the_url_in_the_environment(provider, monkeypatch):
    provider.replies += [completion("Hi")] * 2
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    exagent.run(Agent("a", OpenAIChat("m", base_url=provider.url)), "Go")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    exagent.run(Agent("a", " OpenAI:m"), "Go")
    assert provider.keys == ["Bearer none", f"Bearer {KEY}"]


def test_list_prices_are_for_the_provider_that_is_addressed():
    price = OpenAIChat("gpt-4o").price
    usage = Usage(input_tokens=1000, output_tokens=100, cached_tokens=500)
    ceiling = Decimal(1000 * price.rates.input + 100 * price.rates.output) / 10**12
    assert 0 < price.cost(usage) < ceiling
    assert price.rates.version.startswith("genai-prices ")
    assert OpenAIChat("gpt-4o", base_url="http://127.0.0.1:1/v1").price is None
    assert OpenAIChat("no-such-model").price is None


def test_recorded_replies_of_real_providers():
    folder = shared("recordings")
    with open(folder / "index.tsv") as index:
        names = [row["file"] for row in csv.DictReader(index, delimiter="\t")]
    names = [n for n in names if n.startswith("chat-") and n.endswith(".json") and "error" not in n]
    assert len(names) > 10
    for name in names:
        recorded = json.loads((folder / name).read_bytes())
        if "choices" not in recorded:
            continue
        response = chat_wire.response(recorded)
        assert bool(response.calls) == ("-tool" in name), name
        assert response.calls or response.content, name
        assert response.usage.input_tokens == recorded["usage"]["prompt_tokens"], name
