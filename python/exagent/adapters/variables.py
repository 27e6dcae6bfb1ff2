"""A step has a task of its own, but frameworks expect it to see the loop's context variables."""

from contextvars import Context

from exagent.definitions.context import CURRENT_CONTEXT
from exagent.definitions.direct_calls import CURRENT_CALLER


def adopt(variables: Context) -> None:
    """Give the present task these values, except those that say which step it is."""
    for variable, value in variables.items():
        if variable is not CURRENT_CONTEXT and variable is not CURRENT_CALLER:
            variable.set(value)
