"""The console for those who approve and repair runs, its JSON API, and chat over AG-UI.

Each is an ASGI app, to be mounted in yours. This needs the extra `web`.
"""

try:
    from exagent.web.agui.client_tools import client_tool
    from exagent.web.agui.endpoint import chat
    from exagent.web.console_app import console
    from exagent.web.users import User
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"exagent.web needs {error.name}. Install exagent with its extra `web`.", name=error.name
    ) from None

__all__ = ["User", "chat", "client_tool", "console"]
