"""A clock that a test can move forward."""

from typing import Self

from exagent.core import Time
from exagent.runtime.host.machine import CURRENT_HOST, Host


class TestClock(Host):
    """A clock that keeps running, and that a test can also move forward.

    Runtimes that are made inside `with TestClock() as clock` use it. Give it to their store too, as
    `clock=clock`. Because it keeps running, backoffs still end. `advance` skips past deadlines,
    leases and `settle`, but timeouts stay on the event loop's time.
    """

    __test__ = False  # Stop pytest from collecting this class because of its name.

    def __init__(self) -> None:
        self._skipped = 0

    def advance(self, seconds: float) -> None:
        self._skipped += round(seconds * 1000)

    def time(self) -> Time:
        wall, steady = super().time()
        return Time(wall + self._skipped, steady + self._skipped)

    def __call__(self) -> int:
        return self.time().wall

    def __enter__(self) -> Self:
        self._token = CURRENT_HOST.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT_HOST.reset(self._token)
