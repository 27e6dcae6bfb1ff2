"""A conversation with background calls and handoffs, and that as the steps of `background.pml`."""

from collections import Counter, defaultdict
from contextlib import suppress

from attrs import evolve

from exagent import Budget, Handoff, InvalidInput, ModelResponse, ToolCall, tool
from exagent.core.multi_run import conversation, errands
from exagent.core.multi_run.shared_budget import Consumed, Funded
from exagent.core.types import events
from exagent.journal.kinds import CONVERSATION, RUN
from exagent.specs.spin import ANY_VIEW, Step
from tests.simulation.talk_worlds import ChatWorld
from tests.simulation.traced_turns import committed


class ErrandWorld(ChatWorld):
    """Its limit on effects only rises, and is so tight that calls compete with turns for it."""

    actions = (
        *ChatWorld.actions,
        "chat",
        "send",
        "work",
        "transfer",
        "update_state",
        "allot",
        "allot",
    )

    def __init__(self, database, seed):
        self.effects = 1 + seed % 3
        self.approval = [True, False, lambda: self.paid.total() > 1, False][seed % 4]
        super().__init__(database, seed)
        self.budget = evolve(self.budget, effects=self.effects)
        self.options = {"history": [ModelResponse("Hello.")], "state": {"paid": []}}

    def with_more(self, agent):
        @tool(background=True, approval=self.approval)
        def pay_later(ctx, reference: str):
            self.paid[reference] += 1
            ctx.state["paid"].append(reference)

        first = evolve(agent, tools=[*agent.tools, pay_later])
        other = Handoff(evolve(first, name="other"), filter=lambda messages: messages[-3:])
        return evolve(first, handoffs=[other])

    def act(self, number, action):
        if action == "transfer":
            to = self.dice.choice(["agent", "other"])
            self.start(number, lambda rt: self.handle(rt).transfer(to, by="ops"))
        elif action == "update_state":
            change = {"note": next(self.numbers)}
            self.start(number, lambda rt: self.handle(rt).update_state(change, by="ops"))
        elif action == "allot":
            self.start(number, self.allot)
        else:
            super().act(number, action)

    async def allot(self, rt):
        for run in await rt.runs(status="exhausted"):
            if "." in run.id:
                await rt.extend(run.id, Budget(effects=run.usage.effects + 1), by="ops")

    def extend(self, number):
        super().extend(number)
        self.effects += 1 + 2 * self.is_calm
        budget = Budget(effects=self.effects)
        self.start(number, lambda rt: self.handle(rt).extend(budget, by="ops"))

    def check(self):
        super().check()
        assert self.paid.total() <= self.effects, (
            "ceiling: calls and turns have gone past the budget"
        )

    async def finish(self, rt):
        if await super().finish(rt):
            return True
        if not (await self.handle(rt).get()).run_id:
            with suppress(InvalidInput):
                await self.allot(rt)
        return False

    def judge(self, runs, events):
        super().judge(runs, events)
        self.reached.update(event.type for event in events)
        told = Counter(m.background_run for run in runs for m in run.messages if m.role == "user")
        del told[None]
        reports = {event.data["run"]: event.data for event in events if event.type == "report"}
        assert set(told.values()) <= {1}, "answered-once: an outcome was told twice"
        if all(event.type != "reset" for event in events):
            assert told.keys() == reports.keys(), "answered-once: an outcome was never told"
            changed = [row[2][0] for each in reports.values() for row in each.get("changes", ())]
            state = self.ask(lambda rt: self.handle(rt).get()).state
            assert state["paid"] == changed, "kept-once: the state lacks a change"

    async def _model(self, request):
        reply = await super()._model(request)
        roll, reference = self.dice.random(), {"reference": f"r{next(self.numbers)}"}
        if request.step or request.messages[-1].role != "user" or roll > 0.6:
            return reply
        calls = [ToolCall("pay_later", reference)] * (1 + (roll < 0.2))
        return [*calls, reply, *[ToolCall("transfer_to_other")] * (roll < 0.1)]


def background_trace(world):
    trace, calls = [], []
    states = defaultdict(lambda: RUN.empty, it=CONVERSATION.empty)
    for id, event, before, after in committed(world, states):
        steps = (
            _of_talk(event, before, after, calls)
            if id == "it"
            else _of_run(event, before, after, calls)
        )
        trace += steps
    return trace


def _of_talk(event, before, after, calls):
    queued = sum(after.run_of(id) is None for id in after.outcomes)
    view = (after.budget.left.get("effects", 0) * 100 + queued) * 10 + bool(after.run)
    match event:
        case Funded() if more := event.limits["effects"] - before.budget.funds.limits.get(
            "effects", 0
        ):
            return [Step("Fund", more, view)]
        case conversation.TurnOpened(message):
            return [
                Step("Tell", calls.index(message), view)
                if message in calls
                else Step("Ask", 0, view)
            ]
        case Consumed() if before.resets:
            return [Step("Consume", 0, ANY_VIEW), Step("Forget", 0, view)]
        case Consumed():
            return [Step("Consume", 0, view)]
        case conversation.Reset() if not before.run:
            return [Step("Forget", 0, view)]
        case errands.Detached():
            calls.append(event.run)
            return [Step("DetachAlone" if event.needs.is_alone else "Detach", len(calls) - 1, view)]
    action = ACTIONS.get(type(event))
    return [Step(action, calls.index(event.run), view)] if action else []


ACTIONS = {
    errands.Launched: "Launch",
    errands.Allotted: "Allot",
    errands.Reported: "Report",
}


def _of_run(event, before, after, calls):
    """An effect counts when it is charged."""
    is_charged = isinstance(event, events.Outcome) and event.cost.effects
    if after.id not in calls:
        return [Step("Pay")] if is_charged else []
    number = calls.index(after.id)
    if isinstance(event, events.Extended):
        return [Step("Extend", number, event.limits["effects"])]
    actions = {
        "Create": isinstance(event, events.Created),
        "Work": is_charged,
        "End": after.is_over and not before.is_over,
        "Deliver": isinstance(event, events.Delivered),
    }
    return [Step(action, number) for action, has_happened in actions.items() if has_happened]
