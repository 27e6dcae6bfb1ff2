"""A runtime with one of each thing that can need attention, with given text in every field."""

from typing import Literal

from pydantic import BaseModel, Field

from exagent import (
    Agent,
    Approval,
    Budget,
    ModelError,
    NeedsHuman,
    Price,
    ToolCall,
    tool,
)
from exagent.testing import FunctionModel, ScriptedModel
from exagent.web.pages import stops


class Office:
    """Its runs' ids are their kinds, followed by the text."""

    def __init__(self, rt, text=""):
        self.rt, self.text, self.bank = rt, text, []
        self.is_broken = True
        words = f"Words{text}"

        class Address(BaseModel):
            street: str = Field(description=words)
            kind: Literal["home", words] = "home"

        def pay(cents: int, to: Address, extra: dict[str, str]) -> str:
            self.bank.append((cents, to.street))
            return words

        @tool
        def send(note: str) -> str:
            raise TimeoutError(words)

        @tool(effect="read")
        def ask() -> str:
            raise NeedsHuman(words, options=[words, {words: 2}], risk=words, action=[words])

        def fail(request):
            if self.is_broken:
                raise ModelError(words)
            return "Mended."

        def agent(*script, tools=()):
            return Agent("agent", ScriptedModel([*script, words], price=Price(1, 5)), tools=tools)

        pay.__doc__ = words
        policy = Approval(summary=lambda cents: f"Pay {cents}{text}")
        call = ToolCall("pay", {"cents": 500, "to": {"street": words}, "extra": {words: words}})
        helper = Agent("helper", agent().models[0]).as_tool()
        first = [words, ToolCall("helper", {"prompt": words}), ToolCall(words, words)]
        self.agents = {
            "approval": agent(first, [words, call], tools=[tool(pay, approval=policy), helper]),
            "question": agent(ToolCall("ask"), tools=[ask]),
            "uncertain": agent(ToolCall("send", {"note": words}), tools=[send]),
            "exhausted": agent(),
            "failed": Agent("agent", FunctionModel(fail, price=Price(1, 5))),
        }
        rt.set_account(account := f"account{text}", Budget(usd=100), per="day", by=words)
        shared = {"context": {words: words}, "labels": {"user": words}, "accounts": [account]}
        for kind, each in self.agents.items():
            budget = Budget(steps=0) if kind == "exhausted" else None
            rt.run(each, words, id=kind + text, budget=budget, **shared)
        self.chat = rt.conversation(self.agents["approval"], f"chat{text}", **shared)
        rt.deny(self.chat.chat(words).pending[0].id, by=words, reason=words)
        self.turn = self.chat.resume().id

    def item(self, kind):
        (item,) = self.rt.attention(kind + self.text)
        return item

    def stop(self, kind):
        """What a form names a stop by."""
        return stops.name_of(self.item(kind))

    def pages(self):
        """Each page of the console, as its path and its query."""
        requests = [("request", {"id": each.id}) for each in self.rt.pending()]
        runs = [("run", {"id": each.id}) for each in self.rt.runs()]
        return [
            *[(each, {}) for each in ("", "runs", "spend", "processes")],
            *requests,
            *runs,
            ("run", {"id": self.turn, "node": 1}),
            ("conversation", {"id": self.chat.id}),
        ]
