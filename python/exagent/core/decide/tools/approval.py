"""Permissions and approvals. Every tool call passes `check_authority` before it starts."""

from attrs import evolve

from exagent.core.decide.admission import emit_or_stall
from exagent.core.decide.draft import Draft
from exagent.core.decide.tools.reconcile import reconcile
from exagent.core.decide.tools.served import is_for_the_background
from exagent.core.rules.authority import call_digest, is_approved, permission, what_changed
from exagent.core.rules.briefing import briefing
from exagent.core.rules.repeats import MAY_HAVE_LANDED, Repeat, find_repeat
from exagent.core.types.events import Closed, Decided, Retracted
from exagent.core.types.job import ToolJob
from exagent.core.types.node import AgentNode, Node
from exagent.core.types.policy import ToolPolicy
from exagent.core.types.state import State
from exagent.core.types.verdicts import Deny
from exagent.core.types.waits import WaitReason

ALREADY_DONE = (
    "Not run: this same call has just succeeded. Call it again only to do it a second time, which "
    "a person must approve. Its result was:"
)
FAILED_PARTLY = "An identical call has failed after it wrote. Approving this may write that twice."
INSISTED = (
    "An identical call has just succeeded, and the model insists. Approving this does it twice."
)


def check_authority(draft: Draft, node: Node, job: ToolJob, tool: ToolPolicy) -> bool:
    """Whether the call may start. If not, it is closed, reconciled or shown to an approver."""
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
    elif repeat := _unapproved_repeat(draft, node, job):
        _stop_repeat(draft, job, tool, repeat)
    elif tool.background and not job.request and is_for_the_background(draft, node, job):
        return True  # Its own run asks for any approval.
    elif (job.gated or ruling == "ask") and not is_approved(draft.state, job):
        ask_approval(
            draft, job, tool, what_changed(job, tool) if job.approvals or job.request else ""
        )
    else:
        return job.request is None or emit_or_stall(draft, Retracted(job.id))
    return False


def ask_approval(
    draft: Draft, job: ToolJob, tool: ToolPolicy, detail: str, *, repeats: bool = False
) -> None:
    """Wait for an approval of the call as it now is. An open request for that is kept."""
    state = draft.state
    shown = call_digest(state, job)
    open = state.pending[job.request].raised if job.request else None
    is_shown = open and (open.digest, open.terms) == (shown, job.terms)
    if open is None or not is_shown or (repeats and not open.repeats):
        past = draft.policy[state.nodes[job.node].definition].past
        raised = draft.request(job, WaitReason.APPROVAL, detail, approves=shown, schema=tool.schema)
        raised = evolve(
            raised,
            parts=dict(tool.parts) or None,
            repeats=repeats or None,
            terms=job.terms,
            expires_at=_expiry(state, job),
            briefing=briefing(state, job, tool, past),
        )
        if not emit_or_stall(draft, raised):
            return
    draft.stall(WaitReason.APPROVAL, f"{job.call.name} waits for approval.")


def expire_requests(draft: Draft) -> None:
    """Deny the calls whose requests have run out of time. The bytes for that are reserved."""
    state = draft.state
    for id, pending in sorted(state.pending.items()):
        if (at := pending.raised.expires_at) is not None and at <= state.now:
            draft.emit(Decided(pending.raised.job, id, Deny(), by="", expired=True))


def _expiry(state: State, job: ToolJob) -> int | None:
    """A request that carries on from another, after an edit or a deploy, gains no time by that."""
    if job.terms is None or job.terms.expires_ms is None:
        return None
    own = state.now + job.terms.expires_ms
    is_edited = bool(job.approvals) and job.approvals[-1].edited is not None and not job.attempts
    return min(own, job.expires_at or own) if job.request or is_edited else own


def is_outdated_by_new_code(job: ToolJob) -> bool:
    """Whether a deploy has made a gated call invalid. Its approver then decides, not the model."""
    if not (job.gated and job.checked and job.failed_validation):
        return False
    is_latest = bool(job.approvals) and job.approvals[-1].contract == job.checked.contract
    return job.request is not None or not is_latest


def _unapproved_repeat(draft: Draft, node: Node, job: ToolJob) -> Repeat | None:
    if job.approvals and is_approved(draft.state, job, to_repeat=True):
        return None
    return find_repeat(draft.state, node, job, draft.policy)


def _stop_repeat(draft: Draft, job: ToolJob, tool: ToolPolicy, repeat: Repeat) -> None:
    """A call that follows an unfinished twin simply waits, since that one will stall or end."""
    if repeat.standing == "done":
        draft.emit(Closed(job.id, "not_executed", ALREADY_DONE, repeats=repeat.earlier.job))
    elif repeat.standing == "insisted":
        ask_approval(draft, job, tool, INSISTED, repeats=True)
    elif repeat.standing == "partly":
        ask_approval(draft, job, tool, FAILED_PARTLY, repeats=True)
    elif repeat.standing == "unknown":
        see = f" (request {repeat.earlier.request})" if repeat.earlier.request else ""
        detail = f"{MAY_HAVE_LANDED}{see}. Approving this may do it twice."
        ask_approval(draft, job, tool, detail, repeats=True)


def _was_offered(draft: Draft, node: Node, job: ToolJob) -> bool:
    """False if a hook dropped the tool from the request that this call answers."""
    prepared = node.prepared if isinstance(node, AgentNode) else None
    if prepared is None or prepared.tools is None:
        return True
    name = job.asked_for or job.call.name
    return name in prepared.tools or not draft.policy[node.definition].prepares_requests
