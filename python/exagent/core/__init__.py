"""The pure core. It has no IO, clock, randomness or asyncio, so any runtime can drive it.

    transition(state, observation, policy) -> Decision    what to commit, and what to start then
    reduce(state, event) -> State                         the fold of the journal

A driver commits a decision's events, and only then starts its work. What that comes to is the next
observation. This module exports all that a driver needs, and `docs/core.md` explains it.

    transition.py  reduce.py  terminal.py    the two functions, and when a run stops
    types/        the data: state, events, observations, work and policy
    rules/        questions about a state: approvals, permissions, bytes, tokens and limits
    folding/      the parts of `reduce`
    decide/       the parts of `transition`
    read/         views of a state, and the invariants
    multi_run/    conversations, sessions and accounts
    encoding/     events as bytes
"""

from exagent.core.audit.auditor import Auditor
from exagent.core.encoding.codec import decode, encode
from exagent.core.read.view import view
from exagent.core.reduce import fold, reduce
from exagent.core.transition import transition
from exagent.core.types import events
from exagent.core.types.events import Event, Hooking
from exagent.core.types.job import Job, ModelJob, ToolJob, VerifyJob
from exagent.core.types.ledger import Amount, Limits, limits_of
from exagent.core.types.node import ROOT, AgentNode, Node
from exagent.core.types.observations import (
    Cancel,
    Child,
    Claim,
    Decide,
    Drawn,
    Evaluated,
    Extend,
    Finished,
    GuestObservation,
    Inspected,
    Instructed,
    Limit,
    Observation,
    OwnerObservation,
    OwnersDied,
    Reconsider,
    Release,
    Report,
    Retry,
    Seal,
    Signal,
    Spawn,
    Start,
    Steer,
    Time,
    Validated,
    Validation,
    Wake,
)
from exagent.core.types.phases import MOVES, JobPhase
from exagent.core.types.policy import (
    CompactionPolicy,
    Definition,
    FlowPolicy,
    ModelPolicy,
    NodePolicy,
    Policy,
    Rates,
    StepPolicy,
    ToolPolicy,
)
from exagent.core.types.results import (
    Accepted,
    Asked,
    Crashed,
    Diverged,
    Lost,
    NotFoundDone,
    NotStarted,
    Omitted,
    Refused,
    Responded,
    Result,
    Returned,
    Suspended,
    Unavailable,
)
from exagent.core.types.state import EMPTY, Pending, State
from exagent.core.types.terms import Terms
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded, Verdict
from exagent.core.types.waits import WaitReason
from exagent.core.types.work import (
    Asking,
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    CallVerifier,
    ChildNotice,
    Computation,
    Continue,
    Decision,
    Draw,
    EffectWork,
    Evaluate,
    Hold,
    Inspect,
    Instruct,
    Keep,
    Parse,
    Redirect,
    RejectChild,
    Suspend,
    ToValidate,
    Validate,
    Work,
)
from exagent.values.errors import ExAgentError, IllegalEvent, InvariantViolated
from exagent.values.messages import ModelResponse, ToolCall
from exagent.values.runs import Question
from exagent.values.tool_outcomes import ModelRetry

__all__ = [
    "EMPTY",
    "MOVES",
    "ROOT",
    "Accepted",
    "AgentNode",
    "Amount",
    "Answer",
    "Approve",
    "Asked",
    "Asking",
    "Attempt",
    "Auditor",
    "CallModel",
    "CallReconciler",
    "CallTool",
    "CallVerifier",
    "Cancel",
    "Child",
    "ChildNotice",
    "Claim",
    "CompactionPolicy",
    "Computation",
    "Continue",
    "Crashed",
    "Decide",
    "Decision",
    "Definition",
    "Deny",
    "Diverged",
    "Draw",
    "Drawn",
    "EffectWork",
    "Evaluate",
    "Evaluated",
    "Event",
    "ExAgentError",
    "Extend",
    "Finished",
    "FlowPolicy",
    "GuestObservation",
    "Hold",
    "Hooking",
    "IllegalEvent",
    "Inspect",
    "Inspected",
    "Instruct",
    "Instructed",
    "InvariantViolated",
    "Job",
    "JobPhase",
    "Keep",
    "Landed",
    "Limit",
    "Limits",
    "Lost",
    "ModelJob",
    "ModelPolicy",
    "ModelResponse",
    "ModelRetry",
    "Node",
    "NodePolicy",
    "NotFoundDone",
    "NotLanded",
    "NotStarted",
    "Observation",
    "Omitted",
    "OwnerObservation",
    "OwnersDied",
    "Parse",
    "Pending",
    "Policy",
    "Question",
    "Rates",
    "Reconsider",
    "Redirect",
    "Refused",
    "RejectChild",
    "Release",
    "Report",
    "Responded",
    "Result",
    "Retry",
    "Returned",
    "Seal",
    "Signal",
    "Spawn",
    "Start",
    "State",
    "Steer",
    "StepPolicy",
    "Suspend",
    "Suspended",
    "Terms",
    "Time",
    "ToValidate",
    "ToolCall",
    "ToolJob",
    "ToolPolicy",
    "Unavailable",
    "Validate",
    "Validated",
    "Validation",
    "Verdict",
    "VerifyJob",
    "WaitReason",
    "Wake",
    "Work",
    "decode",
    "encode",
    "events",
    "fold",
    "limits_of",
    "reduce",
    "transition",
    "view",
]
