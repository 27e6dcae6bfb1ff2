"""The audit's books of one job's attempts: which is in flight, and which are unknown."""

from typing import NamedTuple

from exagent.core.audit.violations import require
from exagent.core.types.events import Intent, Late, Outcome, ReconcileIntent
from exagent.core.types.results import (
    Crashed,
    Diverged,
    Lost,
    NotFoundDone,
    Omitted,
    Responded,
    Result,
    Returned,
    Suspended,
    Unavailable,
)
from exagent.core.types.verdicts import Landed, NotLanded


class Unknown(NamedTuple):
    """An attempt that may have changed the outside world."""

    attempt: int
    effect: str
    may_be_running: bool


class Attempts(NamedTuple):
    """What the events have said of a job's attempts."""

    flying: Intent | None = None
    is_waiting: bool = False
    unknown: tuple[Unknown, ...] = ()
    has_landed: bool = False

    @property
    def may_be_running(self) -> bool:
        return any(each.may_be_running for each in self.unknown)

    def after_intent(self, event: Intent) -> "Attempts":
        job = f"job {event.job}"
        if isinstance(event, ReconcileIntent):
            is_early = event.trusted and self.may_be_running
            require(not is_early, "at-most-once", f"{job} trusts a reconciler while it still runs")
        else:
            is_safe = all(event.effect == each.effect == "idempotent" for each in self.unknown)
            require(is_safe, "at-most-once", f"{job} was attempted again while it was unknown")
            is_repeated = self.has_landed and event.effect != "read"
            require(not is_repeated, "at-most-once", f"{job} was attempted after it had landed")
        return self._replace(flying=event)

    def after_outcome(self, intent: Intent, event: Outcome) -> "Attempts":
        after, result = self._replace(flying=None, is_waiting=False), event.result
        if isinstance(result, Lost):
            held = intent.hold._replace(slots=0)
            is_charged = all(cost >= most for cost, most in zip(event.cost, held, strict=True))
            require(is_charged, "no-invention", f"a lost attempt of job {event.job} was refunded")
        if isinstance(result, Returned | Omitted):
            return after._replace(unknown=(), has_landed=True)
        if isinstance(intent, ReconcileIntent):
            is_absent = intent.trusted and isinstance(result, NotFoundDone)
            return after._replace(unknown=()) if is_absent else after
        if isinstance(result, Responded):  # A reply that was cut off may be asked for again.
            return after._replace(unknown=())
        if intent.effect == "read" or self.has_landed or not _says_nothing(result):
            return after
        may_be_running = isinstance(result, Crashed | Lost) and not result.ended
        new = Unknown(event.attempt, intent.effect, may_be_running)
        return after._replace(unknown=(*self.unknown, new))

    def after_news(self, event: Late) -> "Attempts":
        others = tuple(each for each in self.unknown if each.attempt != event.attempt)
        own = [each._replace(may_be_running=False) for each in self.unknown if each not in others]
        if own and isinstance(event.result, Returned | Omitted | Responded):
            return self._replace(unknown=(), has_landed=not isinstance(event.result, Responded))
        return self._replace(unknown=(*others, *own) if _says_nothing(event.result) else others)

    def after_ruling(self, verdict: Landed | NotLanded) -> "Attempts":
        is_early = isinstance(verdict, NotLanded) and self.may_be_running and not verdict.force
        require(not is_early, "at-most-once", "NOT_DONE was accepted of an attempt that still runs")
        return self._replace(unknown=(), has_landed=self.has_landed or isinstance(verdict, Landed))


def _says_nothing(result: Result) -> bool:
    if isinstance(result, Unavailable):
        return result.sent
    return isinstance(result, Crashed | Lost | Suspended | Diverged)
