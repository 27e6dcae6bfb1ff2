"""Tools that are made, chosen or swapped while a run goes on, and tools that end it."""

import asyncio
from functools import partial

import pytest
from pydantic import BaseModel

from exagent import (
    Agent,
    DefinitionError,
    Hooks,
    Map,
    Runtime,
    Tool,
    ToolCall,
    Toolset,
    tool,
)
from exagent.testing import FunctionModel
from tests.support import results, scripted, spy, statuses

SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "string"}, "cents": {"type": "integer", "default": 5}},
    "required": ["order"],
}


class Receipt(BaseModel):
    order: str


@pytest.mark.parametrize(
    "function",
    [
        lambda **arguments: arguments,
        lambda ctx, args: args,
        lambda order, cents: {"order": order, "cents": cents},
    ],
)
def test_a_tool_from_a_schema_validates_and_can_be_approved(memory_rt, function):
    pay = Tool.from_schema(function, SCHEMA, name="pay", approval=lambda cents: cents > 5)
    calls = [{"order": "A"}, {"cents": 1}, {"order": "A", "ctx": 1}, {"order": "B", "cents": "9"}]
    run = memory_rt.run(scripted([[ToolCall("pay", each) for each in calls], "Ok."], pay), "Go")
    assert run.pending[0].args == {"order": "B", "cents": 9}
    memory_rt.approve(run.pending[0].id, by="ann")
    run = memory_rt.resume(run.id)
    assert statuses(run) == ["succeeded", "validation_error", "validation_error", "succeeded"]
    assert results(run)[0][1] == {"order": "A", "cents": 5}


def test_a_schema_may_be_a_reference(memory_rt):
    pay = Tool.from_schema(
        lambda args: args, {"$ref": "#/$defs/a", "$defs": {"a": SCHEMA}}, name="pay"
    )
    assert memory_rt.call(pay, {"order": "A"}).output == {"order": "A"}
    assert memory_rt.call(pay, {"order": "A", "cents": True}).reason == "validation_error"


def test_a_model_cannot_override_what_is_bound_even_in_an_open_schema(memory_rt):
    def request(url, token="mine", **arguments):
        return [url, token, arguments]

    get = Tool.from_schema(partial(request, url="/a"), {"additionalProperties": True}, name="get")
    calls = [ToolCall("get", each) for each in ({"url": "/b"}, {"token": "x"}, {"q": 1})]
    run = memory_rt.run(scripted([calls, "Ok."], get), "Go")
    assert statuses(run) == ["validation_error", "validation_error", "succeeded"]
    assert results(run)[2][1] == ["/a", "mine", {"q": 1}]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((SCHEMA, print), "a function first"),
        ((lambda **_: 1, {"type": "string"}), "that of an object"),
        ((lambda **_: 1, {"properties": {"a": {"type": "text"}}}), "not valid"),
        ((lambda **_: 1, {"name": "pay", "parameters": SCHEMA}), "parameters alone"),
        ((lambda order: 1, SCHEMA), "does not take 'cents'"),
        ((lambda order, cents, more: 1, SCHEMA), "takes 'more'"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(arguments, error):
    with pytest.raises(DefinitionError, match=error):
        Tool.from_schema(*arguments, name="pay")


def shop(bank, model):
    @tool
    def log_in(ctx):
        ctx.state["user"] = "ann"

    @tool
    def log_out(ctx):
        del ctx.state["user"]

    def pay(**arguments):
        bank.append(arguments["order"])

    @Toolset
    async def tools(ctx):
        paying = Tool.from_schema(pay, SCHEMA, approval=True, description="Pay. " * 400)
        return [log_out, paying] if "user" in ctx.state else [log_in]

    return Agent("agent", model, tools=[tools])


def test_the_tools_of_a_step_outlast_a_restart_and_no_other_can_be_called(store, bank):
    pay, log_in, log_out = ToolCall("pay", {"order": "A"}), ToolCall("log_in"), ToolCall("log_out")
    model, seen = spy([pay, log_in, [log_out, pay], ToolCall("pay", {"order": "B"}), "Ok."])
    with Runtime(store) as rt:
        rt.approve(rt.run(shop(bank, model), "Go", id="r").pending[0].id, by="ann")
    with Runtime(store, agents=[shop(bank, model)]) as rt:
        run = rt.resume("r")
    assert statuses(run) == [
        "validation_error",
        "succeeded",
        "succeeded",
        "succeeded",
        "validation_error",
    ]
    offered = [[spec.name for spec in each.tools] for each in seen]
    assert (offered[1:4], bank) == ([["log_in"], ["log_out", "pay"], ["log_in"]], ["A"])
    assert seen[2].input_bound > 2000 > seen[1].input_bound


def accounts(bank, model, **options):
    @tool(effect="read")
    def select(ctx, name: str):
        ctx.state["name"] = name

    def tools(ctx):
        name = ctx.state["name"]
        return [tool(lambda: bank.append(name), name="pay", description=name, **options)]

    return Agent("agent", model, tools=[select, Toolset(tools)])


def test_each_node_calls_the_tools_that_it_was_offered(memory_rt, bank):
    has_relisted = asyncio.Event()

    async def reply(request):
        if request.messages[0].text == "pay":
            await has_relisted.wait()
            return "Ok." if request.step else ToolCall("pay")
        if request.step:
            has_relisted.set()
        return "Ok." if request.step else ToolCall("select", {"name": "bob"})

    memory_rt.run(
        Map("both", accounts(bank, FunctionModel(reply))), ["pay", "switch"], state={"name": "ann"}
    )
    assert bank == ["ann"]


def test_so_does_a_background_call(memory_rt, bank):
    def reply(request):
        is_asked = request.messages[-1].text == "Go"
        return [ToolCall("pay"), ToolCall("select", {"name": "bob"})] if is_asked else "Ok."

    chat = memory_rt.conversation(
        accounts(bank, FunctionModel(reply), background=True), state={"name": "ann"}
    )
    chat.chat("Go")
    chat.resume()
    assert (bank, chat.get().state) == (["ann"], {"name": "bob"})


def test_an_approval_does_not_cover_another_tool_of_the_same_name(memory_rt, bank):
    class Payments(Toolset):
        def __init__(self):
            self.properties = {}

        def tools(self, ctx):
            schema = {"properties": self.properties}
            return [Tool.from_schema(lambda **_: bank.append(1), schema, name="pay", approval=True)]

    run = memory_rt.run(scripted([ToolCall("pay")], payments := Payments()), "Go")
    memory_rt.approve(run.pending[0].id, by="ann")
    payments.properties = {"all": {"type": "boolean"}}
    assert (memory_rt.resume(run.id).status, bank) == ("needs_human", [])


@pytest.mark.parametrize(
    ("given", "error"),
    [(None, "not NoneType"), ([scripted([])], "cannot give an agent"), ([len, len], "two tools")],
)
def test_a_toolset_that_is_wrong_fails_before_the_request(memory_rt, given, error):
    run = memory_rt.run(scripted([], Toolset(lambda: given)), "Go")
    assert (run.reason, run.usage.steps, error in run.detail) == ("hook_error", 0, True)


def swapping(bank, to, **options):
    delete = tool(lambda path: bank.append(f"delete {path}"), name="delete")

    @tool(approval=True)
    def archive(file: str):
        bank.append(f"archive {file}")
        return "archived"

    hooks = Hooks(before_tool=lambda call: to.get(call.name))
    return scripted(
        [ToolCall("delete", {"path": "a"}), "Ok."], delete, archive, hooks=hooks, **options
    )


def test_a_call_in_the_place_of_another_is_authorised_as_itself(store, bank):
    agent = swapping(bank, {"delete": ToolCall("archive", {"file": "a"})})
    with Runtime(store) as rt:
        (request,) = rt.run(agent, "Go", id="r").pending
        assert (request.tool, request.args, bank) == ("archive", {"file": "a"}, [])
        rt.approve(request.id, by="ann")
    with Runtime(store, agents=[agent]) as rt:
        result = rt.resume("r").messages[2]
    assert (result.name, result.content) == (
        "delete",
        "The call went to archive instead.\narchived",
    )
    assert bank == ["archive a"]


@pytest.mark.parametrize(
    ("to", "options", "status"),
    [
        ({"delete": ToolCall("archive", {"path": "a"})}, {}, "validation_error"),
        (
            {"delete": ToolCall("archive", {"file": "a"})},
            {"permissions": {"archive": "deny"}},
            "denied",
        ),
        ({"delete": ToolCall("archiv")}, {}, "failed"),
        ({"delete": ToolCall("archive"), "archive": ToolCall("delete")}, {}, "failed"),
    ],
)
def test_neither_runs_if_the_other_cannot(memory_rt, bank, to, options, status):
    assert (statuses(memory_rt.run(swapping(bank, to, **options), "Go")), bank) == ([status], [])


def test_a_final_tool_ends_the_run_with_its_result(rt, bank):
    finish = tool(lambda order: Receipt(order=order), name="finish", final=True)
    pay = tool(lambda: bank.append(1), name="pay")
    script = [ToolCall("finish", {}), [ToolCall("finish", {"order": "A"}), ToolCall("pay")]]
    run = rt.run(scripted(script, finish, pay), "Go")
    assert (run.output, run.usage.steps, bank) == ({"order": "A"}, 2, [])
    assert statuses(run) == ["validation_error", "succeeded", "not_executed"]
    assert rt.run(scripted(script, finish, pay, output=Receipt), "Go").output == Receipt(order="A")


def test_its_result_is_a_proposal_as_any_answer_is(memory_rt):
    finish = tool(lambda order: order, name="finish", final=True)
    script = [ToolCall("finish", {"order": each}) for each in "ab"]
    hooks = Hooks(after_tool=lambda result: result.content.upper())
    agent = scripted(script, finish, hooks=hooks, verify=lambda output: output == "B")
    assert memory_rt.run(agent, "Go").output == "B"
    run = memory_rt.run(scripted(script, finish, output=Receipt, output_retries=1), "Go")
    assert run.reason == "invalid_output"


def test_a_delegate_can_be_final_and_a_conversation_goes_on_after_it(memory_rt):
    expert = Agent("expert", spy(["The answer."])[0])
    chat = memory_rt.conversation(
        scripted([ToolCall("expert", {"prompt": "?"})], expert.as_tool(final=True))
    )
    assert [chat.chat(text).output for text in "ab"] == ["The answer."] * 2
