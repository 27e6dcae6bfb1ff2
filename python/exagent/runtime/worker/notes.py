"""What a worker notes about a record that it has taken, before and after trying to move it.

A run's own journal counts the deaths of its owners. These notes count those that come before a
claim: in reading the record, in making its deps, or in reaching its tool servers.
"""

from contextlib import suppress
from functools import partial

from exagent.core.rules.byte_budget import ERROR_TEXT
from exagent.journal.indexes import UNMOVED, untold
from exagent.journal.store import EntryQuery, Head, roster_of
from exagent.journal.unmoved import Note, entry_for, note_in, progress_of
from exagent.runtime.engine import Engine
from exagent.values.errors import RunBusy, StoreError
from exagent.values.normalise import normalise
from exagent.values.text import clip


class Notes:
    """Reads and writes the notes, for one worker."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store

    async def so_far(self, head: Head) -> Note | None:
        """The note for a record that was taken before, and has had no commit since. Otherwise None.

        Raises `RunBusy` if another process may still be trying.
        """
        if not head.taken_until:
            return None
        engine, now = self._engine, self._engine.host.time().wall
        entries = await engine.client.ask(partial(self._store.entries, EntryQuery(record=head.key)))
        notes = (note_in(each) for each in entries if each.key.startswith(UNMOVED))
        note = next((each for each in notes if each.holds_for(head)), None)
        if note is None:
            return Note(head.key.id, progress_of(head), since=now, deaths=1)
        if note.process in (None, engine.presence.name):
            return note
        if await engine.client.ask(partial(self._is_gone, note.process or "")):
            return note._replace(process=None, deaths=note.deaths + 1)
        if now < note.tried_at + 2 * engine.lease_ms:  # Had it died, it would be silent by then.
            raise RunBusy(f"Another worker is taking up {head.key.id!r}.")
        return note

    def _is_gone(self, process: str) -> bool:
        """Whether it has died or fallen silent. One that has left cleanly is no longer listed."""
        if (roster := roster_of(self._store)) is None:
            return self._store.is_dead(process)
        rows, now = [row for row in roster.processes() if row.name == process], self._store.now()
        return any(row.silent_from <= now or self._store.is_dead(process) for row in rows)

    async def trying(self, head: Head, note: Note) -> None:
        now, name = self._engine.host.time().wall, self._engine.presence.name
        await self.put(head, note._replace(process=name, tried_at=now))

    async def failed(self, head: Head, earlier: Note | None, error: Exception) -> None:
        since = earlier.since if earlier else self._engine.host.time().wall
        text = clip(normalise(f"{type(error).__name__}: {error}"), ERROR_TEXT)
        with suppress(StoreError):
            if now := await self._engine.client.head(head.key):
                await self.put(
                    now,
                    Note(head.key.id, progress_of(now), since, text),
                    is_news=not (earlier and earlier.error),
                )

    async def put(self, head: Head, note: Note | None, *, is_news: bool = False) -> None:
        """Store or remove the note, unless the record has had a commit since this head."""
        if note and is_news:  # So that a worker which finds it again does not take it for news.
            note = note._replace(tried_at=0)
        place = [f"{head.listing.lifetime}-{UNMOVED}"]
        to_tell = untold(head.key, new=place if is_news else (), over=() if note else place)
        changes = [(head, [entry_for(head, note), *to_tell])]
        await self._engine.client.ask(partial(self._store.put_entries, changes))
