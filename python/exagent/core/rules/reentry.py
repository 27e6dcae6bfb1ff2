"""What a tool that is entered again still owes to the children of its earlier attempts.

It must ask again for every child that may have written before it opens a new one, or returns.
Otherwise a small change in a child's input, such as a timestamp, would repeat that child's writes.
The same goes for a child that waits, which would take its signals with it.
"""

import re
from collections.abc import Iterable, Mapping

from exagent._native import canonical, measure
from exagent.core.types.job import ParentJob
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


def is_same_child(job: ParentJob, stored: Node, child: Child) -> bool:
    """Whether the child that is stored under a key is the one that is now asked for under it."""
    if not has_definition(stored, child):
        return False
    if stored.kind == "wait":  # It keeps the length that it was first given.
        shown = job.rulings.get(child.key) or {"input": stored.input}
        return _place(child.input) in (_place(stored.input), _place(shown["input"]))
    return canonical(stored.input) == canonical(child.input) or is_ruled_same(job, stored, child)


def is_ruled_same(job: ParentJob, stored: Node, child: Child) -> bool:
    """A person's "same" covers only a child that differs where the one that they saw did."""
    shown = job.rulings.get(stored.key or "")
    if shown is None or stored.kind == "wait" or not has_definition(stored, child):
        return False
    return _differences(stored.input, child.input) <= _differences(stored.input, shown["input"])


def owed(state: State, job: ParentJob, asked: Mapping[str, Child], policy: Policy) -> list[Node]:
    """The children that this attempt has yet to ask for again, oldest first."""
    found, stranded = [], []
    for id in () if job.caught_up else sorted(job.children.values()):
        node = state.nodes[id]
        key = node.key or ""
        if job.is_released(key) or (key in asked and is_same_child(job, node, asked[key])):
            continue
        may_start = node.definition in policy or node.response is not None
        if node.has_written or (node.status == "open" and may_start) or _has_waited(state, node):
            found.append(node)
        elif _has_approval(state, node):
            stranded.append(node)
    # A tool that keeps leaving approved children behind would otherwise ask for ever.
    ruled = [node for node in stranded if node.key in job.rulings]
    return found + ruled or (stranded[-1:] if len(stranded) > 1 else [])


def displaced(state: State, job: ParentJob, children: Iterable[Child]) -> list[Node]:
    """The stored waits whose keys these children ask for at another place in the tool's code."""
    waits = (each for each in children if each.definition[0] == "wait")
    known = (each for each in waits if each.key in job.children and not job.is_released(each.key))
    pairs = ((state.nodes[job.children[each.key]], each) for each in known)
    return [stored for stored, child in pairs if not is_same_child(job, stored, child)]


def is_left_behind(state: State, node: Node) -> bool:
    """Whether a person has said that this node, or one above it, need not be asked for."""
    jobs = ((state.jobs.get(n.job), n.key) for n in state.lineage(node) if n.job is not None)
    return any(isinstance(job, ParentJob) and job.is_released(key or "") for job, key in jobs)


def divergence(state: State, children: list[Node], instead: Child | None) -> Diverged:
    """The result for an attempt that owes these children, and has asked for another or returned."""
    if instead is None:
        return Diverged(old=children[0].key or "", new=None)
    alike = [each for each in children if has_definition(each, instead)] or children[:1]
    if instead.definition[0] == "wait":
        alike = [each for each in alike if each.key == instead.key] or alike
    old = min(alike, key=lambda each: len(_differences(each.input, instead.input)))
    room = state.slot // 2
    input = instead.input if measure(instead.input) <= room else clip(as_text(instead.input), room)
    return Diverged(old=old.key or "", new={"name": instead.definition[1], "input": input})


def question_about(state: State, job: ParentJob, diverged: Diverged) -> Question:
    old, new = state.nodes[job.children[diverged.old]], diverged.new
    if old.kind == "wait" and new:
        what = "sleep" if old.input["signal"] is None else f"wait for {old.name!r}"
        text = f"had begun a {what} {_after(old.input)}. Entered again, it begins one "
        text += _after(new["input"])
    else:
        was, now = _where_they_differ(as_text(old.input), as_text(new["input"]) if new else "")
        instead = f"asks for {new['name']} on {now}" if new else "returns"
        text = f"had begun {old.name} on {was}, which {_past(state, old)}. Entered again, "
        text += f"it {instead}"
    return Question(
        text=f"{job.name} {text} instead.",
        options=[SAME, NEW] if new and new["name"] == old.name else [NEW],
        action={"old": {"name": old.name, "key": old.key, "input": old.input}, "new": new},
    )


def _past(state: State, node: Node) -> str:
    if node.has_written:
        return "may have written"
    if _has_approval(state, node):
        return "was approved"
    return "has waited" if _has_waited(state, node) else "may have written"


def _place(wait: Json) -> tuple[Json, Json]:
    return wait["signal"], wait["after"]


def _after(wait: Json) -> str:
    return f"after {wait['after']}" if wait["after"] else "at its start"


def _has_waited(state: State, node: Node) -> bool:
    """Whether a wait has begun anywhere below the node."""
    children = (state.nodes[id] for id in node.children)
    return any(each.kind == "wait" or _has_waited(state, each) for each in children)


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
