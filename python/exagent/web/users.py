"""Who is asking, as the application's own login has found out."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Literal, TypeAlias, get_args

from attrs import field, frozen
from starlette.requests import Request

from exagent import InvalidInput, NotAuthorized
from exagent.values import text

Right: TypeAlias = Literal[
    "approve", "deny", "answer", "resolve", "extend", "retry", "cancel", "submit", "signal"
]
RIGHTS: tuple[Right, ...] = get_args(Right)
ALL = "*"


def _name(given: object) -> str:
    return text.name("A user's name", given)


def names_in(what: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """One name stands for a list of it."""
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"{what} must be a list of names, not {given!r}.")
    names = [given] if isinstance(given, str) else given
    return tuple(dict.fromkeys(text.name(f"Each of {what}", each) for each in names))


class _Own(tuple[str, ...]):
    """The default for `namespaces`. It is not None, which a failed lookup of a tenant gives."""

    def __repr__(self) -> str:
        return "the runtime's own"


OWN = _Own()


def _namespaces(given: str | Iterable[str]) -> tuple[str, ...]:
    """Only the bare text means them all, so that a tenant who is named so gains nothing."""
    if given is OWN or given is EVERY or given == ALL:
        return OWN if given is OWN else EVERY
    if ALL in (names := names_in("namespaces", given)):
        raise InvalidInput('For every namespace, give namespaces="*", and not a list that has it.')
    return names


EVERY = (ALL,)


def _accounts(given: str | Iterable[str]) -> tuple[str, ...]:
    return names_in("accounts", given)


def _rights(given: str | Iterable[str]) -> frozenset[str]:
    rights = frozenset(names_in("can", given))
    if unknown := rights - {ALL, *RIGHTS}:
        raise InvalidInput(f"A user can {', '.join(RIGHTS)} or '*', but not {min(unknown)!r}.")
    return frozenset(RIGHTS) if ALL in rights else rights


@frozen
class User:
    """A person or a program that `auth` has recognised. Decisions are recorded under its name."""

    name: str = field(converter=_name)
    namespaces: tuple[str, ...] = field(default=OWN, converter=_namespaces, kw_only=True)
    """Those that it may see, or "*" for all. The default is the runtime's own."""
    can: frozenset[str] = field(default=(), converter=_rights, kw_only=True)
    """What it may do, or "*" for everything. By default it only reads."""
    accounts: tuple[str, ...] = field(default=(), converter=_accounts, kw_only=True)
    """The accounts that it may see, besides any that are named as its namespaces are."""

    def require(self, right: Right) -> None:
        if right not in self.can:
            raise NotAuthorized(f"{self.name} may not {right}. Ask whoever runs this service.")


Auth: TypeAlias = Callable[[Request], User | Awaitable[User | None] | None]
