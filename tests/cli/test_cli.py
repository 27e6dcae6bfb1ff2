import json
import os
import pty
import re
import subprocess
import sys

import apsw
import pytest
from click.testing import CliRunner

from exagent import Map, NeedsHuman, Pipeline, Runtime, ToolCall, tool
from exagent.cli import main
from tests.support import results, scripted

APP = """
from exagent import Agent, ToolCall, tool
from exagent.testing import ScriptedModel

@tool(approval=True)
def pay(ctx, cents: int):
    print("paying")
    return [cents, ctx.context, ctx.deps]

agent = Agent("shop", ScriptedModel([ToolCall("pay", {"cents": 40}), "Paid."]), tools=[pay])
bank = "the bank"
"""


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("EXAGENT_DB", str(tmp_path / "runs.db"))
    return tmp_path / "runs.db"


@pytest.fixture
def rt(db):
    with Runtime(db) as rt:
        yield rt


def cli(*args, code=0):
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def test_an_agent_is_run_approved_extended_and_resumed_from_a_shell(db):
    def shell(*args, code=0):
        command = [sys.executable, "-m", "exagent", *args]
        done = subprocess.run(command, cwd=db.parent, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    (db.parent / "app.py").write_text(APP)
    context = '\ufeff{"user": 7}\r\n'
    shown = shell("run", "app:agent", "Pay", "--id=r", "--steps=1", "--context", context, code=3)
    (request,) = cli("pending", "--json")
    assert f"exagent approve {request['id']}" in shown
    assert "Run r is ready" in cli("approve", request["id"], "--args", '{"cents": 10}')
    run = json.loads(shell("--json", "resume", "app.py:agent", "r", "--deps=app:bank", code=3))
    assert (run["reason"], run["messages"][2]["content"]["result"]) == (
        "step_budget",
        [10, {"user": 7}, "the bank"],
    )
    cli("extend", "r", "--steps", "1,000", "--by", "ops")
    assert "Paid." in shell("resume", "app:agent", "r")
    assert cli("show", "r", "--json")["output"] == "Paid."
    assert "decide" in cli("show", "r", "--events")
    assert shell("run", "app:pay", '{"cents": "x"}', code=4)
    assert [run["status"] for run in cli("--json", "runs")] == ["failed", "succeeded"]
    assert "more: add --after" in cli("runs", "--limit=1")


@pytest.mark.parametrize("command", [["runs"], ["pending"], ["show", "r"], ["cancel", "r"]])
def test_a_mistyped_database_is_an_error_and_is_not_created(db, command):
    assert "There is no database at" in cli(*command, code=1)
    assert list(db.parent.iterdir()) == []


def test_mistakes_get_a_message_and_no_traceback(rt, monkeypatch):
    assert "NotFound" in cli("approve", "typo", code=1)
    assert "module:object" in cli("run", "app", "hi", code=2)
    assert "Cannot load" in cli("resume", "no_such_module:agent", "r", code=1)
    assert "not valid" in cli("approve", "x", "--args", "{cents: 1}", code=2)
    assert "either" in cli("resolve", "x", code=2)
    assert "dollars" in cli("extend", "r", "--usd", "0,50", code=1)
    monkeypatch.delenv("EXAGENT_DB")
    assert "--db or EXAGENT_DB" in cli("runs", code=2)


@pytest.mark.parametrize(
    ("typed", "value"),
    [("yes", "yes"), ("42", 42), ("12e34", "12e34"), ('"42"', "42"), ("null", None), ("[1]", [1])],
)
def test_answers_and_results_are_json_or_text(rt, typed, value):
    def ask():
        raise NeedsHuman("Which?", options=["yes", "no"])

    asked, crashed = rt.call(ask), rt.call(tool(lambda: 1 / 0, name="crash"))
    assert all(text in cli("pending") for text in ("Which?", '["yes", "no"]', "--not-done"))
    cli("answer", asked.pending[0].id, typed)
    cli("resolve", crashed.pending[0].id, "--done", typed)
    assert rt.resume(asked.id).output == rt.resume(crashed.id).output == value


def test_verify_names_each_damaged_run_in_any_namespace(rt, db):
    for id in "abc":
        rt.scoped(id).call(tool(lambda: 1, name="pay", approval=True), id=id)
    assert "3 runs: none damaged" in cli("verify")
    other = apsw.Connection(str(db))
    other.execute("DELETE FROM commits WHERE head = 1; DELETE FROM requests WHERE run = 'b'")
    other.close()
    report = cli("verify", "--json", code=1)
    assert (report["checked"], [each["run"] for each in report["problems"]]) == (3, ["a", "b"])
    assert "1 runs" in cli("verify", "--namespace=c")


def test_show_draws_the_tree_and_folds_a_wide_one(rt):
    pay = tool(lambda n: n, name="pay", approval=lambda n: n == 30)
    rt.run(Pipeline("top", [Map("each", pay)]), list(range(40)), id="r")
    shown = cli("show", "r")
    assert re.search(
        r"\n   ├─ pay\[30\] +needs_human +[\d.]+ s +0 +\$0.00\n   └─ 28 more +28 succ", shown
    )
    assert ("top/each/pay[30]" in shown, "pay[39]" in cli("show", "r", "--all")) == (True, True)
    assert cli("show", "r", "--json")["nodes"][2]["path"] == "top/each/pay[0]"


def test_run_shows_live_progress_on_a_terminal(db):
    (db.parent / "app.py").write_text(
        "import os, time\nfrom exagent import Map\n"
        "def nap(n: int):\n    while n and not os.path.exists('seen'): time.sleep(0.01)\n"
        "flow = Map('naps', nap)"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "exagent", "run", "app:flow", "[0, 1]"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        command, cwd=db.parent, env=environment, stdout=-1, stderr=theirs
    ) as process:
        os.close(theirs)
        screen = b""
        while not re.search(rb"nap\[0\].*succeeded.*\n.*nap\[1\].*running", screen):
            screen += os.read(ours, 4096)
        (db.parent / "seen").touch()
        assert b"output  [null,null]" in process.communicate()[0]
    os.close(ours)


def test_deny_and_cancel(rt):
    agent = scripted([ToolCall("pay"), "done"], tool(lambda: 1, name="pay", approval=True))
    cli("deny", rt.run(agent, "go", id="a").pending[0].id, "--reason", "No.", "--by", "ops")
    assert results(rt.resume("a")) == [("denied", "ops denied this call: No.")]
    rt.scoped("other").run(agent, "go", id="b")
    assert "Run b is cancelled" in cli("cancel", "b", "--namespace", "other")
    assert "already ended" in cli("cancel", "a")


@pytest.mark.parametrize("terminal", [False, True])
def test_nothing_from_a_model_can_alter_what_an_approver_sees(rt, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "400")
    nasty = "\x1b[2K\r\nargs  {}\x08\x7f\x9b2J\u202e\u200b\u2028[conceal]:smile:"

    def ask(text: str):
        raise NeedsHuman(text, action=text)

    tools = [
        tool(lambda to: 1, name="pay", approval=True, concurrent=True),
        tool(ask, effect="read"),
    ]
    to = {nasty: nasty + "x" * 5000 + "END"}
    calls = [nasty, ToolCall("pay", {"to": to}), ToolCall("ask", {"text": nasty}), ToolCall(nasty)]
    rt.run(scripted([calls], *tools), nasty, id="r", context={"note": nasty})
    for command in (["pending"], ["show", "r"], ["show", "r", "--events"], ["--json", "pending"]):
        output = CliRunner().invoke(main, command, color=True).output
        assert not set(output) & set("\r\x08\x7f\x9b\u202e\u200b\u2028")
        assert not any(trick in output for trick in ("\x1b[2K", "\x1b[8m", "\nargs  {}"))
        assert "[conceal]:smile:" in output
    assert "END" in cli("pending").replace("\n", "").replace(" ", "")
