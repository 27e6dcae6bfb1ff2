"""`MCP`: the tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from exagent.definitions.tool_protocols import Toolbox
from exagent.integrations.mcp.config import ServerConfig

__all__ = ["MCP"]


class MCP(ServerConfig):
    """An MCP server, to be put in an agent's `tools`.

    Each runtime connects to the server when it first needs its tools, and disconnects on closing.
    """

    __slots__ = ()

    def open(self) -> Toolbox:
        from exagent.integrations.mcp.tools import Server  # The SDK is slow to import.

        return Server(self)
