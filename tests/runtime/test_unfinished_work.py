"""Attempts that wait for a thread, that outlive their timeout, or that return work undone."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from exagent import Done, Parallel, Pipeline, Runtime, ToolCall, ToolFailed, tool
from exagent.core.decide.tools import overdue
from exagent.runtime.execute import flights, lazy, tickets
from exagent.runtime.host import machine
from exagent.runtime.host.threads import Threads
from tests.support import results, scripted, until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def no_free_thread(monkeypatch, release):
    """The only thread is stuck in a read until `release` is set."""
    monkeypatch.setattr(machine, "_USER_THREADS", pool := Threads("only", limit=1))
    with Runtime() as rt:
        rt.call(tool(lambda: release.wait(), name="hang", effect="read", timeout=0.01, retries=0))
    return pool


def test_a_short_timeout_does_not_count_a_brief_wait_for_a_thread(rt, no_free_thread, release):
    threading.Timer(0.2, release.set).start()
    started = threading.Event()
    rt.call(tool(lambda: started.set(), name="pay", timeout=0.05))
    assert started.wait(10)


def test_a_write_that_gets_no_thread_fails_and_never_begins(rt, no_free_thread, release):
    paid = []
    run = rt.call(tool(lambda: paid.append(1), name="pay", timeout=0.05))
    assert (run.status, run.pending, "no thread" in run.detail) == ("failed", (), True)
    release.set()
    assert (rt.call(tool(lambda: 7, name="after")).output, paid) == (7, [])


def test_a_write_that_waits_for_a_thread_sees_a_cancel_from_elsewhere(
    store, no_free_thread, release, monkeypatch
):
    monkeypatch.setattr(tickets, "STALE_SECONDS", 0)
    paid = []
    with Runtime(store) as rt, Runtime(store) as other, ThreadPoolExecutor() as pool:
        running = pool.submit(rt.call, tool(lambda: paid.append(1), name="pay"), id="r")
        until(lambda: no_free_thread._calls == 2)
        other.cancel("r", by="ops")
        release.set()
        assert (running.result().status, running.result().pending, paid) == ("cancelled", (), [])


def porter(door, release):
    attempts = itertools.count()

    @tool(effect="idempotent", timeout=0.05, retries=9)
    def unlock():
        if next(attempts) == 0:
            release.wait()
        door.append("open")

    return unlock, tool(lambda: door.append("locked"), name="lock")


@pytest.mark.parametrize("where", ["an agent", "a pipeline"])
def test_a_later_write_waits_for_an_attempt_that_timed_out(rt, release, where):
    door = []
    tools = porter(door, release)
    script = [ToolCall("unlock"), ToolCall("lock"), "ok"]
    root = scripted(script, *tools) if where == "an agent" else Pipeline("p", tools)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(rt.run, root, "Go", id="r")
        until(lambda: door and sum(each.type == "check" for each in rt.events("r")) == 2)
        release.set()
        assert (running.result().status, door[-1]) == ("succeeded", "locked")


def test_the_writes_within_one_branch_of_a_fan_are_in_order_too(rt, release, monkeypatch):
    monkeypatch.setattr(overdue, "PATIENCE_MS", 1)
    run = rt.run(Parallel("fan", {"only": Pipeline("p", porter(door := [], release))}), "Go")
    assert (run.status, "locked" in door) == ("uncertain", False)


def test_a_later_write_waits_for_a_coroutine_that_outlives_its_cancellation(rt, monkeypatch):
    monkeypatch.setattr(flights, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(overdue, "PATIENCE_MS", 1)
    door, attempts, may_end = [], itertools.count(), threading.Event()

    @tool(effect="idempotent", timeout=0.02, retries=9)
    async def unlock():
        is_first = next(attempts) == 0
        while is_first and not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    run = rt.run(Pipeline("p", [unlock, tool(lambda: door.append("locked"), name="lock")]), "Go")
    may_end.set()
    assert (run.status, door) == ("uncertain", [])


@pytest.mark.parametrize("then", ["it ends", "a person vouches"])
def test_after_a_while_the_run_stops_as_uncertain(rt, release, monkeypatch, then):
    monkeypatch.setattr(overdue, "PATIENCE_MS", 1)
    door = []
    run = rt.run(Pipeline("p", porter(door, release)), "Go")
    assert (run.status, run.pending[0].tool, "locked" in door) == ("uncertain", "unlock", False)
    if then == "it ends":
        release.set()
    else:
        rt.resolve(run.pending[0].id, Done(), by="ops")
    until(lambda: rt.get(run.id).status == "ready")
    assert (rt.resume(run.id).pending, door[-1]) == ((), "locked")


def test_a_turn_does_not_end_while_its_write_still_runs(rt, release, monkeypatch):
    monkeypatch.setattr(overdue, "PATIENCE_MS", 1)
    chat = rt.conversation(scripted([ToolCall("unlock"), "ok"], *porter([], release)))
    assert chat.chat("Go").status == "uncertain"
    release.set()
    until(lambda: not rt.pending())
    assert chat.resume().output == "ok"


@dataclasses.dataclass
class Receipt:
    mail: object


LAZY = ["coroutine", "task", "future", "map", "generator", "async generator", "iterable"]


@pytest.mark.parametrize("how", [*LAZY, "list", "field", "namespace"])
def test_what_is_returned_lazily_is_done_before_it_counts(how):
    sent = []

    async def post():
        sent.append(1)

    async def posts():
        yield await post()

    class Pages:
        def __iter__(self):
            yield sent.append(1)

    async def send():
        return {
            "coroutine": post,
            "task": lambda: asyncio.ensure_future(post()),
            "future": lambda: pool.submit(sent.append, 1),
            "map": lambda: map(sent.append, [1]),
            "generator": lambda: (post() for _ in "a"),
            "async generator": posts,
            "iterable": Pages,
            "namespace": lambda: types.SimpleNamespace(mail=collections.deque([post()])),
            "list": lambda: {"all": [post()]},
            "field": lambda: Receipt(post()),
        }[how]()

    with Runtime() as rt, ThreadPoolExecutor() as pool:
        ((status, content),) = results(rt.run(scripted([ToolCall("send"), "ok"], send), "Go"))
        assert (status, sent, "omitted" in str(content)) == ("succeeded", [1], False)


def test_a_write_whose_iterator_fails_or_never_ends_is_unknown(monkeypatch):
    monkeypatch.setattr(lazy, "MAX_ITEMS", 10)
    failing, endless = (lambda: (1 / n for n in (1, 0))), (lambda: (n for n in itertools.count()))
    with Runtime() as rt:
        assert {rt.call(tool(each, name="send")).status for each in (failing, endless)} == {
            "uncertain"
        }
        assert rt.call(tool(endless, name="look", effect="read")).reason == "result_omitted"


def test_a_write_that_was_resolved_as_done_and_then_says_otherwise_is_asked_about(rt):
    release = threading.Event()

    @tool(timeout=0.05)
    def pay():
        release.wait(60)
        raise ToolFailed("Nothing was paid.")

    run = rt.call(pay)
    rt.resolve(run.pending[0].id, Done("paid"), by="ops")
    assert (rt.resume(run.id).output, rt.pending()) == ("paid", [])
    release.set()
    (request,) = until(rt.pending)
    assert (request.run_id, request.tool) == (run.id, "pay")
