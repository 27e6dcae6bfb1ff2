"""The outside world. It keeps its own count of what has landed, and never reads the journal."""

from collections import Counter

from exagent import NOT_DONE, Done, Impossible, ModelRetry, NeedsHuman, SafetyViolation, ToolFailed
from exagent.runtime.host.machine import invoke

SETTLE = 5
TIMEOUT = 10


class Bank:
    def __init__(self, world):
        self.world = world
        self.landed = Counter()
        self.forced = set()
        self.in_transit = []
        """Writes whose function has ended, with their process and when they land or are lost."""
        self.values = set()
        self.largest = 0
        self.behaviours = {"return": 8, "land and raise": 2, "raise": 2, "in transit": 2}
        self.behaviours |= {
            "refuse": 0.4,
            "retry": 0.5,
            "ask": 0.7,
            "impossible": 0.1,
            "unsafe": 0.1,
        }

    def value(self, sizes=(0,)):
        """A result that is never given twice, so that an invented one stands out."""
        name = f"v{len(self.values)}"
        self.values.add(name)
        return f"{name}:{'x' * self.world.dice.choice(sizes)}"

    async def attempt(self, ctx, effect, **facts):
        """The body of a tool. It does its work on a thread, which no timeout can stop."""
        self.world.witness.invoked(ctx, **facts)
        self.world.note("started", ctx.deps, key=ctx.idempotency_key, **facts)
        return await invoke(self._work, ctx, effect)

    async def reconcile(self, ctx):
        self.world.witness.invoked(ctx)
        ticket = object()
        self.world.note("started looking", ctx.deps, ticket=ticket)
        return await invoke(self._find, ctx, ticket)

    def finding(self, key):
        """What a careful person finds, who waits while a write is in transit."""
        return None if any(each[0] == key for each in self.in_transit) else self.landed[key] > 0

    def time_passed(self):
        for write in list(self.in_transit):
            key, effect, process, arrival = write
            if arrival <= self.world.clock.ms:
                self.in_transit.remove(write)
                arrives = self.world.dice.random() < 0.7
                self.world.reached["landed late" if arrives else "lost in transit"] += 1
                self.world.note("arrived" if arrives else "vanished", process)
                if arrives:
                    self._land(key, effect)

    def _work(self, ctx, effect):
        world, key = self.world, ctx.idempotency_key
        (behaviour,) = world.dice.choices(list(self.behaviours), self.behaviours.values())
        behaviour = "return" if world.calm else behaviour
        world.note(behaviour, ctx.deps, key=key)
        if world.dice.random() < 0.5 and world.charges:
            ctx.charge(world.dice.choice(world.charges))
        if behaviour in ("return", "land and raise"):
            self._land(key, effect)
        elif behaviour == "in transit" and effect != "read":
            arrival = world.clock.ms + world.dice.randrange(1, SETTLE * 1000)
            self.in_transit.append((key, effect, ctx.deps, arrival))
        if behaviour == "return":
            return self.value([0, 0, self.largest - 20, self.largest, 2 * self.largest])
        text = "é" * 3000
        raise {
            "refuse": ToolFailed(text),
            "retry": ModelRetry(text),
            "ask": NeedsHuman("é" * 1500, options=[1, 2]),
            "impossible": Impossible(text, evidence=text),
            "unsafe": SafetyViolation(text),
        }.get(behaviour, OSError(text))

    def _find(self, ctx, ticket):
        fails = not self.world.calm and self.world.dice.random() < 0.15
        found = self.landed[ctx.idempotency_key] > 0
        self.world.note("found", ctx.deps, ticket=ticket, found=None if fails else found)
        if fails:
            raise OSError("é" * 3000)
        return Done(self.value([0, self.largest - 20])) if found else NOT_DONE

    def _land(self, key, effect):
        if effect != "read":
            self.landed[key] += 1
        repeated = effect == "write" and self.landed[key] > 1
        self.world.witness.require(not repeated or key in self.forced, f"at-most-once: {key}")
