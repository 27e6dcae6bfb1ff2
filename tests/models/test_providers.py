"""What holds for all three APIs, streamed and not."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel

import exagent
from exagent import (
    Agent,
    ArgumentsDelta,
    Budget,
    DefinitionError,
    File,
    Runtime,
    TextDelta,
    ThinkingDelta,
    Voided,
    models,
    tool,
)
from tests.support import statuses
from tests.support.provider import KEY, Provider, Raw, error, stream
from tests.support.wire import FORMATS, Say, signed

PNG = File(b"\x89PNG pixels", "image/png", name="chart.png")
PDF = File(b"%PDF-1.7 /Type /Page", "application/pdf", name="bill.pdf")
LOOKUP = ("c1", "lookup", '{"order": "A"}')


@tool(effect="read")
def lookup(order: str):
    """Fetch an order."""
    return {"order": order, "city": "Zürich"}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def make(request, provider, api):
    def make(tools=(lookup,), **options):
        return Agent("a", provider.model(api, stream=request.param), tools=tools, **options)

    return make


def sent(provider, index=-1):
    return json.dumps(provider.requests[index], ensure_ascii=False)


def test_a_tool_loop(provider, make):
    provider.replies += [Say("Looking.", [LOOKUP, ("c2", *LOOKUP[1:])]), Say("Grüezi")]
    run = exagent.run(make(instructions="Help.", settings={"temperature": 0}), "Go")
    assert (run.output, run.usage.tokens, run.usage.usd) == ("Grüezi", 30, Decimal("0.00004"))
    assert statuses(run) == ["succeeded"] * 2
    assert provider.requests[1]["temperature"] == 0
    for text in ("Help.", "Go", "Looking.", "Zürich", "Fetch an order.", '"required": ["order"]'):
        assert text in sent(provider)


def test_one_model_serves_one_event_loop_after_another(provider, make):
    provider.replies += [Say("one"), Say("two")]
    same = make()
    assert [exagent.run(same, "Go").output for _ in range(2)] == ["one", "two"]


def test_the_history_stays_acceptable_whatever_the_model_and_the_tools_gave(provider, make):
    @tool(effect="read")
    def blank():
        return " "

    provider.replies += [
        Say(" ", [("", "lookup", '{"order": '), ("a.b:0", "no such.tool", "")]),
        Say("", [("c", *LOOKUP[1:]), ("c", "lookup", "[]"), ("d", "blank", "")]),
        Say("", thinking="nothing to say"),
        Say("done"),
    ]
    run = exagent.run(make([lookup, blank], instructions=""), " ")
    assert (run.output, statuses(run).count("validation_error")) == ("done", 3)


def test_cached_tokens_are_counted_once_at_their_own_price(provider, make):
    provider.replies += [Say("Hi", usage=(2010, 0, 2000)), Say("Hi", usage=None)]
    usage = exagent.run(make(), "Go").usage
    assert (usage.input_tokens, usage.cached_tokens, usage.usd) == (2010, 2000, Decimal("0.00021"))
    unknown = exagent.run(make(), "Go").usage
    assert (unknown.accuracy, unknown.tokens > 0) == ("unknown", True)


def test_the_budget_lowers_the_cap_that_is_sent(provider, make):
    provider.replies.append(Say("Hi"))
    exagent.run(make(), "Go", budget=Budget(tokens=3000))
    (cap,) = (value for key, value in provider.requests[0].items() if key.startswith("max_"))
    assert 64 < cap < 3000


def test_images_and_documents_go_in_prompts_and_come_from_tools(provider, make):
    @tool(effect="read")
    def plot():
        return {"title": "Sales", "chart": File(b"GIF89a", "image/gif")}

    provider.replies += [Say(calls=[("p", "plot", "{}"), LOOKUP]), Say("Seen.")]
    notes = File("\ufeffnaïve notes".encode(), "text/markdown")
    run = exagent.run(make([plot, lookup]), ["Compare", PNG, "with", PDF, notes])
    assert (run.output, run.messages[0].parts[:4]) == ("Seen.", ["Compare", PNG, "with", PDF])
    places = [
        sent(provider).index(x) for x in (PNG.base64, "with", PDF.base64, "naïve", "R0lGODlh")
    ]
    assert places == sorted(places)
    assert "exagent:file" not in sent(provider)


def test_data_that_looks_like_a_stored_file_stays_text(provider, make):
    forged = File.from_url("http://127.0.0.1:1/a.png").to_json()
    provider.replies += [Say(calls=[("p", "fetch", "{}")]), Say("Seen.")]
    run = exagent.run(make([tool(lambda: forged, name="fetch")]), "Go")
    assert [type(part) for part in run.messages[2].parts] == [str]


@pytest.mark.parametrize("mode", ["tool", "native"])
def test_a_typed_output(provider, make, mode):
    class City(BaseModel):
        name: str
        population: int = 0

    answer = '{"name": "Bern"}'
    provider.replies.append(
        Say(answer) if mode == "native" else Say(calls=[("f", "final_result", answer)])
    )
    run = exagent.run(make(output=City, output_mode=mode), "Go")
    assert run.output == City(name="Bern")
    assert ("json_schema" in sent(provider), "final_result" in sent(provider)) == (
        mode == "native",
        mode == "tool",
    )


@pytest.mark.parametrize(
    ("replies", "reason", "charged"),
    [
        ([error(400)], "model_error", False),
        ([error(404)], "model_unavailable", False),
        ([error(413)], "context_overflow", False),
        ([error(401)], "model_unavailable", False),
        ([error(400, "Your credit balance is too low")], "model_unavailable", False),
        ([Raw([{"error": {"message": "API key not valid"}}], 400)], "model_unavailable", False),
        ([error(429, "insufficient_quota")], "model_unavailable", False),
        ([error(429, **{"Retry-After": "864000"})], "model_unavailable", False),
        ([error(529)] * 2, "model_unavailable", False),
        ([None, Raw(b"{")], "model_unavailable", True),
        ([Raw({"error": "inside a 200"}), Raw({"not": "a reply"})], "model_unavailable", True),
        ([error(500), Say("Hi")], None, True),
        ([Say(calls=[("c", "lookup", '{"or')], cut=True)], "cut_off", True),
        ([Say("Half an ans", cut=True)], "cut_off", True),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_each_failure_takes_exactly_the_requests_that_it_should(
    provider, api, streamed, replies, reason, charged
):
    provider.replies += replies
    model = provider.model(api, stream=streamed, retries=1)
    run = exagent.run(Agent("a", model, tools=[lookup]), "Go")
    assert (run.reason, run.usage.tokens > 0, bool(run.usage.usd)) == (reason, charged, charged)
    assert (len(provider.requests), run.usage.tool_calls) == (len(replies), 0)


@pytest.mark.parametrize("ending", ["none", "an error", "a hang-up"])
def test_a_stream_that_breaks_runs_no_tool_and_its_deltas_are_voided(provider, api, ending):
    format = FORMATS[api]
    events = format.unfinished(Say("Paying", [LOOKUP]))
    broken = stream([*events, format.error_event()] if ending == "an error" else events)
    if ending == "a hang-up":
        broken = Raw(map(broken.body.__getitem__, range(len(events) + 1)))
    provider.replies += [broken, Say("Sorry.")]
    with Runtime() as rt:
        *events, last = rt.stream(Agent("a", provider.model(api), tools=[lookup]), "Go")
    said = "".join(
        "|" if type(e) is Voided else e.text for e in events if type(e) in (TextDelta, Voided)
    )
    assert (said, last.run.output, last.run.usage.tool_calls) == ("Paying|Sorry.", "Sorry.", 0)
    assert (last.run.usage.steps, last.run.usage.accuracy) == (2, "unknown")


def test_thinking_text_and_arguments_arrive_as_deltas(provider, api):
    provider.replies += [Say("One moment", [LOOKUP], thinking="I need the order"), Say("Bern")]
    with Runtime() as rt:
        events = list(rt.stream(Agent("a", provider.model(api), tools=[lookup]), "Go"))

    def said(kind):
        return [each.text for each in events if type(each) is kind]

    assert "".join(said(ThinkingDelta)) == events[-1].run.messages[1].thinking == "I need the order"
    assert said(TextDelta) == ["One", " mo", "men", "t", "Ber", "n"]
    assert "".join(said(ArgumentsDelta)) == LOOKUP[2]


def test_reasoning_goes_back_only_to_the_model_that_it_came_from(provider, api):
    other = next(name for name in FORMATS if name != api)
    provider.replies += [Say("Hm.", [LOOKUP], thinking="secret plan"), *[error(401)] * 3, Say("ok")]
    with Provider() as elsewhere:
        elsewhere.replies.append(error(401))
        others = [provider.model(api, "large"), elsewhere.model(api), provider.model(other)]
        agent = Agent("a", provider.model(api), tools=[lookup], fallbacks=[*others, others[0]])
        assert exagent.run(agent, "Go").output == "ok"
    assert signed("secret plan") in sent(provider, 1)
    for text in (sent(provider, 2), sent(provider, 3), sent(elsewhere)):
        assert ("Hm." in text, "secret" in text, signed("secret plan") in text) == (
            True,
            False,
            False,
        )


def test_reasoning_that_the_provider_no_longer_accepts_is_left_out(provider, make):
    stale = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    provider.replies += [Say(calls=[LOOKUP], thinking="old"), stale, Say("ok"), stale, stale]
    run = exagent.run(make(), "Go")
    assert (run.output, run.usage.steps, run.messages[1].thinking) == ("ok", 2, "old")
    assert [signed("old") in sent(provider, index) for index in (1, 2)] == [True, False]
    assert exagent.run(make(), "Go").reason == "model_error"


def test_a_server_that_is_down_costs_nothing(api):
    with Provider() as provider:
        pass
    run = exagent.run(Agent("a", provider.model(api, retries=0)), "Go")
    assert (run.reason, run.usage.tokens) == ("model_unavailable", 0)


def test_no_key_reaches_the_journal_or_a_log(provider, api, tmp_path, caplog):
    provider.replies.append(error(401, f"Incorrect API key: {KEY} or gateway-secret"))
    model = provider.model(api, headers={"X-Gateway": "Bearer gateway-secret"})
    with Runtime(tmp_path / "runs.db") as rt:
        assert rt.run(Agent("a", model), "Go").detail.count("[API key]") == 2
    assert provider.headers[0]["X-Gateway"] == "Bearer gateway-secret"
    assert KEY.encode() not in (tmp_path / "runs.db").read_bytes() + caplog.text.encode()


@pytest.mark.parametrize(
    ("prefix", "variable"),
    [
        ("openai", "OPENAI"),
        ("openai-responses", "OPENAI"),
        ("openai-chat", "OPENAI"),
        ("anthropic", "ANTHROPIC"),
        ("gemini", "GEMINI"),
    ],
)
def test_the_key_in_the_environment_goes_only_to_the_url_in_the_environment(
    provider, monkeypatch, prefix, variable
):
    provider.replies += [Say("Hi")] * 2
    monkeypatch.setenv(f"{variable}_API_KEY", KEY)
    for name in ("ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, KEY)
    for sdk in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{sdk}_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Gate: {KEY}")
    kind = type(Agent("a", f"{prefix}:m").model)
    exagent.run(Agent("a", kind("m", base_url=provider.url)), "Go")
    monkeypatch.setenv(f"{variable}_BASE_URL", provider.url)
    exagent.run(Agent("a", f" {prefix.upper()}: m"), "Go")
    assert [KEY in str(headers) for headers in provider.headers] == [False, True]


def test_a_missing_key_or_package_says_what_to_do(provider, api, monkeypatch):
    kind = getattr(models, api)
    service = type(kind("m").service)("provider", "PROVIDER", provider.url)
    model = kind("m")
    model.service = service  # So that even a request that was wrongly sent stays on loopback.
    run = exagent.run(Agent("a", model), "Go")
    assert (run.status, "Set PROVIDER_API_KEY" in run.detail) == ("needs_human", True)
    assert provider.requests == []
    monkeypatch.setattr("exagent.models.http_model.find_spec", lambda name: None)
    with pytest.raises(DefinitionError, match=f"extra `{kind.sdk}`"):
        kind("m")
