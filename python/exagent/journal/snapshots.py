"""An account's state as of one commit, so that opening it does not mean folding its past.

A snapshot is an index entry, and only a cache. One that is damaged is passed over.
"""

import json
from collections.abc import Iterable

import attrs
from rpds import HashTrieMap

from exagent._native import digest
from exagent.core.multi_run.account import AccountState, Holding
from exagent.journal.indexes import SNAPSHOT, key_in
from exagent.journal.store import ACCOUNTS, IndexEntry

EVERY = 64
"""How many commits lie between two snapshots."""


def snapshot_of(state: AccountState, tip: bytes, revision: int) -> IndexEntry:
    fields = attrs.asdict(state, recurse=False) | {"holdings": sorted(state.all_holdings())}
    text = json.dumps([tip.hex(), revision, fields], sort_keys=True)
    return IndexEntry(key_in(SNAPSHOT, ACCOUNTS, state.id), f"{digest(text)}{text}".encode())


def from_snapshot(entries: Iterable[IndexEntry]) -> tuple[AccountState, bytes, int] | None:
    """The state, the tip and the revision in an account's entries."""
    for entry in entries:
        expected, bracket, rest = (entry.value or b"").decode(errors="replace").partition("[")
        if digest(bracket + rest) == expected:
            tip, revision, fields = json.loads(bracket + rest)
            holdings: dict[str, dict[str, Holding]] = {}
            for holding in map(Holding._make, fields.pop("holdings")):
                holdings.setdefault(holding.lifetime, {})[holding.grant] = holding
            state = AccountState(**fields, holdings=HashTrieMap(holdings))
            return state, bytes.fromhex(tip), revision
    return None
