"""`make mutants`: removes each invariant's guard from a copy of the code. A test must then fail.

Where `transition` decides and `reduce` checks again, both guards are removed, so that it is the
test that notices and not the second guard.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
MACHINES = "tests/simulation/test_machines.py"
SIMULATION = f"{MACHINES} -k 'seeded_storms and not with_accounts and not teams'"
EDGES = "tests/simulation/test_edges.py"
TALK = "tests/simulation/test_talk.py -k 'seeded_storms and not Errand'"
ERRANDS = "tests/simulation/test_talk.py -k 'seeded_storms and Errand'"
TEAMS = f"{MACHINES} -k with_teams"
STORY = f"{MACHINES} -k story"
COMPANY = f"{MACHINES} -k with_accounts"
TRACES = "tests/simulation/test_traces.py -k 'accepts and {}'"
BUILDING = threading.Lock()


class Mutant(NamedTuple):
    invariant: str
    guard: str
    tests: str
    edits: list[tuple[str, str, str]]
    """A file under python/exagent or a Rust file, the text to find once, and what replaces it."""


NO_RECHECK = ("core/folding/job_events.py", "if not _may_start(state, job, event):", "if False:")

MUTANTS = [
    Mutant(
        "sequence",
        "the revision and the chain are compared",
        "tests/journal/test_stores.py",
        [
            ("rust/record.rs", "self.revision.checked_add(1) != Some(commit.revision)", "false"),
            ("rust/record.rs", "link(&self.chain, commit.covered) != commit.chain", "false"),
        ],
    ),
    Mutant(
        "sequence",
        "the receipt is looked up",
        SIMULATION,
        [("journal/cas.py", "append.commit, stored)", "append.commit, None)")],
    ),
    Mutant(
        "one-owner",
        "the store checks the fence",
        "tests/journal/test_stores.py",
        [
            ("rust/record.rs", "role == Role::Owner && fence != self.fence", "false"),
            ("rust/record.rs", "if self.fence.checked_add(", "if false && self.fence.checked_add("),
        ],
    ),
    Mutant(
        "one-owner",
        "an owner commits under its own fence, and leaves when it is deposed",
        f"{MACHINES} -k successor",
        [
            ("journal/record.py", "fence or after.fence", "after.fence"),
            (
                "runtime/ownership/owner.py",
                "if record.state.owner != self.held_lease.lease.owner:",
                "if False:",
            ),
        ],
    ),
    Mutant(
        "intent-first",
        "effects wait for the acknowledgement",
        SIMULATION,
        [
            (
                "runtime/ownership/owner.py",
                "        self._sent = events\n",
                "        self._sent = events\n        self._start_work()\n",
            )
        ],
    ),
    Mutant(
        "at-most-once",
        "only an idempotent call is repeated while in doubt",
        SIMULATION,
        [("core/types/job.py", 'effect == doubt.effect == "idempotent"', "True")],
    ),
    Mutant(
        "at-most-once",
        "a reconciler is trusted only after the attempt has ended",
        SIMULATION,
        [("core/decide/tools/reconcile.py", "ended = job.unknown_ended_at", "ended = 0")],
    ),
    Mutant(
        "at-most-once",
        "a reconciler is trusted only after `settle`",
        SIMULATION,
        [("core/decide/tools/reconcile.py", " and state.now >= settled", "")],
    ),
    Mutant(
        "at-most-once",
        "all of `settle` is waited for",
        f"{EDGES} -k settle",
        [("core/decide/tools/reconcile.py", "+ tool.settle_ms +", "+ tool.settle_ms * 9 // 10 +")],
    ),
    Mutant(
        "timely",
        "an owner looks again after a lost acknowledgement",
        TRACES.format("lost_answer"),
        [
            (
                "runtime/ownership/owner.py",
                "if self._effects:  # A receipt",
                "if False:  # A receipt",
            )
        ],
    ),
    Mutant(
        "timely",
        "no call starts on a look that is older than half a lease",
        EDGES,
        [("runtime/ownership/lookout.py", "return is_leased and ", "return ")],
    ),
    Mutant(
        "timely",
        "no call starts after the deadline",
        EDGES,
        [("runtime/ownership/lookout.py", "(is_late or state.halt)", "state.halt")],
    ),
    Mutant(
        "timely",
        "a call that has waited for its thread looks again",
        EDGES,
        [("runtime/execute/tickets.py", "self._may_start(is_stale)", "self._may_start(False)")],
    ),
    Mutant(
        "at-most-once",
        "a person's NOT_DONE needs a request raised after the end",
        STORY,
        [("core/decide/guests.py", "not (pending.after_end or verdict.force)", "False")],
    ),
    Mutant(
        "no-invention",
        "a lost model call stays charged",
        SIMULATION,
        [("core/decide/outcomes.py", "ZERO if type(result) is Refused else", "ZERO if True else")],
    ),
    Mutant(
        "no-invention",
        "only a proven death ends an attempt",
        SIMULATION,
        [("core/decide/outcomes.py", "ended=job.started_by in dead", "ended=True")],
    ),
    Mutant(
        "approved",
        "a gated call asks",
        SIMULATION,
        [
            ("core/decide/tools/approval.py", '(job.gated or ruling == "ask") and', "False and"),
            NO_RECHECK,
        ],
    ),
    Mutant(
        "approved",
        "an approval is bound to its digest",
        SIMULATION,
        [("core/rules/authority.py", "approval.digest == call_digest(state, job)", "True")],
    ),
    Mutant(
        "judged",
        "a call is judged again when it is due",
        TRACES.format("repeat"),
        [("core/decide/tools/batch.py", "is_stale = tool.judges and", "is_stale = False and")],
    ),
    Mutant(
        "judged",
        "writes that are judged go one at a time",
        "tests/runtime/test_judging.py",
        [("core/decide/tools/batch.py", "if tool.judges and tool.runs_alone", "if False")],
    ),
    Mutant(
        "unrepeated",
        "a call that is identical to the previous write is not run",
        TRACES.format("repeat"),
        [("core/rules/repeats.py", "if not is_identical(earlier, job):", "if True:")],
    ),
    Mutant(
        "unrepeated",
        "a call that is identical to an unknown write waits",
        "tests/runtime/test_repeats.py",
        [("core/rules/repeats.py", 'return Repeat("unknown", earlier)', "return None")],
    ),
    Mutant(
        "unrepeated",
        "a tool that is entered again must ask for its children",
        TRACES.format("reentry"),
        [("core/rules/reentry.py", "in () if job.caught_up else", "in () if job else")],
    ),
    Mutant(
        "ordered",
        "a write waits for an attempt that has timed out",
        TRACES.format("overdue"),
        [("core/decide/tools/overdue.py", "doubt.overdue_since is not None and", "False and")],
    ),
    Mutant(
        "narrowing",
        "a redelivery does not undo an extension",
        TRACES.format("budget"),
        [("core/decide/limits.py", "state.asked if by is None else ", "")],
    ),
    Mutant(
        "ceiling",
        "admission counts open reservations",
        "tests/core/test_every_state.py -k budget",
        [
            (
                "core/decide/admission.py",
                "read(node.spent) + read(node.reserved)",
                "read(node.spent)",
            )
        ],
    ),
    Mutant(
        "ceiling",
        "a request reserves for its server-side tools",
        "tests/models/test_bills.py",
        [("core/types/policy.py", " + rates.fees if", " if")],
    ),
    Mutant(
        "at-most-once",
        "a model that writes is not asked again for a larger cap",
        "tests/models/test_caps.py",
        [("core/decide/agent/model_request.py", ' and model.effect != "write"', "")],
    ),
    Mutant(
        "counted-once",
        "an outcome is charged once",
        SIMULATION,
        [
            (
                "core/folding/job_events.py",
                "node.spent.plus(cost)",
                "node.spent.plus(cost).plus(cost)",
            )
        ],
    ),
    Mutant(
        "narrowing",
        "the original permissions still apply",
        "tests/runtime/test_authority.py",
        [
            (
                "core/rules/authority.py",
                "return node.rules, policy[node.definition].rules\n",
                "return (policy[node.definition].rules,)\n",
            )
        ],
    ),
    Mutant(
        "closable",
        "an intent reserves its slot",
        SIMULATION,
        [
            (
                "core/decide/admission.py",
                "byte_budget.needed_to_start(state, event) + more_bytes",
                "0",
            )
        ],
    ),
    Mutant(
        "paired",
        "empty and repeated call ids are replaced",
        SIMULATION,
        [
            (
                "core/folding/agent.py",
                "while not call.id or call.id in node.call_ids:",
                "while False:",
            )
        ],
    ),
    Mutant(
        "at-most-once",
        "a retry keeps what was found out after the run had failed",
        TRACES.format("retry"),
        [("core/folding/retry.py", "            jobs.succeed(job, found)\n", "")],
    ),
    Mutant(
        "no-invention",
        "a retry keeps an unknown write unknown",
        TRACES.format("retry"),
        [
            (
                "core/folding/retry.py",
                "    last = job.last\n",
                "    last, job.doubts = job.last, ()\n",
            )
        ],
    ),
    Mutant(
        "final",
        "a conversation seals a failed turn before it takes the result",
        "tests/runtime/test_retry.py -k 'races and memory'",
        [
            (
                "coordination/turn_runs.py",
                "if run.may_retry and not self.keeps_failed_turns:",
                "if False:",
            ),
            (
                "coordination/turn_runs.py",
                "if run.is_over:",
                "if run.status == 'failed' or run.is_over:",
            ),
        ],
    ),
    Mutant(
        "asked-once",
        "asking again voids no approval",
        TRACES.format("approval"),
        [
            (
                "core/folding/job.py",
                "job.gated, job.expires_at = True, ",
                "job.gated, job.approvals, job.expires_at = True, (), ",
            )
        ],
    ),
    Mutant(
        "silent",
        "a process confirms that it has not been declared dead",
        f"{MACHINES} -k idle_process",
        [
            (
                "runtime/ownership/presence.py",
                "        if self._roster is None:\n            return True",
                "        if self._seen:\n            return True",
            )
        ],
    ),
    Mutant(
        "live",
        "a run that has stopped is indexed",
        SIMULATION,
        [("journal/indexes.py", "state.reason in _WITH_A_REQUEST and state.pending and ", "")],
    ),
    Mutant(
        "live",
        "a worker comes back to an outage",
        f"{MACHINES} -k outage",
        [
            (
                "core/decide/agent/model_request.py",
                "            draft.wake_at(job.failed_at + wait)\n",
                "",
            )
        ],
    ),
    Mutant(
        "live",
        "a backoff sets an alarm",
        SIMULATION,
        [
            (
                "core/decide/attempts.py",
                "draft.wake_at(job.failed_at + wait, backs_off=True)",
                "draft.agenda = draft.agenda.with_computation(0)",
            )
        ],
    ),
    Mutant(
        "final",
        "a halted run admits nothing",
        SIMULATION,
        [
            (
                "core/transition.py",
                "    if not state.halt:\n",
                "    if draft.policy:\n",
            ),
            ("core/folding/tree.py", " and not state.halt if parent", " if parent"),
            NO_RECHECK,
        ],
    ),
    Mutant(
        "final",
        "a cancel keeps an unknown write pending",
        SIMULATION,
        [("core/decide/attempts.py", "            ask_about_doubts(draft, job)\n", "")],
    ),
    Mutant(
        "final",
        "a flow that drains admits nothing",
        "tests/runtime/test_flows.py -k drains",
        [("core/decide/admission.py", "    if draft.draining:\n", "    if False:\n")],
    ),
    Mutant(
        "ceiling",
        "every ancestor's limit is checked",
        SIMULATION,
        [("core/decide/admission.py", "in state.lineage(state.nodes[node.id]):", "in [node]:")],
    ),
    Mutant(
        "replay",
        "every change of state is an event",
        SIMULATION,
        [
            (
                "core/decide/draft.py",
                "        self.events.append(event)\n",
                "        self.events.append(event)\n        self.state.active_ms += 1\n",
            )
        ],
    ),
    Mutant(
        "replay",
        "a state's parts are compared by value",
        "tests/core/test_stories.py",
        [("core/types/job.py", "self.last == problem", "self.last is problem")],
    ),
    Mutant(
        "intent-first",
        "a job accepts only the events of its phase",
        "tests/core/test_phases.py",
        [("core/folding/job_events.py", "type(event) not in MOVES[job.phase] and", "False and")],
    ),
    Mutant(
        "one-owner",
        "a migration waits for older owners",
        "tests/release/test_migration.py -k holds_a_lease",
        [("journal/migration.py", "if cas.is_held(head, now, is_dead)]", "if False]")],
    ),
    Mutant(
        "answered twice",
        "a message's id is looked up",
        TALK,
        [
            (
                "core/multi_run/conversation_rules.py",
                "    if message.id in state.seen:",
                "    if False:",
            ),
            (
                "core/multi_run/conversation.py",
                "Queued() if event.id not in state.seen:",
                "Queued():",
            ),
        ],
    ),
    Mutant(
        "consumed once",
        "only the open turn's result is taken",
        TALK,
        [
            (
                "core/multi_run/conversation_rules.py",
                "if event.run != state.run:",
                "if False:",
            ),
            (
                "core/multi_run/conversation.py",
                "Consumed() if event.run == state.run and",
                "Consumed() if",
            ),
        ],
    ),
    Mutant(
        "delivered-once",
        "a signal's id is remembered",
        SIMULATION,
        [("core/folding/waits.py", "if event.id is not None:", "if False:")],
    ),
    Mutant(
        "delivered-once",
        "a signal that came after the timeout is left for the next wait",
        SIMULATION,
        [("core/rules/waits.py", "kept[0].at <= node.until", "True")],
    ),
    Mutant(
        "delivered-once",
        "a wait that is given up puts its signal back",
        TRACES.format("waits"),
        [("core/decide/tree/waits.py", "elif node.taken:", "elif False:")],
    ),
    Mutant(
        "not-early",
        "a wait lasts until its time",
        SIMULATION,
        [("core/rules/waits.py", "node.until <= state.now", "node.until <= state.now + 1000")],
    ),
    Mutant(
        "not-early",
        "a run that is submitted for later waits",
        SIMULATION,
        [("core/decide/schedule.py", "if draft.state.starts_at is not None:", "if False:")],
    ),
    Mutant(
        "same-winner",
        "ends are released in the order of their commits",
        SIMULATION,
        [("runtime/execute/in_order.py", "(self._ends[ask.child.key][0], next(", "(0, next(")],
    ),
    Mutant(
        "same-winner",
        "a tool reacts to one end before it hears of the next",
        SIMULATION,
        [("runtime/execute/in_order.py", "PASSES = 16", "PASSES = 1")],
    ),
    Mutant(
        "same-winner",
        "waits end in the order in which they were over",
        TRACES.format("waits"),
        [("core/rules/waits.py", "key=moment)", "key=lambda each: each.id)")],
    ),
    Mutant(
        "delivered-once",
        "a wait at another place is not given the end of a stored one",
        "tests/runtime/test_waits.py -k 'removed'",
        [("core/rules/reentry.py", 'wait["signal"], wait["after"]', 'wait["signal"], None')],
    ),
    Mutant(
        "delivered-once",
        "a child that has waited must be asked for again",
        "tests/runtime/test_waits.py -k 'no_longer_asked'",
        [("core/rules/reentry.py", " or _has_waited(state, node):", ":")],
    ),
    Mutant(
        "live",
        "a signal makes a waiting run ready",
        TRACES.format("waits"),
        [("core/rules/blocked.py", " or waits.is_over(state, node)", "")],
    ),
    Mutant(
        "unrepeated",
        "the calls of another framework's model are checked for repeats",
        TRACES.format("repeat"),
        [("core/rules/repeats.py", "return loop.last_write and ", "return None and ")],
    ),
    Mutant(
        "ordered",
        "the calls of another framework's model take their turns",
        "tests/adapters/test_steps.py -k memory",
        [("core/decide/tools/batch.py", "and waits_its_turn(draft.state, node):", "and False:")],
    ),
    Mutant(
        "funded",
        "an attempt must fit what is left of its grant",
        COMPANY,
        [("core/rules/grants.py", "share -= read(spent) + read(held)", "share -= read(spent)")],
    ),
    Mutant(
        "funded",
        "an account counts what it has granted",
        COMPANY,
        [
            (
                "core/multi_run/account_rules.py",
                "spent.get(name, 0) - reserved",
                "spent.get(name, 0)",
            )
        ],
    ),
    Mutant(
        "funded",
        "a grant is not used after its period",
        COMPANY,
        [("core/folding/grants.py", "event.until or state.now", "state.now")],
    ),
    Mutant(
        "counted-once",
        "a grant goes back only after its run has closed it",
        COMPANY,
        [("core/multi_run/account_rules.py", "if is_open and may_still", "if False and may_still")],
    ),
    Mutant(
        "approved",
        "a call needs as many approvers as its policy says",
        COMPANY,
        [
            ("core/decide/guests.py", "+ is_new >= request.approvers", "+ is_new >= 1"),
            ("core/rules/authority.py", "job.terms.approvers if job.terms else 1", "1"),
        ],
    ),
    Mutant(
        "approved",
        "one name counts once",
        COMPANY,
        [("values/text.py", 'unicodedata.normalize("NFKC", name).casefold()', "name")],
    ),
    Mutant(
        "approved",
        "an excluded person has no vote",
        COMPANY,
        [
            ("core/decide/guests.py", "if is_among(by, request.excluded):", "if False:"),
            ("core/rules/votes.py", "in terms.excluded} if terms", "in ()} if terms"),
        ],
    ),
    Mutant(
        "approved",
        "the stricter policy applies after an edit",
        TRACES.format("votes"),
        [("core/rules/votes.py", "max(old.approvers, new.approvers)", "new.approvers")],
    ),
    Mutant(
        "approved",
        "an expired request takes no vote",
        COMPANY,
        [("core/decide/guests.py", "and state.now >= request.expires_ms:", "and False:")],
    ),
    Mutant(
        "narrowing",
        "the first agent's permissions bind after a handoff",
        TEAMS,
        [("core/rules/authority.py", "node.rules, policy[node.origin].rules, node", "node")],
    ),
    Mutant(
        "kept-once",
        "a read that was overtaken is run again",
        TEAMS,
        [("core/decide/outcomes.py", "result = Suspended(overtaken=True)", "pass")],
    ),
    Mutant(
        "ceiling",
        "no turn can spend a background call's share",
        TRACES.format("background"),
        [
            (
                "core/multi_run/shared_budget.py",
                "for share in self.held.values():",
                "for share in ():",
            )
        ],
    ),
    Mutant(
        "live",
        "a background call's run is due until its outcome is taken",
        ERRANDS,
        [("journal/kinds.py", "if state.owes_outcome and", "if False and")],
    ),
    Mutant(
        "unrepeated",
        "a call is not sent to the background while its twin is open",
        "tests/coordination/test_background.py -k 'identical and memory'",
        [("core/decide/tools/served.py", "if not tool.repeatable and any(", "if False and any(")],
    ),
]


def run_tests(tests: str, edits: list[tuple[str, str, str]]) -> subprocess.CompletedProcess:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("python", "rust"):
            shutil.copytree(ROOT / name, copy / name)
        for name, old, new in edits:
            path = copy / (name if name.startswith("rust/") else f"python/exagent/{name}")
            source = path.read_text()
            if source.count(old) != 1:
                raise RuntimeError(f"{name} must have this exactly once: {old!r}")
            path.write_text(source.replace(old, new))
        if any(name.startswith("rust/") for name, *_ in edits):
            build(copy)
        command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", "--show-capture=no"]
        command += ["-ppytest_timeout", *shlex.split(tests)]
        environment = {**os.environ, "PYTHONPATH": str(copy / "python"), "NO_SHRINKING": "1"}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # They take seconds to import.
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def build(copy: Path) -> None:
    for name in ("Cargo.toml", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    target = ROOT / "target/mutants"
    command = [
        sys.executable,
        "-m",
        "maturin",
        "build",
        "-q",
        "-o",
        "wheel",
        "--target-dir",
        target,
    ]
    with BUILDING:
        subprocess.run(command, cwd=copy, check=True, capture_output=True)
    (wheel,) = (copy / "wheel").iterdir()
    shutil.unpack_archive(wheel, copy / "python", "zip")


def is_killed(mutant: Mutant) -> bool:
    done = run_tests(mutant.tests, mutant.edits)
    errors = [line[1:].strip() for line in done.stdout.splitlines() if line.startswith("E ")]
    # The simulation names what it finds, and must not merely stumble over the mutant.
    named = mutant.invariant if mutant.tests.startswith((MACHINES, EDGES, TALK, ERRANDS)) else ""
    cause = next((error for error in errors if named in error), "")
    killed = done.returncode == 1 and "\nFAILED" in done.stdout and bool(cause)
    print(f"{'killed' if killed else 'SURVIVED':8} {mutant.invariant}: {mutant.guard}")
    print(f"         {(cause or ''.join(errors[:1]))[:150]}", flush=True)
    return killed


def main() -> bool:
    # CI runs all these tests on the real code anyway, so there one suite shows that a copy works.
    suites = {STORY} if os.environ.get("CI") else {each.tests for each in MUTANTS}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for done in pool.map(lambda tests: run_tests(tests, []), suites):
            if done.returncode:
                sys.exit(f"The tests fail even without a mutant:\n{done.stdout[-3000:]}")
        return all(list(pool.map(is_killed, MUTANTS)))


if __name__ == "__main__":
    sys.exit(not main())
