"""Adds to requests what their runs' journals cannot say."""

import json
from collections.abc import Sequence
from contextlib import suppress

from attrs import evolve

from exagent.core import AgentNode, State
from exagent.journal.indexes import QUEUED
from exagent.journal.record import whole_state
from exagent.journal.store import EntryQuery, Head, Key, Store
from exagent.values.errors import MigrationNeeded, NotFound
from exagent.values.runs import Request


def with_messages(
    store: Store, requests: Sequence[Request], heads: Sequence[Head | None]
) -> list[Request]:
    """The requests, with what users have sent to their runs' conversations since. This blocks."""
    unread: dict[str, tuple[str, ...]] = {}
    for head in filter(None, heads):
        if head.listing.link and head.key.id not in unread:
            unread[head.key.id] = _unread(store, head)
    return [
        evolve(each, messages_since=unread[each.run_id]) if unread.get(each.run_id) else each
        for each in requests
    ]


def _unread(store: Store, run: Head) -> tuple[str, ...]:
    """A steering message stays in the queue even after the model has heard it."""
    queue, heard = list[tuple[str, str, bool]](), tuple[str, ...]()
    with suppress(MigrationNeeded, NotFound):
        parent = Key(run.key.namespace, run.listing.link or "")
        for entry in store.entries(EntryQuery(record=parent)):
            queue += json.loads(entry.value or b"") if entry.key.startswith(QUEUED) else []
        if any(steers for _, _, steers in queue) and (found := store.read(run.key)):
            state = whole_state(*found)
            if isinstance(state, State) and isinstance(state.root, AgentNode):
                heard = state.root.heard
    return tuple(text for id, text, _ in queue if id not in heard)
