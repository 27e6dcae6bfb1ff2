"""A driver small enough to read, which takes one observation at a time from a test."""

import attrs
from rpds import HashTrieMap, HashTrieSet

from exagent.core import (
    EMPTY,
    Amount,
    Auditor,
    Claim,
    Decide,
    Finished,
    ModelPolicy,
    ModelResponse,
    NodePolicy,
    Responded,
    Start,
    Time,
    ToolCall,
    transition,
    view,
)
from exagent.values.log import Log


def rebuilt(value):
    """An equal value that shares no object with this one, as a snapshot would give."""
    if attrs.has(kind := type(value)):
        return kind(**{f.alias: rebuilt(getattr(value, f.name)) for f in attrs.fields(kind)})
    if isinstance(value, dict | HashTrieMap):
        return kind({key: rebuilt(item) for key, item in value.items()})
    if hasattr(value, "_make"):
        return value._make(map(rebuilt, value))
    if isinstance(value, list | tuple | Log | HashTrieSet):
        return kind([*map(rebuilt, value)])
    return value


def decide_both_ways(state, observation, policy):
    """`transition`, which also requires that a copy of the state decides alike."""
    copy = rebuilt(state)
    assert copy == state
    decision, again = (transition(each, observation, policy) for each in (state, copy))
    assert (again.events, again.alarm) == (decision.events, decision.alarm), "equal states"
    assert (repr(again.work), again.state) == (repr(decision.work), decision.state), "equal states"
    return decision


class Driver:
    """One run of an agent with these tools. `work` is what its last decision asked for.

    `options` are further fields of the agent's `NodePolicy`.
    """

    def __init__(self, limits=None, options=None, **tools):
        self._options = options or {}
        self.state, self.now, self._auditor = EMPTY, 0, Auditor()
        self.deploy(**tools)
        about = {"id": "run", "lifetime": "0" * 24, "kind": "agent", "name": "agent"}
        self.observe(Start, owner="first", input="Go", limits=limits or {}, **about)

    def deploy(self, **tools):
        agent = NodePolicy(model=ModelPolicy(name="m"), tools=tools, **self._options)
        self.policy = {("agent", "agent"): agent}

    def observe(self, kind, /, **fields):
        """Returns the names of the events that were committed."""
        observation = kind(at=Time(wall=self.now, steady=self.now), **fields)
        events, self.work, self.alarm, self.state = decide_both_ways(
            self.state, observation, self.policy
        )
        self._auditor.commit(events)
        return [type(event).__name__ for event in events[1:]]

    def finish(self, result, used=None):
        (work,) = self.work
        return self.observe(Finished, job=work.job, attempt=work.attempt, result=result, used=used)

    def model_calls(self, tool, **args):
        response = ModelResponse(calls=(ToolCall(tool, args),))
        return self.finish(Responded(response), Amount(steps=1))

    def model_says(self, text):
        return self.finish(Responded(ModelResponse(text)), Amount(steps=1))

    def decide(self, verdict):
        (request,) = self.run.pending
        return self.observe(Decide, request=request.id, verdict=verdict, by="ops")

    def claim(self, **fields):
        return self.observe(Claim, owner=f"owner {self.state.fence + 1}", **fields)

    @property
    def run(self):
        return view(self.state)

    @property
    def phase(self):
        """The phase of the agent's one present job."""
        (job,) = self.state.batch(self.state.root)
        return job.phase
