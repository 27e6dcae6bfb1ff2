"""Turns a signal into a flag for every worker of the process."""

import logging
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

USUAL = (signal.SIG_DFL, signal.default_int_handler)

MARGIN_SECONDS = 7
"""How long after its grace a worker may take to let its runs go."""

logger = logging.getLogger("exagent")

_graces: dict[threading.Event, float] = {}
_flags: defaultdict[int, set[threading.Event]] = defaultdict(set)
_replaced: dict[int, Any] = {}


@contextmanager
def stop_signals(*numbers: signal.Signals, grace: float) -> Iterator[threading.Event]:
    """A flag that is set by the first of these signals, unless the application handles it.

    A second signal acts as usual. Only the main thread can install a handler, but workers on any
    thread then hear it. If the block has not ended well after `grace`, as when its event loop is
    blocked, SIGTERM ends the process after all.
    """
    flag, is_main = threading.Event(), threading.current_thread() is threading.main_thread()
    _graces[flag] = grace
    for number in numbers:
        _flags[number].add(flag)
        if is_main and signal.getsignal(number) in USUAL:
            _replaced[number] = signal.signal(number, _on_signal)
    try:
        yield flag
    finally:
        del _graces[flag]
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
        if number == signal.SIGTERM:
            seconds = min(_graces.get(flag, 0) + MARGIN_SECONDS, threading.TIMEOUT_MAX)
            timer = threading.Timer(seconds, _end_if_stuck, [flag])
            timer.daemon = True
            with suppress(RuntimeError):  # There is no thread to spare.
                timer.start()


def _end_if_stuck(flag: threading.Event) -> None:
    if flag in _graces:
        logger.error("The worker has not stopped since SIGTERM, so the process ends now.")
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # The first process of a container is immune to that.


def _restore(number: int) -> None:
    if signal.getsignal(number) is _on_signal:
        signal.signal(number, _replaced[number])
