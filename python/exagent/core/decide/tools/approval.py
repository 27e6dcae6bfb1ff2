"""Permissions and approvals. Every tool call passes `check_authority` before it starts."""

from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.reconcile import reconcile
from exagent.core.rules.authority import call_digest, is_approved, permission
from exagent.core.types.events import Closed
from exagent.core.types.job import ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.policy import ToolPolicy
from exagent.core.types.waits import WaitReason


def check_authority(draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy) -> bool:
    """Whether the call may start. If not, it is denied, reconciled or shown to an approver."""
    ruling = permission(draft.state, node, draft.policy, job.call.name)
    if job.request and draft.state.pending[job.request].raised.kind == "uncertain":
        # The call is idempotent, but a person is already looking into it.
        reconcile(draft, node, job, tool)
    elif ruling == "deny" and job.unknown:
        reconcile(draft, node, job, tool)
    elif ruling == "deny":
        draft.emit(Closed(job.id, "denied", "This agent's permissions deny the tool."))
    elif not (job.attempts or _was_offered(draft, node, job)):
        draft.emit(Closed(job.id, "denied", "This tool was not offered for this step."))
    elif (job.gated or ruling == "ask") and not is_approved(draft.state, job):
        again = job.approval or job.request
        detail = "The tool or its arguments have changed since the last request." if again else ""
        ask_approval(draft, job, tool, detail)
    else:
        return True
    return False


def ask_approval(draft: Draft, job: ToolJob, tool: ToolPolicy, detail: str) -> None:
    """Wait for an approval of the call as it now is. An open request for that is kept."""
    state = draft.state
    shown = call_digest(state, job)
    if job.request is None or state.pending[job.request].raised.digest != shown:
        raised = draft.request(job, WaitReason.APPROVAL, detail, approves=shown, schema=tool.schema)
        if not emit_or_stall(draft, raised):
            return
    draft.stall(WaitReason.APPROVAL, f"{job.call.name} waits for approval.")


def is_outdated_by_new_code(job: ToolJob) -> bool:
    """Whether a deploy has made a gated call invalid. Its approver then decides, not the model."""
    if not (job.gated and job.checked and job.failed_validation):
        return False
    return job.approval is None or job.approval.contract != job.checked.contract


def _was_offered(draft: Draft, node: Node, job: ToolJob) -> bool:
    """False if a hook dropped the tool from the request that this call answers."""
    prepared = node.prepared if isinstance(node, AgentNode) else None
    if prepared is None or prepared.tools is None:
        return True
    return job.call.name in prepared.tools or not draft.policy[node.definition].prepares_requests
