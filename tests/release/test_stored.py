"""What a release has stored must open, whole, in every later one."""

import shutil
import subprocess
import sys

import pytest

from exagent import Budget, Done, Pruned, Runtime
from exagent._native import FORMAT
from tests.release.shop import HERE, SCHEMA, batch, clerk, support


def exagent(*words):
    subprocess.run([sys.executable, "-m", "exagent", *words], check=True, capture_output=True)


@pytest.fixture(params=[".sqlite3", ".jsonl", ".sql"])
def kept(request, tmp_path, format):
    path, location = HERE / f"format-{format}{request.param}", str(tmp_path / "runs.db")
    if path.suffix == ".sqlite3":
        shutil.copy(path, location)
    elif path.suffix == ".jsonl":
        exagent("--db", location, "import", path)
    else:
        server = request.getfixturevalue("postgres")
        server.sql(f"DROP SCHEMA IF EXISTS {SCHEMA} CASCADE")
        command = [server.programs / "psql", "-qXv", "ON_ERROR_STOP=1", "-f", path, server.address]
        subprocess.run(command, check=True, capture_output=True)
        location = f"{server.address}?schema={SCHEMA}"
    return location


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_every_record_opens_and_goes_on_with_no_write_repeated(kept):
    exagent("--db", kept, "verify")
    with Runtime(kept, agents=[support, batch], deps=(paid := [])) as rt:
        finished = rt.get("finished")
        assert finished.output == "4000 for café, after 3 messages"
        assert (finished.context, finished.usage.effects) == ({"tenant": "acme"}, 1)
        with pytest.raises(Pruned):
            rt.run(support, "old", id="pruned")

        assert sorted(each.kind for each in rt.pending()) == [*["approval"] * 4, "uncertain"]
        for request in rt.pending():
            if request.kind == "approval":
                rt.approve(request.id, by="ops")
            else:
                rt.resolve(request.id, Done("found"), by="ops")
        rt.extend("exhausted", Budget(steps=2), by="ops")

        assert rt.resume("uncertain").output == "found, after 3 messages"
        assert [text[:12] for text in rt.resume("flow").output] == ["4000 for one", "4000 for big"]
        assert rt.conversation(support, "chat").resume().output.endswith("after 11 messages")
        session = rt.session("session", participants=["user", clerk], state=[])
        session.run_agents()
        assert session.get().state == ["hello", "4000 for big turn, after 3 messages"]
        rt.work(until_idle=True)
        assert {run.status for run in rt.runs()} == {"succeeded"}
    assert sorted(paid) == ["big", "big second", "big turn", "big two", "later", "third"]
    exagent("--db", kept, "verify")
