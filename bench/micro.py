"""Codec and record throughput, under pytest-benchmark."""

import asyncio
import itertools
import random

import orjson
import pytest

from bench.drivers.floor import raw_journal
from bench.drivers.ours import agent
from bench.workload import Workload
from exagent import AsyncRuntime, _native
from exagent.core.encoding import codec
from exagent.journal import MemoryStore, SQLiteStore
from exagent.journal.record import Record, catch_up
from exagent.journal.store import Append, Key
from exagent.primitives import CLAIM, OWNER

_random = random.Random(0)
DOCUMENTS = {
    "300 B event": {"type": "outcome", "job": 7, "args": {"id": "A1", "note": "n" * 230}},
    "100 KB history": [{"role": "tool", "id": n, "content": "word " * 190} for n in range(100)],
    "5,000 floats": [_random.random() for _ in range(5000)],
    "1 MB of escapes": '"\\\n\x01' * 250_000,
}
ENCODERS = {
    "exagent": _native.canonical,
    "orjson": lambda value: orjson.dumps(value, option=orjson.OPT_SORT_KEYS),
}


@pytest.fixture(scope="module")
def journal():
    """The head and commits of a run of 1,000 turns."""
    store, work = MemoryStore(), Workload(None, 1000, 1, 1024)

    async def fetch(run: str, turn: int) -> str:
        return work.tool(run, turn)

    asyncio.run(AsyncRuntime(store).run(agent(work, fetch), "r", id="r"))
    return store.read(Key("default", "r"))


@pytest.fixture(scope="module")
def bodies(journal):
    head, commits = journal
    return _native.verify(_native.origin(head.listing.lifetime), commits)[1]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("document", DOCUMENTS)
def test_canonical_json(benchmark, document, encoder):
    benchmark.group = f"canonical JSON: {document}"
    benchmark(ENCODERS[encoder], DOCUMENTS[document])


@pytest.mark.benchmark(group="the two commits of a turn")
def test_encode(benchmark, bodies):
    turn = [codec.decode(body) for body in bodies[1:3]]
    benchmark(lambda: [codec.encode(events) for events in turn])


@pytest.mark.benchmark(group="the two commits of a turn")
def test_decode(benchmark, bodies):
    benchmark(lambda: [codec.decode(body) for body in bodies[1:3]])


@pytest.mark.benchmark(group="a run of 1,000 turns")
def test_verify_the_chain(benchmark, journal):
    head, commits = journal
    benchmark(_native.verify, _native.origin(head.listing.lifetime), commits)


@pytest.mark.benchmark(group="a run of 1,000 turns")
def test_verify_and_fold(benchmark, journal):
    benchmark(catch_up, Record(journal[0].key), *journal)


@pytest.mark.benchmark(group="100 validated appends in one transaction")
def test_append_to_sqlite(benchmark, journal, bodies, tmp_path):
    store, revisions = SQLiteStore(tmp_path / "runs.db"), itertools.count(1)
    listings = [journal[0].listing._replace(lifetime=f"{n:024x}") for n in range(100)]
    tips = [_native.origin(listing.lifetime) for listing in listings]

    def next_group():
        revision, group = next(revisions), []
        for n, listing in enumerate(listings):
            writer = (CLAIM if revision == 1 else OWNER, 1, n)
            commit, tips[n] = _native.seal(tips[n], writer, bodies[revision], 2**40, 0)
            listing = listing if revision == 1 else None
            group.append(Append(Key("default", str(n)), revision, commit, listing, 30_000))
        return [group], {}

    assert set(benchmark.pedantic(store.append, setup=next_group, rounds=200)) == {"committed"}
    store.close()


@pytest.mark.benchmark(group="100 validated appends in one transaction")
def test_raw_sqlite(benchmark, bodies, tmp_path):
    """The same bytes as rows, with no head and no check."""
    revisions = itertools.count(1)

    def next_group():
        revision = next(revisions)
        return [[str(n) for n in range(100)], revision, [bytes(69) + bodies[revision]] * 100], {}

    with raw_journal(tmp_path / "raw.db") as commit:
        benchmark.pedantic(commit, setup=next_group, rounds=200)
