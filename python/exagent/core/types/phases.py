"""The phases of a job, and the events that are legal in each.

`Job.phase` says which phase a job is in. `reduce` refuses an event that `MOVES` does not list for
that phase. The diagram in `docs/core.md` is drawn from `MOVES`.
"""

from typing import Literal, TypeAlias

from exagent.core.types.events import (
    Checked,
    Closed,
    Decided,
    Failed,
    Intent,
    Late,
    ModelIntent,
    Opened,
    Outcome,
    Raised,
    ReconcileIntent,
    Replaced,
    Resumed,
    Retracted,
    Reviewed,
    Served,
    Succeeded,
    Voted,
    Waited,
)

JobPhase: TypeAlias = Literal[
    "unchecked",  # A tool call whose arguments have not been validated.
    "idle",  # Nothing is in flight. The owner will attempt the job, ask a person or close it.
    "asking",  # A person has been asked for an approval or an answer.
    "in_flight",  # An attempt has a committed intent, and no outcome yet.
    "awaiting_children",  # That attempt has given up its place while it waits in `ctx.run`.
    "delegated",  # A child node does the job in place of an attempt.
    "unknown",  # An attempt may or may not have changed the outside world.
    "awaiting_hooks",  # The job has its result, which the agent's hooks have yet to see.
    "done",
]

_ENDED: tuple[JobPhase, ...] = ("awaiting_hooks", "done")

MOVES: dict[JobPhase, dict[type, tuple[JobPhase, ...]]] = {
    "unchecked": {Checked: ("idle",), Replaced: ("unchecked",), Served: ("done",), Closed: _ENDED},
    "idle": {
        Checked: ("idle",),
        Replaced: ("unchecked",),
        Served: ("done",),
        Raised: ("asking",),
        Intent: ("in_flight",),
        ModelIntent: ("in_flight",),
        Opened: ("delegated",),
        Closed: _ENDED,
    },
    "asking": {
        Checked: ("asking",),
        Raised: ("asking",),
        Voted: ("asking",),
        Decided: ("unchecked", "idle", *_ENDED),
        Retracted: ("idle",),
        Closed: _ENDED,
    },
    "in_flight": {
        Opened: ("in_flight",),
        Waited: ("awaiting_children",),
        Outcome: ("unchecked", "idle", "unknown", *_ENDED),
    },
    "awaiting_children": {
        Opened: ("awaiting_children",),
        Resumed: ("in_flight",),
        Outcome: ("idle", "unknown", *_ENDED),
    },
    "delegated": {Succeeded: _ENDED, Failed: ("idle",), Closed: _ENDED},
    "unknown": {
        Checked: ("unknown",),
        Raised: ("unknown",),
        Voted: ("unknown",),
        Decided: ("unchecked", "idle", "unknown", *_ENDED),
        Retracted: ("unknown",),
        ReconcileIntent: ("in_flight",),
        # Only an idempotent job is attempted again, or given to a child, while it is unknown.
        Intent: ("in_flight",),
        ModelIntent: ("in_flight",),
        Opened: ("delegated",),
        Closed: _ENDED,
    },
    # A late result can finish a job while a later attempt is in flight, whose outcome is still due.
    "awaiting_hooks": {Reviewed: _ENDED, Outcome: ("awaiting_hooks",)},
    "done": {Outcome: ("done",)},
}
"""For each phase: its legal events, and the phases that each can lead to.

`Opened` is about a child of the job, and `Succeeded` and `Failed` about the child that it was
delegated to. `Retried` is about the whole run, and takes the jobs that it undoes out of `done`.
"""

IN_ANY_PHASE = (Late, Raised, Decided)
"""News of an earlier attempt can come at any time. So can the request that such news raises, and
the decision on that request."""
