"""What a tool that is entered again still owes to the children of its earlier attempts.

It must ask again for every child that may have written before it opens a new one, or returns.
Otherwise a small change in a child's input, such as a timestamp, would repeat that child's writes.
"""

from collections.abc import Mapping

from exagent._native import canonical, measure
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.observations import Child
from exagent.core.types.policy import Policy
from exagent.core.types.results import Diverged
from exagent.core.types.state import State
from exagent.values.normalise import as_text
from exagent.values.runs import Question
from exagent.values.text import clip

SAME, NEW = "same", "new"
"""What a person may say of a child that a tool asks for in place of an earlier one."""
SHOWN_INPUT = 120


def has_definition(stored: Node, child: Child) -> bool:
    kind, name = child.definition
    return stored.name == name and stored.kind in (kind, "gate")


def is_same_child(job: ToolJob, stored: Node, child: Child) -> bool:
    """Whether the child that is stored under a key is the one that is now asked for under it."""
    is_ruled_same = job.rulings.get(child.key) == SAME
    return has_definition(stored, child) and (
        is_ruled_same or canonical(stored.input) == canonical(child.input)
    )


def owed(state: State, job: ToolJob, asked: Mapping[str, Child], policy: Policy) -> list[Node]:
    """The children that this attempt has yet to ask for again, oldest first."""
    found = []
    for id in () if job.caught_up else sorted(job.children.values()):
        node = state.nodes[id]
        key = node.key or ""
        may_write = node.has_written or (node.status == "open" and node.definition in policy)
        is_asked_for = key in asked and is_same_child(job, node, asked[key])
        if may_write and not is_asked_for and job.rulings.get(key) != NEW:
            found.append(node)
    return found


def divergence(state: State, children: list[Node], instead: Child | None) -> Diverged:
    """The result for an attempt that owes these children, and has asked for another or returned."""
    if instead is None:
        return Diverged(old=children[0].key or "", new=None)
    old = next((each for each in children if has_definition(each, instead)), children[0])
    room = state.slot // 2
    input = instead.input if measure(instead.input) <= room else clip(as_text(instead.input), room)
    return Diverged(old=old.key or "", new={"name": instead.definition[1], "input": input})


def question_about(state: State, job: ToolJob, diverged: Diverged) -> Question:
    old, new = state.nodes[job.children[diverged.old]], diverged.new
    was, now = _where_they_differ(as_text(old.input), as_text(new["input"]) if new else "")
    instead = f"asks for {new['name']} on {now}" if new else "returns"
    return Question(
        text=f"{job.call.name} had run {old.name} on {was}, which may have written. Entered again, "
        f"it {instead} instead.",
        options=[SAME, NEW] if new and new["name"] == old.name else [NEW],
        action={"old": {"name": old.name, "key": old.key, "input": old.input}, "new": new},
    )


def _where_they_differ(one: str, other: str) -> tuple[str, str]:
    same = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    start = max(0, same - SHOWN_INPUT // 2)
    first, second = ("…" * bool(start) + clip(text[start:], SHOWN_INPUT) for text in (one, other))
    return f'"{first}"', f'"{second}"'
