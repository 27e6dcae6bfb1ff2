"""One worker for many namespaces, labels, usage and erasing."""

import asyncio
import time
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from exagent import (
    Agent,
    Context,
    Done,
    InvalidInput,
    ModelResponse,
    NotAuthorized,
    Price,
    Pruned,
    Runtime,
    ToolCall,
    Usage,
    tool,
)
from exagent.journal import MemoryStore, export
from exagent.runtime.api import attention, erase, labelled
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import scripted, until

pay = tool(lambda: "paid", name="pay", approval=True, max_usd=2)
asks = scripted([ToolCall("pay"), "done"], pay)


def reply(request):
    return ModelResponse("Hi.", usage=Usage(input_tokens=1000, output_tokens=500))


hello = Agent("hello", FunctionModel(reply, name="small", price=Price("1.000001", 2)))
COST = Decimal("0.002000001")


def ids(items):
    return [getattr(each, "run_id", None) or each.id for each in items]


# Workers


def test_one_worker_serves_every_namespace_or_those_that_are_named(store, bank):
    @tool
    def note(ctx: Context):
        bank.append(ctx.namespace)

    with Runtime(store, agents=[note, hello]) as rt:
        for name in "abc":
            rt.scoped(name).submit(note, {}, id="the same")
        rt.scoped("d").submit(note, {}, at=timedelta(milliseconds=1))
        rt.scoped("e").submit(note, {}, at=timedelta(hours=1))
        (chat := rt.scoped("f").conversation(hello, "c")).send("Hello")
        assert rt.work(until_idle=True) == 0
        assert (rt.work(namespaces=["a", "c"], until_idle=True), sorted(bank)) == (2, ["a", "c"])
        rt.work(namespaces="*", until_idle=True)
        assert (sorted(bank), chat.get().turns, rt.namespaces()) == ([*"abcd"], 1, [*"abcdef"])


def test_a_tenant_with_a_backlog_does_not_keep_the_others_waiting(store, bank):
    @tool
    async def note(ctx: Context):
        bank.append(ctx.namespace)

    with Runtime(store, agents=[note]) as rt:
        for name in ["big"] * 12 + ["small", "tiny"] * 2:
            rt.scoped(name).submit(note, {})
        rt.work(namespaces="*", concurrency=1, until_idle=True)
    assert Counter(bank[:6]) == {"big": 2, "small": 2, "tiny": 2}
    assert len(bank) == 16


def test_per_namespace_limits_the_places_of_each(store):
    at_work, most = Counter(), Counter()

    @tool
    async def slow(ctx: Context):
        at_work[name := ctx.namespace] += 1
        most[name] = max(most[name], at_work[name])
        while len(most) < 2 or min(most.values()) < 2:
            await asyncio.sleep(0.01)
        at_work[name] -= 1

    with Runtime(store, agents=[slow]) as rt:
        for name in "ab" * 5:
            rt.scoped(name).submit(slow, {})
        assert rt.work(namespaces="*", per_namespace=2, until_idle=True) == 10
    assert most == {"a": 2, "b": 2}


def test_an_idle_worker_asks_one_question_however_many_tenants_there_are(store):
    with Runtime(store, agents=[hello]) as rt:
        for number in range(20):
            rt.scoped(f"t{number}").run(hello, "Go")
        store.take = None
        assert rt.work(namespaces="*", until_idle=True) == 0


def test_a_worker_for_all_counts_as_serving_each(store):
    with Runtime(store, agents=[hello]) as rt:

        class Seen:
            def is_set(self):
                return any(it.agents_in("acme") == ["hello"] for it in store.processes())

        assert rt.work(namespaces="*", stop=Seen()) == 0


@pytest.mark.parametrize(
    "options", [{"namespaces": []}, {"namespaces": None}, {"per_namespace": 0}]
)
def test_a_worker_refuses_what_would_serve_nobody(options):
    with Runtime(agents=[hello]) as rt, pytest.raises(InvalidInput, match="namespace"):
        rt.work(until_idle=True, **options)


# Labels


def test_labels_filter_runs_newest_first_with_the_other_filters_and_pages(rt, monkeypatch):
    monkeypatch.setattr(labelled, "PAGE", 2)
    for n in range(8):
        start = rt.submit if n == 6 else rt.run
        start(
            asks if n % 4 == 0 else hello, "Go", id=f"r{n}", labels={"user": n % 2, "plan": "pro"}
        )
    rt.run(hello, "Go", labels={"user": "00"})
    rt.scoped("other").run(hello, "Go", labels={"user": "0"})
    rt.cancel("r4", by="ops")
    even = {"plan": "pro", " user": "0 "}
    assert ids(rt.runs(labels=even)) == ["r6", "r4", "r2", "r0"]
    assert ids(rt.runs(labels=even, after="r6", limit=2)) == ["r4", "r2"]
    assert ids(rt.runs(labels=even, agent="hello")) == ["r6", "r2"]
    assert ids(rt.runs(labels=even, status="succeeded")) == ["r2"]
    assert ids(rt.runs(labels=even, status=["ready", "cancelled", "needs_human"])) == [
        "r6",
        "r4",
        "r0",
    ]
    assert rt.runs(labels={"user": 1, "plan": "free"}) == []
    assert rt.runs(status="ready")[0].labels == rt.get("r6").labels == {"user": "0", "plan": "pro"}


@pytest.mark.parametrize("few", [0, 100])
def test_labels_filter_what_needs_attention(rt, monkeypatch, few):
    monkeypatch.setattr(attention, "FEW_RUNS", few)
    for user in ("u7", "u8"):
        rt.run(asks, "Go", id=f"{user} asks", labels={"user": user})
        rt.run(scripted([]), "Go", id=f"{user} fails", labels={"user": user})
        rt.run(hello, "Go", labels={"user": user})
    first, second = rt.attention(labels={"user": "u7"})
    assert ids([first, second]) == ["u7 asks", "u7 fails"]
    assert rt.attention(labels={"user": "u7"}, after=first.id) == [second]
    until(lambda: rt.attention(labels={"user": "u7"}, failed_within=timedelta(0)) == [first])


def test_turns_inherit_labels_and_a_later_handle_can_change_one(rt):
    rt.conversation(hello, "c", labels={"user": "u7", "plan": "free"}).chat("1")
    rt.conversation(hello, "c", labels={"plan": "pro"}).chat("2")
    rt.session("s", participants=[hello], labels={"user": "u7"}).run_agents(max_turns=1)
    found = [(it.parent, it.labels.get("plan")) for it in rt.runs(labels={"user": "u7"})]
    assert found == [("s", None), ("c", "pro"), ("c", "free")]


@pytest.mark.parametrize(
    "labels", [["u7"], {"user": None}, {"": "x"}, {"a": "\t"}, dict.fromkeys("abcdefghijk", "x")]
)
def test_labels_that_make_no_sense_are_refused(labels):
    with Runtime() as rt, pytest.raises(InvalidInput, match="label"):
        rt.run(hello, "Go", labels=labels)


# Usage


def spend(rt):
    rt.scoped("a").run(hello, "Go", id="1", labels={"user": "u7"})
    rt.scoped("a").run(hello, "Go", id="2")
    rt.scoped("b").run(hello, "Go", id="3", labels={"user": "u8"})
    (request,) = (b := rt.scoped("b")).call(pay, id="4", labels={"user": "u7"}).pending
    b.approve(request.id, by="ann")
    b.resume("4")


def totals(rt, field, by=None, **options):
    rows = rt.usage(by=[by or field], **options)
    return {getattr(row, field): (row.runs, row.usage.usd) for row in rows}


def test_usage_adds_up_by_each_group_and_survives_a_prune(rt):
    spend(rt)
    assert [(it.id, it.usage.tokens, it.usage.usd) for it in rt.scoped("a").runs(limit=1)] == [
        ("2", 1500, COST)
    ]
    rt.scoped("a").prune(older_than=timedelta(0))
    assert totals(rt, "namespace") == {"a": (2, 2 * COST), "b": (2, COST + 2)}
    assert totals(rt, "agent") == {"hello": (3, 3 * COST), "pay": (1, 2)}
    assert totals(rt, "model") == {None: (1, 2), "small": (3, 3 * COST)}
    assert totals(rt, "label", "label:user") == {
        None: (1, COST),
        "u7": (2, COST + 2),
        "u8": (1, COST),
    }
    assert totals(rt, "namespace", labels={"user": "u8"}) == {"b": (1, COST)}
    assert totals(rt.scoped("a"), "namespace") == {"a": (2, 2 * COST)}
    (whole,), (first, *_) = rt.usage(), rt.usage(by=["namespace", "agent", "day"])
    assert (whole.runs, whole.usage.steps, whole.usage.tool_calls, whole.usage.tokens) == (
        4,
        3,
        1,
        4500,
    )
    assert abs(first.day - datetime.now(UTC).date()) <= timedelta(days=1)


def test_usage_is_limited_to_whole_days(rt):
    spend(rt)
    day = rt.usage(by="day")[-1].day
    midnight, one = datetime(day.year, day.month, day.day, tzinfo=UTC), timedelta(days=1)
    found = [
        bool(rt.usage(**each))
        for each in (
            {"since": day, "until": day + one},
            {"since": 30 * one},
            {"since": midnight + one / 2, "until": midnight + one / 2},
            {"since": day + one},
            {"since": day, "until": midnight},
        )
    ]
    assert found == [True, True, True, False, False]


def test_a_run_that_stops_many_times_counts_once(rt):
    run = rt.run(asks, "Go", labels={"user": "u7"})
    rt.approve(run.pending[0].id, by="ann")
    used = rt.resume(run.id).usage
    ((row,), (info,)) = rt.usage(by="label:user"), rt.runs()
    assert (row.runs, row.usage.steps, row.usage.tokens, info.usage.steps) == (1, 2, used.tokens, 2)


@pytest.mark.parametrize(
    "options", [{"by": ["user"]}, {"by": ["label:a", "label:b"]}, {"since": "2027-01-01"}]
)
def test_a_question_that_usage_cannot_answer_is_refused(options):
    with Runtime() as rt, pytest.raises(InvalidInput):
        rt.usage(**options)


def test_an_export_carries_the_usage_of_pruned_runs_and_importing_it_twice_adds_nothing(rt, store):
    spend(rt)
    rt.scoped("a").prune("1")
    rt.scoped("a").prune("2", forget=True)
    by = ["namespace", "day", "model", "label:user"]
    for namespace, source in ((None, rt), ("a", rt.scoped("a"))):
        lines, copy = list(export.export_lines(store, namespace, print)), MemoryStore()
        for _ in range(2):
            list(export.restore(copy, export.read_lines(lines)))
        with Runtime(copy) as moved:
            assert moved.usage(by=by) == source.usage(by=by)


# Erasing


def test_erasing_a_run_keeps_its_id_and_its_amounts_but_not_its_labels(rt, bank):
    spend(rt)
    rt.scoped("a").prune("1")
    erased = [rt.scoped(namespace).erase(id, by="dpo") for namespace, id in ("a1", "b4", "b4")]
    assert [(it.runs, it.has_removed_record) for it in erased] == [
        ((), False),
        (("4",), True),
        ((), False),
    ]
    assert totals(rt, "label", "label:user") == {None: (3, 2 * COST + 2), "u8": (1, COST)}
    assert rt.scoped("b").runs(labels={"user": "u7"}) == []
    with pytest.raises(Pruned):
        rt.scoped("b").call(pay, id="4")


def test_erasing_a_conversation_leaves_nothing_of_it_in_the_files(tmp_path):
    with Runtime(tmp_path / "runs.db") as rt:
        chat = rt.conversation(hello, "c", labels={"user": "SECRET"}, context={"name": "SECRET"})
        first = chat.chat("SECRET before the reset")
        chat.reset()
        second, kept = chat.chat("SECRET"), rt.conversation(hello, "c/").chat("Another")
        queued = chat.send("SECRET queued"), chat.send("SECRET later", at=timedelta(days=1))
        erased = rt.erase("c", by="dpo")
        assert (erased.kind, erased.runs, erased.queued) == (
            "conversation",
            (first.id, second.id),
            queued,
        )
        assert (ids(rt.runs()), rt.usage()[0].runs) == ([kept.id], 3)
        with pytest.raises(Pruned):
            chat.chat("Again")
    files = [path for path in Path(tmp_path).iterdir() if path.is_file()]
    assert files
    assert not any(b"SECRET" in path.read_bytes() for path in files)


def test_erase_finishes_what_a_prune_of_a_conversation_has_left_and_takes_sessions_too(rt):
    turn = rt.conversation(hello, "c").chat("Hello")
    rt.prune("c")
    turns = rt.session("s", participants=[hello]).run_agents(max_turns=2)
    assert rt.erase("c", by="dpo").runs == (turn.id,)
    assert (rt.erase("s", by="dpo").runs, rt.runs()) == ((*ids(turns),), [])


def test_erase_takes_more_turns_than_fill_a_page(rt, monkeypatch):
    monkeypatch.setattr(erase, "PAGE", 4)
    chat = rt.conversation(hello, "c", labels={"user": "u7"})
    turns = [chat.chat("Hello") for _ in range(11)]
    assert (rt.erase("c", by="dpo").runs, rt.runs()) == ((*ids(turns),), [])
    assert [(row.label, row.runs) for row in rt.usage(by=["label:user"])] == [(None, 11)]


def test_erase_says_what_is_in_the_way_and_removes_nothing(rt):
    @tool
    def wire():
        raise OSError("The line has dropped.")

    chat = rt.conversation(scripted([ToolCall("wire"), "done"], wire), "c")
    turn = chat.chat("Pay.")
    with pytest.raises(InvalidInput, match="is uncertain: cancel it first"):
        rt.erase("c", by="dpo")
    chat.abort()
    (request,) = rt.pending("c")
    with pytest.raises(InvalidInput, match=f"whether wire .* resolve request {request.id}"):
        rt.erase("c", by="dpo")
    rt.resolve(request.id, Done("sent"), by="ops")
    with pytest.raises(InvalidInput, match="It is a turn of 'c'"):
        rt.erase(turn.id, by="dpo")
    assert (chat.history()[0].content, rt.erase("c", by="dpo").runs) == ("Pay.", (turn.id,))


def test_authorize_is_asked_before_erasing_and_sees_the_labels(store):
    with Runtime(store, authorize=lambda actor, action, run: run.labels["user"] == actor) as rt:
        rt.conversation(hello, "c", labels={"user": "u7"}).chat("Hello")
        with pytest.raises(NotAuthorized, match="may not erase"):
            rt.erase("c", by="u8")
        assert rt.erase("c", by="u7").has_removed_record


@pytest.mark.parametrize("labels", [None, {"user": "u7"}])
def test_runs_are_selected_by_agent_and_by_when_they_were_created(rt, labels):
    agents = [Agent(name, ScriptedModel(["Hi"])) for name in ("a", "b")]
    times = []
    for number in range(6):
        times.append(datetime.now(UTC))
        time.sleep(0.003)
        (rt.run if number % 3 else rt.submit)(
            agents[number % 2], "Go", id=str(number), labels=labels
        )
        time.sleep(0.003)

    def ids(**filters):
        return "".join(each.id for each in rt.runs(labels=labels, **filters))

    assert ids(since=times[2], until=times[5]) == "432"
    assert ids(since=times[1], agent="b") == "531"
    assert ids(since=times[1], status="ready") == "3"
    assert ids(since=timedelta(hours=1), after="4", limit=2) == "32"
    assert ids(until=timedelta(hours=1)) == ids(since=date(9999, 1, 1)) == ids(agent="c") == ""
    assert ids(since=datetime.min, until=date.max) == "543210"
    with pytest.raises(InvalidInput, match="since must be a date"):
        ids(since="yesterday")
