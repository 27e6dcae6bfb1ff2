"""What else happens to a database's files while a runtime has them open."""

import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from exagent import Runtime, StoreError, ToolCall, tool
from exagent.journal import SQLiteStore
from tests.support import scripted

BACKUP = """
import sqlite3
source, copy = sqlite3.connect("runs.db"), sqlite3.connect("copy.db")
source.backup(copy)
source.close()
"""
READ_ALL = "[path.read_bytes() for path in Path().glob('runs.db*') if path.is_file()]\n"
LOOKS = {
    "a backup from the process itself": BACKUP,
    "a search, and a backup from outside": f"{READ_ALL}python('-c', {BACKUP!r})",
    "a search, and the command": f"{READ_ALL}python('-m', 'exagent', '--db', 'runs.db', 'runs')",
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems only detect the loss")
@pytest.mark.parametrize("look", LOOKS)
def test_looking_at_the_files_loses_no_commit(app, look):
    app.deploy(f"""
        import subprocess

        def python(*words):
            subprocess.run([sys.executable, *words], check=True, capture_output=True)

        @tool(effect="read")
        def look():
            exec({LOOKS[look]!r})

        def pay():
            log("paid")
            die_once()

        model = ScriptedModel([ToolCall("look"), ToolCall("pay"), "done"])
        agent = Agent("a", model, tools=[look, pay])
    """)
    app.store.close()  # Its locks would keep the log, in place of those under test.
    assert [app.run(), app.run(), app.ledger] == ["killed", "uncertain", ["paid"]]
    app.store = SQLiteStore(app.db)


def test_no_other_process_writes_when_sqlites_lock_is_dropped_in_mid_transaction(tmp_path):
    other = (
        "import sys; from exagent.journal import SQLiteStore; "
        "from exagent.journal.sqlite import connection as sqlite_file; "
        "sqlite_file.BUSY_SECONDS = 0; SQLiteStore(sys.argv[1]).renew([])"
    )
    with closing(SQLiteStore(tmp_path / "runs.db")) as store:
        command = [sys.executable, "-c", other, store.path]
        with store._writing:
            (tmp_path / "runs.db-shm").read_bytes()
            assert "StoreBusy" in subprocess.run(command, capture_output=True, text=True).stderr
        subprocess.run(command, check=True)


def replace(path):
    shutil.copy(path, f"{path}.new")
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("harm", [os.remove, replace, lambda path: os.rename(path, f"{path}.old")])
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_a_runtime_whose_file_has_gone_starts_nothing_more(tmp_path, suffix, harm):
    path, paid = tmp_path / "runs.db", []
    tidy = tool(lambda: harm(f"{path}{suffix}"), name="tidy")
    pay = tool(lambda: paid.append(1), name="pay")
    with Runtime(path, agents=[pay]) as rt:
        with pytest.raises(StoreError, match=f"runs.db{suffix} was removed or replaced"):
            rt.run(scripted([ToolCall("tidy"), ToolCall("pay"), "ok"], tidy, pay), "Go")
        for call in (rt.pending, lambda: rt.call(pay), lambda: rt.work(until_idle=True)):
            with pytest.raises(StoreError, match="removed or replaced"):
                call()
    assert paid == []


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_a_file_that_is_written_over_in_place_starts_nothing_more(tmp_path, suffix):
    path, paid = tmp_path / "runs.db", []
    SQLiteStore(backup := tmp_path / "backup.db").close()
    with Runtime(path) as rt:
        rt.call(os.getcwd)
        Path(f"{path}{suffix}").write_bytes(b"" if suffix else backup.read_bytes())
        with pytest.raises(StoreError, match=f"runs.db{suffix} was removed or replaced"):
            rt.call(tool(lambda: paid.append(1), name="pay"))
    assert paid == []


def test_checkpoints_and_a_vacuum_by_another_process_are_no_replacement(tmp_path):
    upkeep = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=60, isolation_level=None)
for mode in ("PASSIVE", "RESTART", "TRUNCATE") * 30:
    db.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
    db.execute("VACUUM")
"""
    with Runtime(path := tmp_path / "runs.db") as rt:
        with subprocess.Popen([sys.executable, "-c", upkeep, path]) as other:
            while other.poll() is None:
                rt.prune(rt.call(os.getcwd).id)
        assert (other.returncode, rt.call(os.getcwd).status) == (0, "succeeded")


@pytest.mark.parametrize("removed", [["-wal"], ["-shm"], ["-wal", "-shm"]])
def test_the_commits_of_a_deleted_log_are_saved_on_closing(tmp_path, removed):
    path, paid = tmp_path / "runs.db", []
    pay = tool(lambda: paid.append(1), name="pay")
    with Runtime(path) as rt:
        rt.call(pay, id="r")
        for suffix in removed:
            os.remove(f"{path}{suffix}")
    with Runtime(path) as rt:
        assert (rt.call(pay, id="r").status, paid) == ("succeeded", [1])


def test_the_last_store_to_close_leaves_one_whole_file(tmp_path):
    first, second = SQLiteStore(tmp_path / "runs.db"), SQLiteStore(tmp_path / "runs.db")
    first.close()
    first.close()
    assert (second.renew([]), (tmp_path / "runs.db-wal").exists()) == ([], True)
    second.close()
    assert os.listdir(tmp_path) == ["runs.db"]


def test_a_forked_child_does_not_keep_its_dead_parents_turn_to_write(tmp_path):
    parent = """
import os, sys, time
from exagent.journal import SQLiteStore
with SQLiteStore(sys.argv[1])._writing:
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        time.sleep(60)
    os._exit(0)
"""
    command = [sys.executable, "-c", parent, path := Path(tmp_path, "runs.db")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        child = int(process.stdout.readline())
    try:
        with closing(SQLiteStore(path)) as store:
            assert store.renew([]) == []
    finally:
        with suppress(ProcessLookupError):
            os.kill(child, 9)
