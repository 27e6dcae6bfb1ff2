"""Durable, bounded LLM agents whose tools touch the real world."""

from importlib import import_module
from typing import TYPE_CHECKING

from exagent.values.accounts import Account, UsageRow
from exagent.values.budget import Budget, Usage
from exagent.values.errors import (
    AlreadyDecided,
    CorruptJournal,
    DeclaredDead,
    DefinitionChanged,
    DefinitionError,
    ExAgentError,
    ForeignDatabase,
    InvalidInput,
    LeaseLost,
    MayStillLand,
    MigrationNeeded,
    NewerFormat,
    NotAuthorized,
    NotFound,
    OutOfTurn,
    Pruned,
    QueueFull,
    RunBusy,
    RunConflict,
    RunError,
    StillAlive,
    StoreBusy,
    StoreError,
    StoreUnavailable,
    ToolsUnavailable,
    UnknownPrice,
)
from exagent.values.files import File
from exagent.values.fleet import Attention, Erasure, ProcessInfo
from exagent.values.messages import (
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from exagent.values.runs import DecisionInfo, NodeInfo, Request, Run
from exagent.values.stream import (
    AgentChanged,
    AnswerRejected,
    ArgumentsDelta,
    ConversationSeen,
    Emitted,
    ModelReplied,
    NodeFinished,
    NodeStarted,
    PartialOutput,
    RequestRaised,
    RunSeen,
    RunStopped,
    StreamEvent,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
    ToolStarted,
    Voided,
)
from exagent.values.tool_outcomes import (
    NOT_DONE,
    ContextOverflow,
    Done,
    Impossible,
    ModelError,
    ModelRetry,
    ModelUnavailable,
    NeedsHuman,
    SafetyViolation,
    ToolFailed,
)

if TYPE_CHECKING:
    from exagent.async_runtime import AsyncRuntime
    from exagent.blocking import Conversation, Runtime, Session, run
    from exagent.coordination.conversation.handle import AsyncConversation
    from exagent.coordination.session.handle import AsyncSession
    from exagent.coordination.session.participants import Participant
    from exagent.coordination.session.policies import Initiative, RoundRobin, Supervisor, TurnPolicy
    from exagent.definitions.agent import Agent
    from exagent.definitions.approval import Approval
    from exagent.definitions.attachments import read_file
    from exagent.definitions.catalog import policy_of
    from exagent.definitions.compaction import Compaction, Summariser, Window
    from exagent.definitions.context import Context, current_context
    from exagent.definitions.flows import Flow, Loop, Map, Parallel, Pipeline, Router, Step
    from exagent.definitions.handoffs import Handoff
    from exagent.definitions.hooks import Hooks
    from exagent.definitions.tool_protocols import Tool
    from exagent.definitions.tools import tool
    from exagent.definitions.toolsets import Toolset
    from exagent.definitions.workflows import Workflow, workflow
    from exagent.integrations.mcp import MCP
    from exagent.journal import PubSub, Store
    from exagent.models import Model, Price
else:
    # Loaded on first use, so that `exagent.core` brings in neither asyncio nor a database.
    _HOMES = {
        "Agent": "definitions.agent",
        "Approval": "definitions.approval",
        **dict.fromkeys(["Compaction", "Summariser", "Window"], "definitions.compaction"),
        "read_file": "definitions.attachments",
        "policy_of": "definitions.catalog",
        "Handoff": "definitions.handoffs",
        "Toolset": "definitions.toolsets",
        "Hooks": "definitions.hooks",
        "MCP": "integrations.mcp",
        **dict.fromkeys(["Context", "current_context"], "definitions.context"),
        **dict.fromkeys(["Workflow", "workflow"], "definitions.workflows"),
        **dict.fromkeys(
            ["Flow", "Loop", "Map", "Parallel", "Pipeline", "Router", "Step"], "definitions.flows"
        ),
        "Tool": "definitions.tool_protocols",
        "tool": "definitions.tools",
        "Store": "journal",
        "Model": "models",
        "Price": "models",
        "PubSub": "journal",
        "AsyncRuntime": "async_runtime",
        **dict.fromkeys(["Conversation", "Runtime", "Session", "run"], "blocking"),
        "AsyncConversation": "coordination.conversation.handle",
        "AsyncSession": "coordination.session.handle",
        "Participant": "coordination.session.participants",
        **dict.fromkeys(
            ["Initiative", "RoundRobin", "Supervisor", "TurnPolicy"],
            "coordination.session.policies",
        ),
    }

    def __getattr__(name):
        if name in _HOMES:
            globals()[name] = getattr(import_module(f"exagent.{_HOMES[name]}"), name)
            return globals()[name]
        if name in ("core", "models", "primitives", "testing"):
            return import_module(f"exagent.{name}")
        raise AttributeError(f"module 'exagent' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "MCP",
    "NOT_DONE",
    "Account",
    "Agent",
    "AgentChanged",
    "AlreadyDecided",
    "AnswerRejected",
    "Approval",
    "ArgumentsDelta",
    "AsyncConversation",
    "AsyncRuntime",
    "AsyncSession",
    "Attention",
    "Budget",
    "Compaction",
    "Context",
    "ContextOverflow",
    "Conversation",
    "ConversationSeen",
    "CorruptJournal",
    "DecisionInfo",
    "DeclaredDead",
    "DefinitionChanged",
    "DefinitionError",
    "Done",
    "Emitted",
    "Erasure",
    "ExAgentError",
    "File",
    "Flow",
    "ForeignDatabase",
    "Handoff",
    "Hooks",
    "Impossible",
    "Initiative",
    "InvalidInput",
    "LeaseLost",
    "Loop",
    "Map",
    "MayStillLand",
    "MigrationNeeded",
    "Model",
    "ModelError",
    "ModelReplied",
    "ModelRequest",
    "ModelResponse",
    "ModelRetry",
    "ModelUnavailable",
    "NeedsHuman",
    "NewerFormat",
    "NodeFinished",
    "NodeInfo",
    "NodeStarted",
    "NotAuthorized",
    "NotFound",
    "OutOfTurn",
    "Parallel",
    "PartialOutput",
    "Participant",
    "Pipeline",
    "Price",
    "ProcessInfo",
    "Pruned",
    "PubSub",
    "QueueFull",
    "Request",
    "RequestRaised",
    "RoundRobin",
    "Router",
    "Run",
    "RunBusy",
    "RunConflict",
    "RunError",
    "RunSeen",
    "RunStopped",
    "Runtime",
    "SafetyViolation",
    "Session",
    "Step",
    "StillAlive",
    "Store",
    "StoreBusy",
    "StoreError",
    "StoreUnavailable",
    "StreamEvent",
    "Summariser",
    "Supervisor",
    "TextDelta",
    "ThinkingDelta",
    "Tool",
    "ToolCall",
    "ToolFailed",
    "ToolFinished",
    "ToolResult",
    "ToolSpec",
    "ToolStarted",
    "ToolsUnavailable",
    "Toolset",
    "TurnPolicy",
    "UnknownPrice",
    "Usage",
    "UsageRow",
    "UserMessage",
    "Voided",
    "Window",
    "Workflow",
    "current_context",
    "policy_of",
    "read_file",
    "run",
    "tool",
    "workflow",
]
