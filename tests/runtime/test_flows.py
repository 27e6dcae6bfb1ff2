import asyncio
import pickle
from datetime import date

import pytest

from exagent import (
    Agent,
    Budget,
    Context,
    DefinitionChanged,
    DefinitionError,
    Done,
    Loop,
    Map,
    NeedsHuman,
    Parallel,
    Pipeline,
    Router,
    Runtime,
    SafetyViolation,
    Step,
    ToolCall,
    ToolFailed,
    UnknownPrice,
    tool,
)
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted

SHOUT = Agent("shout", FunctionModel(lambda request: request.messages[0].content.upper()))


def double(n: int):
    return 2 * n


def add(a: int, b: int = 1):
    return a + b


def refuse(n):
    raise ToolFailed("no")


def outline(run):
    return {node.path: node.status for node in run.nodes[1:]}


def test_steps_take_the_previous_output_or_what_their_mapper_makes(rt):
    def both(ctx, first, outputs):
        return {"a": first, "b": outputs["double"] + outputs[-1] + ctx.context["extra"]}

    flow = Pipeline("p", [double, add, double, Step(add, input=both), wrap, SHOUT])
    run = rt.run(flow, 5, context={"extra": 100})
    assert run.output == '{"N":137}'
    assert [node.label for node in run.nodes[1:4]] == ["double", "add", "double[double#2]"]
    assert pickle.loads(pickle.dumps(run)) == run


def wrap(value):
    return {"n": value}


@pytest.mark.parametrize("select", [lambda n: f" {n > 0} ", tool(lambda n: n > 0, name="sign")])
def test_a_router_runs_one_branch_on_its_own_input(rt, select):
    flow = Router("r", select=select, branches={True: double, False: add})
    assert [rt.run(flow, n).output for n in (4, -4)] == [8, -3]


def test_a_selector_that_names_no_branch_fails_with_the_names(rt):
    run = rt.run(Router("r", select=str, branches={"a": double, "b": add}), "c")
    assert (run.reason, run.detail) == (
        "flow_error",
        "The selector chose 'c', and the branches are: a, b.",
    )


@pytest.mark.parametrize(
    ("merge", "output"),
    [(None, {"b": 10, "a": 6}), (lambda outputs: sum(outputs.values()), 16), (tool(add), 16)],
)
def test_parallel_gives_its_outputs_in_definition_order(rt, merge, output):
    async def slow(n: int):
        await asyncio.sleep(0.02)
        return 2 * n

    run = rt.run(
        Parallel("p", {"b": slow, "a": Pipeline("q", [tool(add, name="inc")])}, merge=merge), 5
    )
    assert repr(run.output) == repr(output)


@pytest.mark.parametrize("items", [[], [1], list(range(30))])
def test_a_map_keeps_to_its_concurrency_and_its_order(rt, items):
    running, most = set(), [0]

    async def work(n: int):
        running.add(n)
        await asyncio.sleep(0.001 * (n % 3))
        most.append(len(running))
        running.remove(n)
        return n

    assert rt.run(Map("m", Pipeline("p", [work, work]), concurrency=3), items).output == items
    assert max(most) <= 3
    assert "takes a list" in rt.run(Map("m", work), "abc").detail


def test_a_loop_ends_on_its_test_or_fails_after_its_rounds(rt):
    assert rt.run(Loop("l", double, until=lambda n: n > 10), 1).output == 16
    assert rt.run(Loop("l", double, max_rounds=3), 1).output == 8
    run = rt.run(Loop("l", double, until=lambda n: n > 10, max_rounds=3), 1)
    assert (run.reason, run.nodes[-1].output) == ("max_rounds", 8)


def test_fail_fast_drains_starts_nothing_and_reports_the_first_failure_in_order(rt):
    started = []

    async def slow(n):
        await asyncio.sleep(0.05)

    async def slow_failure(n):
        await asyncio.sleep(0.05)
        raise ToolFailed("first")

    never = tool(lambda n: started.append(n), name="never")
    branches = [slow_failure, refuse, Pipeline("p", [slow, never]), never]
    run = rt.run(Pipeline("top", [double, Parallel("fan", branches, concurrency=3)]), 1)
    assert (run.detail, started, run.nodes[1].output) == (
        "fan: slow_failure: slow_failure: first",
        [],
        2,
    )
    assert outline(run) == {
        "top/double": "succeeded",
        "top/fan": "failed",
        "top/fan/slow_failure": "failed",
        "top/fan/refuse": "failed",
        "top/fan/p": "cancelled",
        "top/fan/p/slow": "succeeded",
    }
    assert [node.usage.tool_calls for node in run.nodes[:3]] == [4, 1, 3]


def test_a_failure_that_drains_stops_the_flows_above_it_too(rt):
    started = []

    async def work(n: int):
        started.append(n)
        await asyncio.sleep({0: 0, 1: 0.2}.get(n, 0.02))
        if n == 0:
            raise ToolFailed("no")

    items = [[0, 1], *([n] for n in range(2, 20))]
    assert rt.run(Map("outer", Map("inner", work), concurrency=2), items).status == "failed"
    assert sorted(started) == [0, 1, 2]


def test_a_child_is_not_charged_for_the_time_that_it_waits(rt):
    async def nap(n):
        await asyncio.sleep(0.05)

    waits = Pipeline("waits", [tool(double, approval=True)], budget=Budget(seconds=0.01))
    run = rt.run(Parallel("p", [waits, nap]), 1)
    assert run.nodes[1].usage.seconds == 0 < run.nodes[3].usage.seconds
    rt.approve(run.pending[0].id, by="ops")
    assert rt.resume(run.id).output["waits"] == 2


def test_a_failure_withdraws_the_requests_of_its_siblings(rt):
    run = rt.run(Parallel("p", [tool(double, approval=True), refuse]), 1)
    assert (run.status, run.pending, run.nodes[1].status) == ("failed", (), "cancelled")


def test_collect_gives_every_outcome_but_no_success_while_a_write_is_unknown(rt):
    run = rt.run(Parallel("p", [refuse, double], on_error="collect"), 2)
    assert run.output == {
        "refuse": {"status": "failed", "reason": "tool_error", "error": "refuse: no"},
        "double": {"status": "succeeded", "output": 4},
    }
    inner = Parallel("inner", [tool(lambda n: 1 / 0, name="crash"), refuse])
    run = rt.run(Parallel("p", [inner], on_error="collect"), 2)
    assert (run.status, run.pending[0].path) == ("uncertain", "p/inner/crash")
    assert rt.resolve(run.pending[0].id, Done(), by="ops").status == "ready"
    assert rt.resume(run.id).output["inner"]["status"] == "failed"


def test_a_safety_violation_ends_the_whole_tree_even_under_collect(rt):
    def unsafe(n):
        raise SafetyViolation("no")

    assert rt.run(Map("m", unsafe, on_error="collect"), [1, 2]).reason == "safety_violation"


def test_items_that_wait_for_people_give_up_their_places_and_take_them_again(rt):
    running, most = set(), [0]

    @tool(approval=lambda n: n < 10)
    async def work(n: int):
        if n == 10:
            raise NeedsHuman("?")
        running.add(n)
        await asyncio.sleep(0.001)
        most.append(len(running))
        running.remove(n)
        return n

    run = rt.run(Map("m", work, concurrency=2), list(range(14)))
    assert sorted(r.path for r in run.pending) == sorted(f"m/work[{n}]" for n in range(11))
    assert [node.output for node in run.nodes if node.status == "succeeded"] == [11, 12, 13]
    for request in run.pending:
        rt.approve(request.id, by="ops") if request.kind == "approval" else rt.answer(
            request.id, 10, by="ops"
        )
    assert (rt.resume(run.id).output, max(most)) == (list(range(14)), 2)


def test_a_child_stops_at_its_own_budget_while_the_others_carry_on(rt):
    steps = Pipeline("item", [double, double], budget=Budget(effects=1))
    flow = Parallel("p", {"a": steps, "b": steps, "c": add}, concurrency=1)
    run = rt.run(flow, 1, budget=Budget(effects=9))
    assert (run.reason, outline(run)["p/add[c]"]) == ("effect_budget", "succeeded")
    assert run.detail.startswith("p/item[a] has effects=1")
    rt.extend(run.id, Budget(effects=2), by="ops")
    assert rt.resume(run.id).detail.startswith("p/item[b] has effects=1")
    rt.extend(run.id, Budget(effects=2), by="ops", node="p/item[*]")
    assert rt.resume(run.id).output == {"a": 4, "b": 4, "c": 2}


def test_children_inherit_context_and_can_only_narrow_permissions(rt):
    def who(ctx):
        return ctx.context["user"]

    script = [[ToolCall("who"), ToolCall("double", {"n": 1})], "done"]
    child = scripted(script, who, double, permissions={"*": "allow"})
    run = rt.run(Pipeline("p", [child], permissions={"double": "deny"}), "go", context={"user": 7})
    assert [status for status, _ in results(run.nodes[1])] == ["succeeded", "denied"]
    assert results(run.nodes[1])[0][1] == 7


def test_a_price_is_needed_for_every_model_under_a_dollar_limit_before_anything_runs(rt):
    for flow, budget in [
        (Pipeline("p", [double, SHOUT]), Budget(usd=1)),
        (Pipeline("p", [double, Pipeline("q", [SHOUT], budget=Budget(usd=1))]), None),
    ]:
        with pytest.raises(UnknownPrice):
            rt.run(flow, 1, budget=budget)
    assert rt.runs() == []


@pytest.mark.parametrize(("length", "fits"), [(4096 - 3, True), (15_000, True), (60_000, False)])
@pytest.mark.parametrize("where", ["input", "result", "merge"])
def test_the_free_bytes_bound_each_stored_value_and_the_run_still_closes(rt, where, length, fits):
    text = "x" * length  # CBOR puts three bytes before it.
    size = tool(lambda text: len(text), name="size")
    flow = {
        "input": Pipeline("p", [Step(size, input=lambda *_: text)]),
        "result": Parallel("p", [tool(lambda: text, name="big")]),
        "merge": Parallel("p", [size], merge=lambda _: text),
    }[where]
    run = rt.run(flow, "go", budget=Budget(slot=4096, bytes=60_000))
    assert (run.status, run.reason) == (
        ("succeeded", None) if fits else ("failed", "result_omitted")
    )


def test_a_value_that_is_only_passed_on_is_stored_once_and_may_exceed_the_slot(rt):
    def count(items: list[str], unit: str = "bytes"):
        return sum(map(len, items))

    flow = Pipeline("p", [Map("m", tool(lambda n: "x" * 3000, name="make")), count])
    run = rt.run(flow, [0] * 10, budget=Budget(slot=4096))
    assert (run.output, run.usage.bytes < 45_000) == (30_000, True)


def test_a_changed_shape_is_refused_before_the_claim_by_name(rt):
    gate = tool(add, approval=True)
    rt.approve(rt.run(Pipeline("p", [gate, Map("m", double)]), 1, id="r").pending[0].id, by="ops")
    journal = rt.events("r")
    for changed, difference in [
        (Pipeline("p", [gate]), "had the map m, where it now has nothing"),
        (Pipeline("p", [gate, Map("m", SHOUT)]), "'m' of run 'r' had the tool double"),
    ]:
        with pytest.raises(DefinitionChanged, match=difference):
            rt.run(changed, 1, id="r")
    assert rt.events("r") == journal


def nested(depth):
    return double if depth == 1 else Pipeline(f"p{depth}", [nested(depth - 1)])


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: Pipeline("p", [SHOUT, Agent("shout", ScriptedModel([]))]), "named 'shout'"),
        (lambda: Pipeline("p", [Map("m", Pipeline("p", [double]))]), "cycle of names: p -> m -> p"),
        (lambda: Agent("shout", ScriptedModel([]), tools=[SHOUT.as_tool()]), "shout -> shout"),
        (lambda: Parallel("p", {"A": double, "a": add}), "two steps named 'a'"),
        (lambda: Pipeline("p", []), "no steps"),
        (lambda: Pipeline("p", double), "must be a list"),
        (lambda: Pipeline("p", ["double"]), "made from a function"),
        (lambda: Pipeline("p", [Step(double, input=lambda x: x)]), "must take 2 values"),
        (lambda: Map("m", double, concurrency=0), "concurrency of m"),
        (lambda: Map("m", double, on_error="skip"), "'fail_fast' or 'collect'"),
        (lambda: Map("m", Map("n", double, budget=Budget(bytes=9))), "only the root"),
        (lambda: nested(17), "16 nodes deep"),
    ],
)
def test_a_bad_definition_is_named(define, cause):
    with pytest.raises(DefinitionError, match=cause):
        define()


def test_sixteen_levels_run_on_one_slot(rt):
    assert rt.run(nested(16), 1, budget=Budget(concurrency=1)).output == 2


def test_a_runtime_that_lacks_the_root_is_told_its_name(store):
    step = tool(lambda: None, name="step", approval=True)
    with Runtime(store) as rt:
        rt.run(Pipeline("outer", [step]), None, id="r")
    with Runtime(store, agents=[step]) as rt, pytest.raises(DefinitionChanged, match="'outer'"):
        rt.resume("r")


def test_the_items_of_a_map_and_the_outputs_that_it_collects_keep_their_types(rt):
    seen, day = [], date(2031, 1, 1)

    def echo(input: object) -> date:
        seen.append(input)
        return day

    def merge(outcomes):
        seen.append(outcomes[0]["output"])

    rt.run(Map("m", echo, on_error="collect", merge=merge), [day])
    assert seen == [day, day]


def test_a_flow_at_the_depth_limit_fails_with_a_flow_error(rt):
    @tool(effect="read", retries=0)
    async def deeper(ctx: Context, n: int):
        return await (ctx.run(deeper, n + 1) if n < 15 else ctx.run(Pipeline("p", [double]), 1))

    last = rt.call(deeper, {"n": 1}).nodes[-1]
    assert (last.kind, last.reason) == ("pipeline", "flow_error")
