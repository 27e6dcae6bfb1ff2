"""What a call is allowed to do: permissions, and whether an approval covers the call.

`decide/tools/approval.py` asks these questions before a call starts, and `folding/job_events.py`
asks `is_approved` again before it accepts an intent.
"""

from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from functools import partial

from exagent._native import canonical, digest
from exagent.core.rules.votes import counted
from exagent.core.types.events import Rules
from exagent.core.types.job import ToolJob, Vote
from exagent.core.types.node import Node
from exagent.core.types.policy import Policy, ToolPolicy
from exagent.core.types.state import Pending, State
from exagent.values.files import MARK
from exagent.values.normalise import Json
from exagent.values.text import clip

STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


def ruling(rules: Rules, tool: str) -> str:
    """What one list of permissions says of a tool. The last match wins, and no match allows."""
    for glob, action in reversed(rules):
        if fnmatchcase(tool.lower(), glob):
            return action
    return "allow"


def permission(state: State, node: Node, policy: Policy, tool: str) -> str:
    """The strictest ruling of the node and its ancestors, as they began and as they are today."""
    if node.kind == "workflow" and tool == node.name:  # Its function is no tool.
        return "allow"
    strictest, own = "allow", policy[node.definition]
    while True:
        for rules in _rules_of(node, policy):
            if rules:
                found = own.tools.get(tool)
                rulings = (
                    ruling(rules, name) for name in (tool, *(found.aliases if found else ()))
                )
                strictest = max(strictest, *rulings, key=STRICTNESS.__getitem__)
        if node.parent is None:
            return strictest
        node = state.nodes[node.parent]


def _rules_of(node: Node, policy: Policy) -> tuple[Rules, ...]:
    """After a handoff, those of the first agent bind as well as those of the present one."""
    if node.later_rules is None:
        return node.rules, policy[node.definition].rules
    return node.rules, policy[node.origin].rules, node.later_rules, policy[node.definition].rules


def is_restricted(state: State, parent: Node, policy: Policy, step: str) -> bool:
    """Whether a rule asks for or denies this agent or flow. "*" alone is only about tools."""
    for node in state.lineage(parent):
        for rules in _rules_of(node, policy):
            if rules and ruling([rule for rule in rules if rule[0] != "*"], step) != "allow":
                return True
    return False


def what_changed(job: ToolJob, tool: ToolPolicy) -> str:
    """Why a call that was shown before is asked about again. It names things, never values."""
    contract, parts = job.shown or ("", None)
    if contract == tool.contract:
        return "The arguments have changed since the last request."
    names = [
        name
        for name in {**(parts or {}), **tool.parts}
        if parts and parts.get(name) != tool.parts.get(name)
    ]
    listed = f": {clip(', '.join(names), 240)}" if names else ""
    return (
        f"The tool has changed since the last request{listed}. "
        "What differs between processes belongs in `deps`."
    )


def call_digest(state: State, job: ToolJob) -> str:
    """A digest of this call, with these arguments, to this version of its tool."""
    return digest([state.key(job), job.checked and job.checked.contract, job.args])


def is_approved(state: State, job: ToolJob, *, to_repeat: bool = False) -> bool:
    """Whether enough people have approved exactly what would now run.

    With `to_repeat`, they must also have been told that it would repeat a write.
    """
    needed = job.terms.approvers if job.terms else 1
    return len(approvers_of(state, job, to_repeat=to_repeat)) >= needed


def approvers_of(state: State, job: ToolJob, *, to_repeat: bool = False) -> tuple[str, ...]:
    votes = (each for each in job.approvals if each.repeats or not to_repeat)
    return counted((each.by for each in votes if _covers(state, job, each)), job.terms)


def awaits_needless_approval(state: State, job: ToolJob) -> bool:
    """Whether another version of the tool has asked about a call that is approved for this one."""
    is_asking = job.request is not None and state.pending[job.request].raised.kind == "approval"
    return is_asking and is_approved(state, job)


def _covers(state: State, job: ToolJob, approval: Vote) -> bool:
    if job.checked is None:
        return False
    if approval.edited is not None and approval.contract == job.checked.contract:
        # An approver has only the schema, so the edit is validated after it was approved.
        return _same_but_for_defaults(approval.edited, job.args, approval.is_deep)
    return approval.digest == call_digest(state, job)


def is_edit(pending: Pending, changes: Json) -> bool:
    """Whether these changes make another call of the one that is shown."""
    args = pending.request.args
    changed = args if changes is None else with_changes(args, changes, pending.raised.schema, args)
    return changed is not args and canonical(changed) != canonical(args)


def with_changes(args: Json, changes: Json, schema: Json, shown: Json = None) -> Json:
    """The arguments with an approver's changes.

    If what was `shown` is given, objects are merged at every depth. Arguments that the schema does
    not allow are left out, as after a deploy that renamed one.
    """
    kept = args if isinstance(args, dict) else {}
    if schema and schema.get("additionalProperties") is False:
        kept = {name: value for name, value in kept.items() if name in schema["properties"]}
    return _merged(kept, changes, shown) if isinstance(shown, dict) else kept | changes


def _merged(value: Json, change: Json, shown: Json) -> Json:
    """Where `value` lacks an object that was shown, as for a default, that one is the base."""
    if not (type(change) is dict and type(shown) is dict) or MARK in change:
        return change
    base = value if type(value) is dict else shown
    return base | {key: _merged(base.get(key), it, shown.get(key)) for key, it in change.items()}


def _same_but_for_defaults(
    edit: Json, validated: Json, is_deep: bool, in_list: bool = False
) -> bool:
    """Whether validation has kept every value of an edit, and at most added defaults.

    A list is replaced whole, so a default in one of its items may stand where another value was
    shown. That needs a new approval.
    """
    if isinstance(edit, dict) and isinstance(validated, dict):
        return not (is_deep and in_list and len(validated) > len(edit)) and all(
            key in validated and _same_but_for_defaults(item, validated[key], is_deep, in_list)
            for key, item in edit.items()
        )
    if isinstance(edit, list) and isinstance(validated, list):
        same = partial(_same_but_for_defaults, is_deep=is_deep, in_list=True)
        return len(edit) == len(validated) and all(map(same, edit, validated))
    if type(edit) in (int, float) and isinstance(validated, str):
        try:  # A Decimal is stored as text.
            return Decimal(str(edit)) == Decimal(validated)
        except InvalidOperation:
            return False
    return bool(edit == validated)
