"""What is particular to the adapter for the OpenAI Agents SDK."""

import asyncio
import dataclasses
import json
import logging
import sys
from datetime import date

import pydantic
import pytest
from agents import (
    Agent,
    CodeInterpreterTool,
    GuardrailFunctionOutput,
    ModelBehaviorError,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    ToolOutputImage,
    WebSearchTool,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

from exagent import (
    AsyncRuntime,
    Budget,
    DefinitionError,
    Done,
    Price,
    Runtime,
    TextDelta,
    current_context,
)
from tests.integrations.peers.openai_agents import durable
from tests.integrations.test_adapters import Receipt, calls, told
from tests.support import ROOT
from tests.support.provider import KEY, error
from tests.support.wire import Say

READ = {"effect": "read", "retries": 0}


@pytest.fixture
def rt():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def make(provider):
    def make(name="support", api=OpenAIChatCompletionsModel, **options):
        client = AsyncOpenAI(base_url=provider.url, api_key=KEY)
        return Agent(name, model=api("small", client), **options)

    return make


@function_tool(needs_approval=True)
def pay(order: str) -> str:
    return f"paid {order}"


def approved(rt, run, **options):
    for request in run.pending:
        rt.approve(request.id, by="ann", **options)
    return rt.resume(run.id)


def test_a_worker_asks_a_model_that_cannot_stream_for_its_whole_response(make, provider):
    class Whole(OpenAIChatCompletionsModel):
        def stream_response(self, *args, **options):
            raise NotImplementedError

    provider.replies += [Say("Hi.")]
    with Runtime(agents=[agent := durable(make(api=Whole))]) as rt:
        run = rt.submit(agent, "Go")
        rt.work(until_idle=True)
        assert rt.get(run.id).output == "Hi."


def test_a_stop_is_quiet_and_the_agent_still_works_bare(rt, make, provider, caplog):
    provider.replies += [calls(("pay", {"order": "A"}), ("pay", {"order": "B"})), *[Say("Hi.")] * 2]
    agent = make(tools=[pay])
    run = rt.run(durable(agent), "go")
    assert (len(run.pending), approved(rt, run).output) == (2, "Hi.")
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []
    assert (agent.tools, pay.needs_approval) == ([pay], True)
    assert asyncio.run(Runner.run(agent, "go")).final_output == "Hi."


def test_responses_keep_their_reasoning_and_usage_on_replay(rt, make, provider):
    seen = []

    @function_tool(needs_approval=True)
    def look(ctx: RunContextWrapper) -> str:
        seen.append((ctx.usage.input_tokens, ctx.usage.input_tokens_details.cached_tokens))
        return "nothing"

    first = calls(("look", {}))
    first.thinking, first.usage = "Let me see.", (100, 5, 60)
    provider.replies += [first, Say("Done.")]
    run = approved(rt, rt.run(durable(make(api=OpenAIResponsesModel, tools=[look])), "go"))
    assert (run.output, run.usage.cached_tokens, seen) == ("Done.", 60, [(100, 60)])
    assert provider.requests[1]["input"][1]["type"] == "reasoning"


@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
def test_both_apis_stream(rt, make, provider, api):
    provider.replies += [calls(("pay", {"order": "A"})), Say("It is paid.")]
    agent = durable(make(api=api, tools=[pay]), tools={"pay": {"approval": False}})
    *events, last = rt.stream(agent, "go")
    texts = [each.text for each in events if isinstance(each, TextDelta)]
    assert ("".join(texts), len(texts), last.run.usage.tokens) == ("It is paid.", 4, 30)


@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
@pytest.mark.parametrize("text", ["", "Half"])
def test_a_reply_that_the_budget_has_cut_off_is_asked_for_again(rt, make, provider, api, text):
    def cut(request):
        cap = request.get("max_tokens") or request["max_output_tokens"]
        return Say(text, cut=True, usage=(1050, cap))

    provider.replies += [cut, Say("Whole.")]
    run = rt.run(durable(make(api=api)), "go", budget=Budget(tokens=1500))
    assert run.status == "exhausted"
    rt.extend(run.id, Budget(tokens=50_000), by="ann")
    assert rt.resume(run.id).output == "Whole."


def test_a_cap_in_the_extra_settings_is_lowered_too(rt, make, provider):
    provider.replies += [Say("Hi.")]
    settings = ModelSettings(extra_body={"max_completion_tokens": 9000})
    rt.run(durable(make(model_settings=settings)), "go", budget=Budget(tokens=2000))
    (request,) = provider.requests
    assert (request["max_completion_tokens"] < 1000, "max_tokens" in request) == (True, False)


def test_the_client_does_not_retry_by_itself(rt, make, provider):
    provider.replies += [error(500, **{"retry-after-ms": "1"}), Say("Hi.")]
    assert rt.run(durable(make(model_settings=ModelSettings(timeout=60))), "go").output == "Hi."
    assert [each["x-stainless-retry-count"] for each in provider.headers] == ["0", "0"]


def test_a_model_given_by_name_is_a_step(rt, provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.replies += [Say("Hi.")]
    agent = durable(Agent("a", model="small", tools=[WebSearchTool()]))
    assert rt.run(agent, "go", budget=Budget(tokens=5000)).status == "exhausted"
    run = rt.run(durable(Agent("b", model="small"), price={"small": Price(1, 2)}), "go")
    assert (run.output, run.usage.usd * 10**6) == ("Hi.", 20)


def test_an_image_by_url_is_reserved_for(rt, make, provider):
    image = {"type": "input_image", "image_url": f"{provider.url}/cat.png"}
    agent, prompt = durable(make()), [{"role": "user", "content": [image]}]
    provider.replies += [Say("A cat.")]
    assert rt.run(agent, prompt, budget=Budget(tokens=5000)).status == "exhausted"
    assert rt.run(agent, prompt, budget=Budget(tokens=9000)).output == "A cat."


def test_the_turn_limit_holds(rt, make, provider):
    provider.replies += [calls(("pay", {"order": "A"}))]
    run = approved(rt, rt.run(durable(make(tools=[pay]), run_options={"max_turns": 1}), "go"))
    assert (run.status, "Max turns" in run.detail) == ("failed", True)


def test_a_failed_read_goes_where_the_sdk_would_send_it(rt, make, provider):
    faults = [OSError("password=hunter2")] * 2

    def look() -> str:
        if faults:
            raise faults.pop()
        return "found"

    provider.replies += [calls(("look", {})), Say("Sorry."), calls(("look", {})), Say("Found.")]
    lenient = durable(make(tools=[function_tool(look)]), tools={"look": READ})
    assert rt.run(lenient, "go").output == "Sorry."
    assert told(provider) == ["An error occurred while running the tool."]
    tool = function_tool(look, failure_error_function=None)
    run = rt.run(durable(make("strict", tools=[tool]), tools={"look": READ}), "go")
    assert (run.status, run.reason) == ("failed", "tool_error")
    rt.retry(run.id, by="ann")
    assert (rt.resume(run.id).output, told(provider)) == ("Found.", ["found"])


@pytest.mark.parametrize(
    "fail",
    [lambda: Receipt(), lambda: throw(ModelBehaviorError("Invalid JSON input for tool act"))],
)
def test_a_validation_error_inside_a_write_leaves_it_unknown(rt, make, provider, fail):
    @function_tool
    def act() -> str:
        return fail()

    provider.replies += [calls(("act", {}))]
    assert rt.run(durable(make(tools=[act])), "go").status == "uncertain"


def throw(error):
    raise error


@pytest.mark.parametrize("arguments", ["{", "[]", '{"order": NaN}'])
def test_arguments_that_are_no_object_go_back_to_the_model(rt, make, provider, arguments):
    provider.replies += [Say(calls=(("c", "pay", arguments),))]
    seen = []

    def stop(data):
        seen.extend(each["output"] for each in data.model_data.input if "output" in each)
        data.model_data.input = data.model_data.input[:1]
        return data.model_data

    provider.replies += [Say("Sorry.")]
    options = {"run_config": RunConfig(call_model_input_filter=stop)}
    assert rt.run(durable(make(tools=[pay]), run_options=options), "go").output == "Sorry."
    assert "JSON object" in seen[0]


def test_a_predicate_gets_python_values(rt, make, provider):
    @function_tool(needs_approval=lambda *_: True)
    def book(day: date) -> str:
        return "booked"

    provider.replies += [calls(("book", {"day": "2030-01-01"}))]
    agent = durable(make(tools=[book]), tools={"book": {"approval": lambda day: day.year > 2029}})
    assert rt.run(agent, "go").status == "needs_human"


def test_the_model_reads_a_result_as_it_would_have(rt, make, provider):
    class Account(pydantic.BaseModel):
        owner: str
        pin: str = pydantic.Field(repr=False)

    @function_tool
    def account() -> Account:
        return Account(owner="ann", pin="1234")

    @function_tool(needs_approval=True)
    def chart(title: str) -> ToolOutputImage:
        return ToolOutputImage(image_url="data:image/png;base64,AAAA")

    provider.replies += [calls(("account", {}), ("chart", {"title": "a"})), Say("Done.")]
    agent = durable(make(api=OpenAIResponsesModel, tools=[account, chart]))
    approved(rt, rt.run(agent, "go"), args={"title": "b"})
    text, (note, image) = (each["output"] for each in provider.requests[1]["input"][-2:])
    assert (text, image["type"]) == ("owner='ann'", "input_image")
    assert "ann changed" in note["text"]


def test_handoffs_may_form_a_cycle_and_a_callback_runs_once(rt, make, provider):
    pages = []
    support, billing = make(), make("billing", tools=[pay])
    clerk = make("clerk", output_type=Receipt)
    paged = handoff(billing, on_handoff=lambda _, it: pages.append(it.cents), input_type=Receipt)
    support.handoffs, billing.handoffs = [paged, clerk], [support]
    provider.replies += [
        calls(("transfer_to_billing", {"order": "A", "cents": "many"})),
        calls(("transfer_to_billing", {"order": "A", "cents": 5})),
        calls(("pay", {"order": "A"})),
        calls(("transfer_to_support", {})),
        calls(("transfer_to_clerk", {})),
        Say(json.dumps({"order": "A", "cents": 5})),
    ]
    run = approved(rt, rt.run(durable(support, agents=[billing]), "go"))
    assert (rt.get(run.id).output, pages) == (Receipt(order="A", cents=5), [5])


def test_a_handoff_may_be_denied_and_its_callback_may_be_left_unknown(rt, make, provider):
    billing = make("billing", instructions="Bill.")
    support = make(handoffs=[handoff(billing, on_handoff=lambda _: throw(OSError()))])
    agent = durable(support, agents=[billing], tools={"transfer_to_billing": {"approval": True}})
    for answer in ("Staying.", "Billing."):
        provider.replies += [calls(("transfer_to_billing", {})), Say(answer)]
    run = rt.run(agent, "go")
    rt.deny(run.pending[0].id, by="ann", reason="Not today.")
    assert (rt.resume(run.id).output, "Not today." in told(provider)[0]) == ("Staying.", True)
    run = approved(rt, rt.run(agent, "go"))
    assert run.status == "uncertain"
    rt.resolve(run.pending[0].id, Done("paged"), by="ann")
    assert rt.resume(run.id).output == "Billing."
    assert provider.requests[-1]["messages"][0]["content"] == "Bill."


def test_agents_inside_guardrails_and_tools_share_the_run(rt, make, provider):
    judge, cashier = durable(make("judge")), durable(make("cashier", tools=[pay]))

    @input_guardrail
    async def on_topic(ctx, agent, prompt):
        verdict = await current_context().run(judge, prompt)
        return GuardrailFunctionOutput(verdict, verdict != "Fine.")

    @function_tool
    async def ask(task: str) -> str:
        return await current_context().run(cashier, task)

    agent = make(tools=[ask], input_guardrails=[on_topic])
    agent = durable(agent, tools={"ask": {"effect": "idempotent"}})
    provider.replies += [Say("Fine."), calls(("ask", {"task": "Pay A"}))]
    provider.replies += [calls(("pay", {"order": "A"})), Say("Paid."), Say("Done."), Say("No.")]
    run = approved(rt, rt.run(agent, "go"))
    assert (run.output, run.usage.steps, told(provider)) == ("Done.", 5, ["Paid."])
    run = rt.run(agent, "Write a poem")
    assert (run.status, run.usage.steps, "tripwire" in run.detail) == ("failed", 1, True)


def test_an_output_guardrail_of_the_run_config_is_heeded(rt, make, provider):
    @output_guardrail
    def polite(ctx, agent, output):
        return GuardrailFunctionOutput(object(), output == "Go away.")

    provider.replies += [Say("Hello."), Say("Go away.")]
    agent = durable(make(), run_options={"run_config": RunConfig(output_guardrails=[polite])})
    assert [rt.run(agent, "go").status for _ in range(2)] == ["succeeded", "failed"]


def test_mcp_tools_are_steps(make, provider, tmp_path):
    script = str(ROOT / "tests/support/mcp_server.py")
    params = {"command": sys.executable, "args": [script], "cwd": tmp_path}

    async def main():
        server = MCPServerStdio(params, client_session_timeout_seconds=60)
        async with server, AsyncRuntime() as rt:

            def shop(name, asks=False, **tools):
                config = {"tool_needs_approval": asks}
                return durable(make(name, mcp_servers=[server], mcp_config=config), tools=tools)

            run = await rt.run(shop("misspelt", refnud={}), "go")
            assert ("nearest is 'refund'" in run.detail, provider.requests) == (True, [])

            provider.replies += [calls(("refund", {"cents": 5})), Say("Done.")]
            run = await rt.run(shop("careful", asks=True), "go")
            await rt.approve(run.pending[0].id, by="ann")
            assert ((await rt.resume(run.id)).output, told(provider)) == ("Done.", ["paid"])

            provider.replies += [calls(("decline", {})), calls(("decline", {})), Say("Sorry.")]
            assert (await rt.run(shop("writer"), "go")).status == "uncertain"
            assert (await rt.run(shop("reader", decline=READ), "go")).output == "Sorry."
            assert "The card has expired." in told(provider)[0]

    asyncio.run(main())
    assert (tmp_path / "ledger").read_text() == "5\n"


async def nested(ctx: RunContextWrapper, agent: str, prompt: str):
    return await Runner.run(agent, prompt)


INNER, NEVER_STARTED = Agent("inner"), {"command": "never-started"}


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        ({"tools": [INNER.as_tool("ask", "Ask.")]}, {}, "ask comes from `as_tool"),
        ({"tools": [function_tool(nested)]}, {}, "nested uses Runner"),
        ({"input_guardrails": [input_guardrail(nested)]}, {}, "nested uses Runner"),
        ({"tools": [function_tool(nested, needs_approval=print)]}, {}, "approving nested"),
        ({"tools": [function_tool(nested, output_type=Receipt)]}, {}, "output type"),
        ({"tools": [CodeInterpreterTool({"type": "code_interpreter"})]}, {}, "CodeInterpreterTool"),
        ({"handoffs": [handoff(INNER)]}, {}, r"agents=\[target\]"),
        ({"handoffs": [Agent("b", prompt={"id": "p"})]}, {}, "b has a stored `prompt`"),
        ({"model_settings": {"extra_args": {"conversation": "c"}}}, {}, "'conversation'"),
        ({"mcp_config": {"tool_needs_approval": print}}, {}, "tool_needs_approval"),
        ({"mcp_servers": [MCPServerStdio(NEVER_STARTED, max_retry_attempts=1)]}, {}, "max_retry"),
        ({}, {"previous_response_id": "r"}, "previous_response_id"),
        ({}, {"run_config": RunConfig(model_settings={"timeout": 1})}, "Move `timeout`"),
    ],
)
def test_what_would_bypass_the_steps_is_refused(fields, options, words):
    with pytest.raises(DefinitionError, match=words):
        durable(Agent("a", **fields), run_options=options)


@pytest.mark.parametrize("behavior", ["stop_on_first_tool", {"stop_at_tool_names": ["pay"]}])
def test_neither_a_denial_nor_a_note_becomes_the_output(rt, make, provider, behavior):
    provider.replies += calls(("pay", {"order": "A"})), calls(("pay", {"order": "B"}))
    run = rt.run(durable(make(tools=[pay], tool_use_behavior=behavior)), "go")
    rt.deny(run.pending[0].id, by="ann", reason="Not that one.")
    assert approved(rt, rt.resume(run.id), args={"order": "C"}).output == "paid C"
    assert "Not that one." in told(provider)[0]


def test_a_wrapper_that_would_hide_the_error_of_a_write_is_refused(make):
    invoke = pay.on_invoke_tool

    async def logged(context, text):
        return await invoke(context, text)

    agent = make(tools=[dataclasses.replace(pay, on_invoke_tool=logged)])
    with pytest.raises(DefinitionError, match="wraps that of another tool"):
        durable(agent)
