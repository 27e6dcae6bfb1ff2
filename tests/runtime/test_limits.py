"""A limit that is given takes effect, or raises."""

from datetime import timedelta

import pytest
from attrs import evolve

from exagent import (
    Budget,
    Context,
    DefinitionChanged,
    InvalidInput,
    Map,
    Pipeline,
    QueueFull,
    Step,
    ToolCall,
    tool,
)
from exagent.blocking import Runtime
from exagent.definitions.agent import Agent
from exagent.testing.faults import FaultyStore, SimulatedCrash
from exagent.testing.models import ScriptedModel
from exagent.values.errors import NotFound
from tests.support import scripted

START = tool(lambda: None, name="start", effect="read", approval=True)


@pytest.fixture
def sent():
    return []


@pytest.fixture
def mailer(sent):
    """It waits for an approval, and then sends nine mails, one in each step."""
    send = tool(lambda n: sent.append(n), name="send")
    script = [ToolCall("start"), *(ToolCall("send", {"n": n}) for n in range(9)), "ok"]
    return lambda **options: scripted(script, START, send, **options)


def approve(rt):
    rt.approve(rt.pending()[0].id, by="ops")


def effects(count):
    return Budget(effects=count)


@pytest.mark.parametrize("first", [None, effects(8)])
@pytest.mark.parametrize("how", ["limit", "run", "submit", "deploy"])
def test_a_new_or_lower_limit_lowers_and_the_same_one_never_undoes_an_extension(
    rt, sent, mailer, how, first
):
    def give(budget):
        if how == "deploy":
            return rt.run(mailer(budget=budget), "Go", id="r")
        return (rt.submit if how == "submit" else rt.run)(mailer(), "Go", id="r", budget=budget)

    give(first), rt.resume("r")
    rt.limit("r", effects(2), by="ops") if how == "limit" else give(effects(2))
    approve(rt)
    assert (rt.resume("r").reason, len(sent)) == ("effect_budget", 2)
    rt.extend("r", effects(4), by="ops")
    for again in (first,) if how == "limit" else (effects(2), effects(7), None):
        give(again)
    assert (rt.resume("r").reason, len(sent)) == ("effect_budget", 4)


def test_extend_adds_a_missing_limit_and_neither_goes_the_other_way(rt, sent, mailer):
    rt.run(mailer(), "Go", id="r")
    approve(rt)
    rt.extend("r", effects(2), by="ops")
    assert (rt.resume("r").reason, len(sent)) == ("effect_budget", 2)
    with pytest.raises(InvalidInput, match="use extend"):
        rt.limit("r", effects(3), by="ops")
    with pytest.raises(InvalidInput, match="use limit"):
        rt.extend("r", effects(1), by="ops")
    rt.cancel("r", by="ops")
    with pytest.raises(InvalidInput, match="cancelled"):
        rt.limit("r", effects(1), by="ops")


def test_a_total_of_steps_after_max_steps_is_a_limit_unless_it_is_spent_already(rt):
    look = tool(lambda n: n, name="look", effect="read")
    agent = scripted([*(ToolCall("look", {"n": n}) for n in range(9)), "ok"], look, max_steps=3)
    for total, spent in ((5, 15), (11, 11)):
        run = rt.run(Map("m", agent), ["a", "b", "c"])
        with pytest.raises(InvalidInput, match="below"):
            rt.extend(run.id, Budget(steps=2), by="ops")
        rt.extend(run.id, Budget(steps=total), by="ops")
        assert rt.resume(run.id).usage.steps == spent


@pytest.mark.parametrize("where", ["the root", "a step", "ctx.run"])
@pytest.mark.parametrize("lower", [{"max_steps": 3}, {"budget": effects(2)}])
def test_a_deploy_lowers_any_open_agent(rt, sent, mailer, where, lower):
    def root(agent):
        @tool(effect="read")
        async def outer(ctx: Context):
            return await ctx.run(agent, "Go")

        return (
            agent if where == "the root" else Pipeline("p", [agent if where == "a step" else outer])
        )

    rt.run(root(mailer()), "Go", id="r")
    approve(rt)
    assert (rt.run(root(mailer(**lower)), "Go", id="r").status, len(sent)) == ("exhausted", 2)


def test_a_known_id_may_bring_its_deadline_forward_and_its_bytes_down(rt, mailer):
    rt.run(mailer(), "Go", id="r", deadline=timedelta(days=1))
    approve(rt)
    assert rt.run(mailer(), "Go", id="r", budget=Budget(bytes=1)).reason == "byte_budget"
    assert rt.run(mailer(), "Go", id="r", deadline=timedelta(0)).reason == "deadline"


@pytest.mark.parametrize("option", ["budget", "turn_budget"])
@pytest.mark.parametrize("how", ["a handle", "limit", "extend"])
@pytest.mark.parametrize("kind", ["conversation", "session"])
def test_the_open_turn_keeps_to_a_limit_that_comes_later(rt, sent, mailer, kind, how, option):
    def handle(**options):
        if kind == "session":
            return rt.session("it", participants=[mailer(), "ann"], **options)
        return rt.conversation(mailer(), id="it", **options)

    def go(it):
        return it.run_agents()[-1] if kind == "session" else it.chat("Go", id="m")

    first, two = {} if how == "extend" else {option: effects(8)}, {option: effects(2)}
    go(handle(**first))
    approve(rt)
    if how != "a handle":
        getattr(handle(), how)(**two, by="ops")
    later = two if how == "a handle" else first
    assert (go(handle(**later)).status, len(sent)) == ("exhausted", 2)
    handle().extend(**{option: effects(4)}, by="ops")
    assert (go(handle(**later)).status, len(sent)) == ("exhausted", 4)


def test_a_later_handle_keeps_to_its_shorter_queue(rt, mailer):
    rt.conversation(mailer(), id="c").send("one")
    with pytest.raises(QueueFull):
        rt.conversation(mailer(), id="c", queue=1).send("two")


@pytest.mark.parametrize(
    "flow",
    [
        lambda version: Pipeline("p", [START], version=version),
        lambda version: Pipeline("p", [Step(START, version=version)]),
        lambda version: Map("m", Step(START, version=version)),
    ],
)
def test_a_version_is_a_part_of_a_flows_shape(rt, flow):
    rt.run(flow(1), [1], id="r")
    with pytest.raises(DefinitionChanged, match=r"at version 1, where .* at version 2"):
        rt.run(flow(2), [1], id="r")
    assert rt.run(flow("1"), [1], id="r").reason == "approval"


def looker(name, steps, **options):
    script = [*(ToolCall("look", {"n": n}) for n in range(steps - 1)), "ok"]
    look = tool(lambda n: n, name="look", approval=lambda n: n == options.get("gate"))
    return Agent(name, ScriptedModel(script), tools=[look], max_steps=options["max_steps"])


def test_a_deploy_lowers_max_steps_of_just_that_agent_although_they_were_lifted(rt):
    def flow(later):
        return Pipeline("p", [looker("a", 4, max_steps=2), looker("b", 9, max_steps=later)])

    rt.run(flow(5), "Go", id="r")
    rt.extend("r", Budget(steps=30), by="ops")
    run = rt.run(flow(3), "Go", id="r")
    assert (run.reason, [each.usage.steps for each in run.nodes[1:]]) == ("step_budget", [4, 3])
    rt.extend("r", Budget(steps=30), by="ops")
    assert rt.resume("r").status == "succeeded"


def test_extending_a_conversation_reaches_the_delegate_that_has_stopped_it(rt):
    inner = evolve(looker("inner", 5, max_steps=9), budget=effects(2))
    chat = rt.conversation(scripted([ToolCall("inner", {"prompt": "Go"}), "ok"], inner))
    assert chat.chat("Go").reason == "effect_budget"
    chat.extend(effects(20), by="ops")
    assert chat.resume().output == "ok"


@pytest.mark.parametrize(
    ("option", "total", "steps"),
    [("turn_budget", 3, 5), ("turn_budget", 4, 4), ("budget", 6, 5), ("budget", 7, 4)],
)
def test_a_total_of_steps_that_a_conversation_has_spent_only_lifts_max_steps(
    rt, option, total, steps
):
    script = [ToolCall("inner", {"prompt": "Go"}), ToolCall("work"), "ok"]
    tools = looker("inner", 2, max_steps=9), tool(lambda: None, name="work")
    chat = rt.conversation(scripted(script, *tools, max_steps=1))
    assert chat.chat("Go").usage.steps == 3
    chat.abort()
    assert chat.chat("Go").usage.steps == 3
    chat.extend(**{option: Budget(steps=total)}, by="ops")
    assert chat.resume().usage.steps == steps


def test_a_spent_total_of_steps_still_raises_a_limit_that_a_crash_kept_from_the_turn(rt, store):
    chat = rt.conversation(looker("a", 9, max_steps=3), "c")
    chat.chat("Go")
    with Runtime(FaultyStore(store, {1: "crash_after"})) as other, pytest.raises(SimulatedCrash):
        other.conversation(id="c").limit(turn_budget=Budget(steps=1), by="ops")
    chat.extend(turn_budget=Budget(steps=3), by="ops")
    chat.abort()
    assert chat.chat("Go").usage.steps == 3


@pytest.mark.parametrize(("first", "limit"), [(None, 256 << 20), (Budget(bytes=10**7), 10**7)])
def test_extending_a_conversation_cannot_lower_the_bytes_of_its_turns(rt, first, limit):
    chat = rt.conversation(looker("a", 1, max_steps=9), turn_budget=first)
    chat.chat("Go")
    with pytest.raises(InvalidInput, match="use limit"):
        chat.extend(turn_budget=Budget(bytes=limit - 1), by="ops")
    chat.extend(turn_budget=Budget(bytes=limit + 1), by="ops")
    with pytest.raises(InvalidInput, match="use limit"):
        chat.extend(turn_budget=Budget(bytes=limit), by="ops")


def test_extending_a_conversation_again_leaves_a_limit_on_its_turn(rt):
    chat = rt.conversation(looker("a", 9, max_steps=9, gate=0), budget=effects(50))
    run = chat.chat("Go")
    rt.approve(rt.limit(run.id, effects(3), by="ops").pending[0].id, by="ops")
    chat.extend(effects(50), by="ops")
    assert chat.resume().usage.effects == 3


def test_a_handle_lowers_limits_whatever_it_is_used_for(rt):
    chat = rt.conversation(agent := looker("a", 4, max_steps=9), id="c")
    chat.chat("Go")
    rt.conversation(agent, id="c", budget=effects(4)).reset()
    assert chat.chat("Go").reason == "effect_budget"


def test_a_limit_for_a_session_that_does_not_exist_is_refused(rt):
    with pytest.raises(NotFound):
        rt.session("typo").limit(effects(1), by="ops")


def test_a_lower_definition_that_is_only_submitted_holds_for_an_older_worker(store):
    old = looker("a", 9, max_steps=9)
    with Runtime(store) as rt, Runtime(store, agents=[old]) as worker:
        for agent in (old, evolve(old, budget=effects(2))):
            rt.submit(agent, "Go", id="r")
        assert worker.resume("r").usage.effects == 2
        rt.extend("r", effects(4), by="ops")
        rt.submit(agent, "Go", id="r")
        assert worker.resume("r").usage.effects == 4


def test_a_refused_change_of_a_limit_names_both_amounts_in_their_units(rt):
    run = rt.call(START, budget=Budget(usd=2))
    with pytest.raises(InvalidInput, match=r"usd=\$3.00 is above the \$2.00 that run"):
        rt.limit(run.id, Budget(usd=3), by="ops")
    with pytest.raises(InvalidInput, match=r"usd=\$1.00 is below the \$2.00 that start"):
        rt.extend(run.id, Budget(usd=1), by="ops")
    with pytest.raises(InvalidInput, match="The slot is fixed"):
        rt.extend(run.id, Budget(usd=3, slot=5000), by="ops")
