"""The cases of `bench.wide` for handoffs, state, histories and their like."""

from collections.abc import Callable

from exagent import Agent, Context, Runtime, Tool, ToolCall, Toolset, tool
from exagent.testing import FunctionModel, ScriptedModel, replay

Timed = Callable[[], object]


def agent_of(turns: int, call: Callable[[int], ToolCall], **options: object) -> Agent:
    script = [*map(call, range(turns)), "Done."]
    return Agent("a", ScriptedModel(script), max_steps=None, no_progress=None, **options)


def importing(rt: Runtime, count: int) -> Timed:
    history = [{"role": ("user", "assistant")[n % 2], "content": "x" * 200} for n in range(count)]
    return lambda: rt.run(Agent("a", ScriptedModel(["Done."])), "Go", history=history).output


def handing_off(rt: Runtime, count: int) -> Timed:
    back = FunctionModel(lambda _: ToolCall("transfer_to_a"))
    other = Agent("b", back, handoffs=[lambda: first], max_steps=None)
    first = agent_of(count // 2, lambda _: ToolCall("transfer_to_b"), handoffs=[other])
    return lambda: rt.run(first, "Go").output


def note(ctx: Context, number: int) -> None:
    ctx.state["last"] = number


def noting(turns: int) -> Agent:
    return agent_of(turns, lambda n: ToolCall("note", {"number": n}), tools=[note])


def changing_state(rt: Runtime, kilobytes: int) -> Timed:
    state = {"todo": [{"task": "x" * 80, "done": False} for _ in range(10 * kilobytes)]}
    return lambda: rt.run(noting(100), "Go", state=state).output


def listing_tools(rt: Runtime, count: int) -> Timed:
    schema = {"properties": {"number": {"type": "integer"}}}

    def tools() -> list[Tool]:
        return [Tool.from_schema(note, schema, name=f"t{n}") for n in range(count)]

    agent = agent_of(10, lambda n: ToolCall("t0", {"number": n}), tools=[Toolset(tools)])
    return lambda: rt.run(agent, "Go").output


def paging(rt: Runtime, kilobytes: int) -> Timed:
    def call(n: int) -> ToolCall:
        page = {"call_id": "d", "offset": 1000 * n, "length": 1000}
        return ToolCall("read_long_result", page) if n else ToolCall("dump", id="d")

    agent = agent_of(51, call, tools=[tool(lambda: "x" * 1000 * kilobytes, name="dump")])
    return lambda: rt.run(agent, "Go").output


def streaming_an_answer(rt: Runtime, count: int) -> Timed:
    answer = ToolCall("final_result", {"response": ["a few words"] * count})
    agent = Agent("a", ScriptedModel([answer]), output=list[str])
    return lambda: [*rt.stream(agent, "Go")]


def in_the_background(rt: Runtime, count: int) -> Timed:
    def reply(request):
        text = request.messages[-1].text
        return ToolCall("note", {"number": int(text)}) if text.isdigit() else "Done."

    chat = rt.conversation(Agent("a", FunctionModel(reply), tools=[tool(note, background=True)]))
    return lambda: [(chat.chat(str(n)), chat.resume()) for n in range(count)]


def replaying(rt: Runtime, turns: int) -> Timed:
    run = rt.run(agent := noting(turns), "Go")
    return lambda: replay(run, agent).output


CASES = {
    "`history=` of {} messages": (1000, importing),
    "{} handoffs": (100, handing_off),
    "100 changes of a state of {} KB": (10, changing_state),
    "10 turns with {} tools made from schemas for each": (10, listing_tools),
    "50 pages of a result of {} KB": (100, paging),
    "A stream of a typed answer of {} items": (1000, streaming_an_answer),
    "{} background calls, each with its two turns": (20, in_the_background),
    "`replay` of {} turns": (100, replaying),
}
