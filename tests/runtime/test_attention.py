"""The one list of what will not move by itself, and what workers come back to."""

import threading
from contextlib import closing
from datetime import timedelta
from itertools import pairwise

import pytest

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    Context,
    Done,
    InvalidInput,
    ModelUnavailable,
    NotFound,
    Parallel,
    Runtime,
    ToolCall,
    ToolFailed,
    tool,
)
from exagent.journal import MemoryStore, SQLiteStore
from exagent.journal.postgres import PostgresStore
from exagent.testing import FunctionModel, TestClock
from tests.conftest import assert_sound
from tests.support import scripted

DAY = 24 * 3600


@pytest.fixture
def clock():
    with TestClock() as clock:
        yield clock


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, clock, tmp_path):
    if request.param == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres").url(), clock=clock)
    elif request.param == "sqlite":
        store = SQLiteStore(tmp_path / "runs.db", clock=clock)
    else:
        store = MemoryStore(clock=clock)
    with closing(store):
        yield store
        assert_sound(store)


def raising(error):
    def call(request=None):
        raise error

    return call


gated = tool(lambda: "paid", name="pay", approval=True)
lost = tool(raising(ConnectionError()), name="lost")
refused = tool(raising(ToolFailed("no")), name="refused")


def work(store, *agents, **options):
    with Runtime(store, agents=agents, **options) as rt:
        rt.work(until_idle=True)


def test_every_kind_is_listed_with_its_next_step_in_pages_until_it_is_dealt_with(rt, store, clock):
    same = tool(lambda: 1, name="same", effect="read")
    starts = {
        "failed": lambda id: rt.call(refused, id=id),
        "no_worker": lambda id: rt.submit(same, {}, id=id),
        "approval": lambda id: rt.call(gated, id=id),
        "exhausted": lambda id: rt.call(same, id=id, budget=Budget(tool_calls=0)),
        "uncertain": lambda id: rt.call(lost, id=id),
        "outage": lambda id: rt.run(
            Agent("a", FunctionModel(raising(ModelUnavailable("401", transient=False)))),
            "Go",
            id=id,
        ),
        "no_progress": lambda id: rt.run(scripted([ToolCall("same")] * 9, same), "Go", id=id),
        "cannot_resume": lambda id: rt.submit(scripted(["1"], output=int), "Go", id=id),
    }
    for kind, start in starts.items():
        start(kind)
        clock.advance(1)
    rt.call(same, id="done")
    rt.scoped("other").call(refused)
    work(store, scripted(["1"]))
    assert "no_worker" not in [each.kind for each in rt.attention()]
    clock.advance(601)
    with Runtime(store, agents=[scripted(["1"])]) as other:
        items = other.attention()
    kinds = [*list(starts)[2:], "failed"]
    assert [(each.kind, each.run_id) for each in items][:7] == [(kind, kind) for kind in kinds]
    assert {each.run_id for each in items[7:]} == {"no_worker", "cannot_resume"}
    by_kind = {each.kind: each for each in items}
    assert by_kind["approval"].request == rt.get("approval").pending[0]
    assert by_kind["exhausted"].next_step.startswith("exagent extend exhausted --tool-calls")
    assert by_kind["failed"].next_step.count("exagent retry failed") == 1
    assert "DefinitionChanged: The output type" in by_kind["cannot_resume"].detail
    assert [each.kind for each in items if each.due_at] == ["outage"]

    paged = rt.attention(limit=1)
    while page := rt.attention(after=paged[-1].id, limit=2):
        paged += page
    assert (paged, rt.attention("exhausted"), rt.attention("done")) == (items, [items[1]], [])

    work(store, scripted(["1"], output=int))
    for id in starts:
        rt.cancel(id, by="ops")
    (left,) = rt.attention()
    assert (left.kind, "only records" in left.next_step) == ("uncertain", True)


def test_a_failure_is_listed_only_while_it_is_recent(rt, clock):
    rt.call(refused, id="r")
    clock.advance(6 * DAY)
    assert (len(rt.attention()), rt.attention(failed_within=timedelta(days=1))) == (1, [])
    clock.advance(2 * DAY)
    assert (rt.attention(), len(rt.attention(failed_within=timedelta.max))) == ([], 1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"after": "r"}, InvalidInput),
        ({"failed_within": 7}, InvalidInput),
        ({"limit": 0}, InvalidInput),
        ({"run_id": "typo"}, NotFound),
    ],
)
def test_a_mistake_is_not_taken_for_an_empty_list(options, error):
    with Runtime() as rt, pytest.raises(error):
        rt.attention(**options)


def test_a_write_that_an_earlier_turn_left_unknown_is_listed_for_its_conversation(rt):
    def model(request):
        return ToolCall("lost") if len(request.messages) == 1 else "ok"

    chat = rt.conversation(Agent("a", FunctionModel(model), tools=[lost]), "chat")
    (request,) = chat.chat("Pay").pending
    chat.abort()
    assert chat.chat("Hello").output == "ok"
    assert [(each.request, each.parent) for each in rt.attention("chat")] == [(request, "chat")]
    assert rt.pending("chat") == [request]


@pytest.mark.parametrize(
    "outage", [ModelUnavailable("401", transient=False), ModelUnavailable("429", retry_after=90)]
)
def test_workers_come_back_to_any_outage_with_backoff(rt, store, clock, outage):
    asked = []

    def model(request):
        asked.append(clock() // 1000)
        return "ok" if len(asked) == 8 else raising(outage)()

    agent = Agent("a", FunctionModel(model))
    rt.run(agent, "Go", id="r")
    for _ in range(7):
        (item,) = rt.attention()
        clock.advance(item.due_at.timestamp() - clock() / 1000 - 20)
        work(store, agent)
        clock.advance(20.01)
        work(store, agent)
    minutes = [(b - a) // 60 for a, b in pairwise(asked)]
    assert (rt.get("r").output, minutes) == ("ok", [1, 2, 4, 8, 15, 15, 15])


@pytest.mark.parametrize("first", [ConnectionError(), NOT_DONE])
@pytest.mark.parametrize("is_a_child", [False, True])
def test_workers_come_back_to_a_reconciler_that_may_yet_find_the_write(
    rt, store, clock, first, is_a_child
):
    attempts, findings = [], [first, first, Done("receipt")]

    @tool
    def pay():
        attempts.append(1)
        raise ConnectionError

    @pay.reconcile(settle=DAY)
    def find():
        finding = findings.pop(0)
        return raising(finding)() if isinstance(finding, Exception) else finding

    @tool(effect="read")
    async def parent(ctx: Context):
        return await ctx.run(pay, {})

    root = parent if is_a_child else pay
    assert rt.call(root, id="r").status == "uncertain"
    for _ in range(2):
        clock.advance(121)
        work(store, root)
    assert (rt.get("r").output, attempts) == ("receipt", [1])


def test_an_alarm_for_one_branch_does_not_restart_another_that_makes_no_progress(store, clock):
    calls = []
    same = tool(lambda: calls.append(1), name="same", effect="read")
    down = Agent("down", FunctionModel(raising(ModelUnavailable("401", transient=False))))
    fan = Parallel("fan", [down, scripted([ToolCall("same")] * 20, same)])
    with Runtime(store) as rt:
        rt.run(fan, "Go")
    clock.advance(61)
    work(store, fan)
    assert len(calls) == 5


def test_a_worker_serves_in_the_order_in_which_work_became_due(rt, store, clock):
    served = []
    agent = Agent(
        "a", FunctionModel(lambda request: served.append(request.messages[-1].text) or "ok")
    )
    chat = rt.conversation(agent, "chat")
    for act in (
        lambda: rt.run(agent, "oldest", id="oldest", budget=Budget(steps=0)),
        lambda: chat.send("first turn"),
        lambda: rt.submit(agent, "submitted"),
        lambda: chat.send("second turn"),
        lambda: rt.extend("oldest", Budget(steps=1), by="ops"),
    ):
        act()
        clock.advance(1)
    with Runtime(store, agents=[agent]) as worker:
        worker.work(until_idle=True, concurrency=1)
    assert served == ["first turn", "submitted", "oldest", "second turn"]


def test_a_write_that_waits_for_an_overdue_call_shows_the_budget_that_its_retry_lacks(rt):
    go_on = threading.Event()
    slow = tool(
        lambda: go_on.wait(), name="slow", effect="idempotent", timeout=0.05, concurrent=True
    )
    after = tool(lambda: 1, name="after", concurrent=True)
    agent = scripted([[ToolCall("slow"), ToolCall("after")], "ok"], slow, after)
    try:
        rt.run(agent, "Go", budget=Budget(effects=1))
        assert [each.kind for each in rt.attention()] == ["exhausted"]
    finally:
        go_on.set()
