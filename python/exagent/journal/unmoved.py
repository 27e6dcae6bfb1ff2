"""A worker's note on a record that it has taken, and has not been able to claim.

Such a record's journal may be the very thing that is damaged, or too large to open, so the note is
an index entry with no commit. It lapses once somebody has claimed the record.
"""

import json
from typing import NamedTuple

from exagent._native import canonical
from exagent.journal.indexes import UNMOVED, key_in
from exagent.journal.store import PRUNED, Head, IndexEntry
from exagent.values.runs import FINAL


class Note(NamedTuple):
    """Times are milliseconds on the workers' clocks."""

    id: str
    progress: int
    """What `progress_of` its head was."""
    since: int
    error: str = ""
    """Why the last worker could not move it, if it lived to say."""
    deaths: int = 0
    """How many workers in a row have taken it, and have not come back from that."""
    process: str | None = None
    """The process that is trying now."""
    tried_at: int = 0

    def holds_for(self, head: Head | None) -> bool:
        is_open = head is not None and head.listing.status not in (*FINAL, PRUNED, "idle")
        return head is not None and is_open and self.progress == progress_of(head)


def progress_of(head: Head) -> int:
    """A conversation is never claimed, so each of its commits counts."""
    return head.fence if head.listing.kind == "run" else head.revision


def entry_for(head: Head, note: Note | None) -> IndexEntry:
    key = key_in(UNMOVED, head.key.namespace, f"{head.listing.lifetime}-{UNMOVED}")
    return IndexEntry(key, note and canonical(note._asdict()))


def note_in(entry: IndexEntry) -> Note:
    return Note(**json.loads(entry.value or b""))
