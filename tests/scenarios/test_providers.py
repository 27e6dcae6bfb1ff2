"""Models from outside, across restarts and at their limits."""

import json
import threading
import time

import pytest

import exagent
from exagent import Agent, Runtime, Window, tool
from tests.support import until
from tests.support.provider import Raw, error
from tests.support.wire import FORMATS, Say, signed


@pytest.mark.parametrize("streamed", [False, True])
def test_signed_reasoning_is_sent_back_unchanged_after_a_pause_and_a_restart(
    app, provider, api, streamed
):
    app.deploy(f"""
        @tool(approval=True)
        def pay():
            log("paid")

        model = exagent.models.{api}("gemini-3", base_url="{provider.url}", stream={streamed})
        agent = Agent("a", model, tools=[pay])
    """)
    say = Say("Paying.", [("c1", "pay", "{}")], thinking="Zoë \u2028 said\n so ")
    provider.replies += [say, Say("Paid.")]
    assert app.run() == "needs_human"
    app.operator.approve(app.request().id, by="ops")
    assert (app.resume(), app.ledger) == ("succeeded", ["paid"])
    reply, again = FORMATS[api].reply(say), provider.requests[1]
    if api == "OpenAIChat":
        assert again["messages"][1] == reply["choices"][0]["message"]
    elif api == "Anthropic":
        assert again["messages"][1]["content"] == reply["content"]
    else:
        assert again["input"][1:4:2] == reply["output"][::2]
    assert json.dumps(signed(say.thinking))[1:-1] in json.dumps(again)


def test_retry_after_is_waited_out(provider, api):
    times = []

    def timed(reply):
        return lambda request: times.append(time.time()) or reply

    provider.replies += [timed(error(429, **{"Retry-After": "2"})), timed(Say("ok"))]
    run = exagent.run(Agent("a", provider.model(api)), "Go")
    assert (run.output, run.usage.steps, times[1] - times[0] >= 2) == ("ok", 1, True)


def test_the_wait_can_be_cancelled_and_a_long_one_is_a_stop_that_can_be_resumed(provider, api):
    provider.replies += [
        error(429, **{"Retry-After": "60"}),
        error(429, **{"Retry-After": "864000"}),
    ]
    agent = Agent("a", provider.model(api))
    with Runtime() as rt:
        waiting = threading.Thread(target=rt.run, args=[agent, "Go"], kwargs={"id": "r"})
        waiting.start()
        until(lambda: provider.requests and "outcome" in [e.type for e in rt.events("r")])
        rt.cancel("r", by="ops")
        waiting.join()
        assert (rt.get("r").status, len(provider.requests)) == ("cancelled", 1)
        assert rt.run(agent, "Go", id="s").reason == "model_unavailable"
        provider.replies.append(Say("ok"))
        assert rt.resume("s").output == "ok"


@tool(effect="read")
def fetch(size: int):
    return "start " + "x" * size + " end"


def test_ten_parallel_calls_stay_with_their_results_at_every_window_size(provider, api):
    model = provider.model(api)
    with Runtime() as rt:
        for size in range(1, 37):
            turns = [
                [(f"c{t}-{n}", "fetch", f'{{"size": {t}}}') for n in range(10)] for t in range(3)
            ]
            provider.replies += [*(Say(calls=calls, thinking="hm") for calls in turns), Say("ok")]
            agent = Agent("a", model, tools=[fetch], compaction=Window(messages=size))
            assert rt.run(agent, "The task").output == "ok"
            last = json.dumps(provider.requests[-1])
            assert ("The task" in last, "c2-9" in last, "c0-0" in last) == (True, True, size >= 34)


@pytest.mark.parametrize(("context", "reason"), [(20_000, None), (0, "context_overflow")])
def test_the_newest_result_alone_overflows(provider, api, context, reason):
    def answer(request):
        return (
            Say("ok") if len(json.dumps(request)) < context else Raw(FORMATS[api].overflow(), 400)
        )

    provider.replies += [Say(calls=[("c", "fetch", '{"size": 900000}')]), *[answer] * 20]
    agent = Agent("a", provider.model(api), tools=[fetch], compaction=Window())
    run = exagent.run(agent, "The task")
    assert (run.reason, len(run.messages[2].content), run.usage.tool_calls) == (reason, 900_010, 1)
    assert (len(provider.requests) <= 7, run.usage.steps) == (True, 1 if reason else 2)
    assert all(
        text in json.dumps(provider.requests[-1]) for text in ("The task", "start x", "x end")
    )
