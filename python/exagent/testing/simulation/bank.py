"""The outside world. It keeps its own count of what has landed, and never reads the journal."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from exagent.definitions.context import Context
from exagent.runtime.host.machine import invoke
from exagent.testing.simulation.process import Process
from exagent.values import tool_outcomes as outcomes

if TYPE_CHECKING:
    from exagent.testing.simulation.bank_world import BankWorld

SETTLE = 5
TIMEOUT = 10
LONGEST_TRANSIT_MS = SETTLE * 1000 + 1
"""Clocks are rounded down, so `settle` can end within the millisecond after it seems to."""
BEHAVIOURS = {"return": 8, "land and raise": 2, "raise": 2, "in transit": 2, "ask": 0.7}
BEHAVIOURS |= {"retry": 0.5, "refuse": 0.4, "impossible": 0.1, "unsafe": 0.1}
LONG_TEXT = "é" * 3000


class Transit(NamedTuple):
    """A write whose function has ended, and which has yet to land or be lost."""

    key: str
    effect: str
    process: Process
    arrival_ms: int


class Bank:
    """What the random agents' tools and reconcilers act on."""

    def __init__(self, world: "BankWorld") -> None:
        self._world = world
        self.behaviours = dict(BEHAVIOURS)
        """What a tool may do, each with its weight."""
        self.largest = 0
        """The size of the largest result that is sure to be stored."""
        self.landed: Counter[str] = Counter()
        self.forced: set[str] = set()
        self.values: set[str] = set()
        self.working: Counter[Process] = Counter()
        """How many threads of each process are in a call that is no read."""
        self._in_transit: list[Transit] = []
        self._last_end_ms = 0

    def value(self, sizes: tuple[int, ...] = (0,)) -> str:
        """A result that is never given twice, so that an invented one stands out."""
        self.values.add(name := f"v{len(self.values)}")
        return f"{name}:{'x' * self._world.dice.choice(sizes)}"

    async def attempt(self, ctx: Context[Process], effect: str, **facts: Any) -> Any:
        """The body of an async tool. It does its work on a thread, which no timeout can stop."""
        self._begin(ctx, effect, facts)
        return await invoke(self._work, ctx, effect)

    def attempt_here(self, ctx: Context[Process], effect: str, **facts: Any) -> Any:
        """The body of a sync tool."""
        self._begin(ctx, effect, facts)
        return self._work(ctx, effect)

    async def reconcile(self, ctx: Context[Process]) -> Any:
        self._world.starts.invoked(ctx)
        self._world.note("started looking", ctx.deps, ticket=(ticket := object()))
        return await invoke(self._find, ctx, ticket)

    def finding(self, key: str) -> bool | None:
        """What a careful person finds, who waits while a write is in transit."""
        return None if any(each.key == key for each in self._in_transit) else self.landed[key] > 0

    def edges(self) -> Iterator[int]:
        yield self._last_end_ms + LONGEST_TRANSIT_MS
        yield from (each.arrival_ms for each in self._in_transit)

    def time_passed(self) -> None:
        world = self._world
        for write in [each for each in self._in_transit if each.arrival_ms <= world.ms]:
            self._in_transit.remove(write)
            arrives = world.dice.random() < 0.7
            world.reached["landed late" if arrives else "lost in transit"] += 1
            world.note("arrived" if arrives else "vanished", write.process, key=write.key)
            if arrives:
                self._land(write.key, write.effect)

    def _begin(self, ctx: Context[Process], effect: str, facts: dict[str, Any]) -> None:
        self._world.starts.invoked(ctx, **facts)
        self.working[ctx.deps] += effect != "read"
        self._world.note("started", ctx.deps, key=ctx.idempotency_key, **facts)

    def _work(self, ctx: Context[Process], effect: str) -> str:
        world, dice, key = self._world, self._world.dice, ctx.idempotency_key
        (behaviour,) = dice.choices(list(self.behaviours), list(self.behaviours.values()))
        behaviour, self._last_end_ms = "return" if world.is_calm else behaviour, world.ms
        self.working[ctx.deps] -= effect != "read"
        world.note(behaviour, ctx.deps, key=key)
        if dice.random() < 0.5 and world.charges:
            ctx.charge(dice.choice(world.charges))
        if behaviour in ("return", "land and raise"):
            self._land(key, effect)
        elif behaviour == "in transit" and effect != "read":
            takes = dice.choice([dice.randint(1, LONGEST_TRANSIT_MS), LONGEST_TRANSIT_MS])
            self._in_transit.append(Transit(key, effect, ctx.deps, world.ms + takes))
        if behaviour == "return":
            return self.value((0, 0, self.largest - 20, self.largest, 2 * self.largest))
        # An error of a model that the tool has called says nothing of what the tool has done.
        unexpected = dice.choice([OSError, OSError, outcomes.ModelError, outcomes.ModelUnavailable])
        raise {
            "refuse": outcomes.ToolFailed(LONG_TEXT),
            "retry": outcomes.ModelRetry(LONG_TEXT),
            "ask": outcomes.NeedsHuman(LONG_TEXT[:1500], options=[1, 2]),
            "impossible": outcomes.Impossible(LONG_TEXT, evidence=LONG_TEXT),
            "unsafe": outcomes.SafetyViolation(LONG_TEXT),
        }.get(behaviour, unexpected(LONG_TEXT))

    def _find(self, ctx: Context[Process], ticket: object) -> object:
        world, key = self._world, ctx.idempotency_key
        fails, found = not world.is_calm and world.dice.random() < 0.15, self.landed[key] > 0
        world.note("found", ctx.deps, key=key, ticket=ticket, found=None if fails else found)
        if fails:
            raise OSError(LONG_TEXT)
        return outcomes.Done(self.value((0, self.largest - 20))) if found else outcomes.NOT_DONE

    def _land(self, key: str, effect: str) -> None:
        self.landed[key] += effect != "read"
        is_repeated = effect == "write" and self.landed[key] > 1 and key not in self.forced
        self._world.witness.require(not is_repeated, f"at-most-once: {key} has landed twice")
