"""What one user may see of a runtime. Routes reach the runtime through this alone."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Annotated, Any, ClassVar

from attrs import evolve, frozen
from fastapi import Depends, Query, Request

from exagent import (
    Account,
    AsyncRuntime,
    Budget,
    NotAuthorized,
    NotFound,
    ProcessInfo,
    RunConflict,
    UsageRow,
)
from exagent.web.users import EVERY, OWN, Right, User


@frozen
class Access:
    """A user, and the runtime in the namespace that the user's request is about."""

    KEY: ClassVar[str] = "exagent.access"
    """Where the gate puts this in a request's scope."""

    user: User
    _whole: AsyncRuntime
    namespace: str = ""

    @property
    def rt(self) -> AsyncRuntime:
        return self._whole.scoped(self.namespace)

    @property
    def by(self) -> str:
        return self.user.name

    @property
    def sees_all(self) -> bool:
        """Whether it may see what tenants share. A service with no tenants has nothing to hide."""
        has_no_tenants = self.user.namespaces is OWN and self._whole.namespace == "default"
        return has_no_tenants or self.user.namespaces is EVERY

    async def namespaces(self) -> list[str]:
        own = [self._whole.namespace]
        if self.user.namespaces is not EVERY:
            return own if self.user.namespaces is OWN else [*self.user.namespaces]
        found = await self._whole.namespaces()
        return sorted(found, key=lambda each: each not in own) or own

    async def within(self, namespace: str | None) -> "Access":
        """By default, the first of the user's namespaces."""
        if namespace and self.user.namespaces is EVERY:
            return evolve(self, namespace=namespace)
        if not (allowed := await self.namespaces()) or (namespace and namespace not in allowed):
            what = f"the namespace {namespace!r}" if namespace else "any namespace"
            raise NotAuthorized(f"{self.by} may not see {what}.")
        return evolve(self, namespace=namespace or allowed[0])

    async def usage(
        self, by: Iterable[str], since: date | None, until: date | None = None
    ) -> list[UsageRow]:
        """That of all the user's namespaces."""
        among = await self.namespaces()
        return await self._whole.usage(by=by, since=since, until=until, namespaces=among)

    async def accounts(self) -> list[Account]:
        """An account belongs to no namespace, and may be another tenant's."""
        if self.sees_all:
            return await self._whole.accounts()
        found = []
        for name in sorted({*self.user.accounts, *await self.namespaces()}):
            with suppress(NotFound):
                found.append(await self._whole.account(name))
        return found

    async def processes(self) -> list[ProcessInfo]:
        return [it for it in await self.rt.processes() if self.sees_all or it.serves or it.runs]

    async def extend(self, id: str, totals: Budget, node: str | None = None) -> object:
        """Extend a run, a conversation or a session, and give it as it then is."""
        with suppress(RunConflict):  # The id is no run's.
            return await self.rt.extend(id, totals, by=self.by, node=node)
        with suppress(RunConflict):
            await self.rt.conversation(id=id).extend(totals, by=self.by)
            return await self.rt.conversation(id=id).get()
        await self.rt.session(id).extend(totals, by=self.by)
        return await self.rt.session(id).get()


def access_of(request: Request) -> Access:
    access: Access = request.scope[Access.KEY]
    return access


async def _in_namespace(
    request: Request,
    namespace: Annotated[str, Query(description="By default, the first of the user's.")] = "",
) -> Access:
    request.scope[Access.KEY] = access = await access_of(request).within(namespace)
    return access


Reader = Annotated[Access, Depends(_in_namespace)]


def needs(right: Right) -> Any:
    """A route's dependency on a right, which is checked before the request's fields are."""

    async def check(access: Reader) -> Access:
        access.user.require(right)
        return access

    return Depends(check)
