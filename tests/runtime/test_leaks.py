"""What errors, streams, events and files give away."""

import asyncio
import os
import random
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import apsw
import pytest

from exagent import (
    Agent,
    AsyncRuntime,
    Hooks,
    NotFound,
    Parallel,
    Runtime,
    StoreError,
    TextDelta,
    ToolCall,
    tool,
)
from exagent.cli import render
from exagent.journal.sqlite import connection
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted, until

SECRET = "s3cr3t-made-up"


def raising(text, **options):
    def fetch():
        raise OSError(text)

    return tool(fetch, retries=0, **options)


@pytest.mark.parametrize(
    "url",
    [
        "'https://api.example/v1?units=si&key={}'",
        "postgresql://ann:{}@db.example/shop",
        "amqp://ann:a/b#{}@db.example/",
        "https://{}@git.example/shop",
        "url: /search?q=red shoes&q=O'Brien&key={} (Caused by a timeout)",
        "https://app.example/back#access_token={}",
        "jdbc:sqlserver://db.example;password={};user=ann",
        "https://api.example/hook?{}",
        r"https:\/\/ann:{}@api.example\/v1",
        "https://api.example/v1?$top=1&$key={}",
        "postgresql://ann:12#{}@db.example/shop",
        "postgresql://ann:12,{}@db.example/shop",
    ],
)
def test_a_stored_error_has_no_credentials_of_a_url(url):
    with Runtime() as rt:
        run = rt.call(raising(f"503 for {url.format(SECRET)}", effect="read"))
        assert (SECRET in str(rt.events(run.id)), "503 for" in run.detail) == (False, True)
        assert ".example" in run.detail or "/search" in run.detail


def test_an_address_after_a_url_is_no_credential():
    text = '{"url":"https://api.example:8080","to":"ann@mail.example"}'
    with Runtime() as rt:
        assert text in rt.call(raising(text, effect="read")).detail


def test_the_model_is_told_of_an_edit_without_what_a_hook_added(rt):
    pay = tool(lambda cents, token: None, name="pay", approval=True)
    hooks = Hooks(before_tool=lambda call: call.args | {"token": SECRET})
    run = rt.run(scripted([ToolCall("pay", {"cents": 1}), "ok"], pay, hooks=hooks), "Go")
    rt.approve(run.pending[0].id, by="ops", args={"cents": 2})
    told = str(results(rt.resume(run.id)))
    assert ('{"cents":2}' in told, SECRET in told) == (True, False)


@pytest.mark.parametrize("reports", [False, True])
@pytest.mark.parametrize("where", ["read", "write", "delegate"])
def test_a_model_reads_an_unexpected_error_only_if_errors_are_reported(rt, where, reports):
    def model(request):
        call = ToolCall("fetch", {"prompt": "Go"} if where == "delegate" else {})
        return call if len(request.messages) == 1 else str(list(request.messages))

    failing = raising(SECRET, effect="write" if where == "write" else "read")
    if where == "delegate":
        failing = Agent("inner", ScriptedModel([ToolCall("fetch")]), tools=[failing]).as_tool(
            name="fetch"
        )
    options = {"on_tool_error": "report" if reports else "fail"}
    chat = rt.conversation(Agent("a", FunctionModel(model), tools=[failing], **options))
    first = chat.chat("Go")
    chat.abort()
    assert (SECRET in chat.chat("Well?").output) == (reports and where != "write")
    assert reports or SECRET in first.detail


def test_a_collected_error_is_for_code_and_not_for_a_model(rt):
    branches = [raising(SECRET, effect="read")]
    echo = Agent("echo", FunctionModel(lambda request: request.messages[0].text))
    assert SECRET not in rt.run(Parallel("p", branches, on_error="collect", merge=echo), 0).output
    assert SECRET in rt.run(Parallel("p", branches, on_error="collect", merge=str), 0).output


def test_after_tool_sees_every_result_that_the_model_will(rt):
    hooks = Hooks(after_tool=lambda result: result.content.replace(SECRET, "****"))
    pay = tool(lambda: "paid", name="pay", approval=True)
    run = rt.run(scripted([ToolCall("pay"), "ok"], pay, hooks=hooks), "Go")
    rt.deny(run.pending[0].id, by="ops", reason=SECRET)
    assert results(rt.resume(run.id)) == [("denied", "ops denied this call: ****")]


def test_text_is_streamed_early_only_past_a_hook_that_only_watches(rt):
    def said(**hook):
        events = list(rt.stream(scripted(["a b"], hooks=Hooks(**hook)), "Go"))
        return [each.text for each in events if isinstance(each, TextDelta)], events[-1].run.reason

    assert said(after_model=lambda: None) == (["a b"], None)
    assert said(after_model=lambda: 1 / 0) == ([], "hook_error")
    assert said(after_model=lambda: None, only_watches=True) == (["a", " b"], None)
    assert said(after_model=lambda: "c", only_watches=True) == (["a", " b"], "hook_error")


@pytest.mark.parametrize("where", ["a tool", "a delegate", "the model"])
def test_events_show_what_a_hook_replaced_only_on_request(rt, where, capsys):
    def mask(result=None, response=None):
        return (result or response).content.replace(SECRET, "****")

    look = tool(lambda prompt: f"card {SECRET}", name="look")
    if where == "a delegate":
        look = Agent("look", ScriptedModel([f"card {SECRET}"]))
    script = (
        [f"card {SECRET}"] if where == "the model" else [ToolCall("look", {"prompt": ""}), "fine"]
    )
    run = rt.run(scripted(script, look, hooks=Hooks(after_tool=mask, after_model=mask)), "Go")
    shown = rt.events(run.id)
    assert (SECRET in str(shown), "card ****" in str(shown)) == (False, True)
    assert where == "the model" or "fine" in str(shown)
    assert SECRET in str(rt.events(run.id, raw=True))
    render.print_json(run)
    assert SECRET not in capsys.readouterr().out
    assert list(rt.events(run.id, after=4, follow=True)) == shown[4:]


def test_a_new_database_is_private(tmp_path):
    before = os.umask(0)
    try:
        with Runtime(tmp_path / "runs.db") as rt:
            rt.run(scripted(["ok"]), "Go")
            until(lambda: [*tmp_path.glob("*-listeners/[!.]*")])
            modes = [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")]
    finally:
        os.umask(before)
    assert modes == [0] * 7


def copies(folder):
    return sum(
        path.read_bytes().count(SECRET.encode())
        for path in folder.glob("runs.db*")
        if path.is_file()
    )


def test_what_is_pruned_is_gone_from_the_files_though_other_runs_stay(tmp_path):
    dice, pay = random.Random(0), tool(lambda note: note, name="pay", approval=True)

    async def run(rt, id, text):
        note = text + "x" * dice.choice([0, 50, 300, 3000])
        run = await rt.call(pay, {"note": note}, id=id)
        if dice.random() < 0.5:
            await rt.deny(run.pending[0].id, by="ops", reason=note)
        else:
            await rt.approve(run.pending[0].id, by="ops")
        await rt.resume(id)

    async def main():
        async with AsyncRuntime(tmp_path / "runs.db") as rt:
            await asyncio.gather(
                *(run(rt, str(n), SECRET if n % 2 else "kept") for n in range(400))
            )
            assert copies(tmp_path) > 200
            for n in range(1, 400, 2):
                await rt.prune(str(n))
            assert (copies(tmp_path), len(await rt.runs(limit=None))) == (0, 200)

    asyncio.run(main())


def test_prune_waits_for_a_checkpoint_of_another_process(tmp_path):
    # SQLite's checkpoint lock is byte 121 of the log's index.
    holder = """
import fcntl, sys, time
index = open(sys.argv[1], "r+b")
fcntl.lockf(index, fcntl.LOCK_EX, 1, 121)
print(flush=True)
time.sleep(0.2)
"""
    with Runtime(tmp_path / "runs.db") as rt:
        rt.run(scripted(["ok"]), SECRET, id="r")
        command = [sys.executable, "-c", holder, tmp_path / "runs.db-shm"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
            assert other.stdout.readline()
            assert (rt.prune("r"), copies(tmp_path)) == (["r"], 0)


def test_prune_says_that_a_reader_is_in_the_way_and_finishes_later(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "READER_SECONDS", 0)
    with Runtime(tmp_path / "runs.db") as rt:
        rt.run(scripted(["ok"]), SECRET, id="r")
        assert rt.prune(older_than=timedelta(0), dry_run=True) == ["r"]
        with closing(apsw.Connection(str(tmp_path / "runs.db"))) as reader:
            reader.execute("BEGIN; SELECT count(*) FROM commits").fetchall()
            with pytest.raises(StoreError, match="a reader"):
                rt.prune("r", forget=True)
        with pytest.raises(NotFound):
            rt.prune("r", forget=True)
        assert copies(tmp_path) == 0
