"""A reader has a runtime and a store of its own, so only the database joins it to the owner."""

import asyncio
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from pydantic import BaseModel

from exagent import (
    Agent,
    ConversationSeen,
    DefinitionChanged,
    Emitted,
    Hooks,
    ModelReplied,
    ModelResponse,
    ModelUnavailable,
    NodeFinished,
    NodeStarted,
    NotFound,
    PartialOutput,
    RunBusy,
    RunSeen,
    RunStopped,
    Runtime,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolStarted,
    Voided,
    tool,
)
from exagent.journal.pubsub import MemoryPubSub
from exagent.runtime.execute import relay
from exagent.runtime.storage.open import open_store
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import scripted, until
from tests.support.speaking import Speaker, read_until, working


def text_of(events):
    text = ""
    for event in events:
        text = "" if isinstance(event, Voided) else text
        text += event.text if isinstance(event, TextDelta) else ""
    return text


def read_text(events, text):
    return read_until(events, lambda read: text_of(read) == text)


@pytest.fixture
def reader(location):
    with Runtime(location) as rt:
        yield rt


def test_readers_who_come_late_or_again_get_the_text_so_far_once(location, reader):
    speaker = Speaker()
    with working(location, speaker.agent):
        reader.submit(speaker.agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        first, again = reader.stream("r"), reader.stream("r")
        beginnings = [read_text(each, "One two") for each in (first, again)]
        speaker.may_end.set()
        for beginning, stream in zip(beginnings, (first, again), strict=True):
            *events, replied, stopped = [*beginning, *stream]
            assert text_of(events) == replied.response.content == "One two three"
            assert stopped.run.output == "One two three"


def test_a_long_response_crosses_in_pieces(location, reader):
    words = [f' "\N{SNOWMAN}\\\n{n}' for n in range(20_000)] + ["\N{PILE OF POO}" * 30_000]
    speaker = Speaker(words)
    with working(location, speaker.agent):
        reader.submit(speaker.agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        events, heard = reader.stream("r"), []
        while len(heard) < len(words) and (not heard or not heard[-1].endswith(words[-1])):
            heard.append(next(events).text)
        speaker.may_end.set()
        assert "".join(heard) == "".join(words)


def test_a_turn_of_a_worker_has_the_events_that_it_would_have_here(location, reader):
    @tool(effect="read")
    def search(ctx) -> str:
        ctx.emit({"percent": 50})
        return "found"

    class Answer(BaseModel):
        city: str

    def think(request):
        request.emit.thinking("Hm.")
        return "Bern it is."

    helper = Agent("helper", FunctionModel(think))
    script = [
        ["Let me see.", ToolCall("search", id="1")],
        ToolCall("helper", {"prompt": "Where?"}, id="2"),
        ToolCall("final_result", {"city": "Bern by the Aare"}, id="3"),
    ]
    agent = Agent("agent", ScriptedModel(script), tools=[search, helper.as_tool()], output=Answer)
    with Runtime() as alone:
        *expected, _ = alone.conversation(agent).stream("Go")
    kinds = {Emitted, ThinkingDelta, PartialOutput, NodeStarted, NodeFinished, ToolStarted}
    assert kinds < {*map(type, expected)}

    with working(location, agent) as worker:
        chat = reader.conversation(agent, "chat")
        watched = chat.watch()
        assert next(watched).status == "idle"
        key = worker._inner._key("chat")
        ask = [*relay.Ask(*key)]
        engine = worker._inner._engine  # Both must have begun to listen.
        until(lambda: reader.pubsub.publish(relay.ASKING, ask) or engine.relay.is_wanted(key))
        with reader.pubsub.subscribe("ping") as pings:
            until(lambda: worker.pubsub.publish("ping", 1) or pings.take())
        chat.send("Go", id="m1")
        events = read_until(watched, lambda read: getattr(read[-1], "status", "") == "idle")
    assert [each for each in events if not isinstance(each, ConversationSeen)] == expected
    assert events[-1].run.output == Answer(city="Bern by the Aare")
    assert (events[-1].ids, events[-1].messages[0].text) == ({0: "m1"}, "Go")


def test_a_message_that_is_streamed_again_follows_its_turn(location, reader):
    speaker = Speaker()
    with working(location, speaker.agent) as worker:
        chat = reader.conversation(speaker.agent, "chat")
        chat.send("Go", id="m1")
        assert speaker.has_begun.wait(60)
        beside = worker.conversation(speaker.agent, "chat")
        streams = [chat.stream("Go", id="m1"), chat.stream(), beside.stream("Go", id="m1")]
        for stream in streams:
            read_text(stream, "One two")
        speaker.may_end.set()
        assert [text_of(each) for each in streams] == [" three"] * 3
        assert chat.get().turns == 1


def test_a_stream_hears_all_of_a_turn_that_ended_before_it_looked(location, reader, monkeypatch):
    agent = scripted(["All done."])
    chat = reader.conversation(agent, "chat")
    record = chat._inner._record
    answer = record.answer

    async def too_late(*args, **options):
        with Runtime(location) as rival:
            await asyncio.to_thread(rival.conversation(agent, "chat").resume)
        await record.refresh()
        return await answer(*args, **options)

    monkeypatch.setattr(record, "answer", too_late)
    *deltas, replied, stopped = chat.stream("Go")
    assert text_of(deltas) == replied.response.content == stopped.run.output == "All done."


def test_a_stream_of_a_queue_has_every_turn_though_a_worker_takes_them(location, reader):
    speaker = Speaker()
    with working(location, speaker.agent):
        chat = reader.conversation(speaker.agent, "chat")
        for text in "abc":
            chat.send(text)
        assert speaker.has_begun.wait(60)
        beginning = read_text(stream := chat.stream(), "One two")
        speaker.may_end.set()
        events = [*beginning, *stream]
    assert text_of(events) == "One two three" * 3
    assert events[-1].run.messages[0].text == "c"


class Lossy(MemoryPubSub):
    """Loses every third message, and repeats every fourth."""

    def __init__(self):
        super().__init__()
        self.count = itertools.count(1)

    def publish(self, topic, message):
        number = next(self.count)
        for _ in range(bool(number % 3) + (not number % 4)):
            super().publish(topic, message)


def test_lost_and_repeated_messages_change_no_text(tmp_path):
    words = [f" {n}" for n in range(500)]
    speaker, pubsub, path = Speaker(words, words), Lossy(), tmp_path / "runs.db"
    with working(path, speaker.agent, pubsub=pubsub), Runtime(path, pubsub=pubsub) as reader:
        reader.submit(speaker.agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        beginning = read_text(stream := reader.stream("r"), "".join(words))
        speaker.may_end.set()
        events = [*beginning, *stream]
    assert text_of(events) == "".join(words * 2)
    assert Voided not in map(type, events)


def test_with_no_pubsub_between_them_a_response_arrives_whole(tmp_path):
    speaker, path = Speaker(), tmp_path / "runs.db"
    with working(path, speaker.agent), Runtime(path, pubsub=MemoryPubSub()) as reader:
        reader.submit(speaker.agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        assert next(events := reader.watch("r")).run.status == "running"
        speaker.may_end.set()
        assert [each.text for each in events if isinstance(each, TextDelta)] == ["One two three"]


def test_the_text_of_an_attempt_that_failed_is_voided(location, reader):
    speaker, attempts = Speaker(), itertools.count()

    def respond(request):
        if next(attempts):
            return "Second try."
        speaker.respond(request)
        raise ModelUnavailable("It hung up.")

    with working(location, agent := Agent("agent", FunctionModel(respond))):
        reader.submit(agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        beginning = read_text(stream := reader.stream("r"), "One two")
        speaker.may_end.set()
        assert text_of([*beginning, *stream]) == "Second try."


def test_a_stream_takes_over_from_a_process_that_is_killed_as_it_speaks(shared_app):
    shared_app.deploy("""
        import pathlib, time
        from exagent.testing import FunctionModel

        def respond(request):
            request.emit.text("Last words")
            pathlib.Path("speaking").touch()
            time.sleep(600)

        agent = Agent("agent", FunctionModel(respond))
    """)
    agent = scripted(["A new start."])
    with Runtime(shared_app.db, agents=[agent]) as reader:
        reader.submit(agent, "Go", id="r")
        worker = shared_app.start("rt.work()", lease=1)
        shared_app.wait_for("speaking")
        beginning = read_text(stream := reader.stream("r"), "Last words")
        worker.kill()
        events = [*beginning, *stream]
    assert text_of(events) == events[-1].run.output == "A new start."


def test_what_hooks_must_pass_first_is_not_relayed(location, reader):
    seen = []

    def respond(request):
        seen.append(request.emit)
        return "The secret."

    hooks = Hooks(after_model=lambda ctx, response: ModelResponse("Nothing."))
    agent = Agent("agent", FunctionModel(respond), hooks=hooks)
    reader.submit(agent, "Go", id="r")
    next(events := reader.watch("r"))
    with working(location, agent):
        assert (text_of(events), seen) == ("Nothing.", [None])


def test_a_watcher_goes_on_through_a_wait_and_hears_of_a_denial(location, reader):
    pay = tool(lambda: "paid", name="pay", approval=True)
    agent = scripted([ToolCall("pay"), "Sorry."], pay)
    with working(location, agent):
        reader.submit(agent, "Go", id="r")
        (request,) = until(reader.pending)
        events = reader.watch("r")
        assert next(events).run.pending == (request,)
        reader.deny(request.id, by="ann")
        rest = list(events)
    (finished,) = [each for each in rest if isinstance(each, ToolFinished)]
    assert (finished.result.status, text_of(rest)) == ("denied", "Sorry.")
    assert isinstance(rest[-1], RunSeen)
    assert rest[-1].run.status == "succeeded"


def test_a_stream_ends_where_the_run_of_another_waits(location, reader):
    speaker, pay = Speaker(), tool(lambda: "paid", name="pay", approval=True)
    model = FunctionModel(lambda request: speaker.respond(request) and ToolCall("pay"))
    with working(location, agent := Agent("agent", model, tools=[pay])):
        reader.submit(agent, "Go", id="r")
        assert speaker.has_begun.wait(60)
        with pytest.raises(RunBusy):
            list(reader.stream("r", wait=False))
        with Runtime(location) as without_code:
            read_text(stream := without_code.stream("r"), "One two")
            speaker.may_end.set()
            *_, raised, stopped = stream
    assert isinstance(stopped, RunStopped)
    assert stopped.run.pending == (raised.request,)


def test_a_reader_with_no_code_waits_only_if_a_worker_has_it(location, reader):
    agent = scripted(["Hello."])
    with Runtime(location) as sender:
        sender.submit(agent, "Go", id="r")
    with pytest.raises(DefinitionChanged):
        list(reader.stream("r"))
    with pytest.raises(NotFound):
        next(reader.watch("typo"))
    speaker = Speaker()
    with working(location, speaker.agent, concurrency=1) as worker:
        assert speaker.has_begun.wait(60)
        worker.submit(speaker.agent, "Go", id="next")
        threading.Timer(0.3, speaker.may_end.set).start()
        assert text_of(reader.stream("next")) == "One two three"


def test_a_run_that_nobody_reads_is_streamed_only_by_a_worker_that_streams(tmp_path):
    agent = Agent("agent", FunctionModel(lambda request: str(request.emit is not None)))
    with Runtime(tmp_path / "runs.db", agents=[agent]) as rt:
        assert rt.run(agent, "Go").output == "False"
        for stream in (True, False):
            run = rt.submit(agent, "Go")
            rt.work(until_idle=True, stream=stream)
            assert rt.get(run.id).output == str(stream)


def test_a_plain_run_streams_from_the_first_request_after_a_reader_has_come(location, reader):
    speaker = Speaker()
    with Runtime(location) as owner, ThreadPoolExecutor() as pool:

        @tool(effect="read")
        def wait_for_a_reader() -> None:
            until(lambda: owner._inner._engine.relay.is_wanted(owner._inner._key("r")))

        def respond(request):
            return speaker.respond(request) if request.step else ToolCall("wait_for_a_reader")

        agent = Agent("agent", FunctionModel(respond), tools=[wait_for_a_reader])
        run = pool.submit(owner.run, agent, "Go", id="r")
        until(reader.runs)
        events = read_text(reader.stream("r"), "One two")
        speaker.may_end.set()
        assert isinstance(events[0], ModelReplied)
        assert run.result().status == "succeeded"


def test_the_pipe_of_a_dead_process_is_removed_and_no_other_file_is_written(tmp_path):
    folder = tmp_path / "runs.db-listeners"
    with Runtime(tmp_path / "runs.db") as rt:
        folder.mkdir()
        os.mkfifo(folder / "dead")
        (folder / "notes").write_text("mine")
        rt.pubsub.publish("topic", 1)
        until(lambda: not (folder / "dead").exists())
        rt.pubsub.subscribe("topic")
        (pipe,) = until(lambda: [*folder.glob("[0-9a-f]*")])
        assert pipe.stat().st_mode & 0o777 == 0o600
    assert [(each.name, each.read_text()) for each in folder.iterdir()] == [("notes", "mine")]


def test_a_channel_cannot_be_named_without_reading_the_tables(postgres):
    urls, channels = [postgres.url(), postgres.url()], set()
    for url in urls:
        open_store(url).close()
        address, _, schema = url.partition("?schema=")
        with psycopg.connect(address) as db:
            channels |= {
                *db.execute(f"SELECT channel FROM {schema}.exagent_format WHERE format > 1")
            }
    assert len(channels) == 2
