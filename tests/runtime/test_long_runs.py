"""What keeps a long run going: cut results, mistakes that differ, and delegates that run out."""

import re
from contextlib import closing

import apsw
import pytest

from exagent import (
    Agent,
    Budget,
    CorruptJournal,
    DefinitionError,
    File,
    Handoff,
    Hooks,
    ModelRetry,
    Runtime,
    ToolCall,
    ToolFinished,
    UserMessage,
    tool,
)
from exagent.core.encoding import codec
from exagent.testing import FunctionModel, ScriptedModel
from tests.support import results, scripted, spy, statuses

LOG = "".join(f"line {n} é\n" for n in range(60_000))
DUMP = ToolCall("dump", id="d")


def read(**args):
    return ToolCall("read_long_result", {"call_id": "d", **args})


def dump(value=LOG, **options):
    return tool(lambda: value, name="dump", effect="read", **options)


def test_a_long_result_is_cut_before_it_is_reserved_for_and_stored_whole(rt):
    model, seen = spy([DUMP, "Ok."])
    *events, last = rt.stream(
        Agent("a", model, tools=[dump()]), "Go", budget=Budget(tokens=100_000)
    )
    shown = seen[1].messages[-1].content
    assert (last.run.output, len(shown.encode()) <= 80_000) == ("Ok.", True)
    assert (shown[:20], shown[-20:]) == (LOG[:20], LOG[-20:])
    assert [[spec.name for spec in each.tools][1:] for each in seen] == [[], ["read_long_result"]]
    assert results(rt.get(last.run.id)) == [("succeeded", LOG)]
    assert [each.result.content for each in events if isinstance(each, ToolFinished)] == [LOG]


def test_paging_gives_all_of_it_and_searching_finds_its_lines(memory_rt):
    text, pages = LOG[:20_000], []

    def page_through(request):
        if request.step > 1:
            head, _, page = request.messages[-1].content.partition("\n")
            pages.append(page)
            if (end := int(re.findall(r"\d+", head)[1])) == len(text):
                return "Ok."
        return read(offset=end if request.step > 1 else 0) if request.step else DUMP

    memory_rt.run(
        Agent("a", FunctionModel(page_through), tools=[dump(text, max_result=1000)]), "Go"
    )
    assert ("".join(pages), max(len(each.encode()) for each in pages) <= 4000) == (text, True)

    asks = [read(search="LINE 31234 "), read(search="line"), read(search="(.*"), read(offset="-8")]
    one, many, none, end = results(memory_rt.run(scripted([DUMP, asks, "Ok."], dump()), "Go"))[1:]
    assert one[1] == f"{LOG.index('line 31234')}: line 31234 é"
    assert ("Search again with offset" in many[1], none[1]) == (True, "The text does not occur.")
    assert end[1].endswith(LOG[-8:])


def test_wrong_reads_are_told_to_the_model(memory_rt):
    asks = [
        read(call_id="x"),
        read(offset=10**9),
        read(offset="a"),
        ToolCall("read_long_result", "{"),
    ]
    run = memory_rt.run(scripted([read(), DUMP, asks, "Ok."], dump()), "Go")
    assert statuses(run) == ["validation_error", "succeeded", *["validation_error"] * 4]


def test_only_what_the_hooks_left_can_be_read_even_under_strict_permissions(memory_rt):
    hooks = Hooks(after_tool=lambda result: result.content.replace("line 31234", "hidden"))
    script = [DUMP, [read(search="line 31234"), read(search="hidden")], "Ok."]
    agent = scripted(script, dump(), hooks=hooks, permissions={"*": "deny", "dump": "allow"})
    _, gone, kept = results(memory_rt.run(agent, "Go"))
    assert (gone[1], kept[1].endswith("hidden é")) == ("The text does not occur.", True)


def test_a_later_turn_can_read_it_but_no_agent_behind_a_filter(store):
    def reply(request):
        wish = {"dump": DUMP, "read": read(search="line 7 "), "go": ToolCall("transfer_to_b")}
        return wish.get(request.messages[-1].text, request.messages[-1].text[:50])

    other = Handoff(Agent("b", FunctionModel(reply)), filter=lambda _: [UserMessage("hi")])
    agent, outputs = Agent("a", FunctionModel(reply), tools=[dump()], handoffs=[other]), []
    for text in ("dump", "read", "go", "read"):
        with Runtime(store) as rt:
            outputs.append(rt.conversation(agent, "c").chat(text).output)
            assert rt.conversation(agent, "c").history()[2].content == LOG
    assert (outputs[1].endswith("line 7 é"), outputs[3].startswith("There is no tool")) == (
        True,
        True,
    )


def test_the_limit_can_be_lifted_and_files_are_not_cut(memory_rt):
    image = File(b"x" * 200_000, "image/png")
    for value, options, parts in [
        (LOG, {"max_result": None}, [LOG]),
        (["a", image], {}, ["a", image]),
    ]:
        model, seen = spy([DUMP, "Ok."])
        memory_rt.run(Agent("a", model, tools=[dump(value, **options)]), "Go")
        assert seen[1].messages[-1].parts == parts
    model, seen = spy([DUMP, "Ok."])
    memory_rt.run(Agent("a", model, tools=[dump([LOG, image])]), "Go")
    assert (len(seen[1].messages[-1].parts[0]) < 80_000, seen[1].messages[-1].parts[1]) == (
        True,
        image,
    )


@pytest.mark.parametrize(
    ("options", "misses", "status"),
    [
        ({}, "abcdefgh", "succeeded"),
        ({}, "aa", "succeeded"),
        ({}, "abaca", "failed"),
        ({}, "aa!aa", "succeeded"),
        ({"model_retries": 1}, "a", "succeeded"),
        ({"model_retries": 1}, "ab", "failed"),
        ({"model_retries": 0}, "a", "failed"),
        ({"model_retries": None}, "aaaa", "succeeded"),
    ],
)
def test_which_mistakes_end_a_run(memory_rt, options, misses, status):
    @tool(**options)
    def edit(old: str):
        if old != "!":
            raise ModelRetry("That text is not in the file.")

    script = [*(ToolCall("edit", {"old": each}) for each in misses), "Ok."]
    assert memory_rt.run(scripted(script, edit), "Go").status == status


@pytest.mark.parametrize("limit", [{"max_steps": 2}, {"budget": Budget(tool_calls=1)}])
def test_a_delegate_that_runs_out_is_reported(rt, limit):
    child = Agent("child", FunctionModel(lambda _: ToolCall("dump")), tools=[dump("x")], **limit)
    script = [ToolCall("child", {"prompt": "Go"}), "I go on."]
    run = rt.run(scripted(script, child.as_tool(on_exhausted="report")), "Go")
    assert (run.output, statuses(run)) == ("I go on.", ["failed"])
    assert "stopped before it finished" in results(run)[0][1]
    assert rt.run(scripted(script, child), "Go").status == "exhausted"


def test_the_budget_of_the_run_still_stops_it(memory_rt):
    child = Agent("child", ScriptedModel([ToolCall("dump"), "Ok."]), tools=[dump("x")])
    agent = scripted([ToolCall("child", {"prompt": "Go"})], child.as_tool(on_exhausted="report"))
    run = memory_rt.run(agent, "Go", budget=Budget(steps=2))
    assert (run.reason, run.nodes[1].status) == ("step_budget", "exhausted")


@pytest.mark.parametrize(
    "make",
    [
        lambda: dump(max_result=0),
        lambda: dump(max_result="1k"),
        lambda: dump(model_retries=-1),
        lambda: dump(final=True, background=True),
        lambda: scripted([]).as_tool(on_exhausted="raise"),
        lambda: scripted([]).as_tool(effect="write"),
    ],
)
def test_wrong_options_are_refused(make):
    with pytest.raises(DefinitionError):
        make()


def test_a_long_run_is_folded_once_but_verified_each_time(tmp_path, monkeypatch):
    step, gate = tool(lambda n: n, name="step"), tool(lambda: 1, name="gate", approval=True)
    script = [*(ToolCall("step", {"n": n}) for n in range(110)), ToolCall("gate"), "Done."]
    agent = Agent("agent", ScriptedModel(script), tools=[step, gate], max_steps=None)
    with Runtime(path := tmp_path / "runs.db") as owner, Runtime(path) as reader:
        (request,) = owner.run(agent, "Go", id="r").pending
        assert reader.get("r").pending == (request,)
        owner.approve(request.id, by="ann")
        finished, decoded, decode = owner.resume("r"), [], codec.decode
        monkeypatch.setattr(codec, "decode", lambda *it: decoded.append(it) or decode(*it))
        assert reader.get("r") == finished
        assert 0 < len(decoded) < 10
        with closing(apsw.Connection(str(path))) as db:
            db.execute("UPDATE commits SET bytes = zeroblob(length(bytes)) WHERE revision = 5")
        with pytest.raises(CorruptJournal):
            reader.get("r")
