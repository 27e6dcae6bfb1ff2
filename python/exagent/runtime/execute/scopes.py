"""Keeps the definitions that `ctx.run` brings in a run's catalog, while their children are open."""

from collections.abc import Callable

from exagent._native import digest
from exagent.core import Definition
from exagent.definitions.catalog import Catalog
from exagent.definitions.delegation import Runnable
from exagent.definitions.tool_protocols import Toolbox, ToolServer


def scope_of(job: int, key: str) -> str:
    return f"{job}.{digest(key)[:12]}/"


class Scopes:
    """The definitions of each child, under a prefix that keeps them apart from all others."""

    def __init__(self, catalog: Catalog, open: Callable[[ToolServer], Toolbox]) -> None:
        self.catalog, self._open = catalog, open
        self._keys: dict[str, list[Definition]] = {}

    def __contains__(self, scope: str) -> bool:
        return scope in self._keys

    async def add(self, scope: str, runnable: Runnable) -> None:
        # The tools of its servers are listed in a catalog apart, so that the owner never finds an
        # agent that still lacks them.
        brought = Catalog(None)
        keys = brought.add(runnable, scope)
        if brought.agents:
            await brought.discover(keys, self._open)
        self._keys[scope] = [*self._keys.get(scope, ()), *keys]
        self.catalog.update(brought)

    def remove(self, scope: str) -> None:
        self.catalog.remove(self._keys.pop(scope, []))
