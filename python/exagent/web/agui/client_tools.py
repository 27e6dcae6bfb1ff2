"""Tools that the server declares and the client answers. Each call is stored as a question."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from exagent import DefinitionError, NeedsHuman, Request, Tool, tool

FOR_THE_CLIENT = "exagent:client_tool"
"""The `action` of such a question."""


def client_tool(function: Callable[..., Any]) -> Tool:
    """Declare a tool that the chat's client carries out, such as one that reads its location.

    The function gives the name, the description and the schema, and is never called. The turn waits
    for the client's result, which a model should trust no more than the user's own words.
    """
    if isinstance(function, Tool) or not callable(function):
        raise DefinitionError("Put @client_tool on a plain function, in place of @tool.")

    @wraps(function)
    def ask_the_client(*_: object, **__: object) -> None:
        raise NeedsHuman("This waits for the user's own app.", action=FOR_THE_CLIENT)

    return tool(ask_the_client, effect="read")


def is_for_the_client(request: Request) -> bool:
    return request.question is not None and request.question.action == FOR_THE_CLIENT
