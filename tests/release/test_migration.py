"""Migrating a database of format 1, on both stores."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import apsw
import psycopg
import pytest

from exagent import MigrationNeeded, NewerFormat, Runtime
from exagent._native import FORMAT
from exagent.journal import SQLiteStore
from exagent.journal.postgres import tables
from exagent.journal.store import EntryQuery, wall_clock
from exagent.runtime.storage.open import open_store
from tests.release.kept import postgres_copy, sqlite_copy
from tests.release.shop import batch, clerk, support
from tests.support import ROOT, until


class SQLite:
    module = "exagent.journal.sqlite.schema"
    tables = "SELECT sql FROM sqlite_schema ORDER BY name"

    def __init__(self, location):
        self.location = location

    def sql(self, statement):
        with closing(apsw.Connection(self.location)) as db:
            db.set_busy_timeout(5000)
            return db.execute(statement.replace("$.", "")).fetchall()

    @property
    def format(self):
        return self.sql("PRAGMA user_version")[0][0]

    def migrate_further(self):
        self.sql(f"PRAGMA user_version = {FORMAT + 1}")


class Postgres:
    module = "exagent.journal.postgres.tables"

    def __init__(self, server, schema):
        self.server, self.schema = server, schema
        self.location = f"{server.address}?schema={schema}"
        self.tables = (
            "SELECT table_name, column_name, data_type, collation_name, is_nullable "
            f"FROM information_schema.columns WHERE table_schema = '{schema}' UNION ALL "
            "SELECT tablename, indexname, '', '', '' FROM pg_indexes "
            f"WHERE schemaname = '{schema}' ORDER BY 1, 2"
        )

    def sql(self, statement):
        return self.server.sql(statement.replace("$.", f"{self.schema}.exagent_"))

    @property
    def format(self):
        return self.sql("SELECT max(format) FROM $.format")[0][0]

    def migrate_further(self):
        self.sql(
            "ALTER TABLE $.commits ADD COLUMN knows_more boolean; "
            "ALTER TABLE $.commits ALTER COLUMN knows_more SET DEFAULT $.refuse_older(); "
            f"UPDATE $.format SET format = {FORMAT + 1}"
        )


@pytest.fixture
def on_sqlite(tmp_path):
    return SQLite(sqlite_copy(1, tmp_path))


@pytest.fixture
def on_postgres(postgres):
    return Postgres(postgres, postgres_copy(1, postgres))


@pytest.fixture(params=["on_sqlite", "on_postgres"])
def old(request):
    return request.getfixturevalue(request.param)


def exagent(db, *words):
    command = [sys.executable, "-m", "exagent", "--db", db.location, *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def indexed(db):
    with closing(open_store(db.location)) as store:
        found = [
            json.loads(each.value)
            for each in store.entries(EntryQuery())
            if each.key.startswith(("stopped", "failed"))
        ]
    return sorted(each["id"].partition("/")[0] for each in found)


STOPPED = ["exhausted"]
"""The other runs that wait have requests, which format 1 has indexed already."""


def hold_lease(db, until, owner="0123456789abcdef/a"):
    db.sql(
        f"UPDATE $.heads SET status = 'running', owner = '{owner}', lease_until = {until} "
        "WHERE id = 'ready'"
    )


def release_lease(db):
    db.sql("UPDATE $.heads SET status = 'ready', owner = NULL, lease_until = 0 WHERE id = 'ready'")


def test_what_only_reads_works_and_never_migrates(old):
    before = old.sql(old.tables), old.sql("SELECT * FROM $.heads ORDER BY number")
    for words in (
        "check tests.release.shop:support tests.release.shop:batch",
        "verify",
        "export",
        "runs",
        "pending",
        "show flow",
        "show chat",
        "show session",
        "show chat --events",
    ):
        done = exagent(old, *words.split())
        assert (done.returncode, bool(done.stdout)) == (0, True), (words, done.stderr)
    with Runtime(old.location, agents=[support]) as rt:
        assert (rt.check("waiting"), rt.resume("finished").status) == ([], "succeeded")
        assert rt.conversation(support, "chat").get().status == "busy"
        assert rt.session("session", participants=["user", clerk], state=[]).get().state == [
            "hello"
        ]
    assert exagent(old, "export").stdout.startswith('{"exagent": 1}')
    assert (old.sql(old.tables), old.sql("SELECT * FROM $.heads ORDER BY number")) == before
    assert old.format == 1
    with pytest.raises(MigrationNeeded, match="exagent migrate"):
        indexed(old)


def test_the_first_write_migrates_fills_the_indexes_and_rewrites_no_commit(old):
    query = "SELECT head, revision, bytes FROM $.commits"
    before = set(old.sql(query))
    with Runtime(old.location) as rt:
        rt.submit(support, "new")
    assert (old.format, indexed(old)) == (FORMAT, STOPPED)
    assert before < set(old.sql(query))
    assert exagent(old, "verify").returncode == 0


def test_the_tables_end_as_those_of_a_new_database(old, tmp_path):
    new = (
        SQLite(str(tmp_path / "new.db"))
        if type(old) is SQLite
        else Postgres(old.server, old.schema + "n")
    )
    open_store(new.location).close()
    assert exagent(old, "migrate").stdout == f"Migrated the database from format 1 to {FORMAT}.\n"
    assert "already" in exagent(old, "migrate").stdout
    assert old.sql(old.tables) == new.sql(new.tables)


def test_of_several_processes_that_start_at_once_one_migrates(old):
    code = (
        "import sys; from exagent.runtime.storage.open import open_store; "
        "store = open_store(sys.argv[1]); print(flush=True); input(); print(store.migrate()); "
        "store.close()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [
        subprocess.Popen([sys.executable, "-c", code, old.location], **pipes) for _ in "abcd"
    ]
    for child in children:  # Each has now seen format 1.
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    assert sorted(int(child.communicate()[0]) for child in children) == [1, FORMAT, FORMAT, FORMAT]
    assert indexed(old) == STOPPED


def test_a_migration_that_is_killed_midway_changes_nothing(old):
    code = f"""
import os, sys, {old.module} as module
from exagent.runtime.storage.open import open_store
fill, filled = module.derived, []
def die_at_the_third(*record):
    filled.append(record)
    return fill(*record) if len(filled) < 3 else os.kill(os.getpid(), 9)
module.derived = die_at_the_third
open_store(sys.argv[1]).migrate()
"""
    before = old.sql(old.tables)
    assert subprocess.run([sys.executable, "-c", code, old.location]).returncode == -signal.SIGKILL
    assert (old.format, old.sql(old.tables)) == (1, before)
    assert (exagent(old, "migrate").returncode, indexed(old)) == (0, STOPPED)


@pytest.mark.parametrize("damage", [b"junk", b"exj\x11"])
def test_a_damaged_record_does_not_stop_the_migration(old, damage):
    value = f"x'{damage.hex()}'" if type(old) is SQLite else f"'\\x{damage.hex()}'"
    number = "SELECT number FROM $.heads WHERE id = 'exhausted'"
    old.sql(f"UPDATE $.commits SET bytes = {value} WHERE head = ({number})")
    done = exagent(old, "migrate")
    assert (done.returncode, "'exhausted'" in done.stderr) == (0, True)
    assert indexed(old) == STOPPED[:-1]


def test_it_refuses_while_an_older_process_holds_a_lease(old):
    hold_lease(old, wall_clock() + 600_000)
    done = exagent(old, "migrate")
    assert (done.returncode, "driving runs, such as 'ready'" in done.stderr) == (1, True)
    with Runtime(old.location, agents=[support], deps=(paid := [])) as rt:
        with pytest.raises(MigrationNeeded):
            rt.run(support, "new")
        with pytest.raises(MigrationNeeded):
            rt.approve(rt.pending("waiting")[0].id, by="ops")
        assert (old.format, paid) == (1, [])
        hold_lease(old, wall_clock() - 1)
        assert (rt.run(support, "new").status, old.format, paid) == ("succeeded", FORMAT, ["new"])


def test_the_lease_of_a_process_that_is_proven_dead_is_not_waited_for(on_sqlite):
    with closing(SQLiteStore(on_sqlite.location)) as store:
        hold_lease(on_sqlite, wall_clock() + 600_000, owner=f"{(process := store.enter())}/a")
        with pytest.raises(MigrationNeeded):
            store.migrate()
        store.leave(process)
        assert store.migrate() == 1


def test_a_worker_waits_for_older_ones_unless_it_is_to_end_when_idle(old, caplog):
    old.sql("UPDATE $.heads SET alarm = 1 WHERE id = 'pruned'")  # So that something is due.
    hold_lease(old, wall_clock() + 600_000)
    stop, paid = threading.Event(), []
    with (
        Runtime(old.location, agents=[support, batch], deps=paid) as rt,
        ThreadPoolExecutor() as pool,
    ):
        with pytest.raises(MigrationNeeded):
            rt.work(until_idle=True)
        working = pool.submit(rt.work, stop=stop, poll=0.05)
        try:
            until(lambda: "cannot be migrated" in caplog.text)
            release_lease(old)
            until(lambda: paid == ["later"])
        finally:
            stop.set()
        working.result()


def test_an_older_process_cannot_commit_to_sqlite_and_is_not_told_of_damage(on_sqlite):
    with closing(apsw.Connection(on_sqlite.location)) as older:
        older.execute("SELECT count(*) FROM commits").fetchall()
        exagent(on_sqlite, "migrate")
        with pytest.raises(apsw.MismatchError):
            older.execute("UPDATE heads SET taken_until = taken_until + 5000")
        with pytest.raises(apsw.MismatchError):
            older.execute(
                "INSERT INTO commits SELECT head, revision + 100, NULL, bytes FROM commits"
            )


def test_an_older_commit_that_waited_for_the_migration_fails_too(on_postgres, monkeypatch):
    db, fill, waiting = on_postgres, tables.derived, []
    ((number, tip, lease),) = db.sql(
        "SELECT number, tip, lease_until FROM $.heads WHERE id = 'ready'"
    )
    facts = f"{{{{{number},{lease},0,2,0,0,0,1,1}}}}"
    swap = f"SELECT $.swap('{facts}', '\\x{tip.hex() * 2}00', {len(tip)}, NULL)"

    def commit_meanwhile(*record):
        if not waiting:
            waiting.append(pool.submit(db.sql, swap))
            until(lambda: db.server.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        return fill(*record)

    monkeypatch.setattr(tables, "derived", commit_meanwhile)
    with ThreadPoolExecutor() as pool, closing(open_store(db.location)) as store:
        store.migrate()
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="Upgrade this process"):
            waiting[0].result()
    assert exagent(db, "verify").returncode == 0


def test_an_older_process_that_prunes_leaves_no_entries_behind(old):
    exagent(old, "migrate")
    old.sql(
        "DELETE FROM $.commits WHERE head = (SELECT number FROM $.heads WHERE id = 'exhausted')"
    )
    assert indexed(old) == STOPPED[:-1]


def test_it_gives_way_to_a_backup_that_is_running(on_postgres, monkeypatch):
    monkeypatch.setattr(tables, "LOCK_ATTEMPTS", 1)
    db = on_postgres
    with closing(open_store(db.location)) as store:
        with psycopg.connect(db.server.address) as backup:
            backup.execute(f"LOCK {db.schema}.exagent_commits IN ACCESS SHARE MODE")
            with pytest.raises(MigrationNeeded, match="such as a backup"):
                store.migrate()
        assert store.migrate() == 1


def test_tables_that_are_published_for_replication_are_migrated(on_postgres):
    db = on_postgres
    db.sql(f"CREATE PUBLICATION {db.schema} FOR TABLES IN SCHEMA {db.schema}")
    assert (exagent(db, "migrate").returncode, db.format) == (0, FORMAT)


def test_after_a_later_migration_this_process_says_so_and_starts_nothing(old):
    with Runtime(old.location, deps=(paid := [])) as rt:
        rt.run(support, "first")
        old.migrate_further()
        with pytest.raises(NewerFormat):
            rt.run(support, "second")
    assert paid == ["first"]


@pytest.mark.parametrize("is_owner", [False, True])
def test_workers_go_on_with_their_own_role_after_an_administrator_migrates(on_postgres, is_owner):
    db, role = on_postgres, f"worker_{on_postgres.schema}"
    db.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA {db.schema} TO {role}")
    for table in ("format", "heads", "commits", "requests"):
        grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON $.{table} TO {role}"
        db.sql(f"ALTER TABLE $.{table} OWNER TO {role}" if is_owner else grant)
    db.sql(f"REVOKE ALL ON FUNCTION $.swap FROM PUBLIC; GRANT ALL ON FUNCTION $.swap TO {role}")
    url = f"postgresql://{role}:x@{db.location.partition('@')[2]}"
    with Runtime(url, deps=[]) as rt:
        with pytest.raises(MigrationNeeded, match="Run `exagent migrate`"):
            rt.run(support, "big")
        assert exagent(db, "migrate").returncode == 0
        db.sql(f"REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {db.schema} FROM PUBLIC")
        rt.cancel(rt.run(support, "big", id="new").id, by="ops")
        assert rt.prune("new") == ["new"]
