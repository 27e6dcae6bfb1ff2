"""What is particular to Chat Completions, and to the servers that imitate it."""

import json
from decimal import Decimal
from functools import partial

import openai
import pytest

import exagent
from exagent import Agent, ModelRequest, Usage, tool
from exagent.models import OpenAIChat
from exagent.models.schemas import strict
from tests.support.provider import error, stream
from tests.support.wire import Say

USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 20}


@tool(effect="read")
def read(path: str):
    return path


def piece(arguments=None, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


A, B = '{"path":"a"}', '{"path":"b"}'
CUTS = {
    "no index": [piece(A, "read", id="1"), piece(B, "read", id="2")],
    "no index, in pieces": [piece(A[:4], "read", id="1"), piece(A[4:]), piece(B, "read", id="2")],
    "one index for all": [piece(A, "read", id="1", index=0), piece(B, "read", id="2", index=0)],
    "one index and no ids": [piece(A, "read", id="", index=0), piece(B, "read", id="", index=0)],
    "interleaved": [
        piece(A[:4], "read", id="1", index=0),
        piece(B[:4], "read", id="2", index=1),
        piece(A[4:], index=0),
        piece(B[4:], index=1),
    ],
    "name and id repeated": [
        piece(A[:4], "read", id="1", index=1),
        piece(A[4:], "read", id="1", index=1),
        piece(B, "read", id="2", index=2),
    ],
    "a new id on every piece": [
        piece(A[:4], "read", id="1", index=0),
        piece(A[4:], id="9", index=0),
        piece(B, "read", id="2", index=1),
    ],
    "arguments as objects": [piece({"path": p}, "read", id=p, index=n) for n, p in enumerate("ab")],
}


@pytest.mark.parametrize("cut", CUTS)
def test_calls_are_told_apart_however_a_server_cuts_them(provider, cut):
    chunks = [
        {"choices": [{"delta": {"tool_calls": [each]}}], "usage": USAGE} for each in CUTS[cut]
    ]
    last = {"choices": [{"delta": None, "finish_reason": "stop"}]}
    provider.replies += [stream([{"choices": []}, *chunks, last]), Say("ok", usage=(1, 1))]
    run = exagent.run(Agent("a", provider.model(stream=True), tools=[read]), "Go")
    assert [call.args for call in run.messages[1].calls] == [{"path": "a"}, {"path": "b"}]
    assert (run.output, run.usage.input_tokens, run.usage.output_tokens) == ("ok", 8, 14)


def test_a_signature_that_comes_in_a_piece_of_its_own_goes_back_on_its_call(provider):
    signature = {"google": {"thought_signature": "c2ln"}}
    pieces = [piece(A, "read", id="1"), {"extra_content": signature}, piece(B, "read", id="2")]
    chunks = [{"choices": [{"delta": {"tool_calls": [each]}}]} for each in pieces]
    provider.replies += [
        stream([*chunks, {"choices": [{"finish_reason": "stop"}]}, "[DONE]"]),
        Say("ok"),
    ]
    exagent.run(Agent("a", provider.model(name="gemini-3", stream=True), tools=[read]), "Go")
    calls = provider.requests[1]["messages"][1]["tool_calls"]
    assert [call.get("extra_content") for call in calls] == [signature, None]


def test_gemini_takes_over_calls_that_another_model_made(provider):
    provider.replies += [Say(calls=[("1", "read", A)]), error(402), Say("ok")]
    agent = Agent("a", provider.model(), tools=[read], fallbacks=[provider.model(name="gemini-3")])
    assert exagent.run(agent, "Go").output == "ok"


def test_settings_and_the_cap_are_sent_under_the_names_that_the_server_knows():
    def body(request, **options):
        return json.loads(OpenAIChat("m", **options).encode(request, stream=True))

    request = ModelRequest([], max_tokens=9, settings={"extra_body": {"top_k": 3}, "seed": 2})
    assert body(request, settings={"seed": 1, "tool_choice": "auto", "user": "u"}) == {
        "model": "m",
        "messages": [],
        "max_completion_tokens": 9,
        "stream": True,
        "stream_options": {"include_usage": True},
        "top_k": 3,
        "seed": 2,
        "user": "u",
    }
    mistral = body(request, base_url="https://api.mistral.ai/v1")
    assert (mistral["max_tokens"], "stream_options" in mistral) == (9, False)


def test_the_users_own_client_is_used_without_its_retries(provider):
    provider.replies += [error(500), Say("Hi"), Say("Again")]
    client = partial(
        openai.AsyncAzureOpenAI,
        azure_endpoint=provider.url,
        api_key="azure-key",
        api_version="2025-01-01",
    )
    agent = Agent("a", OpenAIChat("deployed", client=client, retries=0))
    with exagent.Runtime() as rt:
        assert (rt.run(agent, "Go", id="r").reason, len(provider.requests)) == (
            "model_unavailable",
            1,
        )
        assert rt.resume("r").output == "Hi"
    assert exagent.run(agent, "Go").output == "Again"
    assert provider.headers[1]["api-key"] == "azure-key"


def test_a_refusal_is_no_answer(provider):
    chunks = [{"choices": [{"delta": {"refusal": "I cannot."}, "finish_reason": "stop"}]}, "[DONE]"]
    provider.replies.append(stream(chunks))
    run = exagent.run(Agent("a", provider.model(stream=True)), "Go")
    assert (run.reason, "I cannot." in run.detail) == ("cut_off", True)


def test_a_strict_schema_closes_every_object_or_is_not_strict():
    inner = {"type": "object", "properties": {"default": {"type": "integer", "default": 1}}}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/A", "description": "An a"}}}
    closed = {"additionalProperties": False}
    assert strict(schema | {"$defs": {"A": inner}}) == {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/A"}},
        "required": ["a"],
        "$defs": {
            "A": {"type": "object", "properties": {"default": {"type": "integer"}}}
            | {"required": ["default"], **closed}
        },
        **closed,
    }
    assert strict({"type": "object", "properties": {"free": {"type": "object"}}}) is None


def test_list_prices_are_for_the_provider_that_is_addressed():
    price = OpenAIChat("gpt-4o").price
    usage = Usage(input_tokens=1000, output_tokens=100, cached_tokens=500)
    ceiling = Decimal(1000 * price.rates.input + 100 * price.rates.output) / 10**12
    assert 0 < price.cost(usage) < ceiling
    assert price.rates.version.startswith("genai-prices ")
    assert OpenAIChat("gpt-4o", base_url="http://127.0.0.1:1/v1").price is None
    assert OpenAIChat("no-such-model").price is None
    assert Agent("a", "gemini:gemini-2.5-flash").model.price.rates.output > 0
