"""What the console calls things, for people who are not engineers."""

from exagent.web.refusals import Refusal

STATUSES = {
    "ready": "Ready",
    "running": "Running",
    "waiting": "Waiting",
    "needs_human": "Needs a person",
    "uncertain": "Uncertain",
    "exhausted": "Over budget",
    "succeeded": "Succeeded",
    "failed": "Failed",
    "cancelled": "Cancelled",
}
KINDS = {
    "approval": "Approval",
    "question": "Question",
    "uncertain": "Uncertain",
    "diverged": "Code changed",
    "exhausted": "Over budget",
    "outage": "Model unavailable",
    "crash_loop": "Keeps crashing",
    "no_progress": "Going in circles",
    "failed": "Failed",
    "cannot_resume": "Cannot go on",
    "no_worker": "No worker",
}
STOPS = {
    "exhausted": "has used up its budget",
    "outage": "cannot reach its model",
    "crash_loop": "keeps crashing the process that runs it",
    "no_progress": "keeps doing the same thing",
    "failed": "has failed",
    "cannot_resume": "cannot go on with the code that is deployed",
    "no_worker": "has no worker to run it",
}
"""How the title of an item that is no request goes on, after its agent's name."""
LIMITS = {
    "usd": "dollars",
    "tokens": "tokens",
    "steps": "model requests",
    "tool_calls": "tool calls",
    "effects": "changes",
    "seconds": "seconds",
    "concurrency": "calls at once",
    "bytes": "bytes",
}
RESULTS = {
    "succeeded": "Result",
    "validation_error": "Called wrongly",
    "denied": "Denied",
    "failed": "Failed",
    "unknown": "Outcome unknown",
    "not_executed": "Not run",
}
DONE = {
    "approved": "Approved.",
    "voted": "Your approval is recorded. It runs when enough people have approved.",
    "approved_before": "That was approved earlier. If it is still below, it needs a new approval.",
    "edited": "Approved with your changes. If others must approve too, they are asked again.",
    "denied": "Denied. It will not run.",
    "answered": "Your answer is recorded.",
    "resolved": "What you found is recorded.",
    "extended": "The budget is raised.",
    "retried": "It will be tried again.",
    "cancelled": "It is off the list, and will not go on.",
}
"""What the inbox says after a decision. Only a key is in the address, so a link can add no text."""

_REFUSALS = {
    "AlreadyDecided": ("This was settled in the meantime", "The inbox shows what is still open."),
    "MigrationNeeded": ("The database must be upgraded", "Ask whoever runs this service."),
    "Pruned": ("This has been deleted", "Old runs are removed from the database after a time."),
    401: ("Sign in first", "Sign in, or open the link that you were given, and then reload."),
    403: ("You may not do that", "Nothing was changed."),
    404: ("That is not here", "It may be in another namespace, or the link may be incomplete."),
    422: ("That could not be used", "Nothing was changed. Go back, and correct it."),
    503: ("The database is unavailable", "Try again shortly. Deciding twice does no harm."),
}


def for_refusal(refusal: Refusal) -> tuple[str, str]:
    """A title, and what to do."""
    otherwise = _REFUSALS.get(refusal.status, ("That did not work", "Look at the inbox again."))
    return _REFUSALS.get(refusal.error, otherwise)
