"""The Rust extension. The stub beside this file documents it, and `primitives` exports it."""

from exagent._native._native import *  # noqa: F403
