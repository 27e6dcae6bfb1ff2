"""Long random plays of the worlds that the kit has, with and without Hypothesis."""

import random
from contextlib import closing
from operator import mul

from attrs import evolve
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule, run_state_machine_as_test

from exagent import Summariser, ToolCall, Window
from exagent.journal import SQLiteStore
from exagent.journal.postgres import PostgresStore
from exagent.testing.simulation import moves
from exagent.testing.simulation.machines import Machine, with_story
from exagent.testing.simulation.random_agents import FUNDS, TOOLS, AgentWorld, Plan
from exagent.testing.simulation.random_teams import CALLS, TeamWorld
from exagent.testing.simulation.random_trees import KINDS, TreeWorld
from exagent.testing.simulation.stage import IN_MEMORY, PAUSES, Database

seeds = st.integers(0, 2**32)


def _open_file(clock, folder):
    return SQLiteStore(folder / "runs.db", clock=clock)


SQLITE = Database(_open_file, lambda store, clock, folder: _open_file(clock, folder))
"""Each process has a connection of its own, and so a cache and locks of its own."""


def database(name, request=None):
    if name == "postgres":
        server = request.getfixturevalue(name)
        return Database(lambda clock, folder: PostgresStore(server.url(), clock=clock))
    return SQLITE if name == "sqlite" else IN_MEMORY


def storm(world, steps, seed):
    """Random steps, weighted so that the run gets somewhere between its faults."""
    dice = random.Random(seed)
    # Some faults show only if another is frequent, or absent. So each storm has its own bent.
    bent = [1, 1, *(dice.choice([0.2, 1, 1, 3]) for _ in range(30))]
    for _ in range(steps):
        if world.has_ended and not world.calls():
            return
        weights, actions = zip(*_weighted(world, dice), strict=True)
        ((action, *arguments),) = dice.choices(actions, [*map(mul, weights, bent)])
        action(*arguments)


def _weighted(world, dice):
    state, number, choice = world.state, dice.randrange(2), dice.randrange(8)
    busy, waiting, halt = (
        bool(world.calls()),
        bool(state.pending),
        dice.choice(["frozen", "asleep"]),
    )
    how = dice.choice(["approve"] * 6 + ["edit", "edit", "deny", "stop"] + ["force"] * 3)
    is_random = isinstance(world, AgentWorld)
    return [
        (60 * busy, (world.step, choice)),
        (25 * busy, (lambda: world.step(choice, whole=False),)),
        (5 * busy, (world.step, choice, dice.choice(["lost_request", "lost_ack"]))),
        (1.5 * busy, (world.stall, choice, dice.randrange(4), halt)),
        (3 * is_random, (world.hang, choice)),
        (12, (world.drive if choice > 1 else world.work, number)),
        (6, (world.wait, dice.choice(PAUSES))),
        (6, (world.wait_for_edge, dice.choice([0, choice]), dice.randint(-1, 1))),
        (1.5, (world.crash, dice.randrange(3), dice.choice([None, 0, 1]), choice > 1)),
        (0.3 * is_random, (world.shut_down, number)),
        (3 * bool(world.unproven), (world.declare,)),
        (8 * state.may_retry, (world.retry,)),
        (0.7, (world.interrupt, number)),
        (1, (world.freeze, number, halt)),
        (1, (world.jam, number)),
        (4, (world.thaw, number, choice > 3)),
        (8 * waiting, (world.look, choice)),
        (1 + 7 * waiting, (world.decide, how if is_random or how != "force" else "approve")),
        (3 * state.open_waits + 0.3 * is_random, (world.signal,)),
        (0.25, (world.cancel,)),
        (0.4, (world.limit,)),
        (0.3 + 10 * (state.status == "exhausted"), (world.extend,)),
        *getattr(world, "more_moves", ()),
        *(_with_accounts(world.funds, choice) if world.funds.of_runs else ()),
    ]


def _with_accounts(funds, choice):
    return [(3, (funds.compete, choice % 3)), (0.5, (lambda: funds.change(raises=choice > 2),))]


def play(world, seed, steps=400):
    """Returns the world once it has settled."""
    with closing(world), with_story(world):
        world.drive(0)
        storm(world, steps, seed)
        world.settle()
    return world


def company_world(seed, database=IN_MEMORY):
    """A sample world with accounts, rivals for them, and an approval policy."""
    dice = random.Random(-seed)
    funds = dice.sample(FUNDS, dice.choice([0, 1, 1, 2, 3]))
    return sample_world(seed, database, funds=funds, has_policy=not funds or dice.random() < 0.3)


def team_world(seed, database=IN_MEMORY):
    dice = random.Random(-seed)
    calls = [*CALLS, *CALLS, *map(ToolCall, TOOLS)]
    script = [dice.choices(calls, k=dice.randint(1, 3)) for _ in range(dice.randint(1, 4))]
    # Chance alone would seldom put these together.
    openings = [
        [],
        [CALLS[:2]],
        [[ToolCall("forbidden"), ToolCall("transfer_to_b")]],
        [[CALLS[-2]], [CALLS[-1]]],
    ]
    script = dice.choice(openings) + script
    return TeamWorld(database, seed, evolve(_sample_plan(dice, seed, ["read"]), script=script))


def sample_world(seed, database=IN_MEMORY, **more):
    """An agent or a tree, drawn without Hypothesis, whose choices differ between its versions."""
    dice = random.Random(seed)

    names = dice.sample([*TOOLS, "missing", "idempotent"], dice.choice([2, 3, 12]))

    def tree(depth):
        if depth == 0 or dice.random() < 0.15:
            return dice.choice([*(name for name in names if name != "missing"), "agent"])
        below = [tree(depth - 1) for _ in range(dice.randint(1, 3))]
        return dice.choice(KINDS), below, dice.randrange(12)

    plan = _sample_plan(dice, seed, names, **more)
    if seed % 2:
        world = TreeWorld(database, seed, plan, tree(dice.randint(1, 3)))
    else:
        world = AgentWorld(database, seed, plan)
    world.bank.behaviours[dice.choice(list(world.bank.behaviours))] += dice.choice([0, 10])
    return world


def _sample_plan(dice, seed, names, **more):
    def call():
        return ToolCall(dice.choice(names), dice.choice([{}] * 4 + [{"cents": 7}, "{"]))

    limits = [{"concurrency": 1}, {"usd": 3}, {"tokens": 4000}, {"seconds": 20}, {"steps": 2}]
    options = ["verifies", "computes_instructions", "has_hooks", "is_typed", "falls_back"]
    return Plan(
        script=[[call() for _ in range(dice.randint(1, 3))] for _ in range(dice.randint(1, 3))],
        limits=dice.choice([{}] * 4 + limits),
        bytes=dice.choice([10**7, 10**7, 10**7, 40_000, 60_000]),
        deadline=dice.choice([None] * 6 + [12, 900]),
        starts_in=20 * (seed % 23 == 0),
        model_effect=dice.choice(["read"] * 7 + ["write"]),
        compaction=dice.choice([None, None, None, Window, Summariser]),
        reports_errors=dice.random() < 0.6,
        **{option: dice.random() < 0.25 for option in options},
        **more,
    )


def explore(worlds, examples, finished=lambda world: None, **options):
    """`worlds` is a strategy for functions of a seed. `finished` gets each world that settles."""
    usual = moves.faults | moves.interventions

    class Stormy(Machine):
        @initialize(make=worlds, seed=seeds)
        def begin(self, make, seed):
            self.world = make(seed)
            self.world.reached["worlds"] += 1

        # `st.data()` would fail whenever a thread of PostgreSQL's pool used `random` meanwhile.
        @rule(move=st.runner().flatmap(lambda machine: getattr(machine.world, "moves", usual)))
        def disturb(self, move):
            move.make(self.world)

        @rule(steps=st.sampled_from([10, 40, 150]), seed=seeds)
        def rage(self, steps, seed):
            getattr(type(self.world), "storm", storm)(self.world, steps, seed)

        def _settle(self):
            super()._settle()
            finished(self.world)

    limits = {"max_examples": examples, "stateful_step_count": 15, "deadline": None}
    options = settings(**limits, suppress_health_check=list(HealthCheck), **options)
    run_state_machine_as_test(Stormy, settings=options)
