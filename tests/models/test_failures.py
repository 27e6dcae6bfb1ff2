"""Each of a provider's errors gets the class that its documentation gives it."""

import json
import time

import pytest

import exagent
from exagent import Agent, File, Map, Runtime, ToolCall, Window, tool
from exagent.models.failures import ProviderError
from exagent.testing import FunctionModel, ScriptedModel
from exagent.values.tool_outcomes import (
    ContextOverflow,
    Misaligned,
    ModelError,
    ModelUnavailable,
    OverRateAllowance,
    SafetyStop,
    StaleReasoning,
)
from tests.support import statuses
from tests.support.provider import Raw, error, stream
from tests.support.wire import FORMATS, Say

SPARE = FunctionModel(lambda _: "from the fallback")


def said(message="no", **fields):
    return {"error": {"message": message, "type": "invalid_request_error", **fields}}


def coded(code, **details):
    return said(details={"error_code": code, **details})


def routed(upstream, code=400):
    metadata = {"provider_name": "Anthropic", "raw": json.dumps(upstream)}
    return {"error": {"message": "Provider returned error", "code": code, "metadata": metadata}}


def google(*details):
    return [{"error": {"message": "You exceeded your current quota.", "details": [*details]}}]


@pytest.mark.parametrize(
    ("status", "body", "meaning"),
    [
        (404, said("model: claude-2", type="not_found_error"), "mend"),
        (400, said(code="model_decommissioned"), "mend"),
        (400, {"message": "Invalid model: mistral-old", "type": "invalid_model"}, "mend"),
        (400, said("acme/x is not a valid model ID"), "mend"),
        (410, "gone", "mend"),
        (501, "not implemented", "mend"),
        (400, coded("organization_on_hold"), "mend"),
        (400, coded("cmek_key_disabled"), "mend"),
        (400, coded("inference_geo_required"), "mend"),
        (429, coded("enforced_spend_limit_reached"), "mend"),
        (429, said(code="project_spend_limit_exceeded"), "mend"),
        (400, [{"error": {"message": "Not here.", "status": "FAILED_PRECONDITION"}}], "mend"),
        (429, google({"violations": [{"quotaId": "RequestsPerDayPerProjectPerModel"}]}), "mend"),
        (None, {"type": "billing_error", "message": "Pay."}, "mend"),
        (None, {"code": 402, "message": "Pay."}, "mend"),
        (503, coded("cmek_key_unreachable"), "retry"),
        (429, google({"violations": [{"quotaId": "RequestsPerMinutePerProject"}]}), "retry"),
        (429, said("Please reduce the length of your prompt, or try later."), "retry"),
        (498, said("Flex tier capacity exceeded"), "retry"),
        (400, said(code="tool_use_failed", failed_generation="the context length"), "retry"),
        (None, {"code": "server_error", "message": "Oops."}, "retry"),
        (403, said(code="misalignment_policy_violation"), Misaligned),
        (None, {"code": "bio_policy", "message": "No."}, SafetyStop),
        (400, said(code="content_filter"), SafetyStop),
        (None, {"code": "invalid_prompt", "message": "We have limited access."}, SafetyStop),
        (400, {"errors": [{"message": "The context window is exceeded."}]}, ContextOverflow),
        (400, {"error": "Incorrect API key provided."}, "mend"),
        (None, "Unexpected endpoint or method. (POST /v1/responses)", "mend"),
        (403, said("The model requires moderation. Your input was flagged."), SafetyStop),
        (502, said(metadata={"error_type": "refusal"}), SafetyStop),
        (400, routed(said("prompt is too long: 3 tokens > 2 maximum")), ContextOverflow),
        (400, coded("document_text_limit_exceeded"), ContextOverflow),
        (400, said("Input is too long for requested model."), ContextOverflow),
        (400, said("Your request exceeded model token limit: 262144"), ContextOverflow),
        (422, said("`inputs` tokens + `max_new_tokens` must be <= 4097"), ContextOverflow),
        (500, said("Context size has been exceeded."), ContextOverflow),
        (None, {"code": "context_length_exceeded", "message": "Too much."}, ContextOverflow),
        (429, said("Request too large for m on tokens per min (TPM)"), OverRateAllowance),
        (400, coded("compaction_signature_invalid"), StaleReasoning),
        (400, said("`temperature` is deprecated for this model."), ModelError),
        (422, {"detail": [{"msg": "Extra inputs", "input": "insufficient_quota"}]}, ModelError),
    ],
)
def test_what_an_error_means(status, body, meaning):
    failure = ProviderError(body, status).failure("read")
    if type(failure) is ModelUnavailable:
        assert meaning == ("retry" if failure.transient else "mend")
    else:
        assert meaning is type(failure)


@pytest.mark.parametrize(
    ("status", "body", "headers", "transient", "seconds"),
    [
        (429, said(), {"retry-after-ms": "250", "retry-after": "1"}, True, 0.25),
        (429, google({"retryDelay": "37s"}), {}, True, 37),
        (429, said("Please try again in 1m2.5s. Upgrade."), {}, True, 62.5),
        (None, {"code": "rate_limit_exceeded", "message": "Try again in 20ms."}, {}, True, 0.02),
        (429, said("Please retry after 6 seconds."), {}, True, 6),
        (402, said(), {"retry-after": "2"}, True, 2),
        (500, said(), {"x-should-retry": "false"}, False, 0),
        (400, said(), {"x-should-retry": "true"}, True, 0),
    ],
)
def test_a_hint_about_retrying_is_respected(status, body, headers, transient, seconds):
    failure = ProviderError(body, status, headers).failure("read")
    assert (failure.transient, failure.retry_after) == (transient, seconds)


def test_a_rate_limit_inside_a_200_is_charged_only_once_a_response_has_begun():
    errors = (ProviderError({"code": "rate_limit_exceeded"}, has_begun=b) for b in (False, True))
    assert [each.failure("read").sent for each in errors] == [False, True]


@pytest.mark.parametrize(
    ("message", "is_about_a_file"),
    [
        ("Unable to download the file. Please verify the URL.", True),
        ("The prompt is longer than the maximum model length. For image inputs, see…", False),
    ],
)
def test_which_errors_are_about_a_file(message, is_about_a_file):
    assert ProviderError(said(message), 400).is_about_a_file == is_about_a_file


def test_a_filter_that_a_gateway_calls_an_error_is_not_passed_on(provider):
    choice = {"finish_reason": "error", "native_finish_reason": "PROHIBITED_CONTENT"}
    provider.replies.append(Raw({"choices": [choice]}))
    assert exagent.run(Agent("a", provider.model(), fallbacks=[SPARE]), "Go").reason == "cut_off"


def test_a_gateways_time_of_reset_is_a_hint():
    reset = {"X-RateLimit-Reset": str(round(time.time() + 7200) * 1000)}
    failure = ProviderError(said(metadata={"headers": reset}), 429).failure("read")
    assert round(failure.retry_after / 3600) == 2


def test_the_error_behind_a_gateways_is_shown(provider):
    provider.replies.append(Raw(routed(said("tool_choice is not supported")), 400))
    detail = exagent.run(Agent("a", provider.model()), "Go").detail
    assert detail == "HTTP 400: Provider returned error: tool_choice is not supported"


def test_a_run_outlives_its_retired_model(provider, api):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay")
    provider.replies += [Say(calls=[("c", "pay", "{}")]), error(404, "model: old"), Say("Paid.")]
    with Runtime() as rt:
        run = rt.run(Agent("a", provider.model(api, "old"), tools=[pay]), "Go", id="r")
        assert (run.reason, run.detail) == ("model_unavailable", "HTTP 404: model: old")
        run = rt.run(Agent("a", provider.model(api, "new"), tools=[pay]), "Go", id="r")
    assert (run.output, paid) == ("Paid.", [1])


@pytest.mark.parametrize("is_fallback", [False, True])
@pytest.mark.parametrize("where", ["status", "body", "stream"])
@pytest.mark.parametrize(
    ("code", "reason"),
    [("misalignment_policy_violation", "safety_violation"), ("cyber_policy", "model_error")],
)
def test_a_safety_stop_is_neither_retried_nor_passed_on(provider, code, reason, where, is_fallback):
    failed = {"status": "failed", "output": [], **said(code=code)}
    begun = FORMATS["OpenAIResponses"].unfinished(Say("Dropping"))
    stop = {
        "status": Raw(failed, 403),
        "body": Raw(failed),
        "stream": stream([*begun, {"type": "response.failed", "response": failed}]),
    }[where]
    provider.replies += [error(401)] * is_fallback + [stop]
    model = provider.model("OpenAIResponses")
    run = exagent.run(Agent("a", model, fallbacks=[model] * is_fallback + [SPARE]), "Go")
    assert (run.status, run.reason, len(provider.requests)) == ("failed", reason, 1 + is_fallback)
    assert (run.usage.tokens > 0) == (where == "stream")


def test_a_filtered_item_leaves_the_rest_of_a_map_alone(provider):
    provider.replies += [Raw(said(code="content_filter"), 400), Say("ok")]
    batch = Map("m", Agent("a", provider.model()), concurrency=1, on_error="collect")
    assert exagent.run(batch, ["bad", "good"]).status == "succeeded"


@pytest.mark.parametrize(
    ("api", "overflow"),
    [
        ("Anthropic", {"stop_reason": "model_context_window_exceeded"}),
        ("OpenAIChat", {"choices": [{"message": {}, "finish_reason": "model_length"}]}),
        ("OpenAIChat", {"choices": [{"error": {"code": "context_length_exceeded"}}]}),
        ("OpenAIResponses", {"status": "failed", **said(code="context_length_exceeded")}),
    ],
)
def test_a_response_that_fills_the_context_is_paid_for_and_compacted(provider, api, overflow):
    read = tool(lambda: "x" * 10_000, name="read", effect="read")
    full = Raw(FORMATS[api].reply(Say("Half", usage=(700, 3))) | overflow)
    provider.replies += [Say(calls=[("c", "read", "{}")]), full, Say("ok")]
    run = exagent.run(Agent("a", provider.model(api), tools=[read], compaction=Window()), "Go")
    assert (run.output, run.usage.input_tokens) == ("ok", 720)
    assert "left out" in json.dumps(provider.requests[2])


def test_a_request_over_the_rate_allowance_is_shortened_or_else_handed_on(provider):
    read = tool(lambda: "x" * 10_000, name="read", effect="read")
    too_large = error(429, "Request too large for m on tokens per min (TPM): Limit 30000")
    start = [Say(calls=[("c", "read", "{}")]), too_large]
    provider.replies += [*start, Say("shorter"), *start]
    outputs = [
        exagent.run(
            Agent("a", provider.model(), tools=[read], fallbacks=[SPARE], compaction=each), "Go"
        ).output
        for each in (Window(), None)
    ]
    assert (outputs, len(provider.requests)) == (["shorter", "from the fallback"], 5)
    provider.replies.append(too_large)
    uncuttable = Agent("a", provider.model(), fallbacks=[SPARE], compaction=Window())
    assert exagent.run(uncuttable, "Go").output == "from the fallback"


def test_a_model_that_writes_is_uncertain_after_any_error_in_mid_response(provider):
    broken = {"choices": [{"error": {"code": "context_length_exceeded"}}]}
    provider.replies.append(Raw(broken))
    run = exagent.run(Agent("a", provider.model(effect="write"), compaction=Window()), "Go")
    assert (run.status, len(provider.requests)) == ("uncertain", 1)


GOOD, BAD = File(b"a small picture", "image/png"), File(b"a huge picture", "image/png")


def refusing(reply, complaint):
    return lambda request: complaint if BAD.base64 in json.dumps(request) else reply


def test_a_refused_image_becomes_a_note_for_good_and_later_ones_are_shown(provider, api, tmp_path):
    shoot = tool(lambda: {"page": "home", "shot": BAD}, name="shoot", effect="read")
    complaint = Raw(said("The image is too large.", code="image_too_large"), 400)
    provider.replies += [Say(calls=[("c", "shoot", "{}")])]
    provider.replies += [refusing(Say("ok"), complaint)] * 3
    for message in (["Compare", GOOD], ["And this", File(b"another", "image/gif")]):
        with Runtime(tmp_path / "runs.db") as rt:
            chat = rt.conversation(Agent("a", provider.model(api), tools=[shoot]), "chat")
            assert chat.chat(message).output == "ok"
            assert chat.history()[2].parts[1] == BAD
    last = json.dumps(provider.requests[-1])
    assert len(provider.requests) == 4
    assert all(text in last for text in (GOOD.base64, "YW5vdGhlcg", "home", "image is too large"))


@pytest.mark.parametrize(
    ("api", "complaint"),
    [
        ("Anthropic", coded("media_processing_failed", paths=["messages.0.content.2"])),
        ("Anthropic", said("messages.0.content.2.image.source.base64: image exceeds 5 MB")),
        ("OpenAIResponses", said(code="invalid_image", param="input[0].content[2].image_url")),
    ],
)
def test_only_the_file_that_the_provider_names_is_left_out(provider, api, complaint):
    provider.replies += [refusing(Say("ok"), Raw(complaint, 400))] * 2
    assert exagent.run(Agent("a", provider.model(api)), ["See", GOOD, BAD]).output == "ok"
    assert GOOD.base64 in json.dumps(provider.requests[1])


def test_an_error_that_only_mentions_images_stands(provider):
    provider.replies += [error(400, "Unknown parameter: image_detail")] * 2
    assert exagent.run(Agent("a", provider.model()), ["See", GOOD]).reason == "model_error"
    assert len(provider.requests) == 2


def test_a_blocked_child_stops_its_parent_too(provider):
    provider.replies.append(Raw(said(code="misalignment_policy_violation"), 403))
    paid = []
    child, pay = Agent("child", provider.model()), tool(lambda: paid.append(1), name="pay")
    script = ScriptedModel([ToolCall("child", {"prompt": "Go"}), ToolCall("pay"), "ok"])
    run = exagent.run(Agent("a", script, tools=[child, pay], on_tool_error="report"), "Go")
    assert (run.reason, paid, "succeeded" in statuses(run)) == ("safety_violation", [], False)
