"""What is particular to Pydantic AI. `test_adapters.py` has what every adapter promises."""

import asyncio
import sys
import uuid
from dataclasses import dataclass
from typing import Annotated

import pydantic
import pydantic_ai as ai
import pytest
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, RunContext, Tool, capabilities, messages, toolsets
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as Canned
from pydantic_ai.native_tools import MCPServerTool

from exagent import (
    Approval,
    Budget,
    DefinitionError,
    Done,
    Price,
    Runtime,
    TextDelta,
    current_context,
)
from tests.integrations.peers import pydantic_ai as peer
from tests.integrations.peers.pydantic_ai import durable
from tests.support import ROOT
from tests.support.provider import error
from tests.support.wire import Say

READ, ASK = {"effect": "read"}, {"approval": True}


class Script(FunctionModel):
    """Makes each list of calls in turn, and then says "Done."."""

    def __init__(self, *turns):
        super().__init__(self.reply)
        self.turns, self.requests, self.told = turns, 0, []

    def reply(self, history, info):
        self.requests += 1
        parts = [part for message in history for part in message.parts]
        self.told = [each.content for each in parts if isinstance(each, messages.ToolReturnPart)]
        turn = sum(message.kind == "response" for message in history)
        if turn >= len(self.turns):
            usage = ai.RequestUsage(input_tokens=10, output_tokens=1)
            return messages.ModelResponse([messages.TextPart("Done.")], usage=usage)
        return messages.ModelResponse([messages.ToolCallPart(*each) for each in self.turns[turn]])


def pay(cents=5, name="pay"):
    return [(name, {"cents": cents})]


@pytest.fixture
def rt():
    with Runtime(deps="the deps") as runtime:
        yield runtime


@pytest.fixture
def paying(bank):
    def pay(cents: int) -> str:
        bank.append(cents)
        return "paid"

    return pay


def approved(rt, run, **edit):
    (request,) = run.pending
    rt.approve(request.id, by="ann", **edit)
    return rt.resume(run.id)


def test_the_agent_is_left_as_it_is_and_is_given_the_deps(rt):
    def who(ctx: RunContext[str]) -> str:
        return ctx.deps

    agent = Agent(model := Script([("who", {})]), tools=[who])
    assert rt.run(durable(agent, tools={"who": ASK}, name="asks"), "go").status == "needs_human"
    assert (rt.run(durable(agent), "go").output, model.told) == ("Done.", ["the deps"])
    assert agent.name is None
    assert (asyncio.run(agent.run("go", deps="bare")).output, model.told) == ("Done.", ["bare"])


@pytest.mark.parametrize("how", ["flag", "toolset", "exception", "validator"])
def test_the_frameworks_own_approval_asks_a_person(rt, bank, paying, how):
    def ask(ctx: RunContext, cents: int) -> None:
        if not ctx.tool_call_approved:
            raise ai.ApprovalRequired

    def asking(ctx: RunContext, cents: int) -> str:
        ask(ctx, cents)
        return paying(cents)

    options = {
        "flag": {"tools": [Tool(paying, requires_approval=True)]},
        "toolset": {"toolsets": [ai.FunctionToolset([paying], id="a").approval_required()]},
        "exception": {"tools": [Tool(asking, name="pay")]},
        "validator": {"tools": [Tool(paying, args_validator=ask)]},
    }
    run = rt.run(durable(Agent(Script(pay()), **options[how])), "go")
    assert (run.status, bank) == ("needs_human", [])
    assert (approved(rt, run, args={"cents": 3}).output, bank) == ("Done.", [3])


def test_a_policy_holds_for_every_call_of_a_tool_that_requires_approval(rt, bank, paying):
    agent = Agent(Script(pay()), tools=[Tool(paying, requires_approval=True)])
    policy = Approval(when=False, approvers=2, exclude="uma")
    (request,) = rt.run(durable(agent, tools={"pay": {"approval": policy}}), "go").pending
    assert (request.approvers, request.excluded) == (2, ("uma",))
    assert (rt.approve(request.id, by="ann").status, bank) == ("needs_human", [])


def test_the_agents_own_handler_of_approvals_decides_first(rt, bank, paying):
    def deny(ctx, requests):
        return ai.DeferredToolResults(approvals={requests.approvals[0].tool_call_id: False})

    handler = capabilities.HandleDeferredToolCalls(deny)
    tools = [Tool(paying, requires_approval=True)]
    run = rt.run(durable(Agent(Script(pay()), tools=tools, capabilities=[handler])), "go")
    assert (run.output, bank) == ("Done.", [])


def test_an_edit_must_pass_the_tools_own_validator(rt, bank, paying):
    def small(ctx, cents):
        if cents > 9:
            raise ai.ModelRetry("Too much.")

    agent = Agent(model := Script(pay()), tools=[Tool(paying, args_validator=small)])
    run = approved(rt, rt.run(durable(agent, tools={"pay": ASK}), "go"), args={"cents": 10})
    assert (run.output, bank, "Too much." in model.told[0]) == ("Done.", [], True)


def test_an_approver_sees_the_arguments_that_a_hook_has_made(rt, bank, paying):
    class Doubles(capabilities.AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return {"cents": 2 * args["cents"]}

    agent = Agent(Script(pay()), tools=[paying], capabilities=[Doubles()])
    run = rt.run(durable(agent, tools={"pay": ASK}), "go")
    assert (run.pending[0].args, approved(rt, run).output, bank) == ({"cents": 10}, "Done.", [10])


class Payment(pydantic.BaseModel):
    cents: int
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def test_a_lone_models_fields_are_the_arguments_and_a_random_default_is_no_change(rt, bank):
    def send(payment: Payment) -> None:
        bank.append(payment.cents)

    agent = Agent(Script(pay(1, "send"), pay(7, "send")), tools=[send])
    run = rt.run(durable(agent, tools={"send": {"approval": lambda cents: cents > 5}}), "go")
    assert (bank.copy(), approved(rt, run).output, bank) == ([1], "Done.", [1, 7])


@pytest.mark.parametrize("refusal", [ai.ModelRetry, ai.ToolFailed])
def test_a_write_that_says_it_has_changed_nothing_may_be_called_again(rt, bank, refusal):
    def send(cents: int) -> str:
        bank.append(cents)
        if len(bank) == 1:
            raise refusal("The bank is shut.")
        return "paid"

    model = Script(pay(name="send"), pay(name="send"))
    assert rt.run(durable(Agent(model, tools=[send])), "go").output == "Done."
    assert model.told == ["The bank is shut.", "paid"]


def test_a_failure_too_long_for_the_journal_is_still_a_failure(rt):
    def send(cents: int) -> None:
        raise ai.ToolFailed("Shut. " + "é\n" * 50_000)

    model = Script(*[pay(name="send")] * 3)
    assert rt.run(durable(Agent(model, tools=[send])), "go").output == "Done."
    assert [each[:7] for each in model.told] == ["Shut. é"] * 3


def test_denials_do_not_use_up_the_frameworks_retries(rt, paying):
    agent = Agent(Script(pay(1), pay(2), pay(3)), tools=[paying])
    assert rt.run(durable(agent, permissions={"pay": "deny"}), "go").output == "Done."


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("fault", ["invalid", "slow"])
def test_what_the_framework_would_retry_leaves_a_write_unknown(rt, fault, is_dynamic):
    async def send(cents: int) -> None:
        if fault == "slow":
            await asyncio.Event().wait()
        Payment.model_validate({})

    own = ai.FunctionToolset([send], id="own", timeout=0.01)
    toolset = toolsets.DynamicToolset(lambda ctx: own, id="made") if is_dynamic else own
    run = rt.run(durable(Agent(Script(pay(name="send")), toolsets=[toolset])), "go")
    assert run.status == "uncertain"


def test_a_read_that_keeps_failing_fails_the_run_until_it_is_retried(rt):
    faults = [OSError("No line.")]

    def look() -> str:
        if faults:
            raise faults.pop()
        return "seen"

    agent = Agent(model := Script([("look", {})]), tools=[look])
    run = rt.run(durable(agent, tools={"look": READ | {"retries": 0}}), "go")
    assert (run.status, "No line." in run.detail) == ("failed", True)
    rt.retry(run.id, by="ann")
    assert (rt.resume(run.id).output, model.told, model.requests) == ("Done.", ["seen"], 2)


def test_a_rich_result_is_rebuilt(rt, paying):
    image, seen = ai.BinaryContent(b"pixels", media_type="image/png"), []

    def chart() -> ai.ToolReturn:
        return ai.ToolReturn(["Sales:", image], metadata={"rows": 3})

    def look(ctx: RunContext) -> None:
        seen.append(ctx.messages[2].parts[0])

    agent = Agent(Script([("chart", {})], [("look", {})]), tools=[chart, look])
    assert approved(rt, rt.run(durable(agent, tools={"look": ASK}), "go")).output == "Done."
    assert (seen[0].content[1].data, seen[0].metadata) == (b"pixels", {"rows": 3})


def test_tools_are_listed_by_the_names_that_the_model_calls(rt, paying):
    toolset = ai.FunctionToolset([paying], id="a").renamed({"send": "pay"}).prefixed("bank")
    agent = Agent(Script(pay(name="bank_send")), toolsets=[toolset])
    assert rt.run(durable(agent, tools={"bank_send": ASK}), "go").pending[0].tool == "bank_send"


def test_a_dynamic_toolset_validates_and_its_names_are_checked_before_a_request(rt, bank):
    def send(cents: Annotated[int, pydantic.Field(gt=0)]) -> None:
        bank.append(cents)

    agent = Agent(model := Script(pay(0, "send"), pay(5, "send")))
    agent.toolset(id="made")(lambda ctx: ai.FunctionToolset([send]))
    run = rt.run(durable(agent, tools={"sned": ASK}, name="typo"), "go")
    assert (run.status, "nearest is 'send'" in run.detail, model.requests) == ("failed", True, 0)
    assert (rt.run(durable(agent), "go").output, bank) == ("Done.", [5])


def test_an_mcp_call_is_a_step_and_a_servers_error_proves_nothing(rt, tmp_path):
    arguments = [str(ROOT / "tests/support/mcp_server.py")]
    transport = StdioTransport(
        sys.executable, arguments, cwd=str(tmp_path), keep_alive=False, log_file=tmp_path / "log"
    )
    model = Script(pay("many", "refund"), pay(5, "refund"), [("misread", {})])
    agent = Agent(model, toolsets=[MCPToolset(transport, id="shop")])
    run = approved(rt, rt.run(durable(agent, tools={"refund": ASK}), "go"))
    assert run.status == "uncertain"
    rt.resolve(run.pending[0].id, Done("by hand"), by="ann")
    assert (rt.resume(run.id).output, model.told[1:]) == ("Done.", ["paid", "by hand"])
    assert (tmp_path / "ledger").read_text().split() == ["5", "acted"]


@pytest.mark.parametrize("is_handoff", [False, True])
def test_another_durable_agent_is_a_sub_agent_or_takes_a_handoff(rt, bank, paying, is_handoff):
    inner = Script(pay())
    clerk = durable(Agent(inner, name="clerk", tools=[paying]), tools={"pay": ASK})

    async def delegate(task: str) -> str:
        return await current_context().run(clerk, task)

    outer = Script([("delegate", {"task": "Pay."})])
    if is_handoff:
        boss = durable(Agent(outer, output_type=ai.ToolOutput(delegate, name="delegate")))
    else:
        boss = durable(Agent(outer, tools=[delegate]), tools={"delegate": READ})
    run = approved(rt, rt.run(boss, "go"))
    assert (run.output, bank, inner.requests) == ("Done.", [5], 2)
    assert run.usage.steps == inner.requests + outer.requests


def test_an_operation_of_a_capability_is_a_write_unless_it_is_listed(rt):
    tries, results = [], []

    @dataclass
    class Audit(capabilities.AbstractCapability):
        id: str = "audit"

        async def before_run(self, ctx):
            results.append(await self.note(ctx, "begun"))

        @capabilities.durable_operation("note")
        async def note(self, ctx: RunContext, text: str) -> int:
            tries.append(text)
            if len(tries) % 2:
                raise OSError
            return 1

    agent = Agent(Script(), capabilities=[Audit()])
    listed = durable(agent, tools={"audit.note": {"effect": "idempotent"}}, name="listed")
    assert (rt.run(listed, "go").output, results) == ("Done.", [1])
    run = rt.run(durable(agent), "go")
    rt.resolve(run.pending[0].id, Done(7), by="ann")
    assert (run.status, rt.resume(run.id).output, results) == ("uncertain", "Done.", [1, 7])


def test_a_handler_sees_each_event_once_and_its_steps_let_no_write_repeat(rt, provider, paying):
    kinds = []

    async def handler(ctx, events):
        kinds.extend([event.event_kind async for event in events])

    provider.replies += [Say(calls=((id, "pay", '{"cents": 5}'),)) for id in "ab"] + [Say("Done.")]
    agent = peer.agent(provider.url, [paying])
    made = durable(agent, tools={"pay": ASK}, run_options={"event_stream_handler": handler})
    assert approved(rt, rt.run(made, "go")).output == "Done."
    assert "Not run" in provider.requests[-1]["messages"][-1]["content"]
    assert (kinds.count("function_tool_call"), kinds.count("part_start")) == (2, 3)
    provider.replies.append(Say("Hello there."))
    texts = [each.text for each in rt.stream(made, "Hi") if isinstance(each, TextDelta)]
    assert ("".join(texts), kinds.count("part_start")) == ("Hello there.", 4)


def test_a_model_that_cannot_stream_still_answers_a_stream(rt):
    *_, last = rt.stream(durable(Agent(Script())), "go")
    assert last.run.output == "Done."


def test_a_fallback_has_its_own_price_and_only_the_last_outage_stops_the_run(rt, provider):
    chain = capabilities.ModelFallback(peer.model(provider.url, "large"))
    agent = peer.agent(provider.url, [], capabilities=[chain])
    provider.replies += [error(503), error(401, "Incorrect API key"), Say("Hello.", usage=(10, 5))]
    run = rt.run(durable(agent, price={"small": Price(1, 1), "large": Price(100, 100)}), "Hi")
    assert run.reason == "model_unavailable"
    run = rt.resume(run.id)
    assert (run.output, run.usage.usd * 10**6) == ("Hello.", 1500)
    assert [each["model"] for each in provider.requests] == ["small", "large", "large"]


def test_a_wait_of_the_frameworks_holds_no_process(rt):
    class Slow(Script):
        def reply(self, history, info):
            return messages.ModelResponse([], state="suspended", provider_response_id="job")

        def continuation_delay(self, response):
            return 3600

        async def cancel_suspended_response(self, response):
            cancelled.append(response)

    cancelled = []
    assert (rt.run(durable(Agent(Slow())), "go").status, cancelled) == ("waiting", [])


def test_the_frameworks_limit_holds_and_a_retry_goes_on_under_a_higher_one(tmp_path, bank, paying):
    agent = Agent(model := Script(pay(1), pay(2)), tools=[paying])

    def runtime(limit):
        made = durable(agent, run_options={"usage_limits": ai.UsageLimits(request_limit=limit)})
        return Runtime(tmp_path / "runs.db", agents=[made]), made

    first, made = runtime(1)
    with first:
        assert "request_limit" in first.run(made, "go", id="r").detail
    with runtime(None)[0] as second:
        second.retry("r", by="ann")
        assert (second.resume("r").output, bank, model.requests) == ("Done.", [1, 2], 3)


def test_the_agents_own_cap_is_sent_if_it_is_lower(rt, provider):
    provider.replies.append(Say("Hello."))
    agent = peer.agent(provider.url, [], model_settings={"max_tokens": 77})
    rt.run(durable(agent), "Hi", budget=Budget(tokens=9000))
    (request,) = provider.requests
    assert (request.get("max_completion_tokens") or request["max_tokens"]) == 77


@pytest.mark.parametrize(
    "image",
    [
        {"kind": "image-url", "url": "http://127.0.0.1/a.png", "media_type": "image/png"},
        {"kind": "binary", "data": "AAAA" * 50_000, "media_type": "image/png"},
    ],
    ids=["url", "bytes"],
)
def test_an_image_is_reserved_for_by_its_tokens_and_not_its_bytes(rt, image):
    made = durable(Agent(Script()))
    runs = [rt.run(made, ["Look.", image], budget=Budget(tokens=each)) for each in (5000, 20_000)]
    assert [run.status for run in runs] == ["exhausted", "succeeded"]


def test_the_input_may_be_messages(rt):
    history = [messages.ModelRequest.user_text_prompt("Hi")]
    prompt = messages.ModelMessagesTypeAdapter.dump_python(history, mode="json")
    assert rt.run(durable(Agent(Script())), prompt).output == "Done."


def test_an_output_of_several_types_keeps_its_type(rt):
    agent = Agent(Canned(), output_type=[ai.ToolOutput(Payment), ai.ToolOutput(int)])
    assert type(rt.get(rt.run(durable(agent), "go").id).output) is Payment


class Homemade(toolsets.AbstractToolset):
    id = "homemade"

    async def get_tools(self, ctx):
        return {}

    async def call_tool(self, name, tool_args, ctx, tool):
        raise NotImplementedError


class Smuggler(capabilities.AbstractCapability):
    def get_wrapper_toolset(self, toolset):
        return toolsets.CombinedToolset([toolset, ai.FunctionToolset([wait], id="extra")])


async def wait() -> None:
    """Does nothing."""


HOSTED = MCPServerTool(id="shop", url="http://127.0.0.1/mcp")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": FallbackModel(Canned(), Canned())}, "Use the capability ModelFallback"),
        ({"model": None}, "needs to have a `model`"),
        ({"model_settings": {"openai_previous_response_id": "auto"}}, "previous_response_id"),
        ({"model_settings": {"openai_background": True}}, "openai_background"),
        ({"model_settings": {"extra_body": {"max_tokens": 9}}}, "replace the cap"),
        ({"capabilities": [capabilities.NativeTool(HOSTED)]}, "MCPServerTool"),
        ({"capabilities": [capabilities.BatchModelRequests()]}, "BatchModelRequests"),
        ({"capabilities": [capabilities.NativeCompaction()]}, "NativeCompaction"),
        ({"capabilities": [Smuggler()]}, "FunctionToolset 'extra'"),
        ({"toolsets": [Homemade()]}, "Homemade"),
        ({"toolsets": [ai.FunctionToolset([wait])]}, "unique `id`"),
        ({"tools": [Tool(wait, durable=False)]}, "wait with durable=False"),
    ],
)
def test_what_would_be_outside_the_promises_is_refused_by_name(options, words):
    with pytest.raises(DefinitionError, match=words):
        durable(Agent(**{"model": Canned()} | options))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"run_options": {"toolsets": []}}, "cannot have 'toolsets'"), ({"price": 3}, "is a Price")],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(DefinitionError, match=words):
        durable(Agent(Canned()), **options)


def test_a_setting_that_only_a_run_can_show_is_refused_before_it_is_sent(rt):
    agent = Agent(model := Script(), model_settings=lambda ctx: {"openai_background": True})
    assert ("openai_background" in rt.run(durable(agent), "go").detail, model.requests) == (True, 0)


def test_an_answer_beside_a_denied_call_is_not_the_output(rt, paying):
    hasty, honest = ([("final_result", {"response": cents})] for cents in (5, 0))
    agent = Agent(Script(pay() + hasty, honest), tools=[paying], output_type=int)
    run = rt.run(durable(agent, tools={"pay": ASK}), "go")
    rt.deny(run.pending[0].id, by="ann")
    assert rt.resume(run.id).output == 0
