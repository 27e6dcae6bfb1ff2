"""Against real servers on the official SDK, over both transports."""

import os
import re
import subprocess
import sys

import pytest

from exagent import (
    MCP,
    Agent,
    Context,
    DefinitionError,
    Done,
    File,
    Pipeline,
    Runtime,
    ToolCall,
    ToolsUnavailable,
    tool,
)
from exagent.testing import FunctionModel
from tests.support import ROOT, free_port, is_listening, results, scripted, statuses, until

COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]


class Shop:
    """Over HTTP it is started again whenever it is found dead, as a supervisor would."""

    def __init__(self, folder, transport):
        self.folder, self.port, self.process = folder, transport == "http" and free_port(), None
        self.server = f"http://127.0.0.1:{self.port}/mcp" if self.port else COMMAND
        self.start()

    def start(self):
        if self.port:
            self.stop()
            self.process = subprocess.Popen([*COMMAND, str(self.port)], cwd=self.folder)
            until(lambda: is_listening(self.port))

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def mcp(self, **options):
        return MCP(self.server, cwd=self.folder, **options)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def living(self):
        def is_alive(pid):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return False
            return True

        return [pid for pid in map(int, self.lines("pids")) if is_alive(pid)]


@pytest.fixture(params=["stdio", "http"])
def shop(request, tmp_path):
    shop = Shop(tmp_path, request.param)
    yield shop
    shop.stop()
    assert shop.living() == []


@pytest.fixture
def rt(shop):
    with Runtime() as rt:
        yield rt


def test_calls_are_checked_sent_once_and_their_results_told(shop, rt):
    calls = [
        ToolCall("lookup", {"order": "A"}),
        ToolCall("refund", {"cents": "many"}),
        ToolCall("refund", {"cents": 40}),
        ToolCall("decline"),
        ToolCall("ask_again"),
        ToolCall("mismatch"),
        ToolCall("chart"),
    ]
    run = rt.run(scripted([calls, "done"], shop.mcp(trust_errors="decl*")), "Go")
    found, invalid, paid, declined, asked, mismatched, _ = results(run)
    assert (run.output, found, paid) == (
        "done",
        ("succeeded", {"order": "A", "secret": ""}),
        ("succeeded", "paid"),
    )
    assert invalid == (
        "validation_error",
        'Invalid arguments. cents: "many" is not of type "integer"',
    )
    assert (declined[0], "expired" in declined[1], asked[0], mismatched[0]) == (
        "failed",
        True,
        "failed",
        "failed",
    )
    assert run.messages[-2].parts == ["Sales:", File(b"pixels", "image/png")]
    assert shop.lines("ledger") == ["40", "asked", "mismatched"]
    assert len(shop.lines("pids")) == 1


def test_an_approval_survives_a_restart_but_not_a_change_of_the_tool(shop, app):
    app.deploy(f"""
        shop = MCP({shop.server!r}, prefix="shop_", approval=["refund"])
        model = ScriptedModel([ToolCall("shop_refund", {{"cents": 40}}), "ok"])
        agent = Agent("a", model, tools=[shop])
    """)
    assert app.run() == "needs_human"
    app.operator.approve(app.request().id, by="ops")
    app.signal("changed")
    shop.start()
    assert (app.resume(), app.ledger) == ("needs_human", [])
    app.operator.approve(app.request().id, by="ops")
    assert (app.resume(), app.resume(), app.ledger) == ("succeeded", "succeeded", ["40"])


def test_a_server_that_dies_in_a_write_leaves_it_uncertain_and_is_connected_to_again(shop, rt):
    agent = scripted([ToolCall("crash"), ToolCall("refund", {"cents": 1}), "ok"], shop.mcp())
    (request,) = rt.run(agent, "Go", id="r").pending
    assert (request.kind, shop.lines("ledger")) == ("uncertain", [request.idempotency_key])
    shop.start()
    rt.resolve(request.id, Done("it landed"), by="ops")
    assert (rt.resume("r").output, shop.lines("ledger")[1:]) == ("ok", ["1"])


def test_an_idempotent_call_is_sent_again_with_its_key_to_a_new_process(tmp_path):
    shop = Shop(tmp_path, "stdio")
    with Runtime() as rt:
        run = rt.run(
            scripted([ToolCall("crash"), "ok"], shop.mcp(effects={"CR*": "Idempotent"})), "Go"
        )
    first, second = shop.lines("ledger")
    assert (results(run), first) == ([("succeeded", "survived")], second)
    assert (len(shop.lines("pids")), shop.living()) == (2, [])


def test_a_server_that_died_between_calls_makes_no_write_uncertain(shop, rt):
    @tool
    def restart():
        os.kill(shop.living()[0], 9)
        shop.start()

    script = [ToolCall("restart"), ToolCall("refund", {"cents": 1}), "ok"]
    run = rt.run(scripted(script, restart, shop.mcp()), "Go")
    assert (run.output, shop.lines("ledger")) == ("ok", ["1"])


def test_tools_are_writes_unless_the_user_says_otherwise_or_trusts_the_hints(shop, rt):
    script = [ToolCall("lookup", {"order": "A"}), "ok"]
    options = [{}, {"trust_hints": True}, {"trust_hints": True, "effects": {"*": "write"}}]
    runs = [rt.run(scripted(script, shop.mcp(**each)), "Go") for each in options]
    assert [run.usage.effects for run in runs] == [1, 0, 1]


def test_names_are_legal_unique_and_stable_and_permissions_follow_them(tmp_path):
    offered = []

    def model(request):
        offered.append([each.name for each in request.tools])
        doomed = [ToolCall(name) for name in offered[-1] if name.startswith("files")]
        return "ok" if request.step else doomed

    shop = Shop(tmp_path, "stdio")
    servers = [shop.mcp(include=["files*", "x*"]), shop.mcp(include="files*")]
    for rules in ({}, {"files_delete": "deny"}):
        with Runtime() as rt:
            run = rt.run(Agent("a", FunctionModel(model), tools=servers, permissions=rules), "Go")
        assert statuses(run) == ["denied" if rules else "succeeded"] * 4
    assert (offered, len(set(offered[0]))) == ([offered[0]] * 4, 5)
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in offered[0])


def test_a_child_of_a_tool_finds_its_server_and_the_server_gets_only_its_own_variables(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SHOP_SECRET", "inherited")
    shop, script = Shop(tmp_path, "stdio"), [ToolCall("lookup", {"order": "A"}), "ok"]

    @tool(effect="read")
    async def ask(ctx: Context):
        for key, env in (("a", None), ("b", {"SHOP_SECRET": "given"})):
            await ctx.run(scripted(script, shop.mcp(env=env)), "Go", key=key)

    with Runtime() as rt:
        assert [results(node)[0][1]["secret"] for node in rt.call(ask).nodes[1:]] == ["", "given"]


@pytest.mark.parametrize(
    "server", ["no-such-program --token hunter2", [sys.executable, "-c", ""], "http"]
)
def test_a_server_that_cannot_be_used_is_named_and_nothing_is_stored(server):
    server = f"http://127.0.0.1:{free_port()}/mcp?key=hunter2" if server == "http" else server
    with Runtime() as rt:
        with pytest.raises(ToolsUnavailable, match="cannot be used") as raised:
            rt.run(scripted(["ok"], MCP(server)), "Go")
        assert (rt.runs(), "hunter2" in str(raised.value)) == ([], False)
    with pytest.raises(DefinitionError, match="effects maps"):
        MCP(server, effects={"*": "safe"})


def test_a_glob_may_have_the_prefix_and_must_match_and_errors_may_be_distrusted(tmp_path):
    shop = Shop(tmp_path, "stdio")
    with Runtime() as rt:
        gated = shop.mcp(prefix="shop_", approval="shop_refund")
        assert (
            rt.run(scripted([ToolCall("shop_refund", {"cents": 1})], gated), "Go").reason
            == "approval"
        )
        with pytest.raises(DefinitionError, match="'refnd' matches no tool"):
            rt.run(scripted([], shop.mcp(approval="refnd")), "Go")


@pytest.mark.parametrize("name", ["decline", "misread"])
def test_an_error_from_a_write_leaves_it_unknown_and_one_from_a_read_is_told(shop, name):
    script = [ToolCall(name), "done"]
    with Runtime() as rt:
        run = rt.run(scripted(script, shop.mcp()), "Go")
        assert (run.status, f"effects={{{name!r}: 'read'}}" in run.detail) == ("uncertain", True)
        assert shop.lines("ledger") == ["acted"] * (name == "misread")
        read = rt.run(scripted(script, shop.mcp(effects={name: "read"})), "Go")
        assert (read.output, statuses(read)) == ("done", ["failed"])


def test_only_a_repeatable_tool_runs_twice_in_a_row(shop):
    script = [[ToolCall("refund", {"cents": 1})] * 2, "done"]
    with Runtime() as rt:
        rt.run(scripted(script, shop.mcp()), "Go")
        assert shop.lines("ledger") == ["1"]
        rt.run(scripted(script, shop.mcp(repeatable="ref*")), "Go")
        assert shop.lines("ledger") == ["1"] * 3


def test_a_rule_is_checked_against_the_tools_that_a_server_lists(shop):
    inner = scripted([ToolCall("refund", {"cents": 1}), "done"], shop.mcp())
    with Runtime() as rt:
        with pytest.raises(DefinitionError, match="nearest tool is 'refund'"):
            rt.run(Pipeline("p", [inner], permissions={"refunds": "deny"}), "Go")
        run = rt.run(Pipeline("p", [inner], permissions={"refund": "deny"}), "Go")
    assert (run.output, shop.lines("ledger")) == ("done", [])
