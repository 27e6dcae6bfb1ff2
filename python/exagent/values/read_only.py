"""Dicts, lists and sets that raise when they are changed, where a change would be lost."""

from typing import Any, NoReturn

from exagent.values.errors import ReadOnly


def read_only(value: Any, why: str) -> Any:
    """A deep copy of the value, which raises `ReadOnly` with this text when it is changed."""
    copy: _Guarded
    if type(value) is dict:
        copy = _Dict({key: read_only(item, why) for key, item in value.items()})
    elif type(value) is list:
        copy = _List(read_only(item, why) for item in value)
    elif type(value) is set:
        copy = _Set(value)
    else:
        return tuple(read_only(item, why) for item in value) if type(value) is tuple else value
    copy.why = why
    return copy


def plain_type(value: object) -> type:
    """The value's type, or the one that it is a read-only form of."""
    return value.plain if isinstance(value, _Guarded) else type(value)


class _Guarded:
    """A copy of one of these is an ordinary container again."""

    plain: type
    why = ""

    def __init_subclass__(cls, changers: str) -> None:
        cls.plain = cls.__bases__[1]
        for name in changers.split():
            setattr(cls, name, cls._refuse)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ReadOnly(self.why)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return self.plain, (self.plain(self),)

    def __repr__(self) -> str:
        return repr(self.plain(self))


class _Dict(
    _Guarded,
    dict[Any, Any],
    changers="__setitem__ __delitem__ __ior__ clear pop popitem setdefault update",
):
    """A read-only dict."""


class _List(
    _Guarded,
    list[Any],
    changers="__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove "
    "reverse sort",
):
    """A read-only list."""


class _Set(
    _Guarded,
    set[Any],
    changers="__iand__ __ior__ __isub__ __ixor__ add clear difference_update discard "
    "intersection_update pop remove symmetric_difference_update update",
):
    """A read-only set."""
