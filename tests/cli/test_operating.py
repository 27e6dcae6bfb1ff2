"""The commands for a fleet, and `chat`, each in a real process."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from exagent import Budget, Pruned, Runtime
from exagent.runtime.storage.open import open_store
from tests.support import scripted, until

APP = """
from exagent import Agent, NeedsHuman, ToolCall, tool
from exagent.testing import FunctionModel

@tool(approval=True)
def pay(cents: int):
    with open("ledger", "a") as ledger:
        print(cents * 1, file=ledger)
    return "paid"

@tool
def ask():
    raise NeedsHuman("Which colour?")

def model(request):
    last = request.messages[-1]
    if last.role == "user" and last.content in ("pay", "ask"):
        return ToolCall(last.content, {"cents": 40} if last.content == "pay" else {})
    return f"{len(request.messages)}: {last.text}"

agent = Agent("agent", FunctionModel(model), tools=[pay, ask])
agents = [agent, pay]
"""


class Shell:
    def __init__(self, folder):
        self.folder, self.db = folder, str(folder / "runs.db")
        self.deploy(APP)

    def deploy(self, source):
        (self.folder / "app.py").write_text(source)

    def start(self, *arguments, db=None):
        command = [sys.executable, "-B", "-m", "exagent", "--db", db or self.db, *arguments]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.folder, text=True, **pipes)

    def __call__(self, *arguments, exits=0, typed="", db=None):
        process = self.start(*arguments, db=db)
        out, self.err = process.communicate(typed)
        assert process.returncode == exits, out + self.err
        return out

    def approve_all(self, db=None):
        with Runtime(db or self.db) as rt:
            for request in rt.pending():
                rt.approve(request.id, by="ops")

    @property
    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().split() if path.exists() else []


@pytest.fixture
def sh(tmp_path):
    return Shell(tmp_path)


def talk(sh, *lines):
    """Type each line once the chat has printed the text that comes with it."""
    process, out = sh.start("chat", "app:agent", "--id", "c"), ""
    for awaited, line in lines:
        seen = ""
        while awaited not in seen:
            seen += (printed := process.stdout.readline())
            assert printed, out + seen + process.stderr.read()
        out += seen
        print(line, file=process.stdin, flush=True)
    return out + process.communicate()[0], process.returncode


def test_chat_streams_asks_inline_and_goes_on_another_day(sh):
    call = '{"cents": 40}'
    out, code = talk(
        sh,
        ("", "\ufeffhi \x1b[2J\r\n\npay"),
        (call, " Y \npay"),
        (call, "too much\nask\nblue\npay"),
    )
    replies = [line for line in out.splitlines() if line[:1].isdigit()]
    assert (replies[0], replies[1], replies[3]) == ("1: hi \\u001b[2J", "5: paid", "13: blue")
    assert ("denied this call: too much" in replies[2], '{"cents": 40}' in out) == (True, True)
    assert code == 3
    out, _ = talk(sh, (call, "yes\n/reset\nagain\n/quit\nunread"))
    assert (out.splitlines()[-2:], sh.ledger) == (["17: paid", "1: again"], ["40", "40"])


def test_chat_asks_about_a_background_call_and_shows_its_outcome(sh):
    sh.deploy(APP.replace("approval=True", "approval=True, background=True"))
    out, code = talk(sh, ("", "pay"), ('{"cents": 40}', "y"))
    assert (out.splitlines()[-1], code, sh.ledger) == ("7: paid", 0, ["40"])


def test_nothing_that_was_piped_in_before_a_call_was_shown_approves_it(sh):
    sh("chat", "app:agent", typed="pay\nyes\n", exits=3)
    assert (sh.ledger, "is ignored" in sh.err) == ([], True)


def test_nothing_that_was_typed_before_a_call_was_shown_approves_it(sh):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "exagent", "--db", sh.db, "chat", "app:agent"]
    with subprocess.Popen(command, cwd=sh.folder, stdin=theirs, stdout=theirs, stderr=theirs):
        os.write(ours, b"pay\nyes\n")
        screen = b""
        while b"Approve?" not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, b"too much\n/quit\n")
        while b"denied this call" not in screen and b": paid" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert sh.ledger == []


def test_a_worker_serves_submitted_runs_until_sigterm_and_watch_follows(sh, location):
    sh.db = location
    sh("run", "app:agent", "pay", "--id", "r", "--submit")
    worker, one, every = (
        sh.start("worker", "app:agents"),
        sh.start("watch", "r", "--json"),
        sh.start("watch"),
    )
    with worker, one, every:
        try:
            until(lambda: "needs_human" in every.stdout.readline())
            sh.approve_all()
            until(lambda: "succeeded" in every.stdout.readline())
        finally:
            every.send_signal(signal.SIGINT)
            worker.terminate()
        events = [*map(json.loads, one.stdout)]
        assert "r is succeeded" in worker.stderr.read()
    assert [each["number"] for each in events] == list(range(1, len(events) + 1))
    assert ([each.returncode for each in (worker, one, every)], sh.ledger) == ([0, 0, 0], ["40"])


def test_check_says_what_a_deploy_would_do_and_changes_nothing(sh):
    sh("run", "app:agent", "pay", "--id", "approved", exits=3)
    sh.approve_all()
    sh("run", "app:pay", '{"cents": 1}', "--id", "call", exits=3)
    before = sh("export")
    assert "1 open runs of pay, which was not named" in sh("check", "app:agent")
    for change, exits, kinds in (
        (("* 1,", "* 100,"), 3, {"approved": "asks_again", "call": "asks_again"}),
        (("ask])", "ask], permissions={'pay': 'deny'})"), 3, {"approved": "denied"}),
        (("[pay, ask]", "[ask]"), 4, {"approved": "refused"}),
    ):
        sh.deploy(APP.replace(*change))
        report = json.loads(sh("check", "app:agents", "--json", exits=exits))
        assert {each["run"]: each["kind"] for each in report["findings"]} == kinds
    assert sh("export") == before


def test_prune_needs_an_age_or_an_id(sh):
    sh("run", "app:agent", "hi", "--id", "done")
    sh("run", "app:agent", "pay", "--id", "waits", exits=3)
    sh("prune", exits=2)
    sh("prune", "--older-than", "5ms", exits=2)
    sh("prune", "waits", exits=1)
    assert sh("prune", "--older-than", " 2 Days") == "Pruned 0.\n"
    assert json.loads(sh("prune", "--older-than", "0s", "--json")) == {"pruned": ["done"]}


def test_everything_moves_from_sqlite_to_postgresql_and_goes_on_there(sh, postgres):
    url = postgres.url()
    sh("run", "app:agent", "hi", "--id", "pruned")
    sh("prune", "pruned")
    sh("run", "app:agent", "pay", "--id", "waits", "--namespace", "zoë", exits=3)
    sh("chat", "app:agent", "--id", "c", typed="hi\npay\n", exits=3)
    with Runtime(sh.db) as rt:
        rt.session("s", participants="ab").take_turn("a", {"n": 1})
    sh("export", "all.jsonl")
    assert "Only one copy may ever run" in sh.err
    sh("export", "all.jsonl", exits=1)
    assert "Imported 6 records" in sh("import", "all.jsonl", db=url)
    assert sorted(sh("export", db=url).splitlines()) == sorted(sh("export").splitlines())
    sh.approve_all(url)
    sh("worker", "app:agent", "--until-idle", db=url)
    assert "6 were here already" in sh("import", "-", typed=sh("export"), db=url)
    sh("verify", db=url)
    with Runtime(url) as rt:
        assert (rt.get(rt.runs()[0].id).output, rt.session("s").get().state) == (
            "5: paid",
            {"n": 1},
        )
        assert (len(rt.scoped("zoë").pending()), sh.ledger) == (1, ["40"])
        with pytest.raises(Pruned):
            rt.run(scripted([]), "hi", id="pruned")


def test_an_export_is_read_however_it_was_saved_and_a_damaged_one_imports_nothing(sh):
    for id in "ab":
        sh("run", "app:agent", "hi", "--id", id)
    header, first, second, count = lines = sh("export").splitlines()
    flipped = second.replace('"commits": ["ZXhq', '"commits": ["ZXhr')
    for damaged in (
        [header, first, second],
        [header, first, count],
        [header, first, flipped, count],
        ["[]"],
        [],
    ):
        sh("import", "-", typed="\n".join(damaged), db="new.db", exits=1)
        assert "export" in sh.err
    with closing(open_store(sh.folder / "new.db")) as store:
        assert store.namespaces() == []
    (sh.folder / "saved").write_bytes(("\ufeff" + " \r\n\r\n".join(lines)).encode())
    assert json.loads(sh("import", "saved", "--json", db="new.db")) == {"imported": 2, "present": 0}


def test_an_older_copy_in_the_target_stops_the_whole_import(sh):
    for exits in (0, 1):
        sh("chat", "app:agent", "--id", "c", typed="hi\n")
        sh("import", "-", typed=sh("export"), db="new.db", exits=exits)
    assert "default/c" in sh.err
    assert sh("chat", "app:agent", "--id", "c", typed="on\n", db="new.db") == "3: on\n"


def test_chat_raises_the_budget_of_a_known_conversation(sh):
    chat = ("chat", "app:agent", "--id", "c", "--steps")
    assert sh(*chat, "1", typed="a\nb\n", exits=3) == "1: a\n"
    assert ("its share of 'c'" in sh.err, sh(*chat, "5")) == (True, "3: b\n")


def test_an_export_refuses_while_a_run_is_driven(sh):
    def look():
        sh("export", exits=1)
        return "Stop the workers" in sh.err and len(sh("export", "--live").splitlines())

    with Runtime(sh.db) as rt:
        assert rt.call(look).output == 3


def test_a_conversation_and_a_session_are_shown_and_extended(tmp_path):
    shell, agent = Shell(tmp_path), scripted(["Hello\x1b[2J"])
    with Runtime(shell.db) as rt:
        chat = rt.conversation(agent, "c", budget=Budget(steps=0))
        session = rt.session("s", participants=[agent, "user"], budget=Budget(steps=0))
        assert {run.status for run in (chat.chat("Hi"), *session.run_agents())} == {"exhausted"}
        for id in "cs":
            assert "step_budget" in shell("show", id)
            shell("extend", id, exits=2)
            shell("extend", id, "--steps", "1")
        assert {run.status for run in (chat.resume(), *session.run_agents())} == {"succeeded"}
    for id in "cs":
        assert "Hello\\u001b[2J" in shell("show", id)
        assert json.loads(shell("show", id, "--json"))["usage"]["steps"] == 1


def test_check_covers_every_namespace_unless_one_is_named(sh):
    sh("run", "app:agent", "pay", "--namespace", "acme", exits=3)
    sh.deploy(APP.replace("tools=[pay, ask]", "tools=[ask]"))
    assert "acme" in sh("check", "app:agent", exits=4)
    assert "Checked 0" in sh("check", "app:agent", "--namespace", "default")


def test_limit_lowers_and_the_same_chat_command_does_not_undo_it(sh):
    sh("chat", "app:agent", "--id", "c", "--steps", "50", typed="one\n")
    sh("limit", "c", "--steps", "1")
    sh("chat", "app:agent", "--id", "c", "--steps", "50", typed="two\n", exits=3)
    assert "two" in sh("chat", "app:agent", "--id", "c", "--steps", "51")
    sh("run", "app:agent", "pay", "--id", "r", exits=3)
    sh("limit", "r", "--effects", "0")
    sh.approve_all()
    assert "effect_budget" in sh("resume", "app:agent", "r", exits=3)


def test_a_dry_run_prunes_nothing_and_an_export_is_private(sh):
    sh("run", "app:agent", "hi", "--id", "r")
    assert sh("prune", "--older-than", "0s", "--dry-run").splitlines() == ["r", "Would prune 1."]
    sh("export", "out.jsonl")
    assert ("Exported 1 " in sh.err, (sh.folder / "out.jsonl").stat().st_mode & 0o077) == (True, 0)


def test_what_a_hook_replaced_is_printed_only_with_raw(sh):
    hooks = ", hooks=__import__('exagent').Hooks(after_model=lambda: 'masked'))"
    sh.deploy(APP.replace("tools=[pay, ask])", f"tools=[]{hooks}"))
    sh("run", "app:agent", "hi", "--id", "r")
    for command in (["show", "r", "--events"], ["watch", "r"]):
        assert ("1: hi" in sh(*command), "1: hi" in sh(*command, "--raw")) == (False, True)


def test_pending_shows_all_that_needs_attention_and_its_next_steps_work_as_pasted(sh):
    sh("run", "app:pay", '{"cents": 1}', "--id", "an id", exits=3)
    sh("deny", json.loads(sh("pending", "--json"))[0]["id"])
    assert "exagent retry 'an id'" in sh("resume", "app:pay", "an id", exits=4)
    sh("run", "app:agent", "Hello", "--id", "spent", "--steps", "0", exits=3)
    assert all(each["next_step"] for each in json.loads(sh("pending", "--json")))
    assert sh("pending", "--kind", "approval") == "Nothing is pending.\n"
    extend, retry = re.findall(r"exagent ((?:extend|retry) .*)", sh("pending"))
    for command in (extend.replace("NEW_TOTAL", "5"), retry):
        assert "is ready" in sh(*shlex.split(command))
    assert sh("pending") == "Nothing is pending.\n"


def test_a_killed_worker_is_listed_and_can_be_declared_dead(sh):
    sh("run", "app:agent", "Hello")
    with sh.start("worker", "app:agent", "--lease", "0.5") as worker:
        (listed,) = until(lambda: json.loads(sh("processes", "--json")))
        worker.kill()
        worker.wait()
    assert (listed["pid"], listed["serves"]) == (worker.pid, ["agent"])
    until(lambda: "says ann" in sh("declare-dead", listed["id"], "--by", "ann"))
    assert "dead (says ann)" in sh("processes")
    sh("declare-dead", "typo", exits=1)
