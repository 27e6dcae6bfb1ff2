"""Why a node waits. A stopped run's status and reason, and its kind of request, follow from it."""

from collections.abc import Iterable
from enum import Enum

from attrs import frozen

from exagent.values.runs import RequestKind, Status


class WaitReason(Enum):
    """Every reason for which a node cannot move by itself, with the most urgent first."""

    # The columns are the run's status, its reason, and the kind of request that a person gets.
    UNKNOWN_OUTCOME = "uncertain", "unknown_outcome", "uncertain"
    APPROVAL = "needs_human", "approval", "approval"
    QUESTION = "needs_human", "question", "question"
    DIVERGED = "needs_human", "diverged", "diverged"
    NO_PROGRESS = "needs_human", "no_progress", None
    MODEL_UNAVAILABLE = "needs_human", "model_unavailable", None
    CRASH_LOOP = "needs_human", "crash_loop", None
    STEPS = "exhausted", "step_budget", None
    EFFECTS = "exhausted", "effect_budget", None
    TOKENS = "exhausted", "token_budget", None
    COST = "exhausted", "cost_budget", None
    CAPACITY = "exhausted", "capacity_budget", None
    TIME = "exhausted", "time_budget", None
    BYTES = "exhausted", "byte_budget", None
    ACCOUNT = "exhausted", "account_budget", None
    SIGNAL = "waiting", "signal", None
    SLEEP = "waiting", "sleep", None
    SCHEDULED = "waiting", "scheduled", None

    def __init__(self, status: Status, reason: str, request: RequestKind | None) -> None:
        self.status, self.reason, self.request = status, reason, request

    @property
    def is_for_budget(self) -> bool:
        return self.status == "exhausted"

    @property
    def spares_siblings(self) -> bool:
        """Whether the cause lies in the node's own work, so that its siblings need not share it."""
        return bool(self.request) or self is WaitReason.NO_PROGRESS or self.status == "waiting"


BY_REQUEST = {each.request: each for each in WaitReason if each.request}


def most_urgent(reasons: Iterable[WaitReason]) -> WaitReason | None:
    return min(reasons, key=list(WaitReason).index, default=None)


@frozen(kw_only=True)
class Stall:
    """A finding, during one decision, that a branch of the run cannot move."""

    why: WaitReason
    node: int
    """The node that waits, or else the node whose limit is in the way."""
    detail: str
