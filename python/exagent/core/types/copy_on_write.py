"""Frozen attrs classes whose private copies can be changed in place, and then frozen again.

One decision changes the same few objects many times over. Copying each once, rather than once for
every change, halves the cost of a turn and of folding a journal. No copy leaves `reduce` or
`transition` unfrozen.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

__all__ = ["editable", "freeze", "thaw", "thawed"]

T = TypeVar("T")

_TWINS: dict[type, Any] = {}
_COPIERS: dict[type, Callable[[Any], Any]] = {}
_ORIGINALS: dict[type, type] = {}

if TYPE_CHECKING:
    from attrs import define as editable  # So that assigning to a thawed copy type-checks.
else:

    def editable(cls):
        original = attrs.frozen(cls)
        plain = {
            "__slots__": (),
            "__setattr__": object.__setattr__,
            "__delattr__": object.__delattr__,
        }
        only_init = attrs.define(on_setattr=attrs.setters.NO_OP, eq=False, repr=False)
        twin = only_init(type(cls.__name__, (original,), plain))
        _TWINS[original], _ORIGINALS[twin] = twin, original
        # Written out, as attrs writes `__init__`: twice as fast as passing every field in a call.
        lines = "".join(f" copy.{f.name} = source.{f.name}\n" for f in attrs.fields(original))
        scope = {"new": object.__new__, "twin": twin}
        exec(f"def thaw(source):\n copy = new(twin)\n{lines} return copy", scope)
        _COPIERS[original] = scope["thaw"]
        return original


def thaw(original: T) -> T:
    """A shallow copy that can be changed."""
    copy: T = _COPIERS[type(original)](original)
    return copy


def thawed(cls: type[T]) -> type[T]:
    """The class with which to construct a new object that can be changed until it is frozen."""
    twin: type[T] = _TWINS[cls]
    return twin


def freeze(copy: object) -> None:
    copy.__class__ = _ORIGINALS[type(copy)]
