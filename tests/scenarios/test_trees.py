"""Trees in real processes."""

import itertools
from collections import Counter

import pytest

from tests.support.app import RESUME


@pytest.mark.parametrize("killed", [False, True])
def test_eight_parallel_children_stay_within_five_hundred_tokens(app, killed):
    app.deploy(f"""
        def model(request):
            usage = Usage(input_tokens=20, output_tokens=request.max_tokens)
            log(usage.tokens)
            if {killed} and len(ledger()) >= 2:
                die_once()
            time.sleep(0.05)
            return ModelResponse("done", usage=usage)
        child = Agent("child", FunctionModel(model), settings={{"max_tokens": 100}})
        agent = Parallel("fan", dict.fromkeys(range(8), child), concurrency=8)
    """)
    start = "rt.run(agent, 'go', id='r', budget=Budget(tokens=500))"
    assert [app.run(start), app.run(start)] == ["killed" if killed else "exhausted", "exhausted"]
    assert 200 < sum(map(int, app.ledger)) <= app.get().usage.tokens <= 500


def logging_agent(name, call, tools):
    """An agent that makes one call and then answers, and logs each request."""
    return f"""
        def {name}_model(request):
            log(f"{name} {{request.step}}")
            return "done" if request.step else {call}
        {name} = Agent("{name}", FunctionModel({name}_model), tools=[{tools}])
    """


PAY = """
        @tool(approval=True)
        def pay():
            log("paid")
"""


@pytest.mark.parametrize("through", ["as_tool", "ctx.run"])
def test_a_grandchild_is_approved_at_the_root_after_a_restart(app, through):
    live = """
        @tool(effect="read", name="leaf")
        async def to_leaf(ctx: Context, prompt: str):
            return await ctx.run(leaf, prompt, key="k")
    """
    app.deploy(
        PAY
        + logging_agent("leaf", 'ToolCall("pay")', "pay")
        + (live if through == "ctx.run" else "\n        to_leaf = leaf.as_tool()")
        + logging_agent("middle", 'ToolCall("leaf", {"prompt": "go"})', "to_leaf")
        + logging_agent("agent", 'ToolCall("middle", {"prompt": "go"})', "middle.as_tool()")
    )
    assert [app.run(), app.resume()] == ["needs_human"] * 2
    assert app.request().path.startswith("agent/middle/leaf")
    app.operator.approve(app.request().id, by="ops")
    assert app.resume() == "succeeded"
    assert app.ledger == ["agent 0", "middle 0", "leaf 0", "paid", "leaf 1", "middle 1", "agent 1"]


def test_under_collect_a_failed_a_waiting_and_a_half_done_branch_survive_a_crash(app):
    app.deploy(
        PAY
        + logging_agent("delegate", 'ToolCall("pay")', "pay")
        + """
        def a():
            log("a")
            raise ToolFailed("no")
        def b_model(request):
            if request.step:
                die_once()
            log(f"b {request.step}")
            return "done" if request.step else ToolCall("delegate", {"prompt": "go"})
        def c1():
            log("c1")
        def c2():
            raise NeedsHuman("Go on?")
        b = Agent("b", FunctionModel(b_model), tools=[delegate.as_tool()])
        agent = Parallel("all", [a, b, Pipeline("c", [c1, c2])], on_error="collect")
    """
    )
    assert app.run() == "needs_human"
    app.operator.approve(app.operator.pending(kind="approval")[0].id, by="ops")
    assert [app.resume(), app.resume()] == ["killed", "needs_human"]
    app.operator.answer(app.request().id, "yes", by="ops")
    assert app.resume() == "succeeded"
    run = app.get()
    assert [each["status"] for each in run.output.values()] == ["failed", "succeeded", "succeeded"]
    assert sorted(app.ledger) == ["a", "b 0", "b 1", "c1", "delegate 0", "delegate 1", "paid"]
    counters = {node.name: (node.usage.steps, node.usage.tool_calls) for node in run.nodes}
    assert (counters["all"], counters["b"], counters["delegate"]) == ((5, 4), (5, 1), (2, 1))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_pipeline_killed_around_every_commit_repeats_nothing_that_finished(app, when):
    app.deploy("""
        from exagent.journal import SQLiteStore
        def step(name):
            def work(ctx: Context, text: str):
                log(f"{ctx.run_id} step {name}")
                return text + name
            def find(ctx, text):
                return Done(text + name) if f"{ctx.run_id} step {name}" in ledger() else NOT_DONE
            def mapper(ctx, first, outputs):
                log(f"{ctx.run_id} mapper {name}")
                return outputs[-1] if outputs else first
            made = tool(work, name=name)
            made.reconcile(settle=0)(find)
            return Step(made, input=mapper)
        agent = Pipeline("p", [step(name) for name in "ABC"])

        def killed(rt, commit, when):
            append = SQLiteStore.append
            def dying(store, appends):
                due = appends[0].revision == commit
                due and when == "before" and die()
                replies = append(store, appends)
                due and die()
                return replies
            SQLiteStore.append = dying
            return Runtime("runs.db").run(agent, "", id=str(commit))
    """)
    for commit in itertools.count(1):
        if app.run(f"killed(rt, {commit}, {when!r})") != "killed":
            break
        stored = app.operator.events(str(commit)) if (commit, when) != (1, "before") else []
        mapped = "ABC"[: sum(entry.type == "compute" for entry in stored)]
        assert app.run(f"rt.run(agent, '', id='{commit}').output") == "ABC"
        counts = Counter(
            line.partition(" ")[2] for line in app.ledger if line.startswith(f"{commit} ")
        )
        assert [counts[f"step {name}"] for name in "ABC"] == [1, 1, 1]
        assert [counts[f"mapper {name}"] for name in mapped] == [1] * len(mapped)
    assert commit == 8


def test_cancelling_the_parent_while_a_child_waits_for_its_model_starts_nothing_anywhere(app):
    app.deploy("""
        def act():
            log("acted")
        def model(request):
            log("asked")
            first_time("in")
            wait_for("go")
            return ToolCall("act")
        child = Agent("child", FunctionModel(model), tools=[act])
        script = [ToolCall("child", {"prompt": "go"})]
        parent = Agent("parent", ScriptedModel(script), tools=[child.as_tool()])
        agent = Parallel("all", [parent, act], concurrency=1)
    """)
    owner = app.start()
    app.wait_for("in")
    app.operator.cancel("r", by="ops")
    app.signal("go")
    assert [owner.result(), app.run(RESUME)] == ["cancelled"] * 2
    assert (app.ledger, {node.status for node in app.get().nodes}) == (["asked"], {"cancelled"})
