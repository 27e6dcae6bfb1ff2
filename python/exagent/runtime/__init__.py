"""Drives runs: `execute`, the owner, leases, and the runtimes that users call."""

from exagent.runtime.async_runtime import AsyncRuntime
from exagent.runtime.blocking import Runtime, run

__all__ = ["AsyncRuntime", "Runtime", "run"]
