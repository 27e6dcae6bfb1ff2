"""An immutable sequence that grows in constant time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar, overload

T = TypeVar("T")


class Log(Sequence[T]):
    """An immutable sequence that can be extended in constant time.

    Successive logs share one list, and each sees a prefix of it. The list is copied only when one
    log is extended with two different items.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._length = len(self._items)

    def plus(self, item: T) -> "Log[T]":
        length = self._length
        # An empty log starts a new list, so one empty log can be a shared default.
        items = self._items if length else []
        if len(items) == length:
            items.append(item)
        if items[length] is not item:
            items = [*items[:length], item]
        longer: Log[T] = object.__new__(Log)
        longer._items, longer._length = items, length + 1
        return longer

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._items[i] for i in range(self._length)[index]]
        return self._items[range(self._length)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Log | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class Concatenated(Sequence[T]):
    """A view of the first `length` items of `first` and then all of `second`. It copies neither."""

    def __init__(self, first: Sequence[T], length: int, second: Sequence[T]) -> None:
        self._first, self._length, self._second = first, length, second

    def __len__(self) -> int:
        return self._length + len(self._second)

    def __iter__(self) -> Iterator[T]:
        return chain(islice(self._first, self._length), self._second)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        return self._first[index] if index < self._length else self._second[index - self._length]
