import json
from contextlib import closing

import pytest

from exagent import Budget, InvalidInput, Runtime, ToolCall, tool
from exagent.journal import MemoryStore, export, fill_indexes
from exagent.journal.audit import audit_store
from exagent.journal.indexes import NOT_DERIVED, STOPPED, range_of
from exagent.journal.store import EntryQuery, Key
from exagent.runtime.storage.open import open_store
from tests.support import scripted

pay = tool(lambda: "paid", name="pay", approval=True)
agent = scripted([ToolCall("pay"), "done"], pay)


def stopped(store, namespace="default"):
    found = (json.loads(each.value) for each in store.entries(range_of(STOPPED, namespace)))
    return {each["id"]: each["reason"] for each in found}


def derived(store):
    return [each for each in store.entries(EntryQuery()) if not each.key.startswith(NOT_DERIVED)]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    location = {"memory": ":memory:", "sqlite": tmp_path / "runs.db"}.get(request.param)
    if request.param == "postgres":
        location = request.getfixturevalue("postgres").url()
    with closing(open_store(location)) as store:
        yield store


def test_the_index_follows_a_run_through_its_stops_and_an_export(store):
    with Runtime(store) as rt:
        rt.scoped("default2").run(agent, "Go", id="elsewhere", budget=Budget(steps=0))
        run = rt.run(agent, "Go", id="r", budget=Budget(steps=1))
        assert stopped(store) == {}
        rt.approve(run.pending[0].id, by="ops")
        assert stopped(store) == {}
        rt.resume("r")
        assert stopped(store) == {"r": "step_budget"}

        copy = MemoryStore()
        assert all(export.restore(copy, export.read_lines(export.export_lines(store, None, print))))
        assert copy.entries(EntryQuery()) == derived(store)

        rt.extend("r", Budget(steps=2), by="ops")
        assert (rt.resume("r").status, stopped(store)) == ("succeeded", {})
    assert stopped(store, "default2") == {"elsewhere": "step_budget"}


def test_verify_finds_a_missing_entry_and_fill_indexes_restores_it(store):
    with Runtime(store) as rt:
        rt.run(agent, "Go", id="r", budget=Budget(steps=0))
    (head,), (entry,) = store.heads([key := Key("default", "r")]), derived(store)
    store.put_entries([(head, [entry._replace(value=None)])])
    assert "the index of entries" in dict(audit_store(store))[key]
    fill_indexes(store)
    assert (derived(store), dict(audit_store(store))) == ([entry], {key: None})


def test_a_store_written_for_format_1_is_told_what_it_lacks():
    methods = {name: each for name, each in vars(MemoryStore).items() if "entries" not in name}
    with pytest.raises(InvalidInput, match="OldStore lacks `entries`"):
        Runtime(type("OldStore", (), {k: v for k, v in methods.items() if k != "__dict__"})())
