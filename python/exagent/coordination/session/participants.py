"""Who takes part in a session, and how an agent takes its turn there."""

import math
from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from exagent.core.multi_run.session import Joined
from exagent.definitions.delegation import AgentOrFlow
from exagent.values.errors import InvalidInput
from exagent.values.normalise import as_text, normalise, text_of
from exagent.values.sessions import SessionInfo
from exagent.values.text import name

REMARKS_SHOWN = 50


def default_prompt(session: SessionInfo[Any]) -> str:
    names = ", ".join(each.name for each in session.participants)
    # As JSON, so that no remark can pass for another participant's.
    said = [as_text({each.by: text_of(each.content)}) for each in session.remarks[-REMARKS_SHOWN:]]
    return "\n".join(
        [
            f"You are {session.current}, in a session of {names}. It is your turn.",
            f"The shared state: {as_text(normalise(session.state))}",
            *(["What was said lately, oldest first:", *said] if said else []),
        ]
    )


@frozen
class Participant:
    """A member of a session: a person, given by name, or an agent or a flow."""

    who: str | AgentOrFlow[Any]
    name: str = field(kw_only=True)
    initiative: float = field(default=0, kw_only=True)
    prompt: Callable[[SessionInfo[Any]], Any] = field(default=default_prompt, kw_only=True)
    """Returns an agent's input for its turn."""
    apply: Callable[[Any, Any], Any] | None = field(default=None, kw_only=True)
    """Takes the shared state and the agent's output, and changes or returns the state."""
    handoff: Callable[[Any], str | None] | None = field(default=None, kw_only=True)
    """Takes the agent's output, and may return the name of who comes next."""

    @name.default
    def _own_name(self) -> str:
        if not isinstance(self.who, str | AgentOrFlow):
            raise InvalidInput(f"A participant is a name, an agent or a flow, not {self.who!r}.")
        return self.who if isinstance(self.who, str) else self.who.definition[1]

    @property
    def joined(self) -> Joined:
        if type(self.initiative) not in (int, float) or not math.isfinite(self.initiative):
            raise InvalidInput(f"An initiative is a number, not {self.initiative!r}.")
        agent = None if isinstance(self.who, str) else self.who.definition[1]
        return Joined(name("A participant", self.name), agent, self.initiative)


def as_participant(who: Participant | str | AgentOrFlow[Any]) -> Participant:
    return who if isinstance(who, Participant) else Participant(who)
