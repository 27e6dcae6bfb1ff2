"""The difference between two JSON objects, so that a change is stored and merged by itself.

A patch is a list of rows: `["set", path, value]`, `["append", path, items]` or `["delete", path]`.
A path is a list of keys.
"""

from collections.abc import Iterator

from exagent._native import canonical
from exagent.values.files import MARK
from exagent.values.normalise import Json


def difference(before: Json, after: Json) -> list[Json]:
    return [*_rows(before, after, [])]


def patched(value: Json, patch: list[Json]) -> Json:
    """A copy of the object with the patch in it. It need not be the one that was compared."""
    root = dict(value)
    copies = {id(root): root}
    for action, (*above, key), *given in patch:
        holder = root
        for step in above:
            inner: Json = holder.get(step)
            if id(inner) not in copies:
                inner = holder[step] = dict(inner) if _is_object(inner) else {}
                copies[id(inner)] = inner
            holder = holder[step]
        if action == "delete":
            holder.pop(key, None)
        elif action == "append" and type(holder.get(key)) is list:
            holder[key] = holder[key] + given[0]
        else:
            holder[key] = given[0]
    return root


def keys_in(patch: list[Json]) -> set[str]:
    """The keys at the top of the object, under which the patch changes something."""
    return {row[1][0] for row in patch}


def _rows(before: Json, after: Json, path: list[str]) -> Iterator[Json]:
    yield from (["delete", [*path, key]] for key in before if key not in after)
    for key, new in after.items():
        # What is added to a new list or object merges with what others add to it meanwhile.
        old = before.get(key, type(new)() if new and type(new) in (list, dict) else None)
        if key in before and _is_same(old, new):
            continue
        if _is_object(old) and _is_object(new):
            yield from _rows(old, new, [*path, key])
        elif type(old) is type(new) is list and _is_same(old, new[: len(old)]):
            yield ["append", [*path, key], new[len(old) :]]
        else:
            yield ["set", [*path, key], new]


def _is_object(value: Json) -> bool:
    return type(value) is dict and MARK not in value


def _is_same(one: Json, other: Json) -> bool:
    """Python's `==` alone takes 1 for True."""
    return one is other or (one == other and canonical(one) == canonical(other))


def keys_left_out(shown: Json, edited: Json) -> Iterator[str]:
    """The keys of `shown`, at any depth of objects, that `edited` lacks."""
    if isinstance(shown, dict) and isinstance(edited, dict):
        for name, value in shown.items():
            yield from keys_left_out(value, edited[name]) if name in edited else [name]
