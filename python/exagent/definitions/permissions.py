"""Reads `permissions=` into ordered rules, and checks that each can apply."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import filter as filter_
from fnmatch import fnmatchcase

from exagent.core.rules.authority import STRICTNESS
from exagent.core.types.events import Rules
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.tools import FunctionTool
from exagent.definitions.tree import definitions_in, has_handoffs, identify
from exagent.values.errors import DefinitionError

IF_PRESENT = " if present"
"""Follows "ask" or "deny" in a rule for tools that are not known yet."""


def read_rules(permissions: Mapping[str, str]) -> Rules:
    rules: Rules = []
    for glob, action in permissions.items():
        rule = [str(glob).strip().lower(), _cleaned(action).removesuffix(IF_PRESENT)]
        if not isinstance(glob, str) or not re.fullmatch(r"[a-z0-9_*?!\[\]-]+", rule[0]):
            raise DefinitionError(f"The permission {glob!r} is not a glob on tool names.")
        if rule[1] not in STRICTNESS:
            raise DefinitionError(f"The permission {glob!r} is allow, ask or deny, not {action!r}.")
        for earlier, _ in rules:
            if _covers(rule[0], earlier):
                raise DefinitionError(
                    f"The permission {earlier!r} can never apply, because {glob!r} comes later "
                    "and the last match wins. Put the general rule first."
                )
        rules.append(rule)
    return rules


def check_rules(holder: AgentOrFlow) -> None:
    """Check a tree, and raise for a rule of its root that restricts nothing, as after a typo.

    If a server has yet to list its tools, or a handoff's agent may not be defined yet, that is left
    until a run needs them.
    """
    below = definitions_in(holder, follows_handoffs=False).values()
    is_known = not any(getattr(each, "servers", ()) or has_handoffs(each) for each in below)
    if holder.permissions and is_known:
        check_matches(holder, below)


def check_rules_of_teams(definitions: Collection[Runnable]) -> None:
    """Do what `check_rules` has left for the sake of handoffs."""
    for holder in definitions if any(map(has_handoffs, definitions)) else ():
        if isinstance(holder, AgentOrFlow) and holder.permissions:
            below = definitions_in(holder).values()
            if not any(getattr(each, "servers", ()) for each in below):
                check_matches(holder, below)


def check_matches(holder: AgentOrFlow, below: Iterable[Runnable]) -> None:
    """`below` is the holder and every definition under it."""
    names = {name.lower(): name for each in below for name in _names_in(each)}
    for glob, action in holder.permissions.items():
        pattern = glob.strip().lower()
        if _cleaned(action) in ("ask", "deny") and pattern != "*" and not filter_(names, pattern):
            nearest = get_close_matches(pattern.strip("*"), names, n=1, cutoff=0)
            hint = f"The nearest tool is {names[nearest[0]]!r}. " if nearest else ""
            raise DefinitionError(
                f"The permission {glob!r} of {holder.definition[1]} matches no tool. {hint}If it "
                f"is for tools that are not known yet, write '{_cleaned(action)}{IF_PRESENT}'."
            )


def _names_in(runnable: Runnable) -> Iterator[str]:
    """The names of an agent's tools, or of the steps of a flow or a workflow."""
    if not isinstance(runnable, AgentOrFlow):
        return
    if runnable.definition[0] != "agent":
        yield from (identify(step)[1] for step in runnable.steps)
    for tool in getattr(runnable, "own_tools", ()):
        yield tool.spec.name
        yield from () if isinstance(tool, FunctionTool) else tool.policy.aliases


def _cleaned(action: object) -> str:
    return " ".join(str(action).lower().split())


def _covers(later: str, earlier: str) -> bool:
    """Whether the glob `later` matches every name that the glob `earlier` matches.

    This tests two samples of `earlier`: one with its stars empty, and one with them very long.
    """
    sample = re.sub(r"\[[^]]*\]|\?", "\0", earlier)
    fillings = (sample.replace("*", filler) for filler in ("", "\0" * 65))
    return later == earlier or all(fnmatchcase(name or "\0", later) for name in fillings)
