"""What a stream shows of work in hand, and the deps of one call."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager

import pytest
from pydantic import BaseModel

from exagent import (
    AsyncRuntime,
    Emitted,
    Hooks,
    InvalidInput,
    PartialOutput,
    Runtime,
    ToolCall,
    tool,
)
from tests.support import results, scripted, until


class Story(BaseModel):
    title: str
    text: str


def test_what_a_tool_emits_comes_between_its_start_and_its_end(memory_rt):
    @tool
    def copy(ctx):
        progress = {"done": 0}
        for progress["done"] in (1, 2):
            ctx.emit(progress)

    agent = scripted([ToolCall("copy", id="c"), "Ok."], copy)
    events = list(memory_rt.stream(agent, "Go"))
    assert [type(each).__name__ for each in events[1:5]] == [
        "ToolStarted",
        "Emitted",
        "Emitted",
        "ToolFinished",
    ]
    assert events[2:4] == [Emitted("agent", {"done": done}, "c") for done in (1, 2)]
    assert memory_rt.run(agent, "Go").output == "Ok."


def test_a_value_with_no_json_form_does_not_fail_the_call(memory_rt):
    agent = scripted([ToolCall("pay"), "Ok."], tool(lambda ctx: ctx.emit(object()), name="pay"))
    *events, last = memory_rt.stream(agent, "Go")
    assert (last.run.output, "omitted" in events[2].value) == ("Ok.", True)


def test_a_reader_who_lags_does_not_hold_all_that_was_emitted(memory_rt):
    @tool
    def flood(ctx):
        for number in range(40_000):
            ctx.emit(number)

    stream = memory_rt.stream(scripted([ToolCall("flood"), "Ok."], flood), "Go", id="r")
    next(stream)
    until(lambda: memory_rt.get("r").status == "succeeded")
    values = [each.value for each in stream if isinstance(each, Emitted)]
    assert (len(values) < 30_000, values[-1]) == (True, 39_999)


@pytest.mark.parametrize("mode", ["tool", "native"])
def test_a_typed_output_streams_as_partial_values(memory_rt, mode):
    story = Story(title="A b", text="word " * 2000)
    reply = story.model_dump_json() if mode == "native" else ToolCall("final_result", dict(story))
    agent = scripted([reply], output=Story, output_mode=mode)
    values = [it.value for it in memory_rt.stream(agent, "Go") if isinstance(it, PartialOutput)]
    assert (values[0], values[-1], 20 < len(values) < 200) == ({"title": "A"}, dict(story), True)


def test_a_wrapped_output_is_unwrapped_and_a_hooked_one_is_not_streamed(memory_rt):
    def partials(**options):
        agent = scripted(
            [ToolCall("final_result", {"response": ["a b"]})], output=list[str], **options
        )
        return [it.value for it in memory_rt.stream(agent, "Go") if isinstance(it, PartialOutput)]

    assert (partials(), partials(hooks=Hooks(after_model=lambda: None))) == ([["a"], ["a b"]], [])


@tool(approval=True)
def who(ctx):
    return ctx.deps


def test_the_deps_of_a_call_last_until_the_run_stops():
    agent = scripted([ToolCall("who"), "Ok."], who)
    with Runtime(deps="the runtime's") as rt:
        for deps, wanted in (("later", "later"), (None, "the runtime's")):
            run = rt.run(agent, "Go", deps="first")
            rt.approve(run.pending[0].id, by="ann")
            assert results(rt.resume(run.id, deps=deps)) == [("succeeded", wanted)]
        chat = rt.conversation(scripted(["Ok."], verify=lambda ctx: ctx.deps), deps="handle")
        assert [chat.chat("a", deps=each).nodes[0].evidence for each in (None, "call")] == [
            "handle",
            "call",
        ]
        with pytest.raises(InvalidInput, match="no option 'deps'"):
            rt.submit(agent, "Go", deps="lost")


def factories(log):
    def generator(context):
        log.append("enter")
        yield context["user"]
        log.append("exit")

    async def async_generator(context):
        for value in generator(context):
            yield value

    class Manager:
        def __init__(self, context):
            self.inner = contextmanager(generator)(context)

        async def __aenter__(self):
            return self.inner.__enter__()

        async def __aexit__(self, *error):
            return self.inner.__exit__(*error)

    return [
        generator,
        async_generator,
        contextmanager(generator),
        asynccontextmanager(async_generator),
        Manager,
    ]


@pytest.mark.parametrize("form", range(5))
def test_a_factory_is_entered_for_each_stretch_and_left_when_the_run_stops(form):
    log = []
    with Runtime(deps=factories(log)[form]) as rt:
        run = rt.run(scripted([ToolCall("who"), "Ok."], who), "Go", context={"user": "u7"})
        assert log == ["enter", "exit"]
        rt.approve(run.pending[0].id, by="ann")
        assert (results(rt.resume(run.id)), log) == ([("succeeded", "u7")], ["enter", "exit"] * 2)


def test_what_a_plain_function_returns_is_not_closed(memory_rt, tmp_path):
    with (tmp_path / "shared").open("w") as shared:
        memory_rt.run(scripted(["Ok."]), "Go", deps=lambda context: shared)
        assert not shared.closed


def test_a_factory_that_was_already_called_is_refused(memory_rt):
    with pytest.raises(InvalidInput, match="without calling it"):
        memory_rt.run(scripted([]), "Go", deps=factories([])[2]({}))


def test_an_error_in_leaving_does_not_hide_the_run(memory_rt, caplog):
    def deps(context):
        yield 1
        raise OSError("gone")

    assert (memory_rt.run(scripted(["Ok."]), "Go", deps=deps).output, "gone" in caplog.text) == (
        "Ok.",
        True,
    )


def test_deps_are_not_left_under_a_write_that_still_runs():
    log, release = [], threading.Event()

    @tool(timeout=0.01)
    def slow():
        release.wait()
        log.append("written")

    async def main():
        async with AsyncRuntime(deps=factories(log)[0]) as rt:
            run = await rt.call(slow, context={"user": "u7"})
            assert (run.status, log) == ("uncertain", ["enter"])
            release.set()

    asyncio.run(main())
    assert log == ["enter", "written", "exit"]
