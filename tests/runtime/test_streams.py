import asyncio
import threading

import pytest

from exagent import (
    Agent,
    AnswerRejected,
    AsyncRuntime,
    ExAgentError,
    Hooks,
    Model,
    ModelResponse,
    NotFound,
    RunConflict,
    RunStopped,
    Runtime,
    TextDelta,
    ToolCall,
    ToolFinished,
    ToolStarted,
    Voided,
    tool,
)
from exagent.runtime.execute.stream_events import BACKLOG
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import scripted, until


@tool(approval=True)
def pay(cents: int = 5):
    return "paid"


def outline(events):
    return [f"{type(each).__name__} {getattr(each, 'path', '')}".strip() for each in events]


def said(events):
    return [
        each.text if type(each) is TextDelta else None
        for each in events
        if type(each) in (TextDelta, Voided)
    ]


def family():
    child = Agent("child", ScriptedModel([ToolCall("pay"), "It is paid"]), tools=[pay])
    return scripted([["Asking", ToolCall("child", {"prompt": "Pay"})], "Done"], child)


FIRST = [
    "TextDelta agent",
    "ModelReplied agent",
    "ToolStarted agent",
    "NodeStarted agent/child",
    "ModelReplied agent/child",
    "RequestRaised agent/child",
    "RunStopped",
]
SECOND = [
    "ToolStarted agent/child",
    "ToolFinished agent/child",
    *["TextDelta agent/child"] * 3,
    "ModelReplied agent/child",
    "NodeFinished agent/child",
    "ToolFinished agent",
    "TextDelta agent",
    "ModelReplied agent",
    "RunStopped",
]


def test_a_tree_is_streamed_until_it_stops_and_again_when_it_is_resumed(rt):
    events = list(rt.stream(family(), "Go", id="r"))
    assert (outline(events), events[-1].run.status) == (FIRST, "needs_human")
    rt.approve(events[-2].request.id, by="ops")
    events = list(rt.stream("r"))
    assert (outline(events), events[-1].run.output) == (SECOND, "Done")
    assert (events[0].call.args, events[1].result.content) == ({"cents": 5}, "paid")
    assert outline(rt.stream("r")) == ["RunStopped"]


def test_the_async_stream_is_the_same(store):
    async def main():
        async with AsyncRuntime(store) as rt:
            first = [event async for event in rt.stream(family(), "Go", id="r")]
            await rt.approve(first[-1].run.pending[0].id, by="ops")
            return first + [event async for event in rt.stream("r")]

    assert outline(asyncio.run(main())) == FIRST + SECOND


def test_a_delta_arrives_while_a_model_on_a_thread_still_works(rt):
    heard = threading.Event()

    class Slow(Model):
        name = "slow"

        def respond(self, request):
            request.emit.text("First")
            assert heard.wait(60)
            request.emit.text(" last")
            return ModelResponse("First last")

    events = rt.stream(Agent("a", Slow()), "Go")
    assert next(events) == TextDelta("a", "First")
    heard.set()
    assert said(events) == [" last"]


def test_the_deltas_that_are_not_voided_add_up_to_each_response(rt):
    silent = FunctionModel(lambda request: ModelResponse("All at once"))
    assert said(rt.stream(Agent("a", silent), "Go")) == ["All at once"]
    hooked = scripted(["my secret"], hooks=Hooks(after_model=lambda: "masked"))
    assert said(rt.stream(hooked, "Go")) == ["masked"]
    failing = scripted(["my secret"], hooks=Hooks(after_model=lambda: 1 / 0, only_watches=True))
    assert said(rt.stream(failing, "Go")) == ["my", " secret", None]
    picky = scripted(["no", "yes"], verify=lambda output: output == "yes")
    assert [type(each) for each in rt.stream(picky, "Go")].count(AnswerRejected) == 1


def test_every_call_finishes_once_even_if_it_never_started(rt):
    calls = [ToolCall("missing"), ToolCall("pay", {"cents": "x"}), ToolCall("pay")]
    events = list(rt.stream(scripted([calls, "ok"], pay, permissions={"pay": "deny"}), "Go"))
    finished = [each.result for each in events if type(each) is ToolFinished]
    assert sorted(finished, key=lambda result: result.call_id) == list(events[-1].run.messages[2:5])
    assert ToolStarted not in map(type, events)
    typed = scripted(
        [[ToolCall("pay"), ToolCall("final_result", {"response": 1})]], pay, output=int
    )
    finished = [each.result.status for each in rt.stream(typed, "Go") if type(each) is ToolFinished]
    assert finished == ["not_executed", "succeeded"]


def test_leaving_a_stream_only_detaches(rt):
    left = threading.Event()
    agent = scripted([ToolCall("wait"), "done"], tool(lambda: left.wait(60), name="wait"))
    events = rt.stream(agent, "Go", id="r")
    next(events)
    events.close()
    left.set()
    assert until(lambda: rt.get("r").status == "succeeded")


def test_a_reader_that_falls_behind_stalls_nothing_and_loses_no_text(rt):
    text, has_read = "word " * 3 * BACKLOG, threading.Event()
    wait = tool(lambda: has_read.wait(60), name="wait")
    events = rt.stream(scripted([ToolCall("wait"), text], wait), "Go", id="r")
    next(event for event in events if type(event) is ToolStarted)
    has_read.set()
    until(lambda: rt.get("r").status == "succeeded")
    rest = list(events)
    assert ("".join(said(rest)), type(rest[-1])) == (text, RunStopped)
    assert len(rest) <= BACKLOG


def test_what_run_would_raise_is_raised_by_the_stream(store):
    with Runtime(store) as rt:
        rt.run(scripted(["ok"]), "Go", id="r")
        with pytest.raises(RunConflict):
            list(rt.stream(scripted(["ok"]), "Other", id="r"))
        with pytest.raises(NotFound):
            list(rt.stream("nobody"))

        async def hang():
            await asyncio.Event().wait()

        events = rt.stream(scripted([ToolCall("hang")], tool(hang, effect="read")), "Go", id="s")
        next(events)
    with pytest.raises(ExAgentError, match="closed"):
        list(events)
