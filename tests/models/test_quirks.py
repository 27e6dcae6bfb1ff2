"""A request is acceptable to whichever vendor gets it, whoever wrote its history."""

import json
import re
from itertools import pairwise

import pytest

import exagent
from exagent import Agent, File, ModelRequest, ModelResponse, ToolCall, ToolResult, ToolSpec
from exagent import UserMessage as User
from exagent.models import Anthropic, OpenAIChat
from exagent.models.schemas import portable
from exagent.values.normalise import normalise
from tests.support.provider import Raw, error
from tests.support.wire import FORMATS, Say

LONG_ID = "call_" + "x" * 70
HISTORY = [
    User("Look"),
    ModelResponse(calls=(ToolCall("look", {}, LONG_ID),)),
    ToolResult(LONG_ID, "look", "succeeded", normalise(File(b"png", "image/png"))),
    ModelResponse(calls=(ToolCall("look", {}, "functions.look:1"),)),
    ToolResult("functions.look:1", "look", "succeeded", "seen"),
    User("Stop"),
]


def body(model, **request):
    """It is only encoded, and goes nowhere."""
    model = Agent("a", model).model
    return json.loads(model.encode(ModelRequest(HISTORY, **request), stream=False))


def ids_in(sent):
    return re.findall(r'"(?:id|\w+_id)": "(.*?)"', json.dumps(sent))


@pytest.mark.parametrize("model", ["mistral:m", "openai-chat:Ministral-8B"])
def test_mistral_gets_its_own_ids_and_no_user_straight_after_a_tool(model):
    sent = body(model)
    FORMATS["OpenAIChat"].check(sent)
    assert [bool(re.fullmatch("[a-zA-Z0-9]{9}", id)) for id in ids_in(sent)] == [True] * 4
    assert ("tool", "user") not in pairwise(message["role"] for message in sent["messages"])
    assert "base64,cG5n" in json.dumps(sent)


@pytest.mark.parametrize("model", ["openai:m", "openai-chat:m", "anthropic:m"])
def test_an_id_that_is_too_long_is_shortened_in_both_of_its_places(model):
    first, again, *_ = ids_in(body(model))
    assert (first, len(first) <= 40) == (again, True)


def test_deepseek_gets_reasoning_with_calls_that_another_model_made():
    def has_reasoning(model):
        return ["reasoning_content" in m for m in body(model)["messages"] if "tool_calls" in m]

    assert has_reasoning("deepseek:m") == [True, True]
    assert has_reasoning("groq:moonshotai/kimi-k2") == [False, False]


def test_claude_through_openrouter_caches_and_is_never_forced_to_call():
    request = {"tools": (ToolSpec("final_result", "", {}),), "must_call": True}
    claude = body("openrouter:anthropic/claude-opus-5.5", **request)
    other = body("openrouter:openai/gpt-6.2-sol", **request)
    assert (claude["cache_control"], "tool_choice" in claude) == ({"type": "ephemeral"}, False)
    assert ("cache_control" in other, other["tool_choice"]) == (False, "required")


def test_a_turn_that_one_model_paused_is_asked_of_another_as_a_users(provider):
    paused = FORMATS["Anthropic"].reply(Say("Searching.", thinking="Hm."))
    provider.replies += [Raw(paused | {"stop_reason": "pause_turn"}), error(401), Say("ok")]
    agent = Agent(
        "a", provider.model("Anthropic"), fallbacks=[provider.model("Anthropic", "other")]
    )
    assert exagent.run(agent, "Go").output == "ok"
    assert [each["messages"][-1]["role"] for each in provider.requests[1:]] == ["assistant", "user"]


def test_a_union_at_the_root_of_a_schema_is_flattened_and_described():
    branches = [{"$ref": "#/$defs/A"}, {"properties": {"kind": {"const": "b"}}}]
    defined = {"$defs": {"A": {"properties": {"kind": {"const": "a"}, "ids": {"type": "array"}}}}}
    description, schema = portable(ToolSpec("t", "Do.", {"oneOf": branches, **defined}))
    assert (schema["type"], "oneOf" in schema, '{"oneOf":[' in description) == (
        "object",
        False,
        True,
    )
    assert schema["properties"] == {
        "kind": {"anyOf": [{"const": "a"}, {"const": "b"}]},
        "ids": {"type": "array", "items": {}},
    }


def test_a_property_whose_name_is_refused_is_described_instead():
    properties = {"$filter": {"type": "string"}, "top": {"type": "integer"}}
    own = {"properties": properties, "required": [*properties], "additionalProperties": False}
    description, schema = portable(ToolSpec("t", "", own))
    assert schema == {
        "type": "object",
        "properties": {"top": properties["top"]},
        "required": ["top"],
    }
    assert ('"$filter":{"type":"string"}' in description, "$filter" in properties) == (True, True)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lambda: "gemini:m", "gcp.gemini"),
        (lambda: "mistral:m", "mistral_ai"),
        (lambda: OpenAIChat("m", base_url="https://acme.openai.azure.com/v1"), "azure.ai.openai"),
        (lambda: OpenAIChat("m", base_url="http://127.0.0.1:1/v1"), "openai"),
        (lambda: Anthropic("m", base_url="https://us-aiplatform.googleapis.com"), "gcp.vertex_ai"),
    ],
)
def test_a_provider_has_its_name_in_the_conventions(model, name):
    assert Agent("a", model()).model.provider == name
