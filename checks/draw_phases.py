"""Draws the diagram of a job's phases in docs/core.md, from the table that `reduce` enforces.

Usage: python -m checks.draw_phases
"""

import re
from collections import defaultdict
from pathlib import Path

from exagent.core import MOVES

PAGE = Path(__file__).parents[1] / "docs/core.md"


def diagram() -> str:
    """It leaves out the events that keep a job in its phase, and the detours by way of hooks."""
    arrows = defaultdict(dict)
    for phase, moves in MOVES.items():
        for event, targets in moves.items():
            for target in targets:
                if target != phase and (target != "awaiting_hooks" or "done" not in targets):
                    arrows[phase, target][event.__name__] = None
    lines = [f"    {a} --> {b}: {', '.join(events)}" for (a, b), events in arrows.items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", *lines, "```"])


def redrawn(text: str) -> str:
    return re.sub(r"```mermaid\n.*?```", diagram(), text, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
