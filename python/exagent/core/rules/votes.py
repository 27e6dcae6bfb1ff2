"""Whose approvals count. `specs/votes.pml` is the model."""

from collections.abc import Iterable

from exagent.core.types.terms import Terms
from exagent.values.text import person


def counted(names: Iterable[str], terms: Terms | None) -> tuple[str, ...]:
    """Each person once, by the name first given, and nobody whom the terms exclude."""
    people = {person(name): None for name in terms.excluded} if terms else {}
    found = []
    for name in names:
        if person(name) not in people:
            people[person(name)] = None
            found.append(name)
    return tuple(found)


def stricter(old: Terms | None, new: Terms | None) -> Terms | None:
    """Terms that ask all that either does. The summary is the new one."""
    if old is None:
        return new
    if new is None:
        return Terms(old.approvers, old.excluded, old.expires_ms, summary="")
    return Terms(
        approvers=max(old.approvers, new.approvers),
        excluded=[*dict.fromkeys([*old.excluded, *new.excluded])],
        expires_ms=min(filter(None, [old.expires_ms, new.expires_ms]), default=None),
        summary=new.summary,
    )
