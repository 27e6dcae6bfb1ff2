"""A fast `evolve` for frozen attrs classes declared with `slots=False`.

A turn copies state some thirty times, and `attrs.evolve` takes eight times as long as this.
Type checkers see the original, so they still check field names and types.
"""

from typing import TYPE_CHECKING

__all__ = ["evolve"]

if TYPE_CHECKING:
    from attrs import evolve
else:
    _new, _set = object.__new__, object.__setattr__

    def evolve(original, /, **changes):
        copy = _new(type(original))
        _set(copy, "__dict__", original.__dict__ | changes)
        return copy
