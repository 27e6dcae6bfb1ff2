"""Removes all the content of a run, or of a conversation or a session and its turns.

The record itself goes first, so that it can open no more turns. Those are found by their ids, so
calling `erase` again finishes what a crash has interrupted.
"""

import logging
from functools import partial

from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.shared_budget import run_id
from exagent.journal.record import Record, kind_in, request_from
from exagent.journal.store import PRUNED, Erases, Head, Key, RequestQuery, searches_of
from exagent.runtime.api.prune import PAGE, drop_labels
from exagent.runtime.engine import Engine
from exagent.values.errors import InvalidInput
from exagent.values.fleet import Erasure
from exagent.values.runs import FINAL

logger = logging.getLogger("exagent")

MOST_NAMED = 10


class Eraser:
    """One call of `erase`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store
        self._ask = partial(engine.client.ask, is_long=True)

    async def erase(self, head: Head, by: str) -> Erasure:
        queued, is_run = tuple[str, ...](), head.listing.kind == "run"
        if not is_run and head.listing.status != PRUNED:
            head, record = await self._engine.client.read(Record(head.key, kind_in(head).empty))
            if isinstance(state := record.state, ConversationState):
                queued = tuple(each.id for each in (*state.queue, *state.later))
        runs = [head] if is_run else await self._ask(partial(self._turns_of, head))
        if obstacles := await self._ask(partial(self._obstacles, head, runs)):
            more = f" And {len(obstacles) - MOST_NAMED} more." if obstacles[MOST_NAMED:] else ""
            listed = " ".join(obstacles[:MOST_NAMED])
            raise InvalidInput(f"Nothing of {head.key.id!r} was erased. {listed}{more}")
        await self._engine.treasury.sweep_all()
        gone = await self._remove([] if is_run else [head])
        for start in range(0, len(runs), PAGE):
            gone += await self._remove(page := runs[start : start + PAGE])
            await self._ask(partial(drop_labels, self._store, page))
        if isinstance(self._store, Erases):
            await self._ask(self._store.erase_removed)
        logger.info("%s has erased %r.", by, head.key.id)
        return Erasure(
            id=head.key.id,
            kind=head.listing.kind,
            runs=tuple(each.key.id for each in gone if each.listing.kind == "run"),
            queued=queued,
            has_removed_record=head in gone,
        )

    def _turns_of(self, parent: Head) -> list[Head]:
        prefix = run_id(parent.key.id, parent.listing.lifetime, 0).removesuffix("0")
        found = searches_of(self._store).starting_with(parent.key.namespace, "id", prefix, None)
        turns = (each for each in found if each.listing.link == parent.key.id)
        return sorted(turns, key=lambda each: (len(each.key.id), each.key.id))

    def _obstacles(self, head: Head, runs: list[Head]) -> list[str]:
        listing, found = head.listing, list[str]()
        if listing.link and listing.status != PRUNED:
            (linked,) = self._store.heads([Key(head.key.namespace, listing.link)])
            if listing.kind != "run" and linked is None:
                found.append(f"Its turn {listing.link!r} is about to begin: abort that first.")
            elif linked and linked.listing.status != PRUNED and head in self._turns_of(linked):
                found.append(f"It is a turn of {listing.link!r}: erase that, with all its turns.")
        for run in runs:
            id, status = run.key.id, run.listing.status
            query = RequestQuery(run.key.namespace, id, kind="uncertain")
            for request in map(
                request_from, self._store.requests(query) if run.listing.pending else ()
            ):
                found.append(
                    f"It is not known whether {request.tool or 'a model request'} of run {id!r} "
                    f"took effect: resolve request {request.id} first."
                )
            if status not in (*FINAL, PRUNED):
                found.append(f"Run {id!r} is {status}: cancel it first.")
        return found

    async def _remove(self, heads: list[Head]) -> list[Head]:
        heads = [each for each in heads if each.listing.status != PRUNED]
        remove = partial(self._store.remove, heads, forget=False)
        for head, is_gone in zip(heads, await self._ask(remove) if heads else (), strict=True):
            if not is_gone:
                raise InvalidInput(f"{head.key.id!r} has just changed. Call erase again.")
        return heads
