"""The audit's books as units, and its independence of the code that it checks."""

import sys
from pathlib import Path

import pytest
from attrs import evolve

import exagent
from exagent.core.audit.attempts import Attempts, Unknown
from exagent.core.audit.auditor import Auditor, check_live
from exagent.core.audit.budgets import NOTHING, Budgets
from exagent.core.audit.consents import Consent, about_to_run
from exagent.core.audit.pairs import check_pairs
from exagent.core.encoding.codec import decode
from exagent.core.types import events as e
from exagent.core.types import results as r
from exagent.core.types.job import ToolJob
from exagent.core.types.ledger import Amount
from exagent.core.types.node import Node
from exagent.core.types.verdicts import Landed, NotLanded
from exagent.values.messages import ModelResponse, ToolCall, ToolResult, UserMessage
from tests.core.test_audit import checked, finding, limited, opened
from tests.simulation.storms import play, sample_world

SLOT, FREED, STEP = Amount(slots=1), Amount(slots=-1), Amount(steps=1)


def tree(*nodes, max_steps=None):
    """The books of these nodes, each given as its parent and the other fields of its `Opened`."""
    books = Budgets()
    books.create(e.Created("run", "life", None, None, 0, 0, max_steps=max_steps))
    for id, (parent, fields) in enumerate(nodes):
        books.open(opened(id, parent, "agent", **fields))
    return books


@pytest.mark.parametrize("limiter", [0, 1])
@pytest.mark.parametrize(
    ("name", "two"),
    [
        ("steps", Amount(steps=2)),
        ("tool_calls", Amount(tool_calls=2)),
        ("effects", Amount(effects=2)),
        ("tokens", Amount(input_tokens=1, output_tokens=1, cached_tokens=1)),
        ("usd", Amount(picodollars=2)),
        ("concurrency", Amount(slots=2)),
    ],
)
def test_what_is_spent_held_and_asked_for_may_reach_a_limit_but_not_pass_it(name, two, limiter):
    for limit, found in [(6, None), (5, f"ceiling: {name} came to 6 of 5")]:
        books = tree((None, {}), (0, {}))
        books.lower(limited(node=limiter, limits={name: limit}))
        books.book(1, two, two)
        assert finding(books.admit, 1, two) == found


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize(("limiter", "idle", "busy"), [(0, 127, 127), (1, 10, 106)])
def test_the_root_is_charged_all_the_time_and_a_child_only_its_work(limiter, idle, busy, is_busy):
    used = busy if is_busy else idle
    for limit, found in [
        (used, None),
        (used - 1, f"ceiling: seconds came to {used} of {used - 1}"),
    ]:
        books = tree((None, {}), (0, {}))
        books.lower(limited(node=limiter, limits={"seconds": limit}))
        for ms, held in [(1, SLOT), (2, FREED), (4, SLOT), (8, FREED), (16, SLOT), (32, NOTHING)]:
            books.active_ms += ms
            books.book(1, held if is_busy or ms < 16 else NOTHING, NOTHING)
        books.active_ms += 64
        assert finding(books.admit, 1, SLOT) == found


@pytest.mark.parametrize(("width", "is_too_wide"), [(0, False), (1, True), (2, True), (3, False)])
def test_a_fan_counts_the_children_that_are_at_work(width, is_too_wide):
    books = tree((None, {}), (0, {}), (1, {}), (1, {}), (1, {}), (1, {}), (4, {}))
    for id, held in [(2, SLOT), (2, SLOT), (3, SLOT), (5, SLOT), (5, FREED)]:
        books.book(id, held, NOTHING)
    books.lower(limited(node=1, width=width))
    assert finding(books.copy().admit, 3, SLOT) is None
    assert finding(books.admit, 6, SLOT) == ("ceiling: node 1 is too wide" if is_too_wide else None)


@pytest.mark.parametrize("ended", [0, 1])
def test_nothing_is_admitted_at_or_below_a_node_that_has_ended(ended):
    books = tree((None, {}), (0, {}))
    books.set_open(ended, False)
    assert finding(books.admit, 1, SLOT) == f"final: node {ended} has ended"


GRANT = e.Extended({"steps": 5}, "ops")


def sibling(max_steps, parent=0, **fields):
    return opened(3, parent, "agent", name="aide", max_steps=max_steps, **fields)


@pytest.mark.parametrize(
    ("known", "events", "steps"),
    [
        (None, [], 3),
        (None, [GRANT], 5),
        (None, [e.Extended({"steps": 2}, "ops")], 3),
        (None, [e.Extended({"tokens": 5}, "ops"), evolve(GRANT, node=1)], 3),
        (None, [limited(node=1, max_steps=1)], 1),
        (None, [GRANT, limited(node=1, max_steps=2)], 2),
        (None, [GRANT, limited(node=1, max_steps=2), limited(node=2, max_steps=2)], 2),
        (None, [limited(node=1, max_steps=2), GRANT, sibling(2)], 5),
        (None, [GRANT, limited(node=1), limited(node=2, max_steps=1)], 5),
        (None, [GRANT, sibling(1)], 5),
        (None, [limited(node=1, max_steps=2), GRANT, sibling(1)], 2),
        ({"s/aide": 3}, [GRANT, sibling(3), sibling(None)], 5),
        ({"s/aide": 3}, [GRANT, sibling(2)], 3),
        ({"s/aide": 3}, [GRANT, sibling(2, scope="other/")], 5),
        ({"s/aide": 3}, [sibling(2), GRANT, sibling(2)], 5),
        ({"s/aide": 3}, [sibling(2), GRANT, sibling(1)], 3),
        ({"s/aide": None}, [GRANT, sibling(2)], 3),
    ],
)
def test_an_extension_lifts_max_steps_until_a_deploy_lowers_it(known, events, steps):
    root, aide = {"scope": "s/"}, {"name": "aide", "max_steps": 3}
    books = tree((None, root), (0, aide), (1, {}), max_steps=known)
    for event in events:
        {e.Extended: books.extend, e.Limited: books.lower, e.Opened: books.open}[type(event)](event)
    books.book(2, NOTHING, Amount(steps=9))
    for _ in range(steps):
        books.admit(1, STEP)
        books.book(1, Amount(steps=-1), STEP)
    books.admit(1, SLOT)
    assert finding(books.admit, 1, STEP) == "ceiling: node 1 went past max_steps"


def test_an_agent_with_no_steps_has_only_those_that_are_granted():
    books = tree((None, {"max_steps": 0}), max_steps={"agent": 2})
    assert finding(books.admit, 0, STEP) == "ceiling: node 0 went past max_steps"

    books.extend(GRANT)
    books.admit(0, STEP)
    books.open(opened(1, 0, "agent", max_steps=1))
    assert finding(books.admit, 0, STEP) == "ceiling: node 0 went past max_steps"


@pytest.mark.parametrize("name", ["max_steps", "width"])
@pytest.mark.parametrize(("old", "new"), [(2, 1), (2, 2), (2, 3), (2, None), (None, 3)])
def test_lowering_may_not_raise_max_steps_or_a_width(name, old, new):
    event = limited(**{name: new})
    found = finding(tree((None, {name: old})).lower, event)
    assert found == (f"narrowing: {event} raises a limit" if (old, new) == (2, 3) else None)


@pytest.mark.parametrize(
    ("wrong", "invariant"),
    [
        ({}, None),
        ({"limits": {"steps": 6, "usd": 2}}, "narrowing"),
        ({"max_steps": 4}, "narrowing"),
        ({"width": 4}, "narrowing"),
        ({"rules": []}, "narrowing"),
        ({"status": "failed"}, "final"),
        ({"spent": NOTHING}, "counted-once"),
        ({"reserved": NOTHING}, "counted-once"),
        ({"busy_children": 0}, "counted-once"),
    ],
)
def test_a_folded_node_must_say_what_the_books_do(wrong, invariant):
    fields = {"max_steps": 4, "width": 4, "rules": [["*", "ask"]]}
    books = tree((None, {"limits": {"steps": 5, "usd": 3, "tokens": 7}, **fields}), (0, {}))
    books.lower(limited(limits={"usd": 2, "tokens": 8, "effects": 1, "bytes": 9}, max_steps=3))
    books.lower(limited(width=2))
    books.lower(limited())
    books.extend(e.Extended({"steps": 6, "seconds": 9}, "ops"))
    books.book(1, SLOT, STEP)
    fields |= {"limits": {"steps": 6, "usd": 2, "tokens": 7, "effects": 1}, "max_steps": 3}
    fields |= {"width": 2, "spent": STEP, "reserved": SLOT, "busy_children": 1}
    node = Node(0, None, "agent", "agent", ("agent", "agent"), None, **fields | wrong)
    assert finding(books.compare, node) == (invariant and f"{invariant}: node 0 is folded wrongly")


@pytest.mark.parametrize(
    ("tool", "rulings"), [("Pay", {"ask", "allow"}), ("post", {"deny"}), ("look", {"allow"})]
)
def test_each_ancestor_rules_by_its_last_rule_that_matches(tool, rulings):
    above, own = [["*", "allow"], ["p*", "deny"], ["pay", "ask"]], [["pay", "allow"]]
    assert tree((None, {"rules": above}), (0, {"rules": own})).rulings(1, tool) == rulings


RUNNING, ENDED = Unknown(1, "write", True), Unknown(1, "write", False)
HARMLESS, SECOND = Unknown(1, "idempotent", True), Unknown(2, "write", True)
CLEAR, LANDED, HOLD = Attempts(), Attempts(has_landed=True), Amount(slots=1, effects=1)
RESPONDED, REFUSED = r.Responded(ModelResponse("")), r.Refused("failed", "no")
SILENT = [r.Lost(True), r.Crashed("", True), r.Suspended(), r.Diverged("key", None)]
SILENT += [r.Unavailable("", True, 0, sent=True)]
HAS_NOT_ACTED = [REFUSED, r.NotStarted(), r.NotFoundDone(), r.Unavailable("", True, 0, sent=False)]


def doubting(*unknown):
    return Attempts(unknown=unknown)


def intent(effect="write"):
    return e.Intent(7, 2, effect, HOLD)


def reconcile(trusted):
    return e.ReconcileIntent(7, 2, "read", HOLD, trusted)


@pytest.mark.parametrize(
    ("before", "event", "what"),
    [
        (CLEAR, intent(), None),
        (doubting(HARMLESS), intent("idempotent"), None),
        (doubting(HARMLESS), intent(), "was attempted again while it was unknown"),
        (doubting(ENDED), intent(), "was attempted again while it was unknown"),
        (
            doubting(HARMLESS, SECOND),
            intent("idempotent"),
            "was attempted again while it was unknown",
        ),
        (LANDED, intent("read"), None),
        (LANDED, intent("idempotent"), "was attempted after it had landed"),
        (doubting(ENDED), reconcile(True), None),
        (doubting(RUNNING), reconcile(False), None),
        (doubting(ENDED, SECOND), reconcile(True), "trusts a reconciler while it still runs"),
    ],
)
def test_an_attempt_may_begin_only_if_it_cannot_double_a_write(before, event, what):
    assert finding(before.after_intent, event) == (what and f"at-most-once: job 7 {what}")
    assert what or before.after_intent(event) == before._replace(flying=event)


@pytest.mark.parametrize(
    ("before", "flying", "result", "after"),
    [
        *[(CLEAR, intent(), each, doubting(Unknown(2, "write", False))) for each in SILENT],
        *[(doubting(ENDED), intent(), each, doubting(ENDED)) for each in HAS_NOT_ACTED],
        (CLEAR, intent(), r.Crashed("", False), doubting(SECOND)),
        (doubting(ENDED), intent(), r.Lost(False), doubting(ENDED, SECOND)),
        (CLEAR, intent("read"), r.Lost(False), CLEAR),
        (LANDED, intent(), r.Lost(False), LANDED),
        (doubting(ENDED), intent(), r.Omitted(None), LANDED),
        (doubting(ENDED), intent(), RESPONDED, CLEAR),
        (doubting(ENDED), reconcile(False), r.Returned(1), LANDED),
        (doubting(ENDED), reconcile(True), r.NotFoundDone(), CLEAR),
        (doubting(ENDED), reconcile(False), r.NotFoundDone(), doubting(ENDED)),
        (doubting(ENDED), reconcile(True), r.Lost(False), doubting(ENDED)),
    ],
)
def test_an_outcome_that_says_nothing_leaves_a_write_unknown(before, flying, result, after):
    outcome = e.Outcome(7, 2, result, Amount(effects=1))
    assert before._replace(flying=flying, is_waiting=True).after_outcome(flying, outcome) == after


@pytest.mark.parametrize(("effects", "is_refunded"), [(0, True), (1, False), (2, False)])
def test_a_lost_attempt_costs_at_least_what_it_held(effects, is_refunded):
    outcome = e.Outcome(7, 2, r.Lost(True), Amount(effects=effects))
    found = finding(CLEAR.after_outcome, intent(), outcome)
    assert found == ("no-invention: a lost attempt of job 7 was refunded" if is_refunded else None)


@pytest.mark.parametrize(
    ("attempt", "result", "after"),
    [
        (1, r.Returned(1), LANDED),
        (1, r.Omitted(None), LANDED),
        (1, RESPONDED, CLEAR),
        (1, REFUSED, doubting(SECOND)),
        (1, r.Lost(True), doubting(SECOND, ENDED)),
        (3, r.Returned(1), doubting(RUNNING, SECOND)),
    ],
)
def test_late_news_is_about_one_attempt_unless_that_has_succeeded(attempt, result, after):
    assert doubting(RUNNING, SECOND).after_news(e.Late(7, attempt, result, NOTHING)) == after


@pytest.mark.parametrize(
    ("before", "verdict", "after"),
    [
        (doubting(ENDED), NotLanded(), CLEAR),
        (doubting(RUNNING), NotLanded(force=True), CLEAR),
        (doubting(RUNNING), Landed(1), LANDED),
        (LANDED, NotLanded(), LANDED),
    ],
)
def test_a_ruling_ends_the_doubts_but_undoes_no_landing(before, verdict, after):
    assert before.after_ruling(verdict) == after


SHOWN = {"cents": 5, "to": {"bank": "a", "iban": {"land": "NL", "number": 1}}}
DEEP = {"to": {"iban": {"number": 2}}}


@pytest.mark.parametrize(
    ("edit", "changes", "if_deep", "if_shallow"),
    [
        (None, {}, True, True),
        (None, {"new": 1}, False, False),
        ({"cents": 3}, {"cents": 3, "new": 1}, True, True),
        ({"cents": 3}, {"cents": 4}, False, False),
        ({"cents": 3}, {"cents": 3, "to": None}, False, False),
        ({"cents": 3, "memo": None}, {"cents": 3}, False, False),
        ({"cents": 1.5}, {"cents": "1.50"}, True, True),
        ({"cents": "all"}, {"cents": "all"}, True, True),
        ({"cents": "all"}, {"cents": "half"}, False, False),
        ({"cents": {"a": 1}}, {"cents": {"a": 1, "new": 1}}, True, True),
        ({"cents": {"a": 1}}, {"cents": 1}, False, False),
        ({"cents": 1}, {"cents": {"a": 1}}, False, False),
        ({"cents": [{"a": 1}, 2]}, {"cents": [{"a": 1, "new": 1}, 2]}, True, True),
        ({"cents": [1, 2]}, {"cents": [1, 3]}, False, False),
        ({"cents": [1, 2]}, {"cents": [1]}, False, False),
        ({"cents": [1]}, {"cents": [1, 2]}, False, False),
        ({"cents": ["a"]}, {"cents": "a"}, False, False),
        ({"cents": "a"}, {"cents": ["a"]}, False, False),
        (DEEP, {"to": {"bank": "a", "iban": {"land": "NL", "number": 2}}}, True, True),
        (DEEP, {"to": {"bank": "a", "iban": {"land": "NL", "number": 3}}}, False, False),
        (DEEP, {"to": {"bank": "a", "iban": {"land": "BE", "number": 2}}}, False, True),
        (DEEP, {"to": {"bank": "b", "iban": {"land": "NL", "number": 2}}}, False, True),
    ],
)
def test_a_consent_covers_what_was_shown_as_it_was_edited(edit, changes, if_deep, if_shallow):
    for is_deep, is_covered in [(True, if_deep), (False, if_shallow)]:
        consent = Consent("v1", SHOWN, edit, is_deep)
        assert consent.covers("v1", SHOWN | changes) is is_covered
        assert not consent.covers("v2", SHOWN | changes)


@pytest.mark.parametrize(
    ("check", "call"),
    [
        (None, ("", {"a": 1})),
        (checked(), ("v1", {"a": 1})),
        (checked(args={"b": 2}), ("v1", {"a": 1, "b": 2})),
        (checked(given={}), ("v1", {})),
        (checked(given={"b": 1, "c": 1}, args={"b": 2}), ("v1", {"b": 2, "c": 1})),
    ],
)
def test_a_tool_gets_the_arguments_as_they_were_repaired_and_validated(check, call):
    assert about_to_run(ToolJob(0, 0, call=ToolCall("pay", {"a": 1}), checked=check)) == call


def calls(*ids):
    return ModelResponse(calls=tuple(ToolCall("pay", id=id) for id in ids))


USER, (A, B) = UserMessage("Go"), (ToolResult(id, "pay", "succeeded", 1) for id in "ab")


@pytest.mark.parametrize(
    ("history", "what"),
    [
        ([USER, calls("a", "b"), A, B, calls(), USER], None),
        ([USER, A], "the result a has no call"),
        ([calls("a"), A, A], "the result a has no call"),
        ([calls("a", "b"), B, A], "the result b has no call"),
        ([calls("a"), USER, A], "the calls ['a'] have no result"),
        ([calls("a"), calls("b"), B], "the calls ['a'] have no result"),
        ([calls("a", "b"), A], "the calls ['b'] have no result"),
        ([calls("a", "a"), A, A], "the ids ['a', 'a'] are not distinct"),
        ([calls("a", "")], "the ids ['a', ''] are not distinct"),
    ],
)
def test_every_call_has_one_result_right_after_it_and_in_order(history, what):
    assert finding(check_pairs, history) == (what and f"paired: {what}")


def test_the_audit_calls_nothing_of_the_core_but_the_fold():
    package, called = Path(exagent.__file__).parent, set()
    ours, audit = f"{package}/", f"{package}/core/audit/"

    def note(frame, event, _):
        if event != "call" or not frame.f_code.co_filename.startswith(ours):
            return
        caller = frame.f_back  # A library's or a generated frame in between hides nothing.
        while caller and not caller.f_code.co_filename.startswith(ours):
            caller = caller.f_back
        is_by_audit = caller and caller.f_code.co_filename.startswith(audit)
        if is_by_audit and not frame.f_code.co_filename.startswith(audit):
            called.add(frame.f_code.co_qualname)

    for seed in (6, 12, 13, 15, 19):
        commits = play(sample_world(seed), seed, steps=100).witness.commits
        batches, auditor, profile = (
            [decode(c[37:-32]) for c in commits],
            Auditor(),
            sys.getprofile(),
        )
        sys.setprofile(note)
        try:
            for batch in batches:
                auditor = auditor.copy()
                auditor.commit(batch)
                finding(check_live, auditor.state, computes=False, alarm=auditor.state.deadline)
            auditor.finish()
        finally:
            sys.setprofile(profile)
    assert called == {"reduce", "Log.__getitem__", "Log.__len__"}
