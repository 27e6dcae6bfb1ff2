"""Writes specs/vectors.json. Run it only when the format is meant to change.

Usage: python -m specs.make_vectors
"""

import json
import logging
from contextlib import closing
from pathlib import Path

import cbor2

from exagent import ToolCall, Window, _native
from exagent.core import State
from exagent.journal import codec
from exagent.journal.record import CLAIM, GUEST, OWNER
from tests.simulation.agent_world import TOOLS, AgentWorld
from tests.simulation.tree_world import sample_world

PATH = Path(__file__).with_name("vectors.json")
MAX_BYTES = 9000


def summary(state: State) -> dict:
    """What another implementation's fold must agree on."""
    root = state.root
    return {
        "status": state.status,
        "reason": state.reason,
        "fence": state.fence,
        "active_ms": state.active,
        "spent": codec.describe(root.spent),
        "held": codec.describe(root.held),
        "pending": {id: state.pending[id].raised.kind for id in sorted(state.pending)},
        "history": [getattr(message, "status", message.role) for message in root.history],
        "output": root.output,
        "nodes": [
            [state.path(node), node.status]
            for node in map(state.nodes.get, range(len(state.nodes)))
        ],
    }


def names_in(value) -> set[str]:
    if isinstance(value, dict):
        if "properties" in value:  # a tool's JSON Schema, whose "object" is no event
            return set()
        return names_in(list(value.values())) | {value.get("type")} & set(codec.NAMES.values())
    return set().union(*map(names_in, value)) if isinstance(value, list) else set()


def runs():
    """Short simulated runs, each of which adds a kind of event or a status."""
    covered, tools = set(), [*TOOLS, "missing"]
    for seed in range(2000):
        plan = {
            **({"hooks": True, "compaction": Window} if seed % 5 == 1 else {}),
            "script": [[ToolCall(tools[seed % len(tools)])]] * (1 + (seed % 5 == 1)),
            "limits": {"steps": 1} if seed % 7 == 0 else {},
            "bytes": 10**7,
            "deadline": None,
            "model_effect": "read",
            **dict.fromkeys(["reports", "verifies", "briefs"], seed % 3 == 0),
        }
        with closing(
            sample_world(seed) if seed % 4 == 3 else AgentWorld("memory", seed, plan)
        ) as world:
            world.drive(0)
            world.storm(15 + seed % 90, seed)
            commits = world.witness.commits
            events = [each for commit in commits for each in codec.decode(commit[37:-32])]
            found = names_in([*map(codec.describe, events)]) | {world.state.status}
            if commits and found - covered and sum(map(len, commits)) < MAX_BYTES:
                yield f"a run with: {', '.join(sorted(found - covered))}", commits, world.state
                covered |= found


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
    yield "a newer format", [first[:3] + b"\x02" + first[4:]], "newer"
    yield "an owner with another fence", after_first([tick], fence=2), "corrupt"
    yield "a claim that keeps the fence", after_first([tick], role=CLAIM), "corrupt"
    yield "a foreign tag", after_first([cbor2.CBORTag(35, "a")], GUEST), "corrupt"
    yield "trailing bytes", after_first(None, body=cbor2.dumps([tick]) + b"\0"), "corrupt"
    yield "an unknown event", after_first([["import", "os"]]), "corrupt"
    outcome = ["outcome", 99, 1, ["returned", 1], [0] * 12]
    yield "an outcome with no intent", after_first([tick, outcome]), "illegal"
    yield "a success with no output", after_first([tick, ["succeed", 0, None]]), "illegal"


def main() -> None:
    logging.disable()
    vectors, good = [], list(runs())
    for name, commits, state in good:
        vectors.append((name, state.lifetime, commits, {"state": summary(state)}))
    _, commits, state = next(run for run in good if len(run[1]) > 1)
    for name, broken, error in damaged(state.lifetime, commits):
        vectors.append((name, state.lifetime, broken, {"error": error}))
    rows = [
        {
            "name": name,
            "lifetime": lifetime,
            "commits": [each.hex() for each in commits],
            **expected,
        }
        for name, lifetime, commits, expected in vectors
    ]
    PATH.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
