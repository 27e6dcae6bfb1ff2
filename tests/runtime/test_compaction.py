from itertools import pairwise

import pytest

from exagent import (
    Agent,
    Budget,
    Compaction,
    ContextOverflow,
    ModelResponse,
    Summariser,
    ToolCall,
    Window,
    tool,
)
from exagent.core.audit.pairs import check_pairs
from exagent.testing import FunctionModel, fault_trials


@tool(effect="read")
def fetch(n: int, size: int = 10):
    return f"<{n}>" + "é" * size


def worker(requests, turns=6, calls=1, size=10, context=10**9, **options):
    async def model(request):
        check_pairs(request.messages)
        requests.append(list(request.messages))
        if sum(len(each.text) for each in request.messages) > context:
            raise ContextOverflow("too long")
        step = request.step
        batch = [ToolCall("fetch", {"n": step * calls + n, "size": size}) for n in range(calls)]
        return batch if step < turns else "done"

    return Agent("a", FunctionModel(model), tools=[fetch], **options)


def summariser(transcripts, context=10**9):
    async def model(request):
        if len(request.messages[0].content) > context:
            raise ContextOverflow("too long")
        transcripts.append(request.messages[0].content)
        return f"summary {len(transcripts)}"

    return FunctionModel(model, name="cheap")


def test_a_window_bounds_the_request_and_leaves_the_history_whole(rt):
    requests = []
    run = rt.run(worker(requests, turns=20, compaction=Window(messages=8)), "The task")
    assert (len(run.messages), max(map(len, requests))) == (42, 7)
    assert all(each[0].content == "The task" for each in requests)
    assert [each[-1] for each in requests] == list(run.messages[::2])
    unchanged = sum(a == b[: len(a)] for a, b in pairwise(requests))
    assert unchanged >= 10  # So a provider's cache serves most requests.


def test_a_window_of_tokens(rt):
    requests = []
    rt.run(worker(requests, turns=30, size=500, compaction=Window(tokens=2000)), "Go")
    sizes = [sum(len(each.text.encode()) for each in request) // 4 for request in requests]
    assert 1000 < max(sizes) <= 2000


def test_each_left_out_message_is_summarised_once_and_paid_for(rt):
    requests, transcripts = [], []
    compaction = Summariser(summariser(transcripts), messages=5)
    run = rt.run(worker(requests, compaction=compaction), "The task")
    assert [sum(f"<{n}>" in text for text in transcripts) for n in range(4)] == [1] * 4
    assert "summary 1" in transcripts[1]
    assert requests[-1][1].content.endswith(f"summary {len(transcripts)}")
    assert run.usage.steps == len(requests) + len(transcripts)
    assert "summary" not in str(run.messages)
    stopped = rt.run(worker([], compaction=compaction), "Go", budget=Budget(steps=3))
    assert (stopped.reason, stopped.usage.steps) == ("step_budget", 3)


def test_a_restart_repeats_no_summary_that_was_committed():
    for trial in fault_trials():
        requests, transcripts = [], []
        agent = worker(
            requests, turns=3, compaction=Summariser(summariser(transcripts), messages=5)
        )
        assert trial.run(agent, "Go").output == "done"
        assert len(transcripts) <= 1 + (trial.fault == "crash_before"), trial
        assert requests[-1][1].content.endswith(f"summary {len(transcripts)}")


def test_an_overflow_leaves_out_older_turns(rt):
    requests = []
    run = rt.run(worker(requests, turns=12, size=100, context=500, compaction=Window()), "Go")
    assert (run.output, run.usage.steps, len(requests) > 13) == ("done", 13, True)
    failed = rt.run(worker([], turns=12, size=100, context=500), "Go")
    assert (failed.reason, "give the agent a compaction" in failed.detail) == (
        "context_overflow",
        True,
    )


def test_a_transcript_that_overflows_the_summariser_is_shortened(rt):
    transcripts = []
    compaction = Summariser(summariser(transcripts, context=3000))
    run = rt.run(worker([], turns=4, size=5000, context=16_000, compaction=compaction), "Go")
    assert (run.output, "<0>" in transcripts[0], "left out" in transcripts[0]) == (
        "done",
        True,
        True,
    )


def test_a_task_that_is_too_long_fails_without_being_cut(rt):
    requests = []
    run = rt.run(worker(requests, context=100, compaction=Window()), "x" * 200)
    assert (run.reason, len(requests)) == ("context_overflow", 1)


@pytest.mark.parametrize(
    ("kept", "reason"), [(0, None), (2, None), (99, None), ("all", "compaction_error")]
)
def test_a_compaction_of_ones_own_cannot_part_a_call_from_its_result(rt, kept, reason):
    class Own(Compaction):
        max_messages = 2

        async def keep(self, messages):
            return kept

    assert rt.run(worker([], calls=3, compaction=Own()), "Go").reason == reason


def test_an_empty_summary_is_asked_for_again_and_a_cut_one_is_used(rt):
    replies, requests = iter([ModelResponse(" "), ModelResponse("most of it", finish="length")]), []
    compaction = Summariser(FunctionModel(lambda request: next(replies)), messages=5)
    assert rt.run(worker(requests, turns=3, compaction=compaction), "Go").output == "done"
    assert requests[-1][1].content.endswith("most of it")


def test_the_summariser_is_shown_the_arguments_of_each_call(rt):
    transcripts = []
    rt.run(worker([], compaction=Summariser(summariser(transcripts), messages=5)), "Go")
    assert 'calls fetch {"n":0' in transcripts[0].replace(": ", ":")
