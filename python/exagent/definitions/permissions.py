"""Reads `permissions=` into ordered rules."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from exagent.core.rules.authority import STRICTNESS
from exagent.core.types.events import Rules
from exagent.values.errors import DefinitionError


def read_rules(permissions: Mapping[str, str]) -> Rules:
    rules: Rules = []
    for glob, action in permissions.items():
        rule = [str(glob).strip().lower(), str(action).strip().lower()]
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


def _covers(later: str, earlier: str) -> bool:
    """Whether the glob `later` matches every name that the glob `earlier` matches.

    This tests two samples of `earlier`: one with its stars empty, and one with them very long.
    """
    sample = re.sub(r"\[[^]]*\]|\?", "\0", earlier)
    fillings = (sample.replace("*", filler) for filler in ("", "\0" * 65))
    return later == earlier or all(fnmatchcase(name or "\0", later) for name in fillings)
