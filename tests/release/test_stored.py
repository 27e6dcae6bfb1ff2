"""What a release has stored must open, whole, in every later one."""

import subprocess
import sys

import pytest

from exagent import Budget, Done, Pruned, Runtime
from exagent._native import FORMAT
from tests.release.kept import postgres_copy, sqlite_copy
from tests.release.shop import HERE, batch, clerk, support

KEPT = sorted({*range(1, FORMAT), *(int(p.stem[7:]) for p in HERE.glob("format-*.sqlite3"))})
"""Every earlier format, and the present one once it is released."""


def exagent(*words):
    subprocess.run([sys.executable, "-m", "exagent", *words], check=True, capture_output=True)


@pytest.fixture(params=[".sqlite3", ".jsonl", ".sql"])
def kept(request, tmp_path, format):
    if request.param == ".sqlite3":
        return sqlite_copy(format, tmp_path)
    if request.param == ".sql":
        server = request.getfixturevalue("postgres")
        return f"{server.address}?schema={postgres_copy(format, server)}"
    exagent("--db", tmp_path / "runs.db", "import", HERE / f"format-{format}.jsonl")
    return str(tmp_path / "runs.db")


@pytest.mark.parametrize("format", KEPT)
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
