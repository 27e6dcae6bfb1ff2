"""Completes the beginning of an id, and looks in other namespaces for what was not found."""

import re
from collections.abc import Callable, Iterable
from itertools import islice

import click

from exagent.core import State
from exagent.journal.record import whole_state
from exagent.journal.store import PRUNED, Key, Store, searches_of, tenants_of
from exagent.values.errors import InvalidInput
from exagent.values.text import name, safe

LEAST = 6
"""The fewest characters that stand for an id."""
MOST_RUNS = 200
MOST_NAMED = 3
GENERATED = re.compile(r"run-[0-9a-f]{16,24}")


def whole_request_id(store: Store, namespace: str, given: str) -> str:
    """Requests that are over count too. Otherwise the beginning of an id that somebody has seen
    could come to stand for a request that nobody has."""
    prefix = given.strip().lower()
    is_whole = re.fullmatch(r"[0-9a-f]{24}-[0-9]+-[0-9a-f]{6,}", prefix)
    if is_whole or len(prefix) < LEAST or not re.fullmatch(r"[-0-9a-f]+", prefix):
        return given
    heads = searches_of(store).starting_with(namespace, "lifetime", prefix[:24], MOST_RUNS)
    if len(heads) == MOST_RUNS:
        raise InvalidInput(f"{given!r} is too little of a request's id: give more of it.")
    ids: list[str] = []
    for head in heads:
        found = None if head.listing.status == PRUNED else store.read(head.key)
        if found and isinstance(state := whole_state(*found), State):
            ids += (id for id in (*state.pending, *state.decided) if id.startswith(prefix))
    return _the_only(given, sorted(ids), "requests, open or over")


def whole_run_id(store: Store, namespace: str, given: str, *, only_reads: bool = False) -> str:
    """To change a run, only an id that exagent has made may be cut short.

    `ticket-4` is a likely id in its own right, and must not cancel `ticket-42`.
    """
    prefix = name("An id", given)
    if len(prefix) < LEAST or store.heads([Key(namespace, prefix)])[0]:
        return given
    heads = searches_of(store).starting_with(namespace, "id", prefix, MOST_RUNS)
    ids = [head.key.id for head in heads]
    return (
        _the_only(given, ids, "ids") if only_reads or any(map(GENERATED.fullmatch, ids)) else given
    )


def has_id(store: Store, namespace: str, given: str) -> bool:
    """Whether the namespace has a record with this id, or the run of a request that begins so."""
    prefix = given.strip()
    if prefix.isprintable() and store.heads([Key(namespace, prefix)])[0]:
        return True
    is_request = len(prefix) >= LEAST and re.fullmatch(r"[-0-9a-f]+", prefix.lower())
    search = searches_of(store).starting_with
    return bool(is_request and search(namespace, "lifetime", prefix.lower()[:24], 1))


def about_others(store: Store, own: str, has_some: Callable[[str], object]) -> str:
    """A sentence that names some other namespaces in which the command would find something."""
    others = (each for each in tenants_of(store) if each != own)
    if not (found := [*islice(filter(has_some, others), MOST_NAMED + 1)]):
        return ""
    return f"This is the namespace {own!r}. Try --namespace with {_some(map(repr, found))}."


def note_others(store: Store, own: str, has_some: Callable[[str], object]) -> None:
    if sentence := about_others(store, own, has_some):
        click.echo(safe(sentence), err=True)


def _the_only(given: str, ids: list[str], what: str) -> str:
    if len(ids) > 1:
        raise InvalidInput(f"{given!r} is the beginning of several {what}: {_some(ids)}.")
    return ids[0] if ids else given


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:MOST_NAMED]) + (" or others" if listed[MOST_NAMED:] else "")
