"""What a tool that is entered again still owes to the children of its earlier attempts.

It must ask again for every child that may have written before it opens a new one, or returns.
Otherwise a small change in a child's input, such as a timestamp, would repeat that child's writes.
"""

import re
from collections.abc import Mapping

from exagent._native import canonical, measure
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Child
from exagent.core.types.policy import Policy
from exagent.core.types.results import Diverged
from exagent.core.types.state import State
from exagent.values.normalise import Json, as_text
from exagent.values.runs import Question
from exagent.values.text import clip

SAME, NEW = "same", "new"
"""What a person may say of a child that a tool asks for in place of an earlier one."""
SHOWN_INPUT = 120
WORD = re.compile(r"\w+(?:[-+.:]\w+)*|\S")
"""A time, a number or an id is one word."""


def has_definition(stored: Node, child: Child) -> bool:
    kind, name = child.definition
    return stored.name == name and stored.kind in (kind, "gate")


def is_same_child(job: ToolJob, stored: Node, child: Child) -> bool:
    """Whether the child that is stored under a key is the one that is now asked for under it."""
    if not has_definition(stored, child):
        return False
    if stored.kind == "wait":  # It keeps the length that it was first given.
        return bool(stored.input["signal"] == child.input["signal"])
    return canonical(stored.input) == canonical(child.input) or is_ruled_same(job, stored, child)


def is_ruled_same(job: ToolJob, stored: Node, child: Child) -> bool:
    """A person's "same" covers only a child that differs where the one that they saw did."""
    shown = job.rulings.get(stored.key or "")
    if shown is None or not has_definition(stored, child):
        return False
    return _differences(stored.input, child.input) <= _differences(stored.input, shown["input"])


def owed(state: State, job: ToolJob, asked: Mapping[str, Child], policy: Policy) -> list[Node]:
    """The children that this attempt has yet to ask for again, oldest first."""
    found, stranded = [], []
    for id in () if job.caught_up else sorted(job.children.values()):
        node = state.nodes[id]
        key = node.key or ""
        if job.is_released(key) or (key in asked and is_same_child(job, node, asked[key])):
            continue
        may_start = node.definition in policy or node.response is not None
        if node.has_written or (node.status == "open" and may_start):
            found.append(node)
        elif _has_approval(state, node):
            stranded.append(node)
    # A tool that keeps leaving approved children behind would otherwise ask for ever.
    ruled = [node for node in stranded if node.key in job.rulings]
    return found + ruled or (stranded[-1:] if len(stranded) > 1 else [])


def divergence(state: State, children: list[Node], instead: Child | None) -> Diverged:
    """The result for an attempt that owes these children, and has asked for another or returned."""
    if instead is None:
        return Diverged(old=children[0].key or "", new=None)
    alike = [each for each in children if has_definition(each, instead)] or children[:1]
    old = min(alike, key=lambda each: len(_differences(each.input, instead.input)))
    room = state.slot // 2
    input = instead.input if measure(instead.input) <= room else clip(as_text(instead.input), room)
    return Diverged(old=old.key or "", new={"name": instead.definition[1], "input": input})


def question_about(state: State, job: ToolJob, diverged: Diverged) -> Question:
    old, new = state.nodes[job.children[diverged.old]], diverged.new
    was, now = _where_they_differ(as_text(old.input), as_text(new["input"]) if new else "")
    past = (
        "was approved" if _has_approval(state, old) and not old.has_written else "may have written"
    )
    instead = f"asks for {new['name']} on {now}" if new else "returns"
    return Question(
        text=f"{job.call.name} had begun {old.name} on {was}, which {past}. Entered again, "
        f"it {instead} instead.",
        options=[SAME, NEW] if new and new["name"] == old.name else [NEW],
        action={"old": {"name": old.name, "key": old.key, "input": old.input}, "new": new},
    )


def _has_approval(state: State, node: Node) -> bool:
    return any(job.approvals for each in state.open_subtree(node) for job in state.calls(each))


def _differences(old: Json, new: Json) -> set[int]:
    """The positions of the words of `old` that `new` does not have in the same place."""
    before, after = (WORD.findall(canonical(each).decode()) for each in (old, new))
    pairs = enumerate(zip(before, after, strict=False))
    changed = [n for n, (one, other) in pairs if one != other]
    if len(before) == len(after):
        return set(changed)
    ends = enumerate(zip(reversed(before), reversed(after), strict=False))
    same_at_end = next((n for n, (one, other) in ends if one != other), 0)
    first = changed[0] if changed else min(len(before), len(after))
    return {-1, *range(first, len(before) - same_at_end)}


def _where_they_differ(one: str, other: str) -> tuple[str, str]:
    same = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    start = max(0, same - SHOWN_INPUT // 2)
    first, second = ("…" * bool(start) + clip(text[start:], SHOWN_INPUT) for text in (one, other))
    return f'"{first}"', f'"{second}"'
