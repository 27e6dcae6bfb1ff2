from contextlib import closing

import pytest

from exagent.journal import MemoryStore, SQLiteStore
from exagent.journal.postgres import PostgresStore
from exagent.primitives import GUEST
from exagent.testing.conformance import Chain, StoreConformance


class TestMemoryStore(StoreConformance):
    def make_store(self, clock, folder):
        return MemoryStore(clock=clock)


class TestSQLiteStore(StoreConformance):
    def make_store(self, clock, folder):
        return SQLiteStore(folder / "runs.db", clock=clock)

    def test_a_remembered_head_is_dropped_when_another_connection_writes(self, store):
        chain, other = Chain(), SQLiteStore(store.path)
        store.append([chain.add()])
        outdated = chain.draft(GUEST, nonce=3)
        other.append([chain.add(GUEST, nonce=2)])
        other.close()
        assert store.append([outdated, chain.add()]) == ["revision", "committed"]

    def test_a_lock_file_that_was_deleted_proves_nothing(self, store):
        process = store.enter()
        store.leave(process)
        assert store.is_dead(process)
        (store.path.parent / "runs.db-owners" / process).unlink()
        assert not store.is_dead(process)


class TestPostgresStore(StoreConformance):
    @pytest.fixture(autouse=True)
    def _server(self, postgres):
        self.url = postgres.url()

    def make_store(self, clock, folder):
        return PostgresStore(self.url, clock=clock)

    def test_a_remembered_head_is_checked_by_the_server(self, store):
        chain = Chain()
        store.append([chain.add()])
        outdated = chain.draft(GUEST, nonce=3)
        with closing(self.make_store(store.now, None)) as other:
            other.append([chain.add(GUEST, nonce=2)])
            assert store.append([outdated, chain.add()]) == ["revision", "committed"]
            other.remove(other.heads([chain.key]), forget=False)
        assert store.append([chain.add()]) == ["lifetime"]
