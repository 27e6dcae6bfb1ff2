"""Guards and verifiers may ask a model, under the run's budget."""

import pytest

from exagent import (
    Agent,
    Budget,
    DefinitionError,
    Impossible,
    ModelRetry,
    NeedsHuman,
    Runtime,
    ToolCall,
    tool,
)
from exagent.testing import FunctionModel, ScriptedModel, fault_trials
from tests.support import scripted, spy


def judge(name="judge"):
    def verdict(request):
        return ToolCall("final_result", {"response": "bad" not in request.messages[0].text})

    return Agent(name, FunctionModel(verdict), output=bool)


def test_a_verifier_asks_an_agent_whatever_commit_fails():
    async def verify(ctx, output):
        return await ctx.run(judge(), output)

    for trial in fault_trials():
        run = trial.run(scripted(["bad", "good"], verify=verify), "Go")
        assert (run.output, [each.name for each in run.nodes]) == (
            "good",
            ["agent", "judge", "judge"],
        )


def test_a_verifier_waits_for_the_approval_of_its_child_across_a_restart(store, bank):
    deploy = tool(lambda: bank.append(1) or True, name="deploy", approval=True)

    async def verify(ctx):
        return await ctx.run(deploy)

    agent = scripted(["Ok."], verify=verify)
    with Runtime(store) as rt:
        rt.approve(rt.run(agent, "Go", id="r").pending[0].id, by="ann")
    with Runtime(store, agents=[agent]) as rt:
        assert (rt.resume("r").output, bank) == ("Ok.", [1])


def test_an_input_guard_comes_before_the_model_and_counts_against_the_budget(rt):
    model, seen = spy(["Ok."])
    agent = Agent("agent", model, input_guard=judge())
    refused = rt.run(agent, "bad")
    assert (refused.reason, refused.usage.steps, seen) == ("input_guard", 1, [])
    run = rt.run(agent, "good", budget=Budget(steps=0))
    assert (run.reason, seen) == ("step_budget", [])
    rt.extend(run.id, Budget(steps=2), by="ann")
    assert (rt.resume(run.id).output, rt.get(run.id).usage.steps) == ("Ok.", 2)


def test_a_conversation_never_shows_a_model_what_was_refused(memory_rt):
    gated = tool(lambda: 1, name="wait", approval=True)
    seen = []

    def reply(request):
        seen.extend(each.text for each in request.messages)
        return ToolCall("wait") if request.messages[-1].text == "wait" else "Ok."

    agent = Agent("agent", FunctionModel(reply), tools=[gated], input_guard=judge())
    chat = memory_rt.conversation(agent)
    assert chat.chat("bad").reason == "input_guard"
    request = chat.chat("wait").pending[0]
    chat.steer("bad too")
    memory_rt.approve(request.id, by="ann")
    assert (chat.resume().reason, chat.chat("good").output) == ("input_guard", "Ok.")
    assert [text for text in seen if "bad" in text] == []


def test_a_message_does_not_get_past_its_guard_by_being_aborted_or_passed_on(memory_rt):
    model, seen = spy(["Ok."])
    agent = Agent("agent", model, input_guard=judge())
    chat = memory_rt.conversation(agent, budget=Budget(steps=0))
    assert chat.chat("bad").status == "exhausted"
    chat.abort()
    chat.extend(Budget(steps=9), by="ann")
    chat.chat("good")
    memory_rt.run(agent, "good", history=memory_rt.run(agent, "bad").messages)
    assert [each.messages[0].text[:10] for each in seen] == ["(Left out.", "(This is w"]


def test_nor_by_being_aborted_before_its_turn_has_begun(memory_rt):
    model, seen = spy(["Ok."])
    chat = memory_rt.conversation(
        Agent("agent", model, input_guard=judge()), turn_budget=Budget(bytes=40_000)
    )
    assert chat.chat("bad").reason == "byte_budget"
    chat.abort()
    chat.extend(turn_budget=Budget(bytes=10**7), by="ann")
    assert (chat.chat("good").output, "bad" in seen[0].messages[0].text) == ("Ok.", False)


def test_a_guard_can_read_the_earlier_messages(memory_rt):
    agent = scripted(["Ok."], input_guard=lambda messages: len(messages) < 3)
    chat = memory_rt.conversation(agent)
    assert [chat.chat(text).reason for text in "ab"] == [None, "input_guard"]


@pytest.mark.parametrize("output", [str, list[str]])
def test_nobody_reads_an_answer_that_its_guard_has_not_passed(rt, output):
    def agent(text):
        reply = text if output is str else ToolCall("final_result", {"response": [text]})
        return scripted(
            [reply], output=output, output_guard=lambda output: "rude" not in str(output)
        )

    chat = rt.conversation(agent("rude words"))
    *events, last = chat.stream("Go")
    everything = [
        events,
        last.run.messages,
        last.run.nodes[0],
        chat.history(),
        rt.events(last.run.id),
    ]
    assert (last.run.reason, "rude" in str(everything)) == ("output_guard", False)
    assert "rude" in str(rt.events(last.run.id, raw=True))
    assert "good words" in str(list(rt.stream(agent("good words"), "Go"))[:-1])


@pytest.mark.parametrize("how", ["to an agent", "from a final tool", "sent back", "steered"])
def test_nor_does_it_show_by_any_other_way(memory_rt, how):
    def send_back(output):
        if "rude" in output:
            raise ModelRetry("Be polite.")
        return True

    def reply(request):
        if how == "steered" and not request.step:
            chat.steer("More")
        first = ToolCall("finish") if how == "from a final tool" else "bad, rude"
        return "Ok." if request.step else first

    finish = tool(lambda: "bad, rude", name="finish", final=True)
    guard = send_back if how == "sent back" else judge()
    chat = memory_rt.conversation(
        Agent("a", FunctionModel(reply), tools=[finish], output_guard=guard)
    )
    *events, last = chat.stream("Go")
    everything = [events, last.run.messages, chat.history(), memory_rt.events(last.run.id)]
    assert "rude" not in str(everything)
    assert all(node.is_screened for node in last.run.nodes[1:])


@pytest.mark.parametrize("error", [Impossible("No."), NeedsHuman("May it?")])
def test_a_message_is_withheld_however_the_guard_of_the_next_agent_ends(memory_rt, error):
    def guard(input):
        if input == "rude":
            raise error
        return True

    model, seen = spy(["Ok."])
    other = Agent("next", model, input_guard=guard)
    chat = memory_rt.conversation(scripted([ToolCall("transfer_to_next")], handoffs=[other]))
    chat.chat("rude")
    chat.abort()
    assert (chat.chat("kind").output, "rude" in str(list(seen[0].messages))) == ("Ok.", False)


def test_an_answer_stays_withheld_while_its_guard_waits_for_budget(memory_rt):
    run = memory_rt.run(scripted(["secret"], output_guard=judge()), "Go", budget=Budget(steps=1))
    assert (run.status, "secret" in str(run.messages)) == ("exhausted", False)
    assert "secret" not in str(memory_rt.cancel(run.id, by="ann").messages)


def test_an_output_guard_can_send_an_answer_back_and_comes_before_the_verifier(memory_rt):
    verified = []

    def guard(output):
        if output == "rude":
            raise ModelRetry("Be polite.")
        return True

    agent = scripted(
        ["rude", "kind"], output_guard=guard, verify=lambda output: not verified.append(output)
    )
    assert (memory_rt.run(agent, "Go").output, verified) == ("kind", ["kind"])


@pytest.mark.parametrize(
    "verdict", [lambda: "It is off topic.", lambda: 1 / 0, lambda: {"ok": False}]
)
def test_only_true_passes_and_a_mended_guard_can_be_retried(memory_rt, verdict):
    assert (
        memory_rt.run(scripted(["Ok."], output_guard=verdict), "Go", id="r").reason
        == "output_guard"
    )
    memory_rt.retry("r", by="ann")
    assert memory_rt.run(scripted(["Ok."], output_guard=lambda: True), "Go", id="r").output == "Ok."


@pytest.mark.parametrize("guard", ["input_guard", "output_guard"])
@pytest.mark.parametrize("holder", ["first", "next"])
def test_the_guards_of_both_agents_of_a_handoff_apply(memory_rt, holder, guard):
    guards = {"first": {}, "next": {}, holder: {guard: judge()}}
    other = Agent("next", ScriptedModel(["bad"]), **guards["next"])
    agent = scripted([ToolCall("transfer_to_next")], handoffs=[other], **guards["first"])
    assert memory_rt.run(agent, "bad").reason == guard


@pytest.mark.parametrize("guard", [scripted([]), "be nice", lambda text: True, lambda input: None])
def test_a_guard_that_cannot_work_is_refused(guard):
    with pytest.raises(DefinitionError):
        scripted([], input_guard=guard)
