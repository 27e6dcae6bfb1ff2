"""Who takes part in a session, and how an agent takes its turn there."""

import math
from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from exagent.core.multi_run.session import Joined
from exagent.core.rules.left_out import note_about, rows_for
from exagent.core.types.job import Write
from exagent.core.types.state import State
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import declared_by
from exagent.definitions.declared import classes_in, look_up
from exagent.definitions.delegation import AgentOrFlow
from exagent.definitions.signatures import hints_of
from exagent.definitions.tree import definitions_in
from exagent.definitions.typed_values import restore
from exagent.values.errors import InvalidInput
from exagent.values.normalise import as_text, normalise, text_of
from exagent.values.sessions import SessionInfo
from exagent.values.text import name

REMARKS_SHOWN = 50
FAILED_BEFORE = "An earlier try at this turn has failed, after these calls had changed something:"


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

    def told_of(self, writes: list[Write], prompt: object) -> object:
        """An agent's prompt, with a note of the writes of its runs that have failed."""
        if not (writes and isinstance(self.who, Agent)):
            return prompt
        rows = rows_for((each.call, each.result) for each in writes if each.result)
        parts = prompt if isinstance(prompt, list | tuple) else [prompt]
        return [*parts, note_about(rows, FAILED_BEFORE)]

    def output_of(self, run: State, shown: object) -> object:
        """What `apply` and `handoff` get. Unlike `run.output`, it is whole or else refused."""
        functions = [each for each in (self.apply, self.handoff) if each]
        if isinstance(self.who, str | Agent) or not functions:
            return shown
        hints = (hint for each in functions for hint in hints_of(each)().values())
        own, below = classes_in(hints), definitions_in(self.who).values()

        def declared(name: str) -> Any:
            return declared_by(below, name) or look_up([own], name)

        return restore(run.root.output, run.root.output_types, declared)


def as_participant(who: Participant | str | AgentOrFlow[Any]) -> Participant:
    return who if isinstance(who, Participant) else Participant(who)
