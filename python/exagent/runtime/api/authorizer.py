"""Asks the runtime's `authorize` function before an operator's action."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

from attrs import evolve

from exagent.core.multi_run.account import AccountState
from exagent.core.read.view import pending, view
from exagent.core.types.state import State
from exagent.definitions.typed_values import restore
from exagent.journal.kinds import AnyState
from exagent.journal.store import PRUNED, Key
from exagent.runtime.engine import Engine
from exagent.runtime.host.machine import invoke
from exagent.values.budget import Usage
from exagent.values.errors import InvalidInput, NotAuthorized, NotFound
from exagent.values.runs import Request, Run, Status
from exagent.values.text import name

Authorize: TypeAlias = Callable[..., bool | Awaitable[bool]]

GIVEN = ("actor", "action", "run", "request")


class Authorizer:
    """Calls `authorize(actor, action, run)`, with `request` as well if it takes that by name."""

    def __init__(self, engine: Engine, authorize: Authorize | None) -> None:
        if not (authorize is None or callable(authorize)):
            raise InvalidInput(f"authorize must be a function, not {authorize!r}.")
        self._engine, self._authorize = engine, authorize

    async def check(
        self,
        by: str,
        action: str,
        key: Key,
        state: AnyState | None,
        request: Request | None = None,
        status: str = PRUNED,
    ) -> None:
        """Raise unless `by` may do this to the record, which has only a `status` if no `state`.

        `request` is the one to be decided, with its call as that would then run.
        """
        if self._authorize is None:
            return
        actor, run = name("by", by), await self.as_a_run(key, state, status)
        if request:
            shown = (request if each.id == request.id else each for each in run.pending)
            run = evolve(run, pending=tuple(shown))
        await _require(self._authorize, actor, action, run, request)

    async def check_each(
        self, by: str, action: str, key: Key, state: State, requests: Sequence[Request | None]
    ) -> None:
        """As `check`, for several requests of one run, none of which is edited."""
        if self._authorize is not None:
            run = await self.as_a_run(key, state)
            for request in requests:
                await _require(self._authorize, name("by", by), action, run, request)

    async def as_a_run(self, key: Key, state: AnyState | None, status: str = PRUNED) -> Run[Any]:
        """Any record in the form of a run, so that one function can judge them all."""
        if isinstance(state, State):
            return evolve(view(state), context=restore(state.context, state.context_types))
        state = None if isinstance(state, AccountState) else state
        requests: tuple[Request, ...] = ()
        with suppress(NotFound):
            if state and state.run:
                requests = pending((await self._engine.load(Key(key.namespace, state.run))).state)
        return Run(
            id=key.id,
            name=getattr(state, "agent", ""),
            parent=None,
            status=cast(Status, state.status if state else status),
            reason=None,
            detail="",
            usage=state.budget.usage if state else Usage(),
            pending=requests,
            labels=dict(state.tags.labels) if state else {},
            accounts=tuple(state.tags.accounts) if state else (),
            context=restore(state.context, state.context_types) if state else {},
            messages=(),
            nodes=(),
            output=None,
        )


async def _require(
    authorize: Authorize, actor: str, action: str, run: Run[Any], request: Request | None
) -> None:
    if not await invoke(_bound(authorize, [actor, action, run, request])):
        raise NotAuthorized(f"{actor} may not {action} in {run.id!r}.")


def _bound(authorize: Authorize, values: list[object]) -> Callable[[], Any]:
    """Values go by name if the function uses our names. Otherwise the first three go in order."""
    given = dict(zip(GIVEN, values, strict=True))
    parameters = inspect.signature(authorize).parameters.values()
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    others = [p for p in parameters if p.name not in given or p.name not in named]
    if "request" not in named:
        return partial(authorize, *values[:3])
    if all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in others):
        return partial(authorize, **{key: given[key] for key in named & given.keys()})
    return partial(authorize, *values[:3], request=given["request"])
