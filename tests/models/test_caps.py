"""An output cap that exagent chose is raised when a response has spent it."""

import pytest

import exagent
from exagent import Agent, Budget, Runtime, Summariser, ToolCall, tool
from exagent.testing import ScriptedModel
from tests.support.provider import Raw, error
from tests.support.wire import Say

ROOMY = Budget(usd=100)
look = tool(lambda: "seen", name="look", effect="read")


def cap_of(request):
    return next(value for key, value in request.items() if key.startswith("max_"))


def needing(tokens, answer="42", calls=(), spent=lambda cap: Say(cut=True, usage=(10, cap))):
    def reply(request):
        cap = cap_of(request)
        return Say(answer, calls, usage=(10, tokens)) if cap >= tokens else spent(cap)

    return reply


@pytest.mark.parametrize(
    "spent",
    [
        lambda cap: Say(cut=True, usage=(10, cap)),
        lambda cap: Say("The answer is", cut=True, usage=(10, cap)),
        lambda cap: Say(cut=True, usage=(10, 0)),
        lambda cap: Say(usage=(10, cap)),
        lambda cap: error(400, "Could not finish: max_tokens or model output limit was reached."),
        lambda cap: Raw({"error": {"metadata": {"error_type": "max_tokens_exceeded"}}}),
    ],
    ids=["cut", "cut in the answer", "uncounted", "called a stop", "an error", "a gateway's"],
)
def test_it_is_raised_however_the_provider_reports_it(provider, api, spent):
    provider.replies += [needing(20_000, spent=spent)] * 3
    run = exagent.run(Agent("a", provider.model(api)), "Go", budget=ROOMY)
    assert (run.output, [*map(cap_of, provider.requests)]) == ("42", [8192, 16_384, 32_000])


def test_a_call_that_the_cap_broke_off_is_asked_for_again(provider):
    def broken(cap):
        return Say(calls=[("c", "look", '{"at": "the')], usage=(10, cap))

    provider.replies += [needing(9000, spent=broken)] * 2
    run = exagent.run(Agent("a", provider.model(), tools=[look]), "Go", budget=ROOMY)
    assert (run.output, len(run.messages)) == ("42", 2)


def test_later_steps_begin_with_the_raised_cap_and_long_requests_stream(provider):
    provider.replies += [needing(20_000, "", [("c", "look", "{}")])] * 3 + [needing(20_000)]
    run = exagent.run(Agent("a", provider.model("Anthropic"), tools=[look]), "Go")
    sent = [(cap_of(each), each["stream"]) for each in provider.requests]
    assert sent == [(8192, False), (16_384, False), (32_000, True), (32_000, True)]
    assert (run.output, run.usage.output_tokens) == ("42", 8192 + 16_384 + 40_000)


def test_with_no_room_for_a_larger_cap_the_run_is_exhausted(provider, api):
    provider.replies += [needing(12_000)] * 2
    with Runtime() as rt:
        run = rt.run(Agent("a", provider.model(api)), "Go", budget=Budget(tokens=15_000))
        assert (run.reason, len(provider.requests)) == ("token_budget", 1)
        rt.extend(run.id, Budget(tokens=30_000), by="ops")
        assert rt.resume(run.id).output == "42"


@pytest.mark.parametrize(
    "refusal",
    [
        "max_tokens is too large: 32000. This model supports at most 20000 completion tokens.",
        "max_tokens: 32000 > 20000, which is the maximum allowed",
        "`max_tokens` must be less than or equal to `20000`, which is less than the context_window",
    ],
)
@pytest.mark.parametrize(("tokens", "reason"), [(19_000, None), (21_000, "model_error")])
def test_a_cap_above_the_models_limit_gives_way_to_that(provider, api, refusal, tokens, reason):
    def reply(request):
        return error(400, refusal) if cap_of(request) > 20_000 else needing(tokens)(request)

    provider.replies += [reply] * 9
    run = exagent.run(Agent("a", provider.model(api)), "Go", budget=ROOMY)
    assert (run.reason, [*map(cap_of, provider.requests)]) == (
        reason,
        [8192, 16_384, 32_000, 20_000],
    )
    assert run.usage.output_tokens == 8192 + 16_384 + min(tokens, 20_000)


def test_raising_ends_at_the_largest_cap(provider):
    provider.replies += [needing(10**6)] * 5
    run = exagent.run(Agent("a", provider.model("Anthropic")), "Go")
    assert (run.reason, cap_of(provider.requests[-1])) == ("cut_off", 128_000)


@pytest.mark.parametrize("option", [{"settings": {"max_tokens": 8192}}, {"effect": "write"}])
def test_it_stays_if_the_user_chose_it_or_the_model_writes(provider, api, option):
    provider.replies += [needing(12_000)] * 2
    run = exagent.run(Agent("a", provider.model(api, **option)), "Go", budget=ROOMY)
    assert (run.reason, len(provider.requests)) == ("cut_off", 1)


def test_a_summary_gets_a_larger_cap_too(provider):
    provider.replies += [needing(12_000, "So far.")] * 2
    script = ScriptedModel([ToolCall("look"), ToolCall("look"), "ok"])
    summariser = Summariser(provider.model("Anthropic"), messages=4)
    run = exagent.run(Agent("a", script, tools=[look], compaction=summariser), "Go")
    assert (run.output, [*map(cap_of, provider.requests)]) == ("ok", [8192, 16_384])


def test_a_long_response_has_more_time_unless_a_timeout_is_given(provider):
    assert provider.model().timeout_for(None) == provider.model().timeout_for(8192) == 600
    assert round(provider.model().timeout_for(128_000)) == 3600
    assert provider.model(timeout=5).timeout_for(128_000) == 5
