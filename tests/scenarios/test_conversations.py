"""Conversations and followers, in real processes."""

import os
import signal

from exagent import Agent
from exagent.testing import ScriptedModel
from tests.support import until

APP = """
    @tool(effect="idempotent")
    def note(text: str):
        log(text)
        if first_time("started"):
            wait_for("go")

    def model(request):
        last = request.messages[-1]
        if last.role == "user":
            return ToolCall("note", {"text": last.content})
        return " ".join(each.content for each in request.messages if each.role == "user")

    agent = Agent("a", FunctionModel(model), tools=[note])
"""
CHAT = "rt.conversation(agent, 'c')"


def test_a_kill_in_mid_turn_with_three_messages_queued(shared_app):
    app = shared_app
    app.deploy(APP)
    first = app.start(f"{CHAT}.chat('one')", lease=1)
    app.wait_for("started")
    chat = app.operator.conversation(Agent("a", ScriptedModel([])), "c")
    for text in ("two", "three", "four"):
        chat.send(text)
    first.kill()
    rivals = [app.start(f"{CHAT}.resume()") for _ in range(2)]
    assert "succeeded" in [each.result() for each in rivals]
    assert app.ledger == ["one", "one", "two", "three", "four"]
    answers = [each.content for each in chat.history() if each.role == "assistant" and each.content]
    assert answers == ["one", "one two", "one two three", "one two three four"]


def test_a_follower_that_is_killed_and_reconnects_misses_and_repeats_nothing(shared_app):
    app = shared_app
    app.deploy("""
        agent = Agent("a", FunctionModel(lambda request: "ok"))

        def follow(rt):
            for event in rt.events("c", after=ledger()[-1] if ledger() else None, follow=True):
                log(event.number)
    """)
    chat = app.operator.conversation(Agent("a", ScriptedModel(["ok"])), "c")
    chat.get()
    for _ in range(3):
        follower, seen = app.start("follow(rt)"), len(app.ledger)
        until(lambda: chat.chat("hi") and len(app.ledger) > seen + 20)  # noqa: B023
        os.kill(follower.pid, signal.SIGKILL)
        follower.wait()
    app.start("follow(rt)")
    numbers = [str(event.number) for event in app.operator.events("c")]
    until(lambda: len(app.ledger) >= len(numbers))
    assert app.ledger == numbers == [str(n) for n in range(1, len(numbers) + 1)]


def test_a_run_is_followed_from_another_process_until_it_is_final(shared_app):
    app = shared_app
    app.deploy(APP)
    app.start()
    app.wait_for("started")
    events = app.operator.events("r", after=2, follow=True)
    first = next(events)
    app.signal("go")
    assert [first, *events] == app.operator.events("r")[2:]
    assert app.get().status == "succeeded"
