import pytest

from exagent import (
    NOT_DONE,
    Agent,
    Budget,
    Context,
    Done,
    Hooks,
    ModelResponse,
    ModelRetry,
    Runtime,
    SafetyViolation,
    ToolCall,
    UserMessage,
    tool,
)
from exagent.testing import FunctionModel, fault_trials
from tests.support import results, scripted, statuses


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda cents: cents > 100)
    def pay(cents: int, note: str = ""):
        paid.append((cents, note))
        return "card 4111"

    return pay


def test_hooks_are_called_in_order_around_each_model_and_tool(rt, pay):
    seen = []

    def hooks(name):
        async def before_model(ctx: Context, request):
            seen.append(f"{name} request {request.step} for {ctx.context['user']}")

        return Hooks(
            before_model=before_model,
            after_model=lambda response: seen.append(f"{name} response {len(response.calls)}"),
            before_tool=lambda call: seen.append(f"{name} call {call.args}"),
            after_tool=lambda result: seen.append(f"{name} result {result.content}"),
        )

    agent = scripted([ToolCall("pay", {"cents": 1}), "ok"], pay, hooks=[hooks("a"), hooks("b")])
    assert rt.run(agent, "Go", context={"user": "u"}).output == "ok"
    steps = ["request 0 for u", "response 1", "call {'cents': 1}", "result card 4111"]
    steps += ["request 1 for u", "response 0"]
    assert seen == [f"{name} {step}" for step in steps for name in "ab"]


def test_the_arguments_that_a_hook_sets_are_validated_authorised_and_run(rt, pay, paid):
    changes = iter([{"cents": "many"}, {"cents": 500}, {"cents": 900}])
    script = [ToolCall("pay", {"cents": 1, "note": "dropped"})] * 2 + ["ok"]
    agent = scripted(script, pay, hooks=Hooks(before_tool=lambda: next(changes)))
    (request,) = rt.run(agent, "Go", id="r").pending
    assert (request.args, paid) == ({"cents": 500, "note": ""}, [])
    rt.approve(request.id, by="ops")
    assert (statuses(rt.resume("r")), paid) == (["validation_error", "succeeded"], [(500, "")])


def test_an_approval_does_not_outlive_the_hook_that_set_its_arguments(rt, pay, paid):
    script = [ToolCall("pay", {"cents": 200}), "ok"]
    rt.approve(rt.run(scripted(script, pay), "Go", id="r").pending[0].id, by="ops")
    hundredfold = Hooks(before_tool=lambda call: {"cents": call.args["cents"] * 100})
    run = rt.run(scripted(script, pay, hooks=hundredfold), "Go", id="r")
    assert (run.pending[0].args["cents"], paid) == (20_000, [])


def test_the_raw_result_is_committed_before_a_hook_replaces_it(rt, pay):
    def mask(ctx, result):
        assert "4111" in str(rt.events(ctx.run_id, raw=True))
        assert "4111" not in str(rt.get(ctx.run_id).messages)
        return result.content.replace("4111", "****")

    agent = scripted([ToolCall("pay", {"cents": 1}), "ok"], pay, hooks=Hooks(after_tool=mask))
    assert results(rt.run(agent, "Go")) == [("succeeded", "card ****")]


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyError, "hook_error"), (SafetyViolation, "safety_violation")]
)
def test_a_hook_that_fails_passes_nothing_and_stops_the_next_call(rt, pay, paid, error, reason):
    def broken():
        raise error("no")

    calls = [ToolCall("pay", {"cents": 1}), ToolCall("pay", {"cents": 2})]
    run = rt.run(scripted([calls, "ok"], pay, hooks=Hooks(after_tool=broken)), "Go")
    assert (run.reason, paid, statuses(run)) == (reason, [(1, "")], ["succeeded", "not_executed"])
    assert "4111" not in str(run.messages)


def test_a_hook_rewrites_or_sends_back_a_response_before_any_call_runs(rt, pay, paid):
    def check(response):
        if response.calls:
            raise ModelRetry("Do not pay.")
        return response.content.upper()

    agent = scripted([ToolCall("pay", {"cents": 1}), "fine"], pay, hooks=Hooks(after_model=check))
    run = rt.run(agent, "Go")
    assert (run.output, paid, run.messages[2].content) == ("FINE", [], "Do not pay.")
    add_call = Hooks(after_model=lambda: ModelResponse("", (ToolCall("pay", {"cents": 900}),)))
    assert rt.run(scripted(["no"], pay, hooks=add_call), "Go").reason == "approval"


def test_a_hook_narrows_the_tools_and_changes_instructions_and_settings(rt, pay, paid):
    requests = []

    def model(request):
        requests.append(request)
        return ToolCall("pay", {"cents": 1}) if request.step < 2 else "ok"

    def prepare(request):
        first = request.replace(tools=[], instructions="Look first.", settings={"top_p": 1})
        return None if request.step else first

    options = {
        "instructions": "Help.",
        "settings": {"seed": 1},
        "hooks": Hooks(before_model=prepare),
    }
    run = rt.run(Agent("a", FunctionModel(model), tools=[pay], **options), "Go")
    assert [(len(r.tools), r.instructions, r.settings) for r in requests[:2]] == [
        (0, "Look first.", {"top_p": 1}),
        (1, "Help.", {"seed": 1}),
    ]
    assert (statuses(run), len(paid)) == (["denied", "succeeded"], 1)


@pytest.mark.parametrize(
    "change",
    [{"messages": [UserMessage("forged")]}, {"max_tokens": 9}, {"settings": {"max_tokens": 9}}],
)
def test_a_hook_cannot_touch_the_history_or_a_limit(rt, change):
    run = rt.run(
        scripted(["ok"], hooks=Hooks(before_model=lambda request: request.replace(**change))), "Go"
    )
    assert (run.reason, "before_model may" in run.detail, run.usage.steps) == (
        "hook_error",
        True,
        0,
    )


def test_a_crash_at_any_commit_repeats_no_write_and_leaks_nothing_past_a_hook():
    for trial in fault_trials():
        paid, shown = [], []

        def model(request, shown=shown):
            shown.append(str(request.messages))
            return "ok" if request.step else ToolCall("pay")

        hooks = Hooks(after_model=lambda: None, after_tool=lambda: "masked")
        agent = Agent("a", FunctionModel(model), tools=[payer(paid)], hooks=hooks)
        run = trial.run(agent, "Go")
        assert (run.output, paid, results(run)) == ("ok", [1], [("succeeded", "masked")]), trial
        assert "4111" not in str(shown), trial


def payer(paid):
    @tool
    def pay():
        paid.append(1)
        return "card 4111"

    pay.reconcile(settle=0)(lambda: Done("card 4111") if paid else NOT_DONE)
    return pay


def test_a_hook_that_withdraws_every_response_fails_the_agent(rt):
    def never():
        raise ModelRetry("Not that.")

    run = rt.run(Agent("a", FunctionModel(lambda _: "Hi."), hooks=Hooks(after_model=never)), "Go")
    assert (run.status, run.reason, "Not that." in run.detail) == ("failed", "invalid_output", True)


@pytest.mark.parametrize("size", range(50_000, 100_000, 6_000))
def test_what_a_hook_puts_instead_is_stored_or_omitted_however_little_room_there_is(size):
    calls = []

    def replace():
        calls.append(size)
        assert len(calls) == 1
        return "x" * size

    agent = scripted(
        [ToolCall("look"), "ok"], tool(lambda: 1, name="look"), hooks=Hooks(after_tool=replace)
    )
    with Runtime() as rt:
        run = rt.run(agent, "Go", budget=Budget(bytes=100_000, slot=8_000))
    assert (statuses(run), len(calls)) == (["succeeded"], 1)
