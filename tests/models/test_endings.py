"""Streams end in many ways. One that was cut short runs no tool."""

import threading

import pytest

import exagent
from exagent import Agent, Runtime, TextDelta, ThinkingDelta, Voided, tool
from tests.support import results
from tests.support.provider import Raw, stream
from tests.support.wire import FORMATS, Say

CALL = Say(calls=[("c", "echo", '{"word": "hi"}')])
*PIECES, REASON, USAGE, DONE = FORMATS["OpenAIChat"].events(CALL)


@tool
def echo(word: str = "nothing"):
    return word


def run_on(provider, reply, api="OpenAIChat"):
    provider.replies += [reply, Say("ok")]
    return exagent.run(Agent("a", provider.model(api, stream=True), tools=[echo]), "Go")


def hanging_up(chunks):
    yield from chunks
    raise ConnectionError


@pytest.mark.parametrize("end", [[USAGE, DONE], [DONE], [REASON], [REASON, USAGE], [REASON, DONE]])
def test_a_whole_stream_may_lack_any_of_its_usual_ends(provider, end):
    assert results(run_on(provider, stream([*PIECES, *end]))) == [("succeeded", "hi")]


@pytest.mark.parametrize(
    "reply",
    [
        lambda: stream(PIECES),
        lambda: stream([*PIECES, USAGE]),
        lambda: stream([*PIECES[:-1], USAGE, DONE]),
        lambda: stream([*PIECES[:2], DONE]),
        lambda: stream([DONE]),
        lambda: stream(
            [*FORMATS["OpenAIChat"].events(Say(calls=[("c", "echo", "{}")]))[:-3], DONE]
        ),
        lambda: stream([*PIECES, {"object": "error", "message": "upstream"}, DONE]),
        lambda: Raw([*stream(PIECES).body, b'error: {"code": 500}\n\ndata: [DONE]\n\n']),
        lambda: Raw(
            [*stream(PIECES).body, b'event: error\ndata: {"code": 500}\n\ndata: [DONE]\n\n']
        ),
        lambda: stream([*PIECES, {"error": "upstream"}, DONE]),
        lambda: Raw([*stream(PIECES).body, b"event: error\ndata: upstream\n\ndata: [DONE]\n\n"]),
        lambda: Raw(hanging_up(stream([*PIECES, REASON]).body)),
    ],
)
def test_a_stream_that_was_cut_short_runs_no_tool(provider, reply):
    run = run_on(provider, reply())
    assert (run.output, run.usage.tool_calls, run.usage.steps) == ("ok", 0, 2)


@pytest.mark.parametrize("how", ["no blank line", "a hang-up", "no close", "no type", "noise"])
def test_what_follows_the_last_event_does_not_matter(provider, api, how):
    chunks, finished = stream(FORMATS[api].events(CALL)).body, threading.Event()

    def lingering():
        yield from chunks
        finished.wait()

    reply = {
        "no blank line": Raw([*chunks[:-1], chunks[-1].rstrip()]),
        "a hang-up": Raw(hanging_up(chunks)),
        "no close": Raw(lingering()),
        "no type": Raw(chunks, headers={"Content-Type": "text/plain"}),
        "noise": Raw([b": busy\n\ndata: ping\n\n", *chunks, b'data: {"error": "closed"}\n\n']),
    }[how]
    try:
        assert results(run_on(provider, reply, api)) == [("succeeded", "hi")]
    finally:
        finished.set()


@pytest.mark.parametrize("repeats_name", [False, True])
def test_an_empty_object_that_only_holds_the_place_is_dropped(provider, repeats_name):
    def piece(**function):
        return {
            "choices": [{"delta": {"tool_calls": [{"index": 0, "id": "c", "function": function}]}}]
        }

    name = {"name": "echo"} if repeats_name else {}
    pieces = [piece(name="echo", arguments="{}"), piece(arguments='{"word":"hi"}', **name)]
    assert results(run_on(provider, stream([*pieces, REASON, DONE]))) == [("succeeded", "hi")]


def test_a_streamed_compaction_goes_back_whole_and_an_incomplete_block_not_at_all(provider):
    start, *_, stop, end = FORMATS["Anthropic"].events(Say())
    summary = {"content": "So far.", "encrypted_content": "c2VhbGVk"}
    call = {"type": "tool_use", "id": "t", "name": "echo", "input": {}}
    blocks = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "compaction"}},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "compaction_delta", **summary},
        },
        {"type": "content_block_start", "index": 1, "content_block": call},
        {"type": "content_block_delta", "index": 1, "delta": {"partial_json": '{"wo'}},
        {"type": "content_block_stop", "index": 1, "incomplete": True},
    ]
    stop["delta"]["stop_reason"] = "compaction"
    run = run_on(provider, stream([start, *blocks, stop, end]), "Anthropic")
    assert (run.output, run.usage.tool_calls) == ("ok", 0)
    assert provider.requests[1]["messages"][-1]["content"] == [{"type": "compaction", **summary}]


@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("\n<think>Two and two.</think>\n\nFour.", "Two and two.", "Four."),
        ("<b>Bold</b> and <think> tags.", "", "<b>Bold</b> and <think> tags."),
        ("<th", "", "<th"),
    ],
)
def test_reasoning_in_tags_is_no_part_of_the_answer(provider, content, thinking, text):
    provider.replies += [Say(content)] * 2
    with Runtime() as rt:
        *events, last = rt.stream(Agent("a", provider.model()), "Go")
        assert rt.run(Agent("a", provider.model()), "Go").output == last.run.output == text
    said = [
        "".join(e.text for e in events if type(e) is kind) for kind in (ThinkingDelta, TextDelta)
    ]
    assert (said, Voided in map(type, events)) == ([thinking, text], False)
