import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import exagent
from exagent import (
    Agent,
    AsyncRuntime,
    Context,
    ExAgentError,
    InvalidInput,
    NotFound,
    Pruned,
    RunBusy,
    RunConflict,
    Runtime,
    ToolCall,
    tool,
)
from exagent.journal.store import Key
from exagent.primitives import CLAIM, GUEST, OWNER
from exagent.testing import FunctionModel
from tests.support import results, scripted

ECHO = Agent("echo", FunctionModel(lambda request: request.messages[0].content))
GATED = tool(lambda: "paid", name="pay", approval=True)


def test_the_blocking_api_works_twice_from_threads_and_inside_a_running_loop(rt):
    async def in_a_loop():
        return rt.run(ECHO, "a").output + exagent.run(ECHO, "b").output

    assert [asyncio.run(in_a_loop()) for _ in range(2)] == ["ab"] * 2
    prompts = [f"p{n}" for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: rt.run(ECHO, prompt).output, prompts)) == prompts


def test_a_known_id_gives_its_run_or_a_conflict(rt):
    run = rt.run(ECHO, "hi", id="r", context={"a": 1, "b": 2})
    assert rt.run(ECHO, "hi", id=" r\n", context={"b": 2, "a": 1}) == run == rt.get("r")
    for other, what in [
        (lambda: rt.run(ECHO, "ho", id="r", context=run.context), "input"),
        (lambda: rt.run(ECHO, "hi", id="r"), "context"),
        (lambda: rt.run(scripted([]), "hi", id="r", context=run.context), "agent"),
    ]:
        with pytest.raises(RunConflict, match=what):
            other()
    for unknown in (rt.get, rt.resume, rt.events, rt.pending):
        with pytest.raises(NotFound):
            unknown("typo")


def test_a_call_runs_once_for_its_id(rt):
    paid = []

    def pay(cents: int):
        paid.append(cents)
        return len(paid)

    assert [rt.call(pay, {"cents": 5}, id="c").output for _ in range(2)] == [1, 1]
    run = rt.call(pay, {"cents": "five"})
    assert (run.reason, paid) == ("validation_error", [5])
    run = rt.call(GATED, id="g")
    rt.deny(run.pending[0].id, by="ops")
    assert rt.call(GATED, id="g").reason == "denied"


def test_a_run_with_a_live_owner_is_busy(rt):
    entered, release = threading.Event(), threading.Event()
    act = tool(lambda: (entered.set(), release.wait(60))[1], name="act")
    with ThreadPoolExecutor() as pool:
        owner = pool.submit(rt.call, act, id="r")
        entered.wait(60)
        with pytest.raises(RunBusy):
            rt.resume("r")
        waiter = pool.submit(rt.resume, "r", wait=True)
        release.set()
        assert waiter.result() == owner.result()


def test_context_is_hidden_from_the_model_and_deps_are_made_from_it(store):
    requests = []

    def model(request):
        requests.append(request)
        return "done" if request.step == 2 else ToolCall("who", {"n": request.step})

    def who(ctx: Context, n: int):
        seen = [ctx.run_id, ctx.context["tenant"], ctx.deps]
        with pytest.raises(TypeError):
            ctx.context["tenant"] = "changed"
        return seen[0], seen[1] == "secret", seen[2]

    def instructions(ctx):
        return f"Serve {ctx.deps}."

    agent = Agent("a", FunctionModel(model), instructions=instructions, tools=[who])
    with Runtime(store, deps=lambda context: len(context["tenant"])) as rt:
        run = rt.run(agent, "go", id="r", context={"tenant": "secret"})
    assert results(run) == [("succeeded", ["r", True, 6])] * 2
    assert ("secret" in repr(requests), requests[2].instructions) == (False, "Serve 6.")


def test_instructions_that_raise_fail_the_run(rt):
    assert rt.run(scripted(["done"], instructions=lambda ctx: 1 / 0), "").reason == "hook_error"


def test_namespaces_cannot_see_each_other(rt):
    with rt.scoped("other") as other:
        theirs = other.call(GATED, id="r")
    assert (rt.runs(), rt.pending(), rt.prune(older_than=timedelta(0))) == ([], [], [])
    with pytest.raises(NotFound):
        rt.approve(theirs.pending[0].id, by="ops")
    assert (rt.run(ECHO, "mine", id="r").output, other.get("r")) == ("mine", theirs)


def test_a_run_is_resumed_with_the_definition_that_drove_it(rt):
    def pay_for(tenant):
        return tool(lambda: tenant, name="pay", approval=True)

    for tenant in "AB":
        run = rt.call(pay_for(tenant), id=tenant)
        rt.approve(run.pending[0].id, by="ops")
    with pytest.raises(RunConflict):
        rt.call(pay_for("B"), id="A", context={"tenant": "B"})
    assert [rt.resume(tenant).output for tenant in "AB"] == ["A", "B"]


def test_closing_an_async_runtime_waits_a_little_for_a_write_that_timed_out(store):
    async def main():
        release = threading.Event()
        async with AsyncRuntime(store) as rt:
            await rt.call(tool(lambda: release.wait(60), name="pay", timeout=0.05), id="r")
            asyncio.get_running_loop().call_later(0.05, release.set)

    asyncio.run(main())
    with Runtime(store) as rt:
        assert rt.get("r").status == "ready"


def test_runs_and_requests_are_filtered_and_paged(rt):
    for n in range(5):
        rt.call(GATED, id=f"gated{n}")
        rt.run(ECHO, "hi", id=f"echo{n}")

    def ids(**query):
        return [run.id for run in rt.runs(**query)]

    assert ids(limit=3) == ["echo4", "gated4", "echo3"]
    assert ids(after="gated1", status=["Succeeded", "needs_human"]) == ["echo0", "gated0"]
    assert ids(agent="pay", limit=1) == ids(status="needs_human", limit=1) == ["gated4"]
    assert (len(rt.pending("gated2")), rt.pending(tool="x"), rt.pending(kind="question")) == (
        1,
        [],
        [],
    )
    seen, after = [], None
    while page := rt.pending(limit=2, after=after):
        seen += [rt.approve(request.id, by="ops").id for request in page]
        after = page[-1].id
    assert sorted(seen) == [f"gated{n}" for n in range(5)]


def test_events_are_numbered_without_gaps(rt):
    entries = rt.events(rt.run(ECHO, "hi", id="r").id)
    assert [entry.number for entry in entries] == list(range(1, len(entries) + 1))
    assert (entries[0].type, rt.events("r", after=3)) == ("create", entries[3:])


def test_a_turn_takes_two_commits(rt):
    def commits(turns):
        calls = [ToolCall("act", {"n": n}) for n in range(turns)]
        run = rt.run(scripted([*calls, "done"], tool(lambda n: n, name="act")), "go")
        return rt.events(run.id)[-1].revision

    assert commits(7) - commits(2) == 10


def test_prune_takes_only_settled_final_runs_and_leaves_tombstones(rt):
    rt.run(ECHO, "hi", id="finished")
    rt.call(GATED, id="waiting")
    rt.call(tool(lambda: 1 / 0, name="crash"), id="unknown")
    rt.cancel("unknown", by="ops")
    assert (rt.prune(older_than=timedelta(hours=1)), rt.prune("waiting")) == ([], [])
    assert (rt.prune(older_than=timedelta(0)), len(rt.runs())) == (["finished"], 2)
    for redelivered in (lambda: rt.run(ECHO, "hi", id="finished"), lambda: rt.get("finished")):
        with pytest.raises(Pruned):
            redelivered()
    assert rt.prune(older_than=timedelta(0), forget=True) == ["finished"]
    assert rt.run(ECHO, "new", id="finished").output == "new"


def test_cancelling_the_caller_lets_a_write_finish_and_records_it(store):
    async def main():
        entered, release = asyncio.Event(), asyncio.Event()

        async def pay():
            entered.set()
            await release.wait()
            return "receipt"

        async with AsyncRuntime(store) as rt:
            caller = asyncio.create_task(rt.call(pay, id="r"))
            await entered.wait()
            caller.cancel()
            await asyncio.wait([caller])
            assert (await rt.get("r")).status == "ready"
            release.set()
            await asyncio.sleep(0)
            return await rt.resume("r")

    assert asyncio.run(main()).output == "receipt"


def test_closing_leaves_a_run_ready_and_tells_its_caller(store):
    entered = threading.Event()

    @tool(effect="read")
    async def act():
        entered.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor() as pool, Runtime(store) as rt:
        caller = pool.submit(rt.call, act, id="r")
        entered.wait(60)
    for call in (caller.result, lambda: rt.get("r")):
        with pytest.raises(ExAgentError, match="closed"):
            call()
    with Runtime(store) as rt:
        assert rt.get("r").status == "ready"


def test_an_async_tool_that_waits_for_its_own_runtime_gets_an_error_and_no_deadlock(rt):
    @tool(effect="read", retries=0)
    async def act():
        return rt.runs()

    assert "its own Runtime" in rt.call(act).detail


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda rt: rt.run(ECHO, None), "prompt must be text"),
        (lambda rt: rt.run(GATED, "hi"), "use call"),
        (lambda rt: rt.run(ECHO, "hi", id=""), "run id must be"),
        (lambda rt: rt.run(ECHO, "hi", id="a\0"), "run id must be"),
        (lambda rt: rt.run(ECHO, "hi", budget={"steps": 1}), "must be a Budget"),
        (lambda rt: rt.run(ECHO, "hi", bugdet=None), "no option 'bugdet'"),
        (lambda rt: rt.run(ECHO, "hi", context={"a": "x" * 300_000}), "limit is 262144"),
        (lambda rt: rt.run(ECHO, "x" * (33 << 20)), "limit is 33554432"),
        (lambda rt: rt.run(ECHO, "hi", deadline=5), "datetime or a timedelta"),
        (lambda rt: rt.runs(status="done"), "one of ready"),
        (lambda rt: Runtime(lease=0), "lease"),
        (lambda rt: Runtime(""), "empty"),
        (lambda rt: Runtime("mysql://user:secret@127.0.0.1/db"), "no store for mysql: URLs"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(rt, call, cause):
    with pytest.raises(InvalidInput, match=cause):
        call(rt)
    assert rt.runs() == []


def test_the_core_and_the_runtime_import_nothing_that_they_do_not_need():
    code = (
        "import sys, exagent.core; print({'asyncio', 'apsw', 'socket'} & set(sys.modules));"
        "from exagent import *; print({'pydantic', 'openai', 'genai_prices'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\nset()\n"


def test_a_retry_waits_for_the_write_that_its_first_caller_gave_up_on(store):
    async def main():
        started, may_end, writes = asyncio.Event(), asyncio.Event(), []

        async def write():
            started.set()
            writes.append(await may_end.wait())

        async with AsyncRuntime(store) as rt:
            first = asyncio.create_task(rt.call(write, id="r"))
            await started.wait()
            first.cancel()
            await asyncio.wait([first])
            asyncio.get_running_loop().call_later(0.2, may_end.set)
            return (await rt.call(write, id="r", wait=True)).status, writes

    assert asyncio.run(main()) == ("succeeded", [True])


def test_none_never_picks_the_dangerous_meaning(rt):
    rt.run(ECHO, "hi", id="kept")
    rt.conversation(ECHO, id="c", context={"user": "ann"}).chat("hi")
    for mistake in (
        lambda: Runtime(None),
        lambda: exagent.run(ECHO, "hi", id="ticket-42"),
        rt.prune,
        lambda: rt.prune(None),
        lambda: rt.prune(None, older_than=timedelta(0)),
        lambda: rt.prune(older_than=None),
    ):
        with pytest.raises(InvalidInput):
            mistake()
    with pytest.raises(RunConflict):
        rt.conversation(ECHO, id="c", context=None).history()
    assert (rt.get("kept").status, len(rt.conversation(id="c").history())) == ("succeeded", 2)


def test_each_commit_has_the_role_and_the_fence_of_its_writer(rt, store):
    rt.approve(rt.run(scripted([ToolCall("pay"), "ok"], GATED), "Go", id="r").pending[0].id, by="x")
    rt.resume("r")
    _, commits = store.read(Key("default", "r"))
    writers = [(each[4], int.from_bytes(each[21:25])) for each in commits]  # See docs/journal.md.
    assert writers == [(CLAIM, 1), (OWNER, 1), (GUEST, 1), (CLAIM, 2), (OWNER, 2), (OWNER, 2)]
