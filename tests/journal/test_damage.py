"""Damaged, newer and foreign data is a named error, and nothing runs."""

import apsw
import pytest

from exagent import (
    CorruptJournal,
    ForeignDatabase,
    NewerFormat,
    NotFound,
    Runtime,
    StoreBusy,
    StoreError,
    ToolCall,
    tool,
)
from exagent._native import FORMAT
from exagent.journal import SQLiteStore
from exagent.journal.sqlite import connection as sqlite_file
from exagent.runtime.storage import client as journal
from tests.support import scripted


class Stored:
    """An approved run, one resume away from paying."""

    def __init__(self, path):
        self.path, self.effects = path, []
        pay = tool(lambda: self.effects.append("paid"), name="pay", approval=True, repeatable=True)
        self.agent = scripted([ToolCall("pay"), ToolCall("pay"), "done"], pay)
        with Runtime(path) as rt:
            rt.approve(rt.run(self.agent, "go", id="r").pending[0].id, by="ops")

    def sql(self, statement, *values):
        db = apsw.Connection(str(self.path))
        try:
            return db.execute(statement, values).get
        finally:
            db.close()

    def refuses(self, error):
        with pytest.raises(error), Runtime(self.path, deps=self.effects.append) as rt:
            rt.run(self.agent, "go", id="r")
        assert self.effects == []


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path / "runs.db")


@pytest.mark.parametrize("revision", [1, 2, 3])
def test_a_flipped_byte_anywhere_in_a_commit(stored, revision):
    commit = stored.sql("SELECT bytes FROM commits WHERE revision = ?", revision)
    for index in [*range(40), *range(40, len(commit), 13), len(commit) - 1]:
        damaged = bytearray(commit)
        damaged[index] ^= 0x10
        stored.sql("UPDATE commits SET bytes = ? WHERE revision = ?", damaged, revision)
        stored.refuses(NewerFormat if index == 3 else CorruptJournal)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM commits WHERE revision = 1",
        "DELETE FROM commits WHERE revision = 2",
        "DELETE FROM commits WHERE revision = 3",
        "DELETE FROM commits",
        "DELETE FROM heads",
        "DROP TABLE commits",
        "UPDATE commits SET bytes = substr(bytes, 1, 50) WHERE revision = 3",
        "UPDATE heads SET status = 'succeeded'",
        "UPDATE heads SET revision = 2",
        "UPDATE heads SET tip = x'00'",
        "UPDATE heads SET lifetime = 'x'",
    ],
)
def test_missing_or_altered_rows(stored, damage):
    stored.sql(damage)
    stored.refuses(CorruptJournal)


def test_a_truncated_file(stored):
    data = stored.path.read_bytes()
    for size in (len(data) - 1024, len(data) // 2, 4096, 200, 10):
        stored.path.write_bytes(data[:size])
        stored.refuses(StoreError)


def test_a_newer_database(stored):
    stored.sql(f"PRAGMA user_version = {FORMAT + 1}")
    stored.refuses(NewerFormat)


@pytest.mark.parametrize("kind", ["sqlite", "text"])
def test_somebody_elses_file_is_left_as_it_was(stored, kind):
    stored.path.unlink()
    if kind == "sqlite":
        stored.sql("CREATE TABLE customers (name)")
    else:
        stored.path.write_text("name,cents\n" * 100)
    before = stored.path.read_bytes()
    stored.refuses(ForeignDatabase)
    assert stored.path.read_bytes() == before


def test_an_altered_request_is_not_shown_to_an_approver(stored):
    with Runtime(stored.path, agents=[stored.agent]) as rt:
        rt.resume("r")
        body = stored.sql("SELECT body FROM requests")
        stored.sql("UPDATE requests SET body = ?", body.replace(b'"pay"', b'"say"'))
        with pytest.raises(CorruptJournal, match="digest"):
            rt.pending()


def test_a_missing_folder_is_not_made(tmp_path):
    with pytest.raises(NotFound, match="folder"):
        Runtime(tmp_path / "typo" / "runs.db")


def test_a_writer_that_cannot_get_the_lock_says_so(stored, monkeypatch):
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0)
    monkeypatch.setattr(journal, "PATIENCE_MS", 20)
    other = apsw.Connection(str(stored.path))
    other.execute("BEGIN IMMEDIATE")
    with Runtime(stored.path, agents=[stored.agent]) as rt, pytest.raises(StoreBusy):
        rt.resume("r")
    other.close()
    assert stored.effects == []


def test_acknowledged_means_synced(tmp_path):
    store = SQLiteStore(tmp_path / "runs.db")
    with store._writing as db:
        assert db.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").get == ("wal", 2)
    store.close()


@pytest.mark.parametrize("url", ["sqlite:runs.db", "SQLite:///runs.db ", "sqlite:///{0}/runs.db"])
def test_urls_name_the_same_file_as_the_path(stored, monkeypatch, url):
    monkeypatch.chdir(stored.path.parent)
    with Runtime(url.format(stored.path.parent)) as rt:
        assert rt.get("r").status == "ready"
