"""What is particular to LangChain: its middleware, its kinds of tool and its models' settings."""

import asyncio
import gc
import json
import operator
import subprocess
import sys
import warnings
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import BaseTool, ToolException, ToolRuntime, tool
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from exagent import Budget, DefinitionError, Price, Runtime, TextDelta, current_context, workflow
from exagent.integrations.langchain import durable, stepped
from tests.integrations.peers.langchain import chat
from tests.integrations.test_adapters import PRICE, Receipt, calls, cap_of, told
from tests.support import ROOT
from tests.support.provider import error
from tests.support.wire import Say

READ, ASK = {"effect": "read"}, {"approval": True}
REFUND = "refund", {"order": "A1"}


def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


@pytest.fixture
def rt():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def make(provider):
    def make(*replies, options=None, price=PRICE, config=None, **agent):
        provider.replies += replies
        agent = {"model": chat(provider.url), "tools": [refund]} | agent
        return durable(agent, tools=options, price=price, config=config)

    return make


def approved(rt, run, **edit):
    rt.approve(run.pending[0].id, by="ann", **edit)
    return rt.resume(run.id)


# Definitions


@mw.wrap_model_call
def synchronous(request, handler):
    return handler(request)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: {"checkpointer": InMemorySaver()}, "no `checkpointer`"),
        (lambda _: {"interrupt_before": ["tools"]}, "no `interrupt_before`"),
        (lambda _: {"prompt": "Be kind."}, "not arguments of `create_agent`.*prompt"),
        (lambda _: {"middleware": [mw.HumanInTheLoopMiddleware({"refund": True})]}, "HumanInThe"),
        (lambda _: {"middleware": [mw.ShellToolMiddleware()]}, "ShellToolMiddleware"),
        (lambda _: {"middleware": [synchronous]}, "synchronous needs `awrap_model_call`"),
        (lambda url: {"middleware": [mw.SummarizationMiddleware(chat(url))]}, r"stepped\(model\)"),
        (lambda _: {"tools": [{"type": "mcp", "server_label": "shop"}]}, "type 'mcp'"),
        (lambda _: {"tools": [{"google_search": {}}]}, "google_search"),
        (lambda _: {"response_format": {"type": "object"}}, "title"),
        (lambda url: {"model": chat(url).with_fallbacks([chat(url)])}, "RunnableWithFallbacks"),
        (lambda _: {"model": GenericFakeChatModel(messages=iter([]))}, "cannot be capped"),
        (lambda url: {"model": chat(url, n=2)}, "`n`"),
        (lambda url: {"model": chat(url, extra_body={"conversation": "c"})}, "`conversation`"),
    ],
)
def test_what_cannot_keep_the_promises_is_refused_by_name(make, provider, change, words):
    with pytest.raises(DefinitionError, match=words):
        make(**change(provider.url))


def test_a_compiled_graph_is_refused_with_the_right_call(provider):
    with pytest.raises(DefinitionError, match=r'durable\(\{"model": model'):
        durable(create_agent(chat(provider.url)))


def test_a_missing_framework_names_the_extra():
    code = "import sys; sys.modules['langchain'] = None; import exagent.integrations.langchain"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "its extra `langchain`" in done.stderr


def test_the_arguments_still_make_a_bare_agent(rt, provider):
    agent = {"model": chat(provider.url), "tools": [refund], "middleware": []}
    provider.replies += [Say("Durable."), calls(REFUND), Say("Bare.")]
    assert rt.run(durable(agent), "Hi", budget=Budget(tokens=9000)).output == "Durable."
    assert create_agent(**agent).invoke({"messages": "Hi"})["messages"][-1].text == "Bare."
    assert (agent["middleware"], cap_of(provider.requests[-1])) == ([], None)


def test_a_stop_logs_nothing(rt, make, caplog, capfd):
    support = make(calls(REFUND, ("refund", {"order": "B2"})), options={"refund": ASK})
    assert len(rt.run(support, "Refund both").pending) == 2
    gc.collect()
    assert (caplog.records, capfd.readouterr().err) == ([], "")


def test_the_graphs_own_limit_applies(rt, make):
    run = rt.run(make(calls(REFUND), config={"recursion_limit": 2}), "Refund A1")
    assert (run.status, "Recursion limit" in run.detail) == ("failed", True)


def test_runs_at_once_keep_their_own_state(rt, make):
    def echo(request):
        last = request["messages"][-1]
        is_result = last["role"] == "tool"
        return Say(last["content"]) if is_result else calls(("refund", {"order": last["content"]}))

    support = make(*[echo] * 8)

    @workflow
    async def many(ctx):
        return await asyncio.gather(*(ctx.run(support, order) for order in "ABCD"))

    assert rt.run(many, None).output == [f"refunded {order}" for order in "ABCD"]


# Models


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 9000}, {"extra_body": {"max_tokens": 9000}}, {}], ids=str
)
def test_the_cap_is_lowered_wherever_it_was_set(rt, make, provider, settings):
    support = make(Say("Hello."), model=chat(provider.url, **settings))
    assert rt.run(support, "Hi", budget=Budget(tokens=4000)).output == "Hello."
    (cap,) = (value for name, value in provider.requests[0].items() if name.startswith("max_"))
    assert cap < 3000


def test_the_responses_api_is_capped_and_replayed(rt, make, provider):
    model = chat(provider.url, use_responses_api=True)
    support = make(calls(REFUND), Say("Done."), model=model, options={"refund": ASK})
    run = approved(rt, rt.run(support, "Refund A1", budget=Budget(tokens=4000)))
    assert (run.output, run.usage.tokens) == ("Done.", 30)
    assert [each["max_output_tokens"] < 4000 for each in provider.requests] == [True, True]


def test_the_sdk_does_not_resend_and_cached_tokens_are_counted(rt, make, provider):
    replies = error(500), Say("Hello.", usage=(1000, 0, 900))
    support = make(*replies, model=chat(provider.url, max_retries=2))
    assert rt.run(support, "Hi").usage.cached_tokens == 900
    assert [each["x-stainless-retry-count"] for each in provider.headers] == ["0", "0"]


def test_a_stream_reports_its_usage(rt, make, provider):
    *_, last = rt.stream(make(Say("Hello.")), "Hi")
    assert (last.run.usage.tokens, provider.requests[0]["stream_options"]["include_usage"]) == (
        15,
        True,
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_structured_reply_that_our_cap_has_cut_is_asked_for_again(
    rt, make, provider, is_streamed
):
    def cut(request):
        return Say('{"order": "A', cut=True, usage=(10, cap_of(request)))

    whole = Say('{"order": "A1", "cents": 5}')
    support = make(cut, whole, response_format=ProviderStrategy(Receipt))
    start = {"id": "r", "budget": Budget(tokens=3000)}
    run = [*rt.stream(support, "Hi", **start)][-1].run if is_streamed else None
    assert (run or rt.run(support, "Hi", **start)).status == "exhausted"
    rt.extend("r", Budget(tokens=50_000), by="ann")
    assert rt.resume("r").output == Receipt(order="A1", cents=5)
    assert provider.requests[-1]["tools"][0]["function"]["strict"] is True


def test_a_picture_by_url_is_reserved_for(rt, make, provider):
    picture = {"type": "image_url", "image_url": {"url": f"{provider.url}/cat.png"}}
    prompt, support = [{"role": "user", "content": [picture]}], make(Say("A cat."))
    assert rt.run(support, prompt, budget=Budget(tokens=5000)).status == "exhausted"
    assert rt.run(support, prompt, budget=Budget(tokens=9000)).output == "A cat."


# Middleware


def test_a_fallback_is_its_own_step_at_its_own_price(rt, make, provider):
    fallback = mw.ModelFallbackMiddleware(chat(provider.url, "large"))
    replies = error(400), calls(REFUND), Say("Done.")
    prices = {"small": Price(1, 2), "large": Price(10, 20)}
    support = make(*replies, middleware=[fallback], price=prices, options={"refund": ASK})
    run = approved(rt, rt.run(support, "Refund A1"))
    assert [each["model"] for each in provider.requests] == ["small", "large", "small"]
    assert (run.output, run.usage.usd) == ("Done.", Decimal("0.00022"))


def test_an_outage_starts_a_fallback_and_one_of_the_last_model_stops_the_run(rt, make, provider):
    fallback = mw.ModelFallbackMiddleware(chat(provider.url, "large"))
    run = rt.run(make(error(502), error(401), Say("Hello."), middleware=[fallback]), "Hi")
    assert (run.reason, run.usage.accuracy) == ("model_unavailable", "unknown")
    assert rt.resume(run.id).output == "Hello."
    assert [each["model"] for each in provider.requests] == ["small", "large", "large"]


def test_a_summary_is_a_step_that_is_not_streamed(rt, make, provider):
    summary = mw.SummarizationMiddleware(
        stepped(chat(provider.url)), trigger=("messages", 4), keep=("messages", 1)
    )
    replies = Say("They have talked."), calls(REFUND), Say("Done.")
    support = make(*replies, middleware=[summary], options={"refund": ASK})
    talk = [{"role": role, "content": "Well."} for role in ["user", "assistant"] * 2 + ["user"]]
    *events, last = rt.stream(support, talk)
    assert [each for each in events if isinstance(each, TextDelta)] == []
    provider.replies.insert(0, Say("They have talked more."))
    run = approved(rt, last.run)
    assert (run.output, run.usage.steps, len(provider.requests)) == ("Done.", 4, 4)


def test_a_selection_by_the_agents_own_model_is_a_step(rt, make, provider):
    choice = Say('{"tools": ["refund"]}')
    replies = choice, calls(REFUND), choice, Say("Done.")
    support = make(*replies, middleware=[mw.LLMToolSelectorMiddleware()], options={"refund": ASK})
    run = approved(rt, rt.run(support, "Refund A1"))
    assert (run.output, run.usage.steps, len(provider.requests)) == ("Done.", 4, 4)


def test_middleware_with_its_own_tools_and_state_outlasts_a_stop(rt, make, provider):
    @mw.dynamic_prompt
    def plan(request):
        return f"The plan: {request.state.get('todos')}"

    todos = "write_todos", {"todos": [{"content": "Pay up", "status": "pending"}]}
    middleware = [mw.TodoListMiddleware(), plan, mw.ToolCallLimitMiddleware(run_limit=5)]
    options = {"refund": ASK, "write_todos": READ}
    support = make(
        calls(todos), calls(REFUND), Say("Done."), middleware=middleware, options=options
    )
    assert approved(rt, rt.run(support, "Refund A1")).output == "Done."
    assert "Pay up" in provider.requests[-1]["messages"][0]["content"]


def test_a_request_that_is_no_step_is_not_sent_even_if_its_error_is_caught(rt, make, provider):
    @mw.wrap_model_call
    async def guard(request, handler):
        await chat(provider.url).ainvoke("Is this safe?")
        return await handler(request)

    run = rt.run(make(middleware=[mw.ModelRetryMiddleware(max_retries=0), guard]), "Hi")
    assert (run.status, "stepped(model)" in run.detail, provider.requests) == ("failed", True, [])


def test_an_interrupt_fails_the_run_by_name(rt, make):
    @mw.before_model
    def pause(state, runtime):
        interrupt("Go on?")

    @tool
    def ask() -> str:
        """Ask."""
        return interrupt("Go on?")

    by_tool = make(calls(("ask", {})), tools=[ask], options={"ask": READ | {"retries": 0}})
    for support in (make(middleware=[pause]), by_tool):
        run = rt.run(support, "Hi")
        assert (run.status, "`interrupt`" in run.detail) == ("failed", True)


def test_retrying_middleware_does_not_repeat_an_unknown_write(rt, make):
    paid = []

    def pay() -> str:
        """Pay."""
        paid.append(1)
        raise OSError

    retry = mw.ToolRetryMiddleware(initial_delay=0)
    run = rt.run(make(calls(("pay", {})), tools=[pay], middleware=[retry]), "Pay")
    assert (run.status, paid) == ("uncertain", [1])


def test_a_failed_read_reaches_middleware_or_else_can_be_retried(rt, make, provider):
    faults = [OSError("down")] * 2

    def look() -> str:
        """Look."""
        if faults:
            raise faults.pop()
        return "seen"

    same = {"tools": [look], "options": {"look": READ | {"retries": 0}}}
    handled = [mw.ToolErrorMiddleware(lambda error, _: "It is down.")]
    rt.run(make(calls(("look", {})), Say("Sorry."), middleware=handled, **same), "Look")
    assert told(provider) == ["It is down."]
    assert (
        rt.run(make(calls(("look", {})), Say("Done."), **same), "Look", id="r").status == "failed"
    )
    rt.retry("r", by="ann")
    assert (rt.resume("r").output, told(provider)) == ("Done.", ["seen"])


def test_a_tool_that_middleware_adds_has_its_options(rt, make, provider):
    added = tool(refund)

    class Adds(mw.AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            return await handler(request.override(tools=[added]))

        async def awrap_tool_call(self, request, handler):
            return await handler(request.override(tool=added))

    same = {"tools": [], "middleware": [Adds()]}
    run = rt.run(make(options={"refnud": ASK}, **same), "Refund A1")
    assert ("nearest is 'refund'" in run.detail, provider.requests) == (True, [])
    run = rt.run(make(calls(REFUND), Say("Done."), options={"refund": ASK}, **same), "Refund A1")
    assert (approved(rt, run).output, told(provider)) == ("Done.", ["refunded A1"])


# Tools


class Amount(pydantic.BaseModel):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def is_positive(cls, cents):
        if cents <= 0:
            raise ValueError("too little")
        return cents


class Pay(BaseTool):
    name: str = "pay"
    description: str = "Pay."
    args_schema: type = Amount

    def _run(self, cents):
        if cents == 1:
            raise ToolException("The card has expired.")
        return Amount(cents=-cents)


@pytest.mark.parametrize(
    ("settings", "cents", "words"),
    [
        ({}, 0, "too little"),
        ({"handle_validation_error": "Think again."}, 0, "Think again."),
        ({"handle_tool_error": True}, 1, "The card has expired."),
        ({"handle_tool_error": lambda error: "Declined."}, 1, "Declined."),
    ],
)
def test_the_model_is_told_of_an_error_that_changed_nothing(
    rt, make, provider, settings, cents, words
):
    support = make(calls(("pay", {"cents": cents})), Say("Sorry."), tools=[Pay(**settings)])
    assert (rt.run(support, "Pay").output, words in told(provider)[0]) == ("Sorry.", True)


@tool("pay")
def pay_on_a_thread(cents: int):
    """Pay."""
    return Amount(cents=-cents)


@pytest.mark.parametrize(
    ("pay", "cents"),
    [(Pay(), 1), (Pay(), 2), (Pay(handle_validation_error=True), 2), (pay_on_a_thread, 2)],
)
def test_any_other_error_from_inside_leaves_a_write_unknown(rt, make, pay, cents):
    run = rt.run(make(calls(("pay", {"cents": cents})), tools=[pay]), "Pay")
    assert run.status == "uncertain"


class Basket(AgentState):
    items: Annotated[list[str], operator.add]


def test_a_command_and_injected_arguments_outlast_a_stop(make, provider):
    added = []

    @tool
    def add(item: str, runtime: ToolRuntime[str]) -> Command:
        """Add an item."""
        added.append(item)
        forget = RemoveMessage(runtime.state["messages"][0].id)
        reply = ToolMessage(f"added for {runtime.context}", tool_call_id=runtime.tool_call_id)
        return Command(update={"items": [item], "messages": [forget, reply]})

    @tool
    def order(runtime: ToolRuntime[str]) -> list:
        """Order the basket."""
        return runtime.state["items"]

    replies = calls(("add", {"item": "tea"})), calls(("order", {})), Say("Done.")
    options = {"add": ASK, "order": ASK}
    support = make(*replies, tools=[add, order], state_schema=Basket, options=options)
    with Runtime(deps="bob") as rt:
        run = rt.run(support, {"messages": ["Forget this.", "Buy tea."], "items": ["milk"]})
        assert run.pending[0].args == {"item": "tea"}
        run = approved(rt, approved(rt, run, args={"item": "rice"}))
    assert (run.output, added) == ("Done.", ["rice"])
    first, second = told(provider)
    assert all(words in first for words in ("added for bob", "ann changed"))
    assert all(item in second for item in ("milk", "rice"))
    assert "Forget this." not in json.dumps(provider.requests[-1])


def test_an_artifact_is_kept_and_never_shown_to_the_model(rt, make, provider):
    seen = []

    @tool(response_format="content_and_artifact")
    def draw():
        """Draw."""
        return "drawn", {"secret": Receipt(order="A1", cents=5)}

    @mw.after_agent
    def look(state, runtime):
        seen.append(state["messages"][2].artifact)

    replies = calls(("draw", {})), calls(("draw", {})), calls(REFUND), Say("Done.")
    support = make(*replies, tools=[draw, refund], middleware=[look], options={"refund": ASK})
    assert approved(rt, rt.run(support, "Draw")).output == "Done."
    assert seen == [{"secret": {"order": "A1", "cents": 5}}]
    assert ("Not run" in told(provider)[1], "secret" in str(told(provider))) == (True, False)


def test_return_direct_ends_the_run_unless_the_call_is_denied(rt, make):
    direct = tool(return_direct=True)(refund)
    support = make(*[calls(REFUND)] * 2, Say("Sorry."), tools=[direct], options={"refund": ASK})
    assert approved(rt, rt.run(support, "Refund A1")).output == "refunded A1"
    run = rt.run(support, "Refund A1")
    rt.deny(run.pending[0].id, by="ann", reason="No.")
    assert rt.resume(run.id).output == "Sorry."


def test_a_tool_that_does_not_exist_is_told_to_the_model(rt, make, provider):
    assert rt.run(make(calls(("steal", {})), Say("Sorry.")), "Go").output == "Sorry."
    assert "not a valid tool" in told(provider)[0]


def test_a_sub_agent_is_durable_inside_a_read(rt, make, provider):
    clerk = make(name="clerk", options={"refund": ASK})

    async def delegate(task: str) -> str:
        """Ask the clerk."""
        return await current_context().run(clerk, task)

    replies = calls(("delegate", {"task": "Refund"})), calls(REFUND), Say("Did it."), Say("Done.")
    run = approved(rt, rt.run(make(*replies, tools=[delegate], options={"delegate": READ}), "Go"))
    assert (run.output, run.usage.steps, told(provider)) == ("Done.", 4, ["Did it."])


@pytest.fixture
def mcp_tools(tmp_path):
    from fastmcp.client.transports import StdioTransport

    with warnings.catch_warnings(action="ignore"):  # It says that it is in beta.
        from langchain.mcp import MCPAdapter

    script = str(ROOT / "tests/support/mcp_server.py")
    server = StdioTransport(
        sys.executable, [script], cwd=str(tmp_path), keep_alive=False, log_file=tmp_path / "log"
    )
    listed = asyncio.run(MCPAdapter(server).list_tools())
    return [each for each in listed if each.name in ("refund", "decline", "misread")]


def test_an_mcp_tool_is_approved_and_a_failure_of_its_call_is_unknown(
    rt, make, provider, mcp_tools, tmp_path
):
    replies = calls(("refund", {"cents": 5})), calls(("decline", {})), calls(("misread", {}))
    # An MCP result is a list of blocks, which our provider takes only on this API.
    model = chat(provider.url, use_responses_api=True)
    support = make(*replies, model=model, tools=mcp_tools, options={"refund": ASK})
    run = approved(rt, rt.run(support, "Go"))
    assert (run.status, (tmp_path / "ledger").read_text().split()) == ("uncertain", ["5", "acted"])
    paid, declined = (str(it["output"]) for it in provider.requests[-1]["input"] if "output" in it)
    assert ("paid" in paid, "expired" in declined) == (True, True)


def test_the_model_is_told_of_an_mcp_read_that_has_failed(rt, make, provider, mcp_tools):
    options = {"misread": READ | {"retries": 0}}
    support = make(calls(("misread", {})), Say("Sorry."), tools=mcp_tools, options=options)
    assert (rt.run(support, "Go").output, "has failed" in told(provider)[0]) == ("Sorry.", True)


def test_an_answer_beside_a_denied_call_is_not_the_output(rt, make):
    hasty, honest = (("Receipt", {"order": "A1", "cents": cents}) for cents in (5, 0))
    replies, format = (calls(REFUND, hasty), calls(honest)), ToolStrategy(Receipt)
    run = rt.run(make(*replies, options={"refund": ASK}, response_format=format), "go")
    rt.deny(run.pending[0].id, by="ann")
    assert rt.resume(run.id).output.cents == 0


@pytest.mark.filterwarnings("ignore:This API is in beta")
@pytest.mark.parametrize("takes", [str, Receipt])
def test_a_write_that_is_made_of_a_runnable_is_refused(make, takes):
    runnable = RunnableLambda(refund).with_types(input_type=takes).with_retry()
    with pytest.raises(DefinitionError, match="made of a Runnable"):
        make(tools=[runnable.as_tool(name="refund")])
