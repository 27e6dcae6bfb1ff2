"""`exagent conformance` and `exagent bench`."""

import json
import shlex
import signal
import subprocess
import sys

import cbor2
import psycopg
import pytest
from click.testing import CliRunner

from exagent import Runtime, _native, tool
from exagent.cli import main
from exagent.journal import MemoryStore
from exagent.journal.store import Key
from exagent.primitives import CLAIM
from exagent.specs import spin
from exagent.specs.claims import VECTORS, vectors
from tests.support import require, until

TRACE = {"model": "start", "steps": [["Commit", 30000], "Hear", ["Tick", 15000], ["Start", 0, 0]]}
ANSWERING = """
import json, sys
known = {each["name"]: each for each in json.load(open(sys.argv[1]))}
for line in sys.stdin.readlines()[int(sys.argv[2]):]:
    asked = json.loads(line)
    assert "state" not in asked and "error" not in asked and asked["commits"]
    whole = known[asked["name"]]
    print(json.dumps({key: whole[key] for key in whole.keys() & {"name", "state", "error"}}))
"""


def cli(*args, code=0, input=None):
    result = CliRunner().invoke(main, list(map(str, args)), input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def check(*items, code=0):
    return cli("conformance", "-", input="\n".join(map(json.dumps, items)), code=code)


@pytest.fixture
def record():
    """The commits of a call that is approved, and made."""
    with Runtime(store := MemoryStore()) as rt:
        run = rt.call(pay := tool(lambda: 1, name="pay", approval=True), id="r")
        rt.approve(run.pending[0].id, by="ops")
        rt.call(pay, id="r")
        head, commits = store.read(Key("default", "r"))
    return {"lifetime": head.listing.lifetime, "commits": [each.hex() for each in commits]}


def test_the_vectors_and_a_real_record_conform(record):
    assert cli("conformance", VECTORS) == f"Checked {len(vectors())}: none wrong.\n"
    assert check(record) == "Checked 1: none wrong.\n"


def test_the_first_wrong_commit_is_named(record):
    first, _, *rest = record["commits"]
    assert "item 2: commit 2 is corrupt" in check(
        record, record | {"commits": [first, *rest]}, code=1
    )


def test_a_sound_chain_that_breaks_an_invariant_is_refused_at_its_event(record):
    first = bytes.fromhex(record["commits"][0])
    _, (body,) = _native.verify(origin := _native.origin(record["lifetime"]), [first])
    events = cbor2.loads(body)
    next(each for each in events if each[0] == "open")[8] = [["pay", "deny"]]
    events.append(["intent", 0, 1, "write", [0] * 12])
    commit, _ = _native.seal(origin, (CLAIM, 1, 1), cbor2.dumps(events), 2**40, 0)
    output = check(record | {"commits": [commit.hex()]}, code=1)
    assert f"commit 1, event {len(events)} (intent) is illegal" in output


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            lambda state: {"state": state | {"fence": 9}},
            "state.fence is 9, but the commits fold to 1",
        ),
        (lambda state: {"state": state | {"colour": 1}}, "a state has no field 'colour'"),
        (lambda state: {"state": {}}, "state.status is absent"),
        (
            lambda state: {"state": None, "error": "corrupt"},
            "the commits are sound, and not corrupt",
        ),
        (lambda state: {"kind": "session"}, "commit 1 is newer"),
    ],
)
def test_a_wrong_fold_is_named(change, said):
    vector = next(iter(vectors().values()))
    assert said in check(vector | change(vector["state"]), code=1)


def test_a_command_must_answer_every_vector(tmp_path):
    (tmp_path / "mine.py").write_text(ANSWERING)
    command = shlex.join(map(str, [sys.executable, tmp_path / "mine.py", VECTORS]))
    assert "none wrong" in cli("conformance", "--command", f"{command} 0")
    assert "has no answer" in cli("conformance", "--command", f"{command} 1", code=1)
    assert "nothing to check" in cli("conformance", "--command", f"{command} 999", code=1)
    assert "needs a state or an error" in cli("conformance", "--command", "head -1", code=1)
    assert "exited with 1" in cli("conformance", "--command", "false", code=1)
    assert "Could not run" in cli("conformance", "--command", tmp_path / "absent", code=1)


def test_a_tampered_trace_is_refused_at_its_first_wrong_step():
    require("spin")
    commit, hear, _, start = TRACE["steps"]
    late = TRACE | {"name": "late\x1b", "steps": [commit, hear, ["Tick", 15001], start]}
    deposed = TRACE | {"steps": [commit, hear, ["Look", 0, 1]]}
    assert check(TRACE, late, deposed, code=1).splitlines() == [
        r"The input, item 2 (late\u001b): step 4, Start(0), is not one that start.pml allows there",
        "The input, item 3: step 3, Look(0), shows 1 where start.pml shows 0",
        "Checked 3: 2 wrong.",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("shape", [lambda each: [each], lambda each: each])
def test_a_file_may_be_saved_in_any_usual_way(record, tmp_path, encoding, shape):
    record = {
        "lifetime": record["lifetime"].upper(),
        "commits": [*map(str.upper, record["commits"])],
    }
    text = json.dumps(shape(record), indent=2) + "\n\n"
    (tmp_path / "mine.json").write_text(text, encoding, newline="\r\n")
    assert json.loads(cli("conformance", tmp_path / "mine.json", "--json"))["checked"] == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has nothing to check"),
        ('{"model": ', "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("7", "is no JSON object"),
        ("{}", "give `commits`, or `model` and `steps`"),
        ('{"name": "a flipped bit"}', "needs a state or an error"),
        ('{"model": "../start", "steps": ["Hear"]}', "the models are account,"),
        ('{"model": "start", "steps": ["Heer"]}', "step 1 is 'Heer', and none of Commit,"),
        ('{"model": "start", "steps": []}', "at least 1 item"),
        ('{"model": "start", "steps": [[]]}', "steps.0"),
        ('{"model": "start", "steps": [["Tick", 4294967297]]}', "less than 2147483648"),
        ('{"lifetime": "a", "commits": ["00"]}', "lifetime: String should match"),
        (json.dumps({"lifetime": "a" * 24, "commits": ["0g"]}), "commits.0"),
        (json.dumps({"lifetime": "a" * 24, "commits": ["00"], "stat": {}}), "stat: Extra"),
    ],
    ids=lambda text: text[:30],
)
def test_input_that_cannot_be_checked_never_passes(text, said):
    assert said in cli("conformance", "-", input=text, code=1)


def test_the_specs_are_copied_to_a_new_folder_only(tmp_path):
    cli("conformance", "--copy-specs", tmp_path / "specs")
    expected = {"steps.h", "vectors.json", *(f"{each}.pml" for each in spin.models())}
    assert {each.name for each in (tmp_path / "specs").iterdir()} == expected
    assert "exists" in cli("conformance", "--copy-specs", tmp_path / "specs", code=1)


def leftovers(location, folder):
    if not location.startswith("postgres"):
        return [each.name for each in folder.iterdir()]
    with psycopg.connect(location.partition("?")[0]) as db:
        return db.execute("SELECT * FROM pg_namespace WHERE nspname ~ '^exagent_bench'").fetchall()


def test_the_benchmark_measures_beside_raw_commits_and_leaves_nothing(location, tmp_path):
    measures = json.loads(cli("bench", "--db", location, "--seconds=0", "--json"))["measures"]
    assert [(each["what"], each["at_once"]) for each in measures] == [
        (what, count) for count in (1, 100) for what in ("raw commits", "record commits", "turns")
    ]
    raw, records, *_ = measures
    assert records["share_of_raw"] == records["per_second"] / raw["per_second"]
    assert leftovers(location, tmp_path) == []


def test_a_benchmark_that_is_stopped_leaves_nothing(location, tmp_path):
    command = [sys.executable, "-m", "exagent", "bench", "--db", location, "--seconds=60"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as bench:
        until(lambda: leftovers(location, tmp_path))
        until(lambda: location.startswith("postgres") or list(tmp_path.glob("*/raw.db")))
        bench.send_signal(signal.SIGTERM)
    assert (bench.returncode, leftovers(location, tmp_path)) == (1, [])


def test_the_benchmark_never_opens_the_database_that_it_is_given(tmp_path):
    (tmp_path / "runs.db").write_text("not even a database")
    assert "of raw" in cli("bench", "--db", tmp_path / "runs.db", "--seconds=0")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["not even a database"]
    assert "Could not make a folder" in cli("bench", "--db", tmp_path / "absent/runs.db", code=1)
    assert "in memory" in cli("bench", "--db", ":memory:", code=1)
