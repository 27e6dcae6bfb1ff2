"""Journals that break each check of the auditor, beside the nearest ones that do not."""

from functools import partial
from unittest.mock import patch

import pytest
from attrs import evolve
from rpds import HashTrieMap

from exagent.core.audit.auditor import Auditor, check_live
from exagent.core.reduce import reduce
from exagent.core.types import events as e
from exagent.core.types.agenda import BLANK
from exagent.core.types.ledger import Amount
from exagent.core.types.results import Asked, Crashed, Lost, Refused, Responded, Returned
from exagent.core.types.verdicts import Answer, Approve, Deny, Landed, NotLanded
from exagent.values.errors import InvariantViolated
from exagent.values.log import Log
from exagent.values.messages import ModelResponse, ToolCall, ToolResult
from exagent.values.runs import Question

BYTES, SLOT, NODE, CLOSING = 10**6, 1000, 2256, 2048
HOLD, COST = Amount(slots=1, effects=1, picodollars=5), Amount(effects=1, picodollars=5)
CLAIM, TICK, RETRY = e.Claimed("first", 100, False), e.Tick(0, None), e.Retried("ops")
HALT, FAIL = e.Halted("cancelled", "cancelled", ""), e.Stopped("failed")
PAY, PAY_AGAIN = e.Intent(0, 1, "write", HOLD), e.Intent(0, 2, "write", HOLD)
ASK_MODEL = e.ModelIntent(0, 1, "read", Amount(slots=1, steps=1), "m", None, None, None)
ARGS, NO = {"to": {"bank": "a", "number": 1}}, Refused("failed", "no")


@pytest.fixture(autouse=True)
def any_intent_is_folded(monkeypatch):
    monkeypatch.setattr("exagent.core.folding.job_events._may_start", lambda *_: True)


def unfolded(event):
    """An event that `reduce` would refuse, with a fold that lets it by."""
    return event, lambda state, event: state


def misfolded(event, node=None, job=None, **changes):
    """An event with a fold that changes these fields of the state, of some nodes and some jobs."""

    def changed(items, by_id):
        return items.update({id: evolve(items[id], **by_id[id]) for id in by_id or ()})

    def fold(state, event):
        state = reduce(state, event)
        state = evolve(state, nodes=changed(state.nodes, node), jobs=changed(state.jobs, job))
        return evolve(state, **changes)

    return event, fold


def audit(journal, auditor=None):
    auditor = auditor or Auditor()
    for each in journal:
        event, fold = each if isinstance(each, tuple) else (each, reduce)
        with patch("exagent.core.audit.auditor.reduce", fold):
            auditor.commit([event])
    return auditor


def finding(check, *args, **options):
    try:
        check(*args, **options)
    except InvariantViolated as error:
        return str(error)
    return None


def at_the_end(journal):
    """What the audit says of the last event. It must accept all the others."""
    return finding(audit, journal[-1:], audit(journal[:-1]))


def cases(by_finding):
    """Each finding, or None for none, with the journals that lead to it."""
    rows = [
        pytest.param(journal, found, id=f"{found} {number}")
        for found, journals in by_finding.items()
        for number, journal in enumerate(journals)
    ]
    return pytest.mark.parametrize(("journal", "found"), rows)


def opened(node, parent, kind="tool", **fields):
    name = "pay" if kind == "tool" else kind
    return evolve(e.Opened(node, parent, kind, name, ARGS, {}, None, []), **fields)


def run(kind, deadline=None, **fields):
    created = e.Created("run", "life", None, deadline, BYTES, SLOT)
    return [created, opened(0, None, kind, **fields), CLAIM]


def checked(contract="v1", job=0, gated=False, **fields):
    return evolve(e.Checked(job, contract, None, gated, False), **fields)


def tool(**fields):
    return [*run("tool", **fields), checked()]


def fan(**fields):
    """Nodes 1 and 2 are tools, with jobs 0 and 1."""
    tools = [opened(1, 0), opened(2, 0), checked(), checked(job=1)]
    return [*run("parallel", **fields), e.Shaped("parallel", []), *tools]


def outcome(result, job=0, cost=COST):
    return e.Outcome(job, 1, result, cost)


def asked(kind, verdict, request="r", job=0, deep=None, **fields):
    raised = e.Raised(job, request, kind, "", **fields)
    return [raised, e.Decided(job, request, verdict, "ops", deep=deep)]


def failed(node):
    return e.Failed(node, "error", "")


limited = partial(e.Limited, node=0, limits={}, giver="operator")
approval = partial(asked, "approval")
TOOL, AGENT, OTHER = tool(), run("agent"), evolve(PAY, job=1)
WAITING, UNKNOWN = [*TOOL, PAY, e.Waited(0)], [*TOOL, PAY, outcome(Lost(ended=False))]
CRASH, SHOW = outcome(Crashed("reset", ended=True)), e.Raised(0, "shown", "uncertain", "")
SUCCEEDED = [*TOOL, PAY, outcome(Returned(1)), e.Succeeded(0), e.Stopped("succeeded")]


@cases({
    None: [
        [*tool(deadline=1), PAY],
        [*tool(deadline=50), e.Tick(49, None), PAY],
        [*tool(deadline=50), limited(deadline=50)],
        [*TOOL, limited(deadline=50), e.Tick(49, None), PAY],
        [*TOOL, PAY, HALT, outcome(Returned(1))],
        [*TOOL, e.Stopped("exhausted"), CLAIM, PAY],
        [*WAITING, opened(1, 0, job=0, key="child"), e.Draining(0), e.Resumed(0)],
        [*UNKNOWN, e.Stopped("uncertain")],
        [*UNKNOWN, SHOW, FAIL],
        [*SUCCEEDED, TICK],
    ],
    "final: an effect was admitted after the deadline": [
        [*tool(deadline=0), PAY],
        [*tool(deadline=50), e.Tick(50, None), PAY],
        [*tool(deadline=50), limited(), e.Tick(51, None), PAY],
        [*tool(deadline=90), limited(deadline=50), e.Tick(50, None), PAY],
    ],
    "narrowing: the deadline was put off": [[*tool(deadline=50), limited(deadline=51)]],
    "final: an effect came after a halt": [
        [*TOOL, HALT, PAY],
        [*TOOL, FAIL, unfolded(PAY)],
        [*WAITING, HALT, unfolded(e.Resumed(0))],
    ],
    "final: node 0 admitted while it drained": [
        [*fan(), e.Draining(0), PAY],
        [*run("map"), opened(1, 0, "map"), opened(2, 1), checked(), e.Draining(0), PAY],
    ],
    "final: job 0 is not shown": [
        [*UNKNOWN, FAIL],
        [*fan(), PAY, CRASH, evolve(SHOW, job=1), e.Stopped("cancelled")],
    ],
    "final: the run has changed its end": [
        [*SUCCEEDED, misfolded(TICK, status="failed")],
        [*TOOL, FAIL, misfolded(TICK, status="ready")],
        [*TOOL, e.Stopped("cancelled"), misfolded(TICK, status="running")],
    ],
})  # fmt: skip
def test_nothing_follows_a_deadline_a_halt_or_an_end(journal, found):
    assert at_the_end(journal) == found


ONE_AT_ONCE = [*fan(limits={"concurrency": 1}), PAY, e.Waited(0), OTHER]
TIMED = [*tool(limits={"seconds": 40}), e.Tick(0, 130), e.Tick(0, 120), e.Recovered("next", 5, 9)]


@cases({
    None: [
        [*tool(limits={"effects": 0}), e.Extended({"effects": 1}, "ops"), PAY],
        [*ONE_AT_ONCE, outcome(NO, job=1), e.Resumed(0), outcome(NO)],
        [*WAITING, outcome(NO), PAY_AGAIN, e.Outcome(0, 2, NO, Amount())],
        [*TIMED, e.Tick(0, 6), PAY],
        [*UNKNOWN, e.Late(0, 1, NO, Amount(picodollars=1))],
        [*TOOL, limited(byte_limit=BYTES - 1), e.Extended({"bytes": BYTES + 1}, "ops")],
    ],
    "ceiling: effects came to 1 of 0": [[*TOOL, limited(limits={"effects": 0}), PAY]],
    "ceiling: concurrency came to 2 of 1": [[*ONE_AT_ONCE, e.Resumed(0)]],
    "ceiling: seconds came to 41 of 40": [[*TIMED, e.Tick(0, 7), PAY]],
    "ceiling: node 0 is too wide": [[*fan(width=1), PAY, OTHER]],
    "narrowing: the bytes have risen": [[*TOOL, limited(byte_limit=BYTES + 1)]],
    "counted-once: time is wrong": [[*TOOL, misfolded(e.Tick(0, 130), active_ms=31)]],
    "counted-once: node 0 is folded wrongly": [
        [*fan(), misfolded(PAY, node={0: {"reserved": Amount()}})],
        [*fan(), misfolded(opened(3, 0), node={0: {"spent": COST}})],
    ],
    "no-invention: job 0 has had a refund": [
        [*TOOL, PAY, outcome(NO, cost=Amount(picodollars=-1))],
        [*UNKNOWN, e.Late(0, 1, NO, Amount(picodollars=-1))],
    ],
    "no-invention: a lost attempt of job 0 was refunded": [
        [*TOOL, PAY, outcome(Lost(ended=True), cost=Amount())]
    ],
})  # fmt: skip
def test_the_ledger_and_the_clock_keep_within_their_limits(journal, found):
    assert at_the_end(journal) == found


QUESTION = Asked(Question("Which?"))
VERIFYING = [*AGENT, ASK_MODEL, outcome(Responded(ModelResponse("Done."))), OTHER]
ANSWERED = [*VERIFYING, outcome(QUESTION, job=1), *asked("question", Answer(1), job=1)]


@cases({
    None: [
        [*UNKNOWN, e.Late(0, 1, NO, Amount()), PAY_AGAIN],
        [*UNKNOWN, *asked("uncertain", NotLanded(force=True)), PAY_AGAIN],
        [*ANSWERED, evolve(OTHER, attempt=2)],
    ],
    "at-most-once: job 0 was attempted again while it was unknown": [
        [*UNKNOWN, unfolded(PAY_AGAIN)],
        [*UNKNOWN, *asked("uncertain", NotLanded(), disputed=1), PAY_AGAIN],
        [*UNKNOWN, *asked("diverged", Answer(1)), unfolded(PAY_AGAIN)],
    ],
    "at-most-once: job 0 was attempted after it had landed": [
        [*UNKNOWN, e.Late(0, 1, Returned(1), Amount()), unfolded(PAY_AGAIN)],
        [*UNKNOWN, *asked("uncertain", Landed(1)), unfolded(PAY_AGAIN)],
        [*TOOL, PAY, outcome(QUESTION), *asked("question", Answer(1)), unfolded(PAY_AGAIN)],
    ],
    "at-most-once: NOT_DONE was accepted of an attempt that still runs": [
        [*UNKNOWN, *asked("uncertain", NotLanded())]
    ],
})  # fmt: skip
def test_news_and_rulings_decide_whether_a_write_may_be_made_again(journal, found):
    assert at_the_end(journal) == found


GATED = [*run("tool"), checked(gated=True)]
APPROVED, (RAISED, APPROVE) = [*GATED, *approval(Approve())], approval(Approve())
EDIT, MERGED = {"to": {"number": 2}}, {"to": {"bank": "a", "number": 2}}
ELSEWHERE = {"to": {"bank": "b", "number": 2}}
CHANGED = [*GATED, RAISED, checked("v2")]
DELEGATE = opened(1, 0, "agent", job=0, source="argument", input=None)


def edit(deep):
    return approval(Approve(EDIT), deep=deep)[1]


@cases({
    None: [
        [*APPROVED, checked(gated=True), PAY],
        [*APPROVED, DELEGATE],
        [*APPROVED, checked("v2"), *approval(Approve(), "other"), checked(), PAY],
        [*APPROVED, PAY, CRASH, checked("v2"), e.ReconcileIntent(0, 2, "read", HOLD, True)],
        [*APPROVED, PAY, misfolded(TICK, job={0: {"checked": None}}), opened(1, 0, job=0)],
        [*tool(rules=[["pay", "ask"]]), RAISED, APPROVE, PAY],
        [*tool(rules=[["look", "deny"]]), PAY],
        [*GATED, RAISED, edit(deep=True), checked(given=MERGED), PAY],
        [*GATED, RAISED, edit(deep=None), checked(given=ELSEWHERE), PAY],
        [*CHANGED, edit(deep=None), checked("v2"), PAY],
        [*AGENT, *approval(Approve()), ASK_MODEL],
    ],
    "narrowing: pay ran though it is denied": [
        [*fan(rules=[["p*", "deny"]]), PAY],
        [*tool(rules=[["pay", "deny"]]), RAISED, APPROVE, DELEGATE],
    ],
    "approved: pay ran unapproved": [
        [*GATED, PAY],
        [*GATED, checked(), DELEGATE],
        [*tool(rules=[["pay", "ask"]]), PAY],
        [*TOOL, RAISED, unfolded(PAY)],
        [*APPROVED, checked("v2"), PAY],
        [*APPROVED, checked(args={"fee": 1}), PAY],
        [*APPROVED, *approval(Deny(), "other"), unfolded(PAY)],
        [*CHANGED, APPROVE, PAY],
        [*CHANGED, edit(deep=True), checked("v2", given=MERGED), PAY],
        [*GATED, RAISED, edit(deep=True), checked(given=ELSEWHERE), PAY],
    ],
})  # fmt: skip
def test_a_call_runs_only_as_it_was_permitted_and_approved(journal, found):
    assert at_the_end(journal) == found


ORPHAN = {0: {"history": Log([ToolResult("a", "pay", "succeeded", 1)])}}
REFUSED, ASK_AGAIN = [*AGENT, ASK_MODEL, outcome(NO)], evolve(ASK_MODEL, attempt=2)
CALLING = [*AGENT, ASK_MODEL, outcome(Responded(ModelResponse(calls=(ToolCall("pay"),))))]
CALLING += [checked(job=1), OTHER, evolve(CRASH, job=1)]


@cases({
    None: [
        [*REFUSED, misfolded(TICK, node=ORPHAN), ASK_AGAIN],
        [*CALLING, e.ReconcileIntent(1, 2, "read", HOLD, True)],
    ],
    "paired: the result a has no call": [
        [*AGENT, misfolded(TICK, node=ORPHAN), ASK_MODEL],
        [*REFUSED, misfolded(opened(1, 0, "agent"), node={1: ORPHAN[0]}), evolve(ASK_MODEL, job=1)],
        [*REFUSED, failed(0), FAIL, misfolded(RETRY, node=ORPHAN), CLAIM, ASK_AGAIN],
    ],
})  # fmt: skip
def test_a_message_is_checked_when_it_is_first_sent_and_again_after_a_retry(journal, found):
    assert at_the_end(journal) == found


HALF_DONE = [*fan(), OTHER, outcome(Returned(1), job=1), e.Succeeded(2), PAY, CRASH, SHOW]
FAILED = [*HALF_DONE, e.Closed(0, "unknown"), failed(1), failed(0), FAIL]


@cases({
    None: [
        [*FAILED, RETRY, CLAIM, e.Decided(0, "shown", NotLanded(), "ops")],
        [*TOOL, e.Closed(0, "failed"), failed(0), FAIL, RETRY, CLAIM, checked(), PAY],
    ],
    "final: a retry reopened a run that had ended for good": [
        [*TOOL, unfolded(RETRY)],
        [*SUCCEEDED, unfolded(RETRY)],
        [*TOOL, HALT, FAIL, unfolded(RETRY)],
        [*FAILED, e.Sealed("ops"), unfolded(RETRY)],
    ],
    "final: a retry reopened node 2": [
        [*FAILED, misfolded(RETRY, node={2: {"status": "open"}})],
        [*FAILED, misfolded(RETRY, node={2: {"output": 2}})],
    ],
    "counted-once: node 2 is folded wrongly": [
        [*FAILED, misfolded(RETRY, node={2: {"spent": Amount()}})]
    ],
    "no-invention: a retry forgot that job 0 is unknown": [
        [*FAILED, misfolded(RETRY, job={0: {"doubts": ()}})],
        [*FAILED, misfolded(RETRY, jobs=HashTrieMap())],
    ],
})  # fmt: skip
def test_a_retry_undoes_only_failures_and_forgets_no_doubt(journal, found):
    assert at_the_end(journal) == found


def room(for_job=0, for_nodes=NODE, free=CLOSING):
    reserved = for_job + for_nodes
    job = {0: {"reserved_bytes": for_job}}
    return misfolded(TICK, job=job, reserved_bytes=reserved, bytes=BYTES - reserved - free)


@cases({
    None: [
        [*TOOL, room()],
        [*WAITING, room()],
        [*TOOL, PAY, room(SLOT + 1)],
        [*TOOL, FAIL, room(free=0)],
    ],
    "closable: job 0 has no room for its result": [[*TOOL, PAY, room(SLOT)]],
    "closable: the reserves are wrong": [[*TOOL, room(for_nodes=NODE + by)] for by in (-1, 1)],
    f"closable: closing needs {BYTES + 1} bytes": [
        [*TOOL, room(free=CLOSING - 1)],
        [*TOOL, FAIL, room(free=-1)],
    ],
})  # fmt: skip
def test_a_run_keeps_the_room_to_close(journal, found):
    assert at_the_end(journal) == found


@cases({
    None: [fan(), HALF_DONE, FAILED],
    "counted-once: node 0 miscounts its children": [
        [*HALF_DONE, misfolded(TICK, node={0: {"open_children": count}})] for count in (0, 2)
    ],
    "narrowing: node 2 is folded wrongly": [[*fan(), misfolded(TICK, node={2: {"width": 1}})]],
})  # fmt: skip
def test_finishing_looks_at_the_nodes_that_no_event_was_about(journal, found):
    assert finding(audit(journal).finish) == found


def test_a_copy_goes_on_without_changing_the_original():
    original = audit(GATED)
    other = original.copy()
    audit([RAISED], original)
    audit([checked("v2"), RAISED, APPROVE, PAY, outcome(Returned(1))], other)
    audit([APPROVE, PAY], original.copy())
    assert finding(audit, [unfolded(PAY)], original) == "approved: pay ran unapproved"

    original = audit(AGENT)
    audit([ASK_MODEL], original.copy())
    journal = [misfolded(TICK, node=ORPHAN), ASK_MODEL]
    assert finding(audit, journal, original) == "paired: the result a has no call"


@pytest.mark.parametrize(
    ("last", "agenda", "computes", "alarm", "is_live"),
    [
        (TICK, None, False, None, False),
        (PAY, None, False, None, True),
        (e.Stopped("ready"), None, False, None, True),
        (TICK, None, True, None, True),
        (TICK, None, False, 49, True),
        (TICK, None, False, 50, False),
        (TICK, BLANK, False, 50, False),
        (TICK, BLANK.with_sleeper(0, 60, backs_off=False), False, 50, True),
        (TICK, BLANK.with_sleeper(0, 60, backs_off=False), False, None, False),
    ],
)
def test_an_owner_waits_for_more_than_the_deadline(last, agenda, computes, alarm, is_live):
    state = evolve(audit([*tool(deadline=50), last]).state, agenda=agenda)
    found = finding(check_live, state, computes=computes, alarm=alarm)
    assert found == (None if is_live else "live: nothing is in flight, due or awaited")
