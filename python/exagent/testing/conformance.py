"""The tests that every `Store` must pass. Subclass `StoreConformance` in a pytest module:

class TestMyStore(StoreConformance):
    def make_store(self, clock, folder):
        return MyStore(folder / "db", clock=clock)
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from exagent import _native
from exagent.blocking import Runtime
from exagent.definitions.tools import tool
from exagent.journal.audit import audit_store
from exagent.journal.cas import TURN_GRACE_MS
from exagent.journal.store import (
    COUNTS,
    PRUNED,
    AgeQuery,
    Append,
    EntryQuery,
    ExportedRecord,
    Head,
    IndexEntry,
    Key,
    Lease,
    Listing,
    ProcessRow,
    RequestQuery,
    RequestRow,
    RunQuery,
    Store,
    Tally,
    UsageKey,
    UsageQuery,
    WorkQuery,
    roster_of,
    searches_of,
    usage_book_of,
)
from exagent.primitives import CLAIM, GUEST, OWNER
from exagent.testing.faults import FaultyStore
from exagent.values.errors import DefinitionError

try:
    import pytest
except ImportError:
    raise DefinitionError("This needs pytest: install exagent with its extra `testing`.") from None

LEASE_MS = 1000


class Chain:
    """Makes the commits of one run."""

    def __init__(self, number: int = 1, id: str = "run", namespace: str = "default") -> None:
        self.key, self.lifetime = Key(namespace, id), f"{number:024x}"
        self.listing = Listing(
            lifetime=self.lifetime,
            kind="run",
            name="agent",
            status="running",
            reason=None,
            pending=0,
            alarm=None,
            owner="owner",
        )
        self.tip, self.revision, self.fence = _native.origin(self.lifetime), 0, 0

    def draft(
        self, role: int, *, nonce: int = 1, fence: int | None = None, event: int = 0
    ) -> Append:
        """A commit that could come next. The chain does not move."""
        return self._seal(role, nonce, fence, event)[0]

    def add(self, role: int = OWNER, *, nonce: int = 1, **changes: Any) -> Append:
        """The next commit."""
        role = role if self.revision else CLAIM
        append, self.tip = self._seal(role, nonce, None, 0)
        self.revision, self.fence = self.revision + 1, self.fence + (role == CLAIM)
        return append._replace(**changes)

    def _seal(self, role: int, nonce: int, fence: int | None, event: int) -> tuple[Append, bytes]:
        writer = (role, self.fence + (role == CLAIM) if fence is None else fence, nonce)
        commit, tip = _native.seal(self.tip, writer, bytes([0x81, event]), 2**40, 0)
        listing = self.listing if role == CLAIM else None
        lease_ms = 0 if role == GUEST else LEASE_MS
        return Append(self.key, self.revision + 1, commit, listing, lease_ms), tip


class StoreConformance:
    """A pytest class. Subclass it, and give it `make_store`."""

    now = 1_000_000

    def make_store(self, clock: Callable[[], int], folder: Path) -> Store:
        """An empty store whose clock is `clock`. `folder` is new, for any files."""
        raise NotImplementedError("A subclass of StoreConformance supplies make_store.")

    @pytest.fixture
    def store(self, tmp_path: Path) -> Iterator[Store]:
        store = self.make_store(lambda: self.now, tmp_path)
        yield store
        store.close()

    def test_commits_are_read_back_whole_and_in_order(self, store: Store) -> None:
        chain = Chain()
        assert (store.read(chain.key), store.heads([chain.key])) == (None, [None])
        appends = [chain.add() for _ in range(300)]
        assert store.append(appends) == ["committed"] * 300
        head = _head(store, chain)
        assert (head.tip, head.revision, head.fence) == (chain.tip, 300, 1)
        assert (head.listing, head.created_at, store.now()) == (chain.listing, self.now, self.now)
        assert store.read(chain.key) == (head, [append.commit for append in appends])
        assert store.read(chain.key, 299) == (head, [appends[-1].commit])

    def test_a_replay_changes_nothing_even_after_a_takeover(self, store: Store) -> None:
        chain = Chain()
        first, second = chain.add(), chain.add(raised=(RequestRow("a", "approval", None, b"1"),))
        assert store.append([first, second, second]) == ["committed", "committed", "replayed"]
        store.append([chain.add(CLAIM, nonce=2, ended=("a",))])
        before = store.read(chain.key)
        self.now += 5
        assert store.append([first, second]) == ["replayed"] * 2
        assert (store.read(chain.key), store.requests(RequestQuery("default"))) == (before, [])

    def test_an_operation_id_cannot_be_used_for_other_bytes(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add()])
        appends = [chain.draft(OWNER), chain.draft(OWNER, event=1)]
        assert store.append(appends) == ["committed", "receipt"]

    def test_a_deposed_owner_is_refused_even_at_the_right_revision(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add(), chain.add(CLAIM, nonce=2)])
        assert store.append([chain.draft(OWNER, fence=1)]) == ["fence"]

    def test_one_refusal_does_not_fail_its_group(self, store: Store) -> None:
        chain, rival, other = Chain(), Chain(2), Chain(3, "other")
        first = chain.add()
        loser = chain.draft(OWNER)
        broken = Chain(4, "broken").add(commit=b"exj\x01")
        appends = [first, rival.add(), chain.add(GUEST, nonce=2), loser, broken, other.add()]
        replies = ["committed", "lifetime", "committed", "revision", "corrupt", "committed"]
        assert store.append(appends) == replies
        assert (_head(store, chain).tip, store.read(broken.key)) == (chain.tip, None)

    def test_of_many_racing_writers_exactly_one_wins(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add()])
        racers = [[chain.draft(CLAIM, nonce=nonce)] for nonce in range(2, 34)]
        with ThreadPoolExecutor(8) as pool:
            replies = sorted(reply for (reply,) in pool.map(store.append, racers))
        assert replies == ["committed"] + ["revision"] * 31

    def test_only_the_owner_renews_a_lease(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add()])
        lease, ends = Lease(chain.key, chain.lifetime, "owner", LEASE_MS), self.now + LEASE_MS
        self.now += 10
        store.append([chain.add(GUEST, nonce=2)])
        others = [lease._replace(owner="x"), lease._replace(lifetime="x")]
        assert store.renew([*others, lease._replace(key=Key("x", "run"))]) == [None] * 3
        assert _head(store, chain).lease_until == ends
        assert (store.renew([lease]), _head(store, chain).lease_until) == ([2], ends + 10)
        store.append([chain.add(GUEST, nonce=2)])
        assert _head(store, chain).lease_until == ends + 10

    def test_a_takeover_loses_to_a_renewal(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add()])
        takeover = chain.draft(CLAIM, nonce=2)._replace(expired_lease=self.now + LEASE_MS)
        self.now += 2 * LEASE_MS
        store.renew([Lease(chain.key, chain.lifetime, "owner", LEASE_MS)])
        assert store.append([takeover]) == ["owned"]

    def test_an_owner_yields_to_a_guest_that_lost_but_not_for_ever(self, store: Store) -> None:
        chain = Chain()
        store.append([chain.add()])
        guest = chain.draft(GUEST, nonce=2)._replace(yield_ms=50)
        appends = [chain.add(), guest, held_up := chain.add()]
        assert store.append(appends) == ["committed", "revision", "yield"]
        store.renew([Lease(chain.key, chain.lifetime, "owner", LEASE_MS)])
        self.now += 49
        assert store.append([held_up]) == ["yield"]
        self.now += 1
        assert store.append([held_up]) == ["committed"]

    def test_runs_are_listed_newest_first_within_their_namespace(self, store: Store) -> None:
        chains = [Chain(n, f"'; -- {n}%") for n in range(1, 5)] + [Chain(9, namespace="other")]
        store.append([chain.add() for chain in chains])
        failed = chains[1].listing._replace(status="failed", reason="why", owner=None)
        store.append([chains[1].add(listing=failed)])

        def numbers(**query: Any) -> list[int]:
            return [int(h.listing.lifetime, 16) for h in store.runs(RunQuery("default", **query))]

        assert numbers() == numbers(statuses=("running", "failed"), name="agent") == [4, 3, 2, 1]
        assert numbers(after=chains[3].key.id, limit=2) == [3, 2]
        assert (numbers(statuses=("failed",)), numbers(name="x")) == ([2], [])
        assert (_head(store, chains[1]).listing, store.namespaces()) == (
            failed,
            ["default", "other"],
        )
        found = [store.find(namespace, chains[4].lifetime) for namespace in ("default", "other")]
        assert found == [None, chains[4].key]

    def test_requests_change_with_their_commit_and_only_then(self, store: Store) -> None:
        chain, other = Chain(), Chain(2, "other")
        a, b, c = (RequestRow(id, f"kind {id}", f"tool {id}", b"\0\xff") for id in "abc")
        store.append([other.add(raised=(c,)), chain.add(raised=(b, a))])
        store.append([chain.draft(OWNER, fence=9)._replace(ended=("a",))])

        def rows(**query: Any) -> list[RequestRow]:
            return store.requests(RequestQuery("default", **query))

        assert (rows(), rows(after="a", limit=1), rows(run="other")) == ([a, b, c], [b], [c])
        assert rows(kind="kind a") == rows(tool="tool a") == [a]
        store.append([chain.add(ended=("a",))])
        assert (rows(), store.requests(RequestQuery("x"))) == ([b, c], [])

    def test_entries_change_with_their_commit_and_go_with_their_record(self, store: Store) -> None:
        chain, other = Chain(), Chain(2, "other", namespace="x")
        upper, lower, accented = (IndexEntry(f"i\n{key}", b"\0\xff") for key in ("Z", "a", "é'%"))
        store.append([other.add(entries=(lower,)), chain.add(entries=(accented, upper))])
        store.append([chain.draft(OWNER, fence=9)._replace(entries=(upper._replace(value=None),))])

        def entries(**query: Any) -> list[IndexEntry]:
            return store.entries(EntryQuery(**query))

        assert (entries(), entries(limit=1)) == ([upper, lower, accented], [upper])
        assert entries(after=upper.key, before=accented.key) == entries(record=other.key) == [lower]
        assert entries(record=Key("x", "none")) == []
        emptied = accented._replace(value=b"")
        store.append([chain.add(entries=(upper._replace(value=None), emptied))])
        assert entries() == [lower, emptied]
        store.remove([_head(store, chain)], forget=False)
        assert entries() == [lower]

    def test_entries_are_put_only_for_a_record_that_is_as_it_was_seen(self, store: Store) -> None:
        chain, first, second = Chain(), IndexEntry("a", b"1"), IndexEntry("b", b"2")
        store.append([chain.add()])
        outdated = _head(store, chain)
        store.append([chain.add()])
        head = _head(store, chain)
        assert store.put_entries([(outdated, [first]), (head, [second])]) == [False, True]
        assert (store.entries(EntryQuery()), _head(store, chain)) == ([second], head)
        store.remove([head], forget=False)
        assert (store.put_entries([(head, [first])]), store.entries(EntryQuery())) == ([False], [])

    def test_removal_is_conditional_and_leaves_a_tombstone(self, store: Store) -> None:
        chain = Chain()
        store.append([first := chain.add()])
        outdated = _head(store, chain)
        store.append([chain.add()])
        assert store.remove([outdated, _head(store, chain)], forget=False) == [False, True]
        tombstone = _head(store, chain)
        assert (tombstone.listing.status, store.read(chain.key)) == (PRUNED, (tombstone, []))
        assert store.append([first, chain.add(), Chain(2).add()]) == ["lifetime"] * 3
        assert store.runs(RunQuery("default")) == []
        assert store.remove(store.runs(RunQuery("default", (PRUNED,))), forget=True) == [True]
        assert store.append([chain.add(), Chain(2).add()]) == ["lifetime", "committed"]

    def test_a_worker_takes_what_is_due_and_holds_it_for_a_while(self, store: Store) -> None:
        def add(id: str, status: str, **listed: Any) -> Chain:
            chain = Chain(len(chains) + 1, id)
            owner = "owner" if status == "running" else None
            chain.listing = chain.listing._replace(status=status, owner=owner, **listed)
            store.append([chain.add()])
            chains.append(chain)
            return chain

        def taken(**changes: Any) -> list[str]:
            query = WorkQuery("default", ("agent",), limit=100, hold_ms=10**6)._replace(**changes)
            return [head.key.id for head in store.take(query)]

        chains: list[Chain] = []
        ready = add("ready", "ready")
        for id, status in (("also", "ready"), ("running", "running"), ("over", "failed")):
            add(id, status)
        add("foreign", "ready", name="other")
        add("waits", "needs_human")
        add("rings", "needs_human", alarm=self.now + 10)
        for run in ("waits", "over", "unborn"):
            add(f"talk {run}", "busy", kind="conversation", link=run)
        assert (taken(namespace="x"), taken(limit=1), taken(skip=("also", "talk over"))) == (
            [],
            ["ready"],
            [],
        )
        assert (taken(hold_ms=LEASE_MS), taken()) == (["also", "talk over"], [])
        self.now += 10
        store.append([ready.add(GUEST, nonce=2)])
        assert taken() == ["ready", "rings"]
        self.now += TURN_GRACE_MS
        assert taken() == ["also", "running", "talk over", "talk unborn"]

    def test_work_is_taken_in_the_order_in_which_it_became_due(self, store: Store) -> None:
        old, new = Chain(1, "old"), Chain(2, "new")
        ready = [each.listing._replace(status="ready", owner=None) for each in (old, new)]
        store.append([old.add(), new.add(listing=ready[1])])
        self.now += 1
        store.append([old.add(listing=ready[0])])
        self.now += 1
        store.append([new.add(GUEST, nonce=2)])
        query = WorkQuery("default", ("agent",), limit=1, hold_ms=10)
        queries = (query, query, query, query._replace(ignores_holds=True))
        taken = [[(head.key.id, head.taken_until) for head in store.take(each)] for each in queries]
        assert taken == [[("new", 0)], [("old", 0)], [], [("new", self.now + 10)]]
        early = RunQuery("default", movable_by=self.now - 2)
        assert [head.key for head in store.runs(early)] == [new.key]
        assert store.runs(early._replace(other_than=("agent",))) == []

    def test_a_waiting_run_can_move_from_its_alarm(self, store: Store) -> None:
        for number, alarm in enumerate([self.now + 5, self.now + 6, None]):
            chain = Chain(number, f"waits {number}")
            listing = chain.listing._replace(status="waiting", owner=None, alarm=alarm)
            store.append([chain.add(listing=listing)])
        query = RunQuery("default", ("waiting",))
        assert len(store.runs(query)) == 3
        due = store.runs(query._replace(movable_by=self.now + 5))
        assert [head.key.id for head in due] == ["waits 0"]

    def test_a_process_is_declared_dead_only_once_it_is_silent(self, store: Store) -> None:
        if (roster := roster_of(store)) is None:
            pytest.skip("This store does not list its processes.")
        row = ProcessRow(store.enter(), "host", 1, LEASE_MS, "{}")
        assert (roster.announce(row), roster.declare_dead("other", "ops")) == (True, None)
        seen = row._replace(started_at=self.now, seen_at=self.now)
        self.now += LEASE_MS - 1
        assert (roster.declare_dead(row.name, "ops"), store.is_dead(row.name)) == (seen, False)
        self.now += 1
        dead = seen._replace(dead_at=self.now, declared_by="ops")
        assert [roster.declare_dead(row.name, by) for by in ("ops", "ann")] == [dead, dead]
        assert (roster.announce(row), store.is_dead(row.name)) == (False, True)
        store.leave(row.name, cleanly=True)
        assert roster.processes() == [dead]

    def test_racing_workers_take_nothing_twice(self, store: Store) -> None:
        chains = [Chain(n, str(n)) for n in range(1, 65)]
        store.append(
            [c.add(listing=c.listing._replace(status="ready", owner=None)) for c in chains]
        )
        with ThreadPoolExecutor(4) as pool:
            batches = list(
                pool.map(store.take, [WorkQuery("default", ("agent",), limit=4, hold_ms=1000)] * 40)
            )
        assert sorted(head.key for batch in batches for head in batch) == sorted(
            c.key for c in chains
        )

    def test_a_record_is_restored_as_it_was_and_replaces_nothing(self, store: Store) -> None:
        chain, request = Chain(), RequestRow("a", "approval", None, b"\0")
        commits = [chain.add().commit for _ in range(3)]
        head = Head(
            key=chain.key,
            listing=chain.listing,
            created_at=5,
            tip=chain.tip,
            revision=3,
            fence=1,
            lease_until=6,
            guest_until=0,
            updated_at=7,
        )
        tombstone = head._replace(
            key=Key("default", "gone"), listing=head.listing._replace(status=PRUNED)
        )
        records = [
            ExportedRecord(head, commits, [request], [entry := IndexEntry("a", b"1")]),
            ExportedRecord(tombstone, [], []),
            ExportedRecord(head, [], []),
        ]
        assert store.restore(records) == [True, True, False]
        assert (store.read(chain.key), store.read(tombstone.key)) == (
            (head, commits),
            (tombstone, []),
        )
        assert store.requests(RequestQuery("default", "run")) == [request]
        assert store.entries(EntryQuery(record=chain.key)) == [entry]
        assert store.append([chain.add()]) == ["committed"]

    def test_a_tally_counts_once_outlives_its_run_and_can_be_taken_back(self, store: Store) -> None:
        if (book := usage_book_of(store)) is None:
            pytest.skip("The store keeps no usage.")
        chain, counts = Chain(), (1,) * len(COUNTS)
        lifetime, key = chain.listing.lifetime, UsageKey("user", 7, "default", "a", "m", "u7")
        first = chain.add(tally=Tally("default", lifetime, b"1", ((key, counts),)))
        assert store.append([first, first]) == ["committed", "replayed"]
        store.remove([_head(store, chain)], forget=True)
        assert book.summaries("default", [lifetime, "other"]) == [b"1", None]
        assert book.summaries_after(("", ""), 9) == [("default", lifetime, b"1")]
        query = UsageQuery(("value", "day"), "user", "u7", 7, 7, ("default",))
        assert book.usage(query) == [("u7", 7, *counts)]
        undo = Tally("default", lifetime, b"2", ((key, (-1,) * len(COUNTS)),))
        assert book.retally([(None, undo), (b"1", undo), (b"1", undo)]) == [False, True, False]
        assert book.usage(query) == []

    def test_it_finds_the_namespaces_with_work_and_ids_by_their_beginning(
        self, store: Store
    ) -> None:
        if not hasattr(store, "due_namespaces"):
            pytest.skip("The store has no searches.")
        pay, searches = tool(lambda: None, name="pay", approval=True), searches_of(store)
        with Runtime(store) as rt:
            for namespace, id in (("a", "r%1"), ("a", "r_2"), ("b", "r%3")):
                rt.scoped(namespace).submit(pay, {}, id=id)
            rt.scoped("c").call(pay)
        query = WorkQuery("", ("pay",), 9, 5000)
        store.take(query._replace(namespace="b"))
        assert searches.due_namespaces(query) == ["a"]
        assert searches.due_namespaces(query._replace(ignores_holds=True)) == ["a", "b"]
        assert searches.due_namespaces(query._replace(names=("other",))) == []
        assert searches.backlog() == [("a", 2, 0), ("b", 1, 0), ("c", 0, 1)]
        (head,) = searches.starting_with("a", "id", "r%", None)
        assert searches.starting_with("a", "lifetime", head.listing.lifetime[:23], 9) == [head]
        by_age = AgeQuery("a", ("ready", "failed"), None, "", "g", None)
        newer, older = searches.runs_by_age(by_age)
        assert (newer.key.id, older) == ("r_2", head)
        assert searches.runs_by_age(by_age._replace(name="pay", limit=1)) == [newer]
        assert searches.runs_by_age(by_age._replace(first=newer.listing.lifetime)) == [newer]
        assert searches.runs_by_age(by_age._replace(before=newer.listing.lifetime)) == [older]
        assert searches.runs_by_age(by_age._replace(statuses=("failed",))) == []

    def test_nobody_is_declared_dead_without_proof(self, store: Store) -> None:
        first, second = store.enter(), store.enter()
        store.leave(first)
        assert first != second
        assert not any(map(store.is_dead, [second, "", "0" * 16, "../x"]))
        store.leave(second, cleanly=True)

    def test_a_run_on_it_writes_once_though_acknowledgements_are_lost(self, store: Store) -> None:
        paid = []
        pay = tool(lambda: paid.append(1), name="pay", approval=True)
        with Runtime(FaultyStore(store, dict.fromkeys(range(1, 5), "lost_ack"))) as rt:
            rt.call(pay, id="run")
            rt.approve(rt.pending()[0].id, by="test")
            assert (rt.resume("run").status, paid) == ("succeeded", [1])
        assert list(audit_store(store)) == [(Key("default", "run"), None)]


def _head(store: Store, chain: Chain) -> Head:
    (head,) = store.heads([chain.key])
    assert head is not None
    return head
