"""The options of `MCP`, and their checks."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import get_args
from urllib.parse import urlsplit

from attrs import field, frozen

from exagent._native import digest
from exagent.definitions.tool_options import legal
from exagent.values.errors import DefinitionError
from exagent.values.messages import Effect
from exagent.values.normalise import normalise


def _server(server: str | Sequence[str | os.PathLike[str]]) -> str | tuple[str, ...]:
    if isinstance(server, str) and re.match(r"\s*https?://", server, re.I):
        return server.strip()
    try:
        words = (
            shlex.split(server) if isinstance(server, str) else [os.fspath(each) for each in server]
        )
    except (TypeError, ValueError):
        words = []
    if not words:
        raise DefinitionError("An MCP server is a command, a list of its words, or an HTTP URL.")
    return tuple(words)


def _globs(globs: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(each.strip().lower() for each in ([globs] if isinstance(globs, str) else globs))


def _effects(effects: Mapping[str, str]) -> dict[str, Effect]:
    valid = {effect: effect for effect in get_args(Effect)}
    try:
        return {glob.strip().lower(): valid[name.strip().lower()] for glob, name in effects.items()}
    except (AttributeError, KeyError):
        raise DefinitionError(
            f"effects maps globs to 'read', 'idempotent' or 'write', unlike {effects!r}."
        ) from None


def _all_or_globs(chosen: bool | str | Sequence[str]) -> tuple[str, ...]:
    return ("*",) * chosen if isinstance(chosen, bool) else _globs(chosen)


@frozen(eq=False)
class ServerConfig:
    """The configuration of an MCP server: where it is, and how its tools are treated.

    Globs are matched against the server's own name for each tool, with and without the prefix.
    """

    server: str | tuple[str, ...] = field(converter=_server, repr=False)
    prefix: str = field(default="", kw_only=True)
    effects: dict[str, Effect] = field(factory=dict, converter=_effects, kw_only=True)
    """The effect of the tools that each glob matches. The last match wins, and by default a tool is
    a write."""
    trust_hints: bool = field(default=False, kw_only=True)
    """Whether to believe `readOnlyHint` and `idempotentHint` for tools that `effects` omits."""
    approval: tuple[str, ...] = field(default=False, converter=_all_or_globs, kw_only=True)
    include: tuple[str, ...] = field(default="*", converter=_globs, kw_only=True)
    repeatable: tuple[str, ...] = field(default=False, converter=_all_or_globs, kw_only=True)
    """The tools that a model may call twice in a row with the same arguments."""
    trust_errors: tuple[str, ...] = field(default=False, converter=_all_or_globs, kw_only=True)
    """The tools whose errors mean that nothing happened. A read's always do."""
    timeout: float | None = field(default=300, kw_only=True)
    env: Mapping[str, str] | None = field(default=None, kw_only=True, repr=False)
    """Environment variables for a command, which inherits only a few, such as `PATH` and `HOME`."""
    cwd: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    headers: Mapping[str, str] | None = field(default=None, kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        if find_spec("mcp") is None:
            raise DefinitionError(
                "MCP needs the mcp package: install exagent with its extra `mcp`, or run "
                "`pip install mcp`."
            )
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", self.prefix):
            raise DefinitionError(
                f"A prefix is up to 32 letters, digits, _ and -: {self.prefix!r}."
            )

    @property
    def version(self) -> str:
        """What the approval of a delegate that uses this server is bound to."""
        chosen = [self.prefix, self.effects, self.approval, self.include]
        return digest(normalise([self.server, self.env, self.cwd, chosen]))

    @property
    def label(self) -> str:
        """The server's host or program, without the arguments, path or query that may be secret."""
        if isinstance(self.server, str):
            return urlsplit(self.server).netloc.rpartition("@")[2]
        return os.path.basename(self.server[0])

    def matches(self, tool: str, globs: Iterable[str]) -> list[str]:
        names = {tool.lower(), (self.prefix + tool).lower()}
        names |= {legal(name) for name in names}
        return [glob for glob in globs if any(fnmatchcase(name, glob) for name in names)]
