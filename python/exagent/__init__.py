"""Durable, bounded LLM agents whose tools touch the real world."""

from importlib import import_module
from typing import TYPE_CHECKING

from exagent.values.budget import Budget, Usage
from exagent.values.errors import (
    AlreadyDecided,
    CorruptJournal,
    DefinitionChanged,
    DefinitionError,
    ExAgentError,
    ForeignDatabase,
    InvalidInput,
    LeaseLost,
    MayStillLand,
    NewerFormat,
    NotAuthorized,
    NotFound,
    Pruned,
    RunBusy,
    RunConflict,
    RunError,
    StoreBusy,
    StoreError,
    StoreUnavailable,
    ToolsUnavailable,
    UnknownPrice,
)
from exagent.values.files import File
from exagent.values.messages import (
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from exagent.values.runs import NodeInfo, Request, Run
from exagent.values.signals import (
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
from exagent.values.stream import (
    AnswerRejected,
    ArgumentsDelta,
    ModelReplied,
    NodeFinished,
    NodeStarted,
    RequestRaised,
    RunStopped,
    StreamEvent,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
    ToolStarted,
    Voided,
)

if TYPE_CHECKING:
    from exagent.definitions.agent import Agent
    from exagent.definitions.compaction import Compaction, Summariser, Window
    from exagent.definitions.context import Context
    from exagent.definitions.flows import Flow, Loop, Map, Parallel, Pipeline, Router, Step
    from exagent.definitions.hooks import Hooks
    from exagent.definitions.tools import Tool, tool
    from exagent.integrations.mcp import MCP
    from exagent.journal import Store
    from exagent.models import Model, Price
    from exagent.runtime import AsyncRuntime, Runtime, run
else:
    # Loaded on first use, so that `exagent.core` brings in neither asyncio nor a database.
    _HOMES = {
        "Agent": "definitions.agent",
        **dict.fromkeys(["Compaction", "Summariser", "Window"], "definitions.compaction"),
        "Hooks": "definitions.hooks",
        "MCP": "integrations.mcp",
        "Context": "definitions.context",
        **dict.fromkeys(
            ["Flow", "Loop", "Map", "Parallel", "Pipeline", "Router", "Step"], "definitions.flows"
        ),
        "Tool": "definitions.tools",
        "tool": "definitions.tools",
        "Store": "journal",
        "Model": "models",
        "Price": "models",
        "AsyncRuntime": "runtime",
        "Runtime": "runtime",
        "run": "runtime",
    }

    def __getattr__(name):
        if name in _HOMES:
            globals()[name] = getattr(import_module(f"exagent.{_HOMES[name]}"), name)
            return globals()[name]
        if name in ("core", "models", "testing"):
            return import_module(f"exagent.{name}")
        raise AttributeError(f"module 'exagent' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "MCP",
    "NOT_DONE",
    "Agent",
    "AlreadyDecided",
    "AnswerRejected",
    "ArgumentsDelta",
    "AsyncRuntime",
    "Budget",
    "Compaction",
    "Context",
    "ContextOverflow",
    "CorruptJournal",
    "DefinitionChanged",
    "DefinitionError",
    "Done",
    "ExAgentError",
    "File",
    "Flow",
    "ForeignDatabase",
    "Hooks",
    "Impossible",
    "InvalidInput",
    "LeaseLost",
    "Loop",
    "Map",
    "MayStillLand",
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
    "Parallel",
    "Pipeline",
    "Price",
    "Pruned",
    "Request",
    "RequestRaised",
    "Router",
    "Run",
    "RunBusy",
    "RunConflict",
    "RunError",
    "RunStopped",
    "Runtime",
    "SafetyViolation",
    "Step",
    "Store",
    "StoreBusy",
    "StoreError",
    "StoreUnavailable",
    "StreamEvent",
    "Summariser",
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
    "UnknownPrice",
    "Usage",
    "UserMessage",
    "Voided",
    "Window",
    "run",
    "tool",
]
