"""A job is one thing that a node must get done: a model request, a tool call or a verification."""

from typing import ClassVar, Literal, NamedTuple

from attrs import evolve, field, frozen
from rpds import HashTrieMap, HashTrieSet

from exagent.core.types.copy_on_write import Editable, editable
from exagent.core.types.events import Checked, Guarding, Handling, Intent, ModelIntent
from exagent.core.types.phases import JobPhase
from exagent.core.types.results import Refused, Result, Success, Suspended
from exagent.core.types.terms import Terms
from exagent.values.log import Log
from exagent.values.messages import Effect, ToolCall, ToolResult
from exagent.values.normalise import Json
from exagent.values.type_notes import Types

USUAL = Handling()


@frozen(kw_only=True)
class Doubt:
    """An attempt that is not a read, and whose outcome is unknown."""

    attempt: int
    effect: Effect
    owner: str
    """The owner that started the attempt."""
    charged: int
    """The picodollars that the attempt has been charged so far."""
    ended_at: int | None
    """When the attempt was seen to have ended. It is None while the attempt can still act."""
    resolution: Literal["open", "landed", "not_landed", "disputed", "superseded"] = "open"
    """A resolved attempt is remembered for as long as it could still prove the resolution wrong.
    One that is superseded by a later success is remembered only while it is overdue."""
    overdue_since: int | None = None
    """When it timed out, for as long as later writes must wait for it."""


@frozen(kw_only=True)
class Vote:
    """A person's approval of one call, with what was shown to them."""

    by: str
    digest: str
    """The `call_digest` of the call that was shown."""
    contract: str
    """The version of the tool at that time."""
    edited: Json
    """The arguments with the approver's changes, or None if the approver changed nothing."""
    repeats: bool = False
    """Whether the approver was told that the call would repeat a write."""
    is_deep: bool = False
    """Whether the edit was merged at every depth."""


class Write(NamedTuple):
    """What is remembered of a call, to tell whether a later one repeats it."""

    job: int
    call: ToolCall
    args: Json
    result: ToolResult | None
    """None until the call is done."""
    once: bool
    """Whether it has made a change that must not be repeated unasked."""
    has_children: bool = False
    request: str | None = None


class Ended(NamedTuple):
    """A child of a tool that has ended, and the time of the decision that ended it."""

    node: int
    at: int


@editable
class Job(Editable):
    """What the three kinds of job have in common. Ask `phase` where a job stands."""

    kind: ClassVar[Literal["model", "tool", "verify"]]

    id: int
    node: int
    reserved_bytes: int = 0
    """The bytes that are set aside for what this job may still have to store."""

    # Its attempts
    attempts: int = 0
    intent: Intent | None = None
    """The intent of the attempt that is in flight."""
    waiting: bool = False
    """Whether that attempt waits in `ctx.run`, and so does not count as in flight."""
    drawn: tuple[str, tuple[str, ...]] | None = None
    """The grant that this attempt draws on, and the accounts that it is charged to."""
    started_by: str = ""
    """The owner that started the latest attempt."""
    last: Result | None = None
    """What the latest attempt came to, until that has been dealt with."""
    failed_at: int = 0
    """When the latest failed attempt ended, from which its backoff is counted."""
    failures: int = 0
    """How many attempts have crashed or met an outage. This counts against the retries."""
    doubts: tuple[Doubt, ...] = ()
    request: str | None = None
    """The id of the open request that the job waits for."""

    # Its end
    done: bool = False
    awaits_hooks: bool = False
    """The job is done, but its result may not join the history until the hooks have seen it."""
    veto: Refused | None = None
    """What a hook raised on seeing the result. The result then never joins the history."""
    closed_in: int = 0
    """The number of the decision that closed it with no known success, if one has."""
    found: Success | None = None
    """The success that it was found to have had, after it was closed."""

    @property
    def phase(self) -> JobPhase:
        if self.done:
            return "awaiting_hooks" if self.awaits_hooks else "done"
        if self.intent:
            return "awaiting_children" if self.waiting else "in_flight"
        if self.doubts and self.unknown:
            return "unknown"
        return "asking" if self.request else "idle"

    @property
    def unknown(self) -> list[Doubt]:
        """The doubts that nobody has resolved."""
        return [doubt for doubt in self.doubts if doubt.resolution == "open"]

    @property
    def unknown_ended_at(self) -> int | None:
        """When the last unknown attempt was seen to have ended, or None if one can still act."""
        times = [doubt.ended_at for doubt in self.unknown]
        return None if None in times else max(filter(None, times), default=0)

    def doubt(self, attempt: int) -> Doubt | None:
        return next((doubt for doubt in self.doubts if doubt.attempt == attempt), None)

    def may_repeat(self, effect: Effect) -> bool:
        """Whether another attempt is safe, whatever the unknown ones did."""
        return all(effect == doubt.effect == "idempotent" for doubt in self.unknown)


@editable
class ModelJob(Job):
    """A request to a model, with its retries and fallbacks."""

    kind = "model"

    last_intent: ModelIntent | None = None
    """The latest attempt's intent. It is forgotten when a person asks for another try."""
    spent_cap: int = 0
    """The output cap at which the latest reply was cut off, or 0 if it was not."""
    overflows: int = 0
    """How often the provider has found this request too long."""
    outages: int = 0
    """How often an outage has been waited out. Each wait is longer than the last."""

    @property
    def summarises(self) -> bool:
        """Whether the latest attempt asked for a summary of the history, and not for a step."""
        return self.last_intent is not None and self.last_intent.summarises


@editable
class ParentJob(Job):
    """A job that calls the user's code, which may start children with `ctx.run`."""

    children: "HashTrieMap[str | None, int]" = HashTrieMap()
    """The nodes that work for this call, by their key in `ctx.run`. A delegate's key is None."""
    open_children: "HashTrieSet[int]" = HashTrieSet()
    ended: Log[Ended] = Log()
    """The other children, in the order in which they ended. The tool is told of them in this
    order, however often it is entered."""
    began_at: int = 0
    """When its first attempt was admitted."""
    causes: tuple[int, ...] = ()
    """The failed children whose errors ended the latest attempt."""
    told: int | None = None
    """How many of `ended` that attempt had been told of."""
    caught_up: bool = True
    """False while this attempt may not have asked again for the children of earlier ones."""
    rulings: "HashTrieMap[str, Json]" = HashTrieMap()
    """For a child that the tool diverged from: the one that a person has called the same, or None
    if it need not be asked for."""
    requests: int = 0
    """How many of its children are agents, as a model step is."""
    wrote: bool = False
    """Whether it, or a child of it, has changed the outside world or may have."""
    wrote_once: bool = False
    """Whether one of those changes must not be repeated unasked."""

    @property
    def name(self) -> str:
        """What a person knows it by."""
        raise NotImplementedError

    @property
    def is_parked(self) -> bool:
        """Whether it was suspended with nothing to do, and no child of it has ended since."""
        last = self.last
        return not self.intent and type(last) is Suspended and last.seen == len(self.ended)

    def is_released(self, key: str) -> bool:
        """Whether a person has said that this child need not be asked for."""
        return key in self.rulings and self.rulings[key] is None


@editable
class ToolJob(ParentJob):
    """A call of a tool."""

    kind = "tool"

    call: ToolCall = field(kw_only=True)
    """The call as the model made it, with any changes by an approver."""
    asked_for: str | None = None
    """The tool that the model called, if a hook has put another in its place."""
    types: Types = None
    """The types of arguments that came from the user's code. It is None for a model's call."""
    result: ToolResult | None = None

    # Validation and approval
    checked: Checked | None = None
    gated: bool = False
    """Whether it needs approval. Once that is so, no change of code lets it run unasked."""
    judged_at: int = 0
    """What `State.changes` was when the call was last validated."""
    shown: tuple[str, Json] | None = None
    """The contract, and its parts, that the latest request for approval was about."""
    terms: Terms | None = None
    """The strictest that any version of its tool has given, for any of its arguments."""
    approvals: tuple[Vote, ...] = ()
    """Those since the latest edit or denial, oldest first. Any of them may cover the call."""
    expires_at: int | None = None
    """When its latest request for approval expires."""
    note: str = ""
    """What the model must be told beside the result, such as that an approver edited the call."""

    # What it has done
    was_repeat: bool = False
    """Whether it was not run because it would have repeated a write."""
    was_served: bool = False
    """Whether it has got its result with no attempt, so that hooks have nothing to see."""

    # Reconciliation
    consulted: tuple[int, bool] | None = None
    """The fence under which the reconciler was last asked, and whether `NOT_DONE` would count."""
    finding: Result | None = None
    """The reconciler's last answer, if that settled nothing."""
    found_at: int = 0
    """When it gave that answer."""
    findings: int = 0
    """How many of its answers have settled nothing. Each makes the wait for the next longer."""
    times_not_landed: int = 0
    """How often an attempt has failed and the reconciler then found that nothing had landed."""

    # The children that carry out a model's calls, if this call runs a model's loop
    last_write: Write | None = None
    """The latest of those calls that wrote."""
    warned_in: int | None = None
    """The number of the response in which the model first repeated that call."""

    @property
    def phase(self) -> JobPhase:
        if self.done:
            return "awaiting_hooks" if self.awaits_hooks else "done"
        if self.intent:
            return "awaiting_children" if self.waiting else "in_flight"
        if self.open_children and None in self.children:
            return "delegated"
        if self.doubts and self.unknown:
            return "unknown"
        return "asking" if self.request else "idle" if self.checked else "unchecked"

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def as_write(self) -> Write:
        return Write(
            self.id,
            self.call,
            self.args,
            self.result,
            self.wrote_once,
            bool(self.children),
            self.request,
        )

    @property
    def was_given_up(self) -> bool:
        """Whether it has ended for a failure, and not as a wrong, denied or repeated call."""
        status = self.result and self.result.status
        return status in ("failed", "not_executed", "unknown") and not self.was_repeat

    @property
    def is_shared(self) -> bool:
        """Whether it may run at the same time as its neighbours in the batch."""
        if self.last is not None and type(self.last) is Suspended and self.last.overtaken:
            return False
        return self.checked is not None and self.checked.shared

    @property
    def may_be_replaced(self) -> bool:
        """Whether a hook may still send it to another tool."""
        return not (self.asked_for or self.attempts or self.children or self.shown)

    @property
    def handling(self) -> Handling:
        return (self.checked and self.checked.handling) or USUAL

    @property
    def failed_validation(self) -> bool:
        """Whether `last` is a problem that validation found, and not the result of an attempt."""
        problem = self.checked.problem if self.checked else None
        return problem is not None and self.last == problem

    @property
    def given_call(self) -> ToolCall:
        """The call after any hook has changed it, and before validation."""
        given = self.checked.given if self.checked else None
        return self.call if given is None else evolve(self.call, args=given)

    @property
    def given_types(self) -> Types:
        return (self.checked and self.checked.given_types) or self.types

    @property
    def args(self) -> Json:
        """The validated arguments, which are what an approver sees and the tool gets."""
        if (checked := self.checked) is None:
            return self.call.args
        given = self.call.args if checked.given is None else checked.given
        return given | checked.args if checked.args else given


@editable
class VerifyJob(ParentJob):
    """The check of an answer that an agent has proposed, or a guard's check."""

    kind = "verify"

    answers: tuple[tuple[Json, Types], ...] = ()
    """What people have replied to the verifier's questions."""
    guard: Guarding | None = None

    @property
    def name(self) -> str:
        return f"The {self.guard.subject} guard" if self.guard else "The verifier"
