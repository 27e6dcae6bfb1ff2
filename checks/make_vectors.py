"""Writes exagent/specs/vectors.json. Run it only when the format is meant to change.

Usage: python -m checks.make_vectors
"""

import json
from collections import defaultdict
from contextlib import closing

import cbor2

from exagent import ToolCall, Window, _native
from exagent._native import FORMAT
from exagent.core.encoding import codec, names
from exagent.journal.kinds import AnyState, kind_of
from exagent.journal.record import kind_in
from exagent.journal.store import all_heads
from exagent.primitives import CLAIM, GUEST, OWNER
from exagent.specs.claims import VECTORS
from exagent.specs.records import summary
from exagent.testing.simulation.random_agents import TOOLS, AgentWorld, Plan
from exagent.testing.simulation.stage import IN_MEMORY
from tests.simulation.storms import sample_world, storm, team_world
from tests.simulation.talk_worlds import ChatWorld, SessionWorld
from tests.simulation.traced_account import AccountWorld
from tests.simulation.traced_approval import ApprovalWorld
from tests.simulation.traced_background import ErrandWorld
from tests.simulation.traced_votes import VotesWorld
from tests.simulation.traced_waits import WaitsWorld

MAX_BYTES = 12_000


def names_in(value) -> set[str]:
    if isinstance(value, dict):
        if "properties" in value:  # a tool's JSON Schema, whose "object" is no event
            return set()
        return names_in(list(value.values())) | {value.get("type")} & set(names.NAMES.values())
    return set().union(*map(names_in, value)) if isinstance(value, list) else set()


def worlds():
    """Short simulations, each just after its faults."""
    tools = [*TOOLS, "missing"]
    for seed in range(2000):
        is_hooked, has_options = seed % 5 == 1, seed % 3 == 0
        plan = Plan(
            script=[[ToolCall(tools[seed % len(tools)])]] * (1 + is_hooked),
            limits={"steps": 1} if seed % 7 == 0 else {},
            compaction=Window if is_hooked else None,
            has_hooks=is_hooked,
            **dict.fromkeys(["reports_errors", "verifies", "computes_instructions"], has_options),
        )
        world = sample_world(seed) if seed % 4 == 3 else AgentWorld(IN_MEMORY, seed, plan)
        with closing(world):
            world.drive(0)
            storm(world, 15 + seed % 90, seed)
            yield world
    for seed in range(200):
        for make in (ApprovalWorld, WaitsWorld, AccountWorld, VotesWorld):
            with closing(make(IN_MEMORY, seed)) as world:
                storm(world, 100, seed)
                yield world
        with closing((ChatWorld if seed % 2 else SessionWorld)(IN_MEMORY, seed)) as world:
            world.storm(30 + seed, seed)
            yield world
        with closing(ErrandWorld(IN_MEMORY, seed)) as world:
            world.storm(60 + 2 * seed, seed)
            yield world
            world.settle()
            yield world
        with closing(team_world(seed)) as world:
            world.drive(0)
            storm(world, 15 + seed % 60, seed)
            yield world


def records():
    """Each adds a kind of event or a status to those of its kind of record."""
    covered = defaultdict(set)
    for store in (world.store for world in worlds()):
        for head in all_heads(store, None):
            kind, (_, commits) = kind_in(head), store.read(head.key)
            events = [e for commit in commits for e in codec.decode(commit[37:-32], kind.events)]
            state = kind.fold(kind.empty, events)
            new = (names_in([*map(codec.describe, events)]) | {state.status}) - covered[kind.name]
            if new and sum(map(len, commits)) < MAX_BYTES:
                yield f"a {kind.name} with: {', '.join(sorted(new))}", commits, state
                covered[kind.name] |= new


def damaged(lifetime: str, commits: list[bytes]):
    first, second, *_ = commits
    tip = _native.verify(_native.origin(lifetime), [first])[0]

    def after_first(events, role=OWNER, fence=1, body=None):
        return [
            first,
            _native.seal(tip, (role, fence, 1), body or cbor2.dumps(events), 2**40, 0)[0],
        ]

    tick = ["tick", 0, None]
    yield "a flipped bit", [first, second[:-1] + bytes([second[-1] ^ 1])], "corrupt"
    yield "a commit that is cut short", [first, second[:-1]], "corrupt"
    yield "a missing commit", [second], "corrupt"
    yield "a repeated commit", [first, first], "corrupt"
    yield "a newer format", [first[:3] + bytes([FORMAT + 1]) + first[4:]], "newer"
    yield "an owner with another fence", after_first([tick], fence=2), "corrupt"
    yield "a claim that keeps the fence", after_first([tick], role=CLAIM), "corrupt"
    yield "a foreign tag", after_first([cbor2.CBORTag(35, "a")], GUEST), "corrupt"
    yield "trailing bytes", after_first(None, body=cbor2.dumps([tick]) + b"\0"), "corrupt"
    yield "an unknown event", after_first([["import", "os"]]), "newer"
    yield "an unknown field", after_first([[*tick, {"zone": "UTC"}]]), "newer"
    yield "an unknown status", after_first([tick, ["stop", "asleep", None, "", None, 0]]), "newer"
    yield "a missing field", after_first([["tick", 0]]), "corrupt"
    outcome = ["outcome", 99, 1, ["returned", 1], [0] * 12]
    yield "an outcome with no intent", after_first([tick, outcome]), "illegal"
    yield "a success with no output", after_first([tick, ["succeed", 0, None]]), "illegal"


def row(name: str, commits: list[bytes], of: AnyState, /, **expected) -> dict:
    about = {"name": name, "kind": kind_of(of).name, "lifetime": of.lifetime}
    return about | {"commits": [each.hex() for each in commits]} | expected


def main() -> None:
    good = list(records())
    rows = [row(name, commits, state, state=summary(state)) for name, commits, state in good]
    _, commits, state = next(run for run in good if len(run[1]) > 1)
    for name, broken, error in damaged(state.lifetime, commits):
        rows.append(row(name, broken, state, error=error))
    VECTORS.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
