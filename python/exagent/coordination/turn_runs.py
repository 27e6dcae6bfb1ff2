"""What conversations and sessions both do with the run that they have open."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from attrs import evolve

from exagent._native import canonical
from exagent.coordination.record_handle import RecordHandle
from exagent.core import State
from exagent.core.multi_run.conversation import ConversationState
from exagent.core.multi_run.session import SessionState
from exagent.core.multi_run.shared_budget import Funded, funded, parked
from exagent.core.types.observations import Cancel, Extend, Start
from exagent.core.types.policy import Definition, NodePolicy
from exagent.definitions.catalog import Catalog
from exagent.journal.store import Key
from exagent.runtime.api.inputs import checked_context, checked_limits, new_lifetime
from exagent.runtime.engine import DriveOptions, Engine
from exagent.values.budget import Budget
from exagent.values.errors import NotFound, RunConflict
from exagent.values.messages import Message
from exagent.values.normalise import Json
from exagent.values.runs import FINAL
from exagent.values.text import name

Parent = ConversationState | SessionState


class SharedOptions(TypedDict, total=False):
    """These are stored when the record is created."""

    context: Mapping[str, Any] | None
    """Every run's. If it is given again, it must be the same."""
    budget: Budget | None
    """For all its turns together."""
    turn_budget: Budget | None


def funds_of(terms: SharedOptions, by: str | None = None) -> Funded:
    return funded(checked_limits(terms.get("budget")), checked_limits(terms.get("turn_budget")), by)


def agree(parent: Parent, terms: SharedOptions, funds: Funded) -> list[Funded]:
    """A limit that it lacks is added. One that it has stays, since it may have been extended."""
    given = terms.get("context")
    if given is not None and canonical(checked_context(given)) != canonical(parent.context):
        raise RunConflict(f"{parent.id!r} already exists with another context. Use a new id.")
    old = parent.budget.funds
    new = Funded(funds.limits | old.limits, funds.turn_limits | old.turn_limits, old.by)
    return [] if new == old else [evolve(new, by=None)]


def start_of(engine: Engine, parent: Parent, definition: Definition, input: Json) -> Start:
    ids = (parent.run or "", new_lifetime(engine.host))
    terms = (parent.context, parent.budget.next_limits)
    return Start(engine.host.time(), None, *ids, *definition, input, *terms, parent=parent.id)


async def stop(
    engine: Engine, key: Key, start: Start, by: str, reason: str, past: Sequence[Message] = ()
) -> State:
    """Cancel the run, and wait until it is final.

    If it does not exist yet it is created as cancelled, so that whoever was about to cannot.
    """

    async def no_code(_: State) -> Catalog:
        return Catalog(None)

    cancel, bare = (
        Cancel(engine.host.time(), by, reason),
        {(start.kind, start.name): NodePolicy(past=past)},
    )
    if created := await engine.submit(key, evolve(start, limits={}), bare, cancel):
        return created.state
    await engine.visit(await engine.load(key), [cancel])
    return await engine.resume(key, no_code, DriveOptions(wait=True, retry=False))


async def park(book: RecordHandle[Any], run: State) -> None:
    """Tell those who follow the parent that its run waits."""
    event = parked(run)
    if run.status not in ("ready", "running"):
        await book.change(lambda now: [event] if now.run == run.id and now.parked != event else [])


async def extend(book: RecordHandle[Any], terms: SharedOptions, by: str) -> None:
    """The open run gets its share. If a crash comes between the two, extending again mends it."""
    more, engine = funds_of(terms, name("by", by)), book.engine

    def decide(parent: Parent) -> list[Funded]:
        if not parent.lifetime:
            raise NotFound(f"There is no {book.kind.name} {book.key.id!r}.")
        funds, old = parent.budget.raised(more), parent.budget.funds
        return [] if evolve(funds, by=old.by) == old else [funds]

    parent: Parent = await book.change(decide)
    key = Key(book.key.namespace, parent.run or "")
    if parent.run and await engine.journal.head(key):
        record = await engine.load(key)
        has = record.state.root.limits | {"bytes": record.state.byte_limit}
        named, share = more.limits | more.turn_limits, parent.budget.next_limits
        raised = {f: n for f, n in share.items() if f in named and n > has.get(f, n)}
        if steps := max(each.get("steps", 0) for each in (more.limits, more.turn_limits)):
            raised.setdefault("steps", has.get("steps", steps))  # Which lifts `max_steps`.
        if raised and record.state.status not in FINAL:
            await engine.visit(record, [Extend(engine.host.time(), raised, by)])
