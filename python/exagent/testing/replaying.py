"""`replay`: today's code against what a stored run's models, tools and people gave it."""

import asyncio
import heapq
from contextlib import suppress
from itertools import takewhile
from typing import Any

from attrs import evolve

from exagent._native import canonical
from exagent.async_runtime import AsyncRuntime
from exagent.blocking import Runtime
from exagent.coordination.conversation.history import HistoryCache
from exagent.core import (
    ROOT,
    Amount,
    Asked,
    Attempt,
    CallModel,
    Decide,
    Extend,
    Finished,
    GuestObservation,
    NotStarted,
    Signal,
    Start,
    State,
    Steer,
    Unavailable,
    events,
    fold,
)
from exagent.core.multi_run import conversation
from exagent.core.multi_run.history import messages_of
from exagent.core.read.view import Journal
from exagent.core.types.node import WaitNode
from exagent.core.types.policy import Definition
from exagent.core.types.results import Result
from exagent.core.types.state import EMPTY
from exagent.core.types.verdicts import Deny
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Runnable
from exagent.definitions.flows import as_runnable
from exagent.definitions.tree import identify
from exagent.journal import MemoryStore
from exagent.journal.record import Commit, Record, catch_up, events_in, kind_in
from exagent.journal.store import Key
from exagent.runtime.owners import DriveOptions
from exagent.testing.clock import TestClock
from exagent.testing.recordings import Fact, Given, Places, Recording
from exagent.values.budget import Budget
from exagent.values.errors import ExAgentError, InvalidInput, StoreError
from exagent.values.normalise import as_text
from exagent.values.runs import FINAL, Question, Run
from exagent.values.text import clip

NO_RECORD = "The stored run has no outcome for this."
LEASE = 1
"""A sleep that is longer than this is skipped."""
SHOWN = 300


class ReplayMismatch(AssertionError):
    """Today's code does not do what the stored run did."""


def replay(run: Run[Any], agent: Runnable, *, deps: object = None) -> Run[Any]:
    """Run an agent or a flow in memory on the stored run's input, and give that new run.

    No model, tool, guard or verifier is called: each has its stored outcome, and each person their
    stored decision. All else is today's code. Raises `ReplayMismatch` for the first difference.
    """
    if (journal := _journal_of(run)) is None:
        raise InvalidInput("replay takes a run that a runtime has given, as by rt.get(id).")
    root, stored = as_runnable(agent), Recording(_events_of(journal, run.id))
    catalog = Catalog(root)
    _recall(catalog, journal, stored.state)
    catalog.recall(unknown_writes=stored.unknown_writes)
    with TestClock() as clock, Runtime(MemoryStore(clock=clock), lease=LEASE) as rt:
        player = Player(rt.scoped(journal.namespace)._inner, clock, stored)
        today = rt._thread.wait_for(lambda: player.play(catalog, root, deps))
    if difference := _first_difference(stored, Recording(_events_of(_journal_of(today), run.id))):
        has_stopped = today.status != "succeeded" and NO_RECORD not in today.detail
        stop = f"\nToday's run is {today.status}. {today.detail}" if has_stopped else ""
        raise ReplayMismatch(difference + stop)
    return today


class Player:
    """Drives the new run, and is the `StandIn` for its effects."""

    def __init__(self, rt: AsyncRuntime, clock: TestClock, stored: Recording) -> None:
        self._rt, self._clock, self._stored = rt, clock, stored
        self._key, self._places = Key(rt.namespace, stored.state.id), Places()
        self._unanswered = dict(stored.begun)
        self._turns: list[tuple[int, asyncio.Event]] = []
        numbered = [*enumerate(stored.events)]
        self._steers = [(n, it) for n, it in numbered if isinstance(it, events.Steered)]
        self._extensions = [it for it in stored.events if isinstance(it, events.Extended)]

    async def play(self, catalog: Catalog, root: Runnable, deps: object) -> Run[Any]:
        async def same_catalog(_: State) -> Catalog:
            return catalog

        engine, how = self._rt._engine, DriveOptions(retry=False, deps=deps, stand_in=self)
        accounts = {model.account for it in catalog.policy.values() for model in it.models}
        accounts |= {getattr(each, "account", None) for each in self._stored.events}
        for account in filter(None, accounts):
            await self._rt.set_account(account, Budget(steps=2**40), by="replay")
        engine.registry.learn_output_type(root)
        await engine.submit(self._key, self._start(identify(root)), catalog.policy)
        while True:
            await self._steer(min(self._unanswered.values(), default=0))
            state = await engine.resume(self._key, same_catalog, how)
            if state.status in FINAL or not await self._help(state):
                return engine.view(self._key.namespace, state)

    async def answer(self, work: Attempt, state: State) -> Finished | None:
        if work.definition[0] == "workflow":
            return None
        place = self._places.of_job(state, state.jobs[work.job])
        self._unanswered.pop(place, None)
        given = self._stored.given.get(place)
        if given is None:
            result: Result = Asked(Question(NO_RECORD))  # The new run waits here.
            if work.attempt == 1 and self._stored.was_cut_short(place[:-1]):
                result = NotStarted()
            elif isinstance(work, CallModel):
                result = Unavailable(NO_RECORD, transient=False, retry_after_ms=0, sent=False)
            given = Given(len(self._stored.events), result, Amount())
        if state.root.in_flight > 1:
            await self._take_turn(given.number)
        await self._steer(given.number)
        done = Finished(self._clock.time(), work.job, work.attempt, given.result, given.cost)
        return evolve(done, patches_seen=len(self._stored.events))

    def now(self, work: Attempt, state: State, told: int) -> int | None:
        job = self._stored.parents.get(self._places.of_job(state, state.jobs[work.job]))
        if job is None or told > len(job.ended):
            return None
        return job.ended[told - 1].at if told else job.began_at

    def _start(self, definition: Definition) -> Start:
        stored, journal = self._stored.state, self._stored.events[1:]
        first = [*takewhile(lambda it: type(it) not in (events.Claimed, events.Tick), journal)]

        def those(*kinds: type) -> list[Any]:
            return [each for each in first if type(each) in kinds]

        resumed = [each.to for each in those(events.HandedOff) if each.tokens is None]
        return Start(
            at=self._clock.time(),
            owner=None,
            id=stored.id,
            lifetime=stored.lifetime,
            kind=definition[0],
            name=definition[1],
            input=stored.root.input,
            input_types=stored.root.input_types,
            context=stored.context,
            context_types=stored.context_types,
            limits={"bytes": 2 * stored.byte_limit, "slot": stored.slot},
            recalls=(*those(events.Compacted, events.Recalled),),
            state=stored.first_user_state,
            history=next((each.messages for each in those(events.Imported)), None),
            holder=next(iter(resumed), None),
            then=(*those(events.Referred, events.Assigned, events.Notified),),
        )

    async def _take_turn(self, number: int) -> None:
        """Calls that are in flight together end in the order in which they did."""
        heapq.heappush(self._turns, (number, turn := asyncio.Event()))
        if len(self._turns) == 1:
            asyncio.get_running_loop().call_later(0.002, self._next_turn)
        await turn.wait()

    def _next_turn(self) -> None:
        heapq.heappop(self._turns)[1].set()
        if self._turns:
            asyncio.get_running_loop().call_later(0.002, self._next_turn)

    async def _steer(self, before: int) -> None:
        while self._steers and self._steers[0][0] < before:
            message = self._steers.pop(0)[1]
            await self._commit(Steer(self._clock.time(), message.id, message.content))

    async def _help(self, state: State) -> bool:
        """Do what was done for the stored run at this stop. Returns whether there was anything."""
        now, stored = self._clock.time(), self._stored
        for id, pending in state.pending.items():
            place = self._places.of_job(state, state.jobs[pending.raised.job])
            if pending.raised.kind == "approval" and stored.verdicts.get(place):
                by, verdict, types = stored.verdicts[place].pop(0)
                if isinstance(verdict, Deny) and not by:
                    return self._skip_to(pending.raised.expires_at)
                await self._commit(Decide(now, id, verdict, by, types))
                return True
        if state.status == "exhausted" and self._extensions:
            await self._commit(Extend(now, self._extensions.pop(0).limits, by="replay"))
            return True
        ends = [(it, stored.waits.get(self._places.of_node(state, it))) for it in _waits(state)]
        for wait, ended in ends:
            if wait.signal and ended:
                await self._commit(Signal(now, wait.signal, ended.output, types=ended.output_types))
                return True
        known = (wait for wait, _ in ends if stored.end_of(self._places.of_node(state, wait)))
        return self._skip_to(min(filter(None, (wait.until for wait in known)), default=None))

    def _skip_to(self, time: int | None) -> bool:
        self._clock.advance(max(0, (time or 0) - self._clock()) / 1000)
        return time is not None

    async def _commit(self, observation: GuestObservation) -> None:
        """What today's run refuses shows as a difference."""
        engine = self._rt._engine
        with suppress(ExAgentError):
            await engine.commit_as_guest(await engine.load(self._key), [observation])


def _waits(state: State) -> list[WaitNode]:
    return [each for each in state.open_subtree(state.nodes[ROOT]) if isinstance(each, WaitNode)]


def _journal_of(run: object) -> Journal | None:
    return getattr(getattr(run, "nodes", None), "journal", None)


def _events_of(journal: Journal | None, id: str) -> list[Any]:
    try:
        found = journal.store.read(Key(journal.namespace, id)) if journal else None
    except StoreError as error:
        raise InvalidInput(f"replay reads the run's store, which must be open. {error}") from None
    if not (found and found[1]):
        raise InvalidInput(f"The journal of {id!r} is no longer in its store.")
    news: list[Commit] = []
    catch_up(Record(found[0].key, kind_in(found[0]).empty), found[0], found[1], news)
    return [*events_in(news)]


def _recall(catalog: Catalog, journal: Journal, run: State) -> None:
    """Give a turn its conversation as that was then."""
    talk = conversation.ConversationState()
    earlier = _events_of(journal, run.parent) if run.parent else []
    if not any(type(each) is conversation.TurnOpened and each.run == run.id for each in earlier):
        return
    for event in earlier:
        if (talk := conversation.reduce(talk, event)).run == run.id:
            break
    cache = HistoryCache(0, 0)
    for turn in talk.turns:
        cache.add(state := fold(EMPTY, _events_of(journal, turn.run)), messages_of(state))
    catalog.recall(past=cache.messages, past_cuts=cache.cuts, background=talk.background)


def _first_difference(stored: Recording, today: Recording) -> str:
    """A stored run that has not ended by itself says nothing of what would have followed."""
    is_whole = stored.end_of(stored.places.of_node(stored.state, stored.state.root))
    reached, changed = -1, None
    for place, fact in today.facts.items():
        was = stored.facts.get(place)
        reached = max(reached, was.number) if was else reached
        if (not _is_same(was, fact) if was else is_whole) and not stored.was_cut_short(fact.node):
            changed = place
            break

    lacking = (place for place in stored.facts if place not in today.facts)
    missing = [place for place in lacking if not stored.was_cut_short(stored.facts[place].node)]
    if missing and (changed is None or stored.facts[missing[0]].number < reached):
        return _described(stored.facts[missing[0]], None)
    if changed is None:
        return ""
    instead = stored.facts.get(changed) or next((stored.facts[it] for it in missing), None)
    return _described(instead, today.facts[changed])


def _is_same(one: Fact, other: Fact) -> bool:
    return one.what == other.what and canonical(one.value) == canonical(other.value)


def _described(was: Fact | None, now: Fact | None) -> str:
    texts = [as_text(each.value) if each else "" for each in (was, now)]
    same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*texts, strict=False)))
    start = same - SHOWN // 2 if same > SHOWN else 0
    lines = [
        f"{fact.path} {fact.what} {'…' * bool(start)}{clip(text[start:], SHOWN)}"
        if fact
        else "nothing of the kind"
        for fact, text in zip((was, now), texts, strict=True)
    ]
    where = f" at event {was.number + 1}" if was else ""
    return f"The replay differs{where}.\n  stored: {lines[0]}\n  today:  {lines[1]}"
