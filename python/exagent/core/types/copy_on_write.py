"""Frozen attrs classes whose private copies can be changed in place, and then frozen again.

One decision changes the same few objects many times over. Copying each once, rather than once for
every change, halves the cost of a turn and of folding a journal. No copy leaves `reduce` or
`transition` unfrozen.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

__all__ = ["Editable", "editable"]


class Editable:
    """The base of a class that is decorated with `editable`, which supplies these members."""

    __slots__ = ()

    def changed(self, **fields: object) -> Self:
        """As `attrs.evolve`, in a fraction of the time for a class with many fields."""
        copy = self.thaw()
        for name, value in fields.items():
            setattr(copy, name, value)
        copy.__class__ = copy.Frozen
        return copy

    if TYPE_CHECKING:
        Thawed: ClassVar[type[Self]]
        """A subclass whose objects can be changed. Setting their class to `Frozen` ends that."""
        Frozen: ClassVar[Any]

        def thaw(self) -> Self:
            """A shallow copy that can be changed."""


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
        # Written out, as attrs writes `__init__`: twice as fast as passing every field in a call.
        lines = "".join(f" copy.{f.name} = self.{f.name}\n" for f in attrs.fields(original))
        scope = {"new": object.__new__, "twin": twin}
        exec(f"def thaw(self):\n copy = new(twin)\n{lines} return copy", scope)
        original.thaw, original.Thawed, original.Frozen = scope["thaw"], twin, original
        return original
