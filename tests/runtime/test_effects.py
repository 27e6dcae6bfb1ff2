"""The table of effects in docs/tools.md, and the order of calls."""

import asyncio
import contextvars
import cProfile
import pstats
import sys
import threading
from datetime import date

import pytest

from exagent import (
    NOT_DONE,
    AsyncRuntime,
    Context,
    Done,
    Impossible,
    ModelRetry,
    NeedsHuman,
    RunError,
    SafetyViolation,
    ToolCall,
    ToolFailed,
    tool,
)
from tests.support import results, scripted, statuses, until

EFFECTS = ["read", "idempotent", "write"]
ONCE = [ToolCall("act"), "done"]


def raising(error, keys, **options):
    @tool(**options)
    def act(ctx: Context):
        keys.append(ctx.idempotency_key)
        raise error

    return act


@pytest.mark.parametrize(
    ("effect", "attempts", "status"),
    [("read", 3, "failed"), ("idempotent", 3, "uncertain"), ("write", 1, "uncertain")],
)
def test_an_exception_is_retried_only_where_that_is_safe(rt, caplog, effect, attempts, status):
    keys = []
    run = rt.run(scripted(ONCE, raising(OSError("reset"), keys, effect=effect)), "go")
    assert (run.status, len(keys), len(set(keys))) == (status, attempts, 1)
    assert "OSError: reset" in (run.pending[0].detail if run.pending else run.detail)
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ToolFailed("no"), "tool_error"),
        (Impossible("no", {"why": 1}), "impossible"),
        (SafetyViolation("no"), "safety_violation"),
    ],
)
def test_a_signal_asserts_that_nothing_happened(rt, effect, error, reason):
    keys = []
    run = rt.run(scripted(ONCE, raising(error, keys, effect=effect)), "go")
    assert (run.status, run.reason, run.pending, len(keys)) == ("failed", reason, (), 1)
    assert run.nodes[0].evidence == getattr(error, "evidence", None)
    advice = "written nothing.*new id" if reason == "safety_violation" else "retry"
    with pytest.raises(RunError, match=f"(?s){reason}.*no.*1 tool calls.*{advice}"):
        run.output  # noqa: B018


@pytest.mark.parametrize("error", [SystemExit(2), asyncio.CancelledError(), StopIteration()])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_no_exception_of_a_tool_escapes_the_run(rt, error, style):
    async def act():
        raise error

    run = rt.run(scripted(ONCE, act if style == "async" else raising(error, [])), "go")
    assert run.status == "uncertain"


def test_errors_can_be_reported_to_the_model_instead(rt):
    run = rt.run(scripted(ONCE, raising(ToolFailed("no"), []), on_tool_error="report"), "go")
    assert (run.output, results(run)) == ("done", [("failed", "no")])
    run = rt.run(scripted(ONCE, raising(Impossible("no"), []), on_tool_error="report"), "go")
    assert run.reason == "impossible"


def test_making_the_same_wrong_call_a_third_time_fails_the_node(rt):
    def act(n: int):
        if n < 0:
            raise ModelRetry("n is negative")

    bad, worse, good = (ToolCall("act", {"n": n}) for n in (-1, "x", 1))
    assert (
        rt.run(scripted([bad, worse, good, bad, [worse] * 3, "done"], act), "go").output == "done"
    )
    run = rt.run(scripted([bad, worse, bad, bad, "done"], act), "go")
    assert (run.reason, "n is negative" in run.detail) == ("validation_error", True)


def test_an_async_read_is_cancelled_at_its_timeout(rt):
    ended = []

    @tool(effect="read", timeout=0.05)
    async def act():
        try:
            if not ended:
                await asyncio.Event().wait()
        finally:
            ended.append(True)

    assert (rt.run(scripted(ONCE, act), "go").output, len(ended)) == ("done", 2)


def test_an_async_write_that_times_out_has_not_ended_while_a_thread_works_for_it(rt):
    release, landed = threading.Event(), []

    @tool(timeout=0.05)
    async def act():
        await asyncio.gather(asyncio.to_thread(lambda: landed.append(release.wait(60))))

    act.reconcile(settle=0)(lambda: NOT_DONE)
    run = rt.run(scripted(ONCE, act), "go")
    assert (run.status, "no result after 0.05 s" in run.pending[0].detail) == ("uncertain", True)
    release.set()
    until(lambda: not rt.pending())
    assert (rt.resume(run.id).output, landed) == ("done", [True])


def test_a_tool_cannot_end_the_event_loop_that_other_runs_share(rt):
    async def exits():
        sys.exit()

    async def act():
        await asyncio.gather(exits())

    for each in (act, raising(KeyboardInterrupt(), [])):
        assert rt.run(scripted(ONCE, each), "go").status == "uncertain"


def test_a_sync_read_that_times_out_is_tried_again_beside_its_thread(rt):
    release, calls = threading.Event(), []

    @tool(effect="read", timeout=0.2)
    def act():
        calls.append(1)
        return "slow" if len(calls) == 1 and release.wait(60) else "quick"

    run = rt.run(scripted(ONCE, act), "go")
    release.set()
    assert results(run) == [("succeeded", "quick")]


@pytest.mark.parametrize("finding", [None, "yes", OSError("down")])
def test_what_a_reconciler_cannot_settle_goes_to_a_person(rt, finding):
    keys = []
    act = raising(OSError(), keys)

    @act.reconcile(settle=0)
    def find():
        if isinstance(finding, Exception):
            raise finding
        return finding

    run = rt.run(scripted(ONCE, act), "go")
    assert (run.status, len(keys), run.pending[0].idempotency_key) == ("uncertain", 1, keys[0])
    assert "could not tell" in run.pending[0].detail
    act.reconcile(lambda: Done(7))
    run = rt.resume(run.id)
    assert (results(run), run.pending) == ([("succeeded", 7)], ())


def test_a_write_that_keeps_failing_without_landing_fails_in_the_end(rt):
    keys = []
    act = raising(OSError(), keys)
    act.reconcile(settle=0)(lambda: NOT_DONE)
    run = rt.run(scripted(ONCE, act), "go")
    assert (run.status, run.pending, len(keys)) == ("failed", (), 3)


def test_a_write_whose_value_cannot_be_stored_still_succeeded(rt):
    run = rt.run(scripted(ONCE, tool(lambda: object(), name="act")), "go")
    assert (run.output, statuses(run)) == ("done", ["succeeded"])
    run = rt.call(tool(lambda: object(), name="act"))
    assert (run.reason, run.pending) == ("result_omitted", ())


def test_an_answer_becomes_the_result_of_the_tool_that_asked(rt):
    keys = []
    question = NeedsHuman("Which?", options=["a", "b"], risk="low", cost=1, action={"do": "a"})
    run = rt.run(scripted(ONCE, raising(question, keys)), "go")
    (request,) = rt.pending(kind="question")
    assert (run.reason, request.question.options, request.question.action) == (
        "question",
        ["a", "b"],
        {"do": "a"},
    )
    rt.answer(request.id, "b", by="ops")
    assert (results(rt.resume(run.id)), len(keys)) == ([("succeeded", "b")], 1)


def test_neighbouring_reads_overlap_and_writes_run_alone_in_order(rt):
    log = []

    async def step(name: str):
        log.append(f"+{name}")
        await asyncio.sleep(0)
        log.append(f"-{name}")
        return name

    tools = [
        tool(step, name="read", effect="read"),
        tool(step, name="write"),
        tool(step, name="shared", concurrent=True),
    ]
    kinds = ["read", "read", "write", "write", "shared", "shared"]
    calls = [ToolCall(kind, {"name": name}) for kind, name in zip(kinds, "abcdef", strict=True)]
    run = rt.run(scripted([calls, "done"], *tools), "go")
    assert " ".join(log) == "+a +b -a -b +c -c +d -d +e +f -e -f"
    assert [content for _, content in results(run)] == list("abcdef")


def test_the_first_failure_in_call_order_is_the_cause_and_the_batch_drains(rt):
    second_failed = threading.Event()

    @tool(effect="read")
    def slow():
        second_failed.wait(60)
        raise ToolFailed("first")

    @tool(effect="read")
    def quick():
        second_failed.set()
        raise ToolFailed("second")

    calls = [ToolCall("slow"), ToolCall("quick"), ToolCall("act")]
    run = rt.run(scripted([calls], slow, quick, raising(AssertionError(), [])), "go")
    assert (run.detail, statuses(run)) == ("slow: first", ["failed", "failed", "not_executed"])


def test_tools_see_the_callers_context_variables_and_not_each_others(rt):
    user = contextvars.ContextVar("user")

    def sync():
        return user.set("changed").old_value

    async def act():
        return user.set("changed").old_value

    user.set("caller")
    run = rt.run(scripted([ToolCall("act"), ToolCall("sync"), ToolCall("act"), "."], act, sync), "")
    assert results(run) == [("succeeded", "caller")] * 3


def test_keys_differ_between_identical_calls(rt):
    def act(ctx: Context):
        return ctx.idempotency_key

    agent = scripted([[ToolCall("act")] * 2, ToolCall("act"), "done"], tool(act, repeatable=True))
    assert len({key for _ in range(2) for _, key in results(rt.run(agent, "go"))}) == 6


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_response_of_ten_times_the_calls_takes_ten_times_the_work(effect):
    """Work is counted in function calls. Five hundred reads do not all fit the byte budget."""

    @tool(effect=effect)
    async def act(number: int):
        done.append(number)

    def work(count):
        agent = scripted([[ToolCall("act", {"number": n}) for n in range(count)], "done"], act)
        profile = cProfile.Profile()
        profile.runcall(asyncio.run, AsyncRuntime().run(agent, "Go"))
        return pstats.Stats(profile).total_calls

    done = []
    work(1)  # The first run also imports modules.
    assert work(500) < 12 * work(50)
    assert done == [0, *range(500), *range(50)]


def test_nothing_starts_beside_a_write_though_its_node_is_visited_again(rt):
    """The visit comes from the late answer of an earlier read."""
    log, may_return = [], threading.Event()

    @tool(effect="read", timeout=0.05, retries=0)
    def slow():
        may_return.wait()

    async def write():
        may_return.set()
        await asyncio.sleep(0.3)
        log.append("written")

    @tool(effect="read")
    async def read(number: int):
        log.append("read")

    calls = [ToolCall("write"), *(ToolCall("read", {"number": n}) for n in ("wrong", 1))]
    script = [ToolCall("slow"), calls, "done"]
    rt.run(scripted(script, slow, write, read, on_tool_error="report"), "Go")
    assert log == ["written", "read"]


def test_a_reconciler_gets_the_values_that_the_call_was_given(rt):
    @tool
    def book(day: object):
        raise ConnectionError

    @book.reconcile(settle=0)
    def find(day):
        return Done(type(day).__name__)

    assert rt.call(book, {"day": date(2031, 1, 1)}).output == "date"
