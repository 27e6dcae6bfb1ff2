"""The stored name of every event, and of every object that can be inside one.

These tables are closed: stored data can name no other class. A name never changes, and is at most
ten bytes long, which is what `measure` allows for.
"""

from exagent.core.multi_run import account, conversation, errands, session, shared_budget
from exagent.core.types import events, results, terms, verdicts
from exagent.values.messages import ModelResponse, ToolCall
from exagent.values.runs import Question, Request

EVENTS: dict[str, type] = {
    "tick": events.Tick,
    "create": events.Created,
    "claim": events.Claimed,
    "recover": events.Recovered,
    "halt": events.Halted,
    "extend": events.Extended,
    "limit": events.Limited,
    "stop": events.Stopped,
    "retry": events.Retried,
    "seal": events.Sealed,
    "deliver": events.Delivered,
    "signal": events.Signalled,
    "grant": events.Granted,
    "relinquish": events.Relinquished,
    "decline": events.Declined,
    "open": events.Opened,
    "shape": events.Shaped,
    "compute": events.Computed,
    "pause": events.Paused,
    "drain": events.Draining,
    "wait": events.Waited,
    "resume": events.Resumed,
    "brief": events.RequestPrepared,
    "recall": events.Recalled,
    "history": events.Imported,
    "refer": events.Referred,
    "hand_off": events.HandedOff,
    "guard": events.Guarding,
    "assign": events.Assigned,
    "notify": events.Notified,
    "steer": events.Steered,
    "hear": events.Heard,
    "hook": events.Hooked,
    "compact": events.Compacted,
    "review": events.Reviewed,
    "object": events.Objected,
    "succeed": events.Succeeded,
    "fail": events.Failed,
    "put_back": events.PutBack,
    "check": events.Checked,
    "replace": events.Replaced,
    "serve": events.Served,
    "intent": events.Intent,
    "prompt": events.ModelIntent,
    "reconcile": events.ReconcileIntent,
    "outcome": events.Outcome,
    "late": events.Late,
    "close": events.Closed,
    "raise": events.Raised,
    "vote": events.Voted,
    "decide": events.Decided,
    "retract": events.Retracted,
}
_SHARED: dict[str, type] = {
    "tick": events.Tick,
    "fund": shared_budget.Funded,
    "tag": shared_budget.Tagged,
    "park": shared_budget.Parked,
    "consume": shared_budget.Consumed,
}
CONVERSATION_EVENTS = _SHARED | {
    "begin": conversation.ConversationCreated,
    "queue": conversation.Queued,
    "due": conversation.Due,
    "turn": conversation.TurnOpened,
    "reset": conversation.Reset,
    "transfer": conversation.Transferred,
    "change": conversation.StateChanged,
    "detach": errands.Detached,
    "launch": errands.Launched,
    "allot": errands.Allotted,
    "report": errands.Reported,
}
SESSION_EVENTS = _SHARED | {
    "convene": session.SessionCreated,
    "join": session.Joined,
    "leave": session.Left,
    "act": session.Acted,
    "update": session.Updated,
    "say": session.Said,
    "pass": session.Passed,
    "cue": session.TurnRunAssigned,
    "switch": session.Switched,
}
ACCOUNT_EVENTS: dict[str, type] = {
    "tick": events.Tick,
    "set": account.AccountSet,
    "period": account.PeriodBegan,
    "reserve": account.Reserved,
    "settle": account.Settled,
}
PARTS: dict[str, type] = {
    "returned": results.Returned,
    "omitted": results.Omitted,
    "responded": results.Responded,
    "refused": results.Refused,
    "asked": results.Asked,
    "outage": results.Unavailable,
    "crashed": results.Crashed,
    "lost": results.Lost,
    "suspended": results.Suspended,
    "diverged": results.Diverged,
    "unstarted": results.NotStarted,
    "not_done": results.NotFoundDone,
    "approve": verdicts.Approve,
    "deny": verdicts.Deny,
    "answer": verdicts.Answer,
    "landed": verdicts.Landed,
    "not_landed": verdicts.NotLanded,
    "terms": terms.Terms,
    "briefing": terms.Briefing,
    "needs": events.Needs,
    "assign": events.Assigned,
    "handling": events.Handling,
    "response": ModelResponse,
    "call": ToolCall,
    "question": Question,
    "request": Request,
}

NAMES = {
    cls: name
    for table in (EVENTS, CONVERSATION_EVENTS, SESSION_EVENTS, ACCOUNT_EVENTS, PARTS)
    for name, cls in table.items()
}
