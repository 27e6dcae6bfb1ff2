"""What a call is allowed to do: permissions, and whether an approval covers the call.

`decide/tools/approval.py` asks these questions before a call starts, and `folding/job_events.py`
asks `is_approved` again before it accepts an intent.
"""

from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase

from exagent._native import digest
from exagent.core.types.events import Rules
from exagent.core.types.job import ToolJob
from exagent.core.types.node import Node
from exagent.core.types.policy import Policy
from exagent.core.types.state import State
from exagent.values.normalise import Json

STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


def ruling(rules: Rules, tool: str) -> str:
    """What one list of permissions says of a tool. The last match wins, and no match allows."""
    for glob, action in reversed(rules):
        if fnmatchcase(tool.lower(), glob):
            return action
    return "allow"


def permission(state: State, node: Node, policy: Policy, tool: str) -> str:
    """The strictest ruling of the node and its ancestors, as they began and as they are today."""
    strictest, own = "allow", policy[node.definition]
    while True:
        for rules in (node.rules, policy[node.definition].rules):
            if rules:
                found = own.tools.get(tool)
                rulings = (
                    ruling(rules, name) for name in (tool, *(found.aliases if found else ()))
                )
                strictest = max(strictest, *rulings, key=STRICTNESS.__getitem__)
        if node.parent is None:
            return strictest
        node = state.nodes[node.parent]


def call_digest(state: State, job: ToolJob) -> str:
    """A digest of this call, with these arguments, to this version of its tool."""
    return digest([state.key(job), job.checked and job.checked.contract, job.args])


def is_approved(state: State, job: ToolJob) -> bool:
    """Whether the call has an approval that covers exactly what would now run."""
    approval, checked = job.approval, job.checked
    if approval is None or checked is None:
        return False
    if approval.edited is not None and approval.contract == checked.contract:
        # An approver has only the schema, so the edit is validated after it was approved.
        return _same_but_for_defaults(approval.edited, job.args)
    return approval.digest == call_digest(state, job)


def with_changes(args: Json, changes: Json, schema: Json) -> Json:
    """The arguments with an approver's changes.

    Any that the schema does not allow are left out, as after a deploy that renamed one.
    """
    kept = args if isinstance(args, dict) else {}
    if schema and schema.get("additionalProperties") is False:
        kept = {name: value for name, value in kept.items() if name in schema["properties"]}
    return kept | changes


def _same_but_for_defaults(edit: Json, validated: Json) -> bool:
    """Whether validation has kept every value of an edit, and at most added defaults."""
    if isinstance(edit, dict) and isinstance(validated, dict):
        return all(
            key in validated and _same_but_for_defaults(item, validated[key])
            for key, item in edit.items()
        )
    if isinstance(edit, list) and isinstance(validated, list):
        return len(edit) == len(validated) and all(map(_same_but_for_defaults, edit, validated))
    if type(edit) in (int, float) and isinstance(validated, str):
        try:  # A Decimal is stored as text.
            return Decimal(str(edit)) == Decimal(validated)
        except InvalidOperation:
            return False
    return bool(edit == validated)
