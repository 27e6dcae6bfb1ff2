"""A conversation and the runs of its turns, told as the steps of `turns.pml`."""

from collections import defaultdict

from exagent.core.multi_run import conversation
from exagent.core.multi_run.shared_budget import Consumed
from exagent.core.types import events
from exagent.journal.kinds import CONVERSATION, RUN
from exagent.specs.spin import Step
from exagent.testing.simulation.story import events_of


def turns_trace(world):
    """The world's messages have their ids for text."""
    trace, messages, turns = [], [], []
    states = defaultdict(lambda: RUN.empty, it=CONVERSATION.empty)
    for id, event, before, after in committed(world, states):
        talk = states["it"]
        view = (talk.count * 1000 + len(talk.queue)) * 10 + bool(talk.run)
        match event:
            case conversation.Due():  # Only now does a message that was sent for later count.
                messages.append(event.message)
                trace.append(Step("Queue", messages.index(event.message), view))
            case conversation.Queued(at=None):
                messages.append(event.id)
                trace.append(
                    Step("Steer" if event.steers else "Queue", messages.index(event.id), view)
                )
            case conversation.TurnOpened():
                turns.append(event.run)
                trace.append(Step("Open", messages.index(event.message), view))
            case Consumed():
                trace.append(Step("Consume", turns.index(event.run), view))
            case events.Opened():
                trace.append(Step("Create", turns.index(id), messages.index(event.input)))
            case events.Heard():
                heard = (messages.index(each.content) for each in before.root.inbox)
                trace += [Step("Hear", each, turns.index(id)) for each in heard]
            case events.Stopped(status="failed" | "succeeded" | "cancelled"):
                trace.append(Step("Fail" if after.may_retry else "End", turns.index(id)))
            case events.Retried():
                trace.append(Step("Retry", turns.index(id)))
            case events.Sealed() if before.may_retry:
                trace.append(Step("Seal", turns.index(id)))
    return trace


def committed(world, states):
    for _, what, _, facts in world.notes:
        if what == "stored" and facts["reply"] == "committed":
            id = facts["append"].key.id
            kind = CONVERSATION if id == "it" else RUN
            for event in events_of(facts["append"]):
                before = states[id]
                states[id] = kind.fold(before, [event])
                yield id, event, before, states[id]
