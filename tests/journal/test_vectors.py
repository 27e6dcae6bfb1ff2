import json

import pytest

from exagent import _native
from exagent.core import EMPTY, fold
from exagent.core.encoding import codec, names
from exagent.journal.kinds import KINDS
from exagent.specs.claims import vectors
from exagent.specs.records import Refusal, judge, summary
from tests.support import ROOT

VECTORS = list(vectors().values())
RELEASED = [
    json.loads(line)
    for path in sorted((ROOT / "tests/release").glob("vectors-*.jsonl"))
    for line in path.read_text().splitlines()
]


def events_in(vector):
    commits = [bytes.fromhex(commit) for commit in vector["commits"]]
    _, bodies = _native.verify(_native.origin(vector["lifetime"]), commits)
    return [(body, codec.decode(body, KINDS[vector["kind"]].events)) for body in bodies]


def outcome_of(vector):
    commits = [bytes.fromhex(commit) for commit in vector["commits"]]
    found = judge(vector["kind"], vector["lifetime"], commits)
    return {"error": found.error} if isinstance(found, Refusal) else {"state": summary(found)}


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_commits_fold_to_their_state_or_their_error(vector):
    assert outcome_of(vector) == {key: vector[key] for key in ("state", "error") if key in vector}


@pytest.mark.parametrize("vector", RELEASED, ids=lambda vector: vector["name"])
def test_released_commits_still_fold_encode_and_count_as_they_did(vector):
    """If this fails after a field was added, make it `field(default=None, kw_only=True)`."""
    assert outcome_of(vector) == {"state": vector["state"]}
    assert all(codec.encode(batch) == body for body, batch in events_in(vector))
    if vector["kind"] == "run":
        state = fold(EMPTY, [event for _, batch in events_in(vector) for event in batch])
        assert [state.bytes, state.reserved_bytes] == vector["bytes"]


def test_every_kind_of_event_has_a_vector_and_encodes_to_the_same_bytes_within_its_measure():
    kinds = set()
    for vector in VECTORS:
        for body, batch in events_in(vector) if "state" in vector else ():
            assert codec.encode(batch) == body
            assert all(_native.measure(each) >= len(codec.encode([each])) - 1 for each in batch)
            kinds.update(map(type, batch))
    assert kinds == {event for kind in KINDS.values() for event in kind.events.values()}
    assert max(map(len, names.NAMES.values())) <= 10
