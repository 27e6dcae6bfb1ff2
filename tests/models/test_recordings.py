"""Real providers' replies, served from loopback. The SDKs' own parsers say what is in them."""

import asyncio
import csv
import json
import random
from itertools import pairwise

import anthropic
import openai
import pytest

from exagent import ModelError, ModelRequest, ModelUnavailable, UserMessage
from exagent.runtime.execute import results
from tests.support import shared
from tests.support.provider import Raw

APIS = {"chat": "OpenAIChat", "responses": "OpenAIResponses", "anthropic": "Anthropic"}
ERRORS = {
    "anthropic-error.json": (ModelError, "does not support effort level"),
    "chat-groq-error.json": (ModelUnavailable, "does not exist"),
    "chat-groq-thinking-error.sse": (ModelUnavailable, "did not call a tool"),
    "chat-openai-error.json": (ModelError, "system"),
    "chat-openai-text.json": (ModelUnavailable, "not in its format"),
    "responses-error.json": (ModelError, "Invalid 'temperature'"),
}
HELLO = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


class Heard:
    def __init__(self):
        self.texts, self.thoughts, self.calls = [], [], {}
        self.text, self.thinking = self.texts.append, self.thoughts.append

    def arguments(self, index, tool, text):
        self.calls[index] = self.calls.get(index, "") + text


def by_the_sdk(family, url, streamed):
    """The text, the calls, and the input, cached and output tokens."""
    if family == "anthropic":
        with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="k") as client:
            request = {"model": "m", "max_tokens": 9, "messages": HELLO}
            if streamed:
                with client.messages.stream(**request) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request)
        usage = reply.usage
        cached = usage.cache_read_input_tokens or 0
        input = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        return (
            "".join(block.text for block in reply.content if block.type == "text"),
            [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"],
            (input, cached, usage.output_tokens),
        )
    with openai.OpenAI(base_url=url, api_key="k") as client:
        if family == "responses":
            reply = client.responses.create(model="m", input=HELLO, stream=streamed)
            reply = list(reply)[-1].response if streamed else reply
            calls = [item for item in reply.output if item.type == "function_call"]
            usage = reply.usage
            return (
                reply.output_text,
                [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
                (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
            )
        reply = client.chat.completions.create(model="m", messages=HELLO, stream=streamed)
        chunks = list(reply) if streamed else [reply]
    parts = [getattr(c, "delta", None) or c.message for chunk in chunks for c in chunk.choices]
    texts = [
        p.content if isinstance(p.content, str) else p.content[-1]["text"]
        for p in parts
        if p.content
    ]
    pieces = [call for part in parts for call in part.tool_calls or ()]
    calls = [
        (
            head.id,
            head.function.name,
            "".join(p.function.arguments for p in pieces if p.index == head.index),
        )
        if streamed
        else (head.id, head.function.name, head.function.arguments)
        for head in pieces
        if head.id
    ]
    usage = [chunk.usage for chunk in chunks if chunk.usage][-1]
    cached = getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0
    return (
        "".join(texts),
        [(id, name, json.loads(arguments)) for id, name, arguments in calls],
        (usage.prompt_tokens, cached, usage.completion_tokens),
    )


def cuts(data):
    """ExportedRecord, with CRLF, a byte at a time at first, and at random."""
    yield [data]
    yield [data.replace(b"\n", b"\r\n")]
    yield [*(data[n : n + 1] for n in range(600)), data[600:]]
    for seed in range(4):
        marks = [0, *sorted(random.Random(seed).sample(range(len(data)), 150)), len(data)]
        yield [data[start:end] for start, end in pairwise(marks)]


@pytest.mark.parametrize("family", APIS)
def test_every_recording_gives_its_text_calls_and_usage_or_its_error(provider, family):
    folder = shared("recordings")
    with open(folder / "index.tsv") as index:
        rows = [r for r in csv.DictReader(index, delimiter="\t") if r["file"].startswith(family)]
    assert len(rows) >= 8
    model = provider.model(APIS[family])
    with asyncio.Runner() as runner:
        for row in rows:
            name, status = row["file"], int(row["http_status"])
            data, streamed, expected = (folder / name).read_bytes(), name.endswith(".sse"), None
            if name not in ERRORS:
                provider.replies.append(Raw([data] if streamed else data))
                expected = by_the_sdk(family, provider.url, streamed)
            for body in cuts(data) if streamed else [data]:
                provider.replies.append(Raw(body, status))
                heard = Heard()
                request = ModelRequest([UserMessage("Hi")], emit=heard if streamed else None)
                if name in ERRORS:
                    with pytest.raises(ERRORS[name][0], match=ERRORS[name][1]):
                        runner.run(model.respond(request))
                    continue
                reply = runner.run(model.respond(request))
                response, usage = results.response(reply), reply.usage
                calls = [(call.id, call.name, call.args) for call in response.calls]
                counts = (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
                assert (response.content, calls, counts) == expected, name
                assert (response.finish, bool(calls)) == ("stop", "-tool" in name), name
                assert response.native or "thinking" not in name, name
                if streamed:
                    assert "".join(heard.texts) == response.content, name
                    assert "".join(heard.thoughts) == response.thinking.replace("\n\n", "") or (
                        "".join(heard.thoughts) == response.thinking
                    ), name
                    assert [*map(json.loads, heard.calls.values())] == [c[2] for c in calls], name


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic-tool-thinking.json", "signature"),
        ("anthropic-thinking.sse", "data"),
        ("chat-deepseek-tool-thinking.json", "reasoning_content"),
        ("chat-openrouter-thinking.json", "signature"),
        ("chat-openrouter-thinking.sse", "signature"),
        ("responses-tool-thinking.json", "encrypted_content"),
        ("responses-tool-thinking.json", "phase"),
    ],
)
def test_recorded_reasoning_is_sent_back(provider, name, field):
    def values(item):
        if isinstance(item, dict):
            return ([item[field]] if item.get(field) else []) + values(list(item.values()))
        return [v for each in item for v in values(each)] if isinstance(item, list) else []

    data, streamed = (shared("recordings") / name).read_bytes(), name.endswith(".sse")
    lines = [line[5:] for line in data.splitlines() if line.startswith(b"data: {")]
    recorded = values([*map(json.loads, lines if streamed else [data])])
    provider.replies.append(Raw([data] if streamed else data))
    model = provider.model(APIS[name.partition("-")[0]], stream=streamed)
    response = results.response(asyncio.run(model.respond(ModelRequest([UserMessage("Hi")]))))
    again = model.encode(ModelRequest([UserMessage("Hi"), response]), stream=False)
    assert recorded
    assert values(json.loads(again)) == recorded
