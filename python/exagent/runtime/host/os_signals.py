"""Turns a signal into a flag for every worker of the process."""

import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

USUAL = (signal.SIG_DFL, signal.default_int_handler)

_flags: defaultdict[int, set[threading.Event]] = defaultdict(set)
_replaced: dict[int, Any] = {}


@contextmanager
def stop_signals(*numbers: signal.Signals) -> Iterator[threading.Event]:
    """A flag that is set by the first of these signals, unless the application handles it.

    A second signal acts as usual. Only the main thread can install a handler, but workers on any
    thread then hear it.
    """
    flag, is_main = threading.Event(), threading.current_thread() is threading.main_thread()
    for number in numbers:
        _flags[number].add(flag)
        if is_main and signal.getsignal(number) in USUAL:
            _replaced[number] = signal.signal(number, _on_signal)
    try:
        yield flag
    finally:
        for number in numbers:
            _flags[number].discard(flag)
            if is_main and not _flags[number]:
                _restore(number)


def _on_signal(number: int, _: object) -> None:
    _restore(number)
    if not (flags := list(_flags[number])):  # The last worker was on another thread.
        signal.raise_signal(number)
    for flag in flags:
        flag.set()


def _restore(number: int) -> None:
    if signal.getsignal(number) is _on_signal:
        signal.signal(number, _replaced[number])
