"""The routes that change something. Each needs the right of its name."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StrictBool, StrictInt
from starlette.responses import Response

from exagent import NOT_DONE, Budget, Done, NotAuthorized, NotFound, Run
from exagent.values.sessions import ConversationInfo, SessionInfo
from exagent.web.access import Access, needs
from exagent.web.api.schemas import answer, gives

router = APIRouter()

MAX_AT_ONCE = 1000
Ids = Annotated[list[str], Field(min_length=1, max_length=MAX_AT_ONCE)]


class Body(BaseModel):
    """A field that is mistyped, or one such as `by`, is refused."""

    model_config = ConfigDict(extra="forbid")


class Approval(Body):
    """`args` changes the arguments that it names, at any depth."""

    args: dict[str, Any] | None = None


class Denial(Body):
    """The model is told `reason`. `stop` also cancels the run."""

    reason: str = ""
    stop: StrictBool = False


class Approvals(Body):
    """If one of them cannot be approved, none is."""

    ids: Ids


class Denials(Denial):
    """If one of them cannot be denied, none is."""

    ids: Ids


class Answer(Body):
    """Any JSON value."""

    value: Any


class Resolution(Body):
    """If the write is `done`, `value` is its result. Otherwise it runs again."""

    done: StrictBool
    value: Any = None
    force: StrictBool = False


class Limits(Body):
    """The fields of a `Budget`."""

    usd: str | float | None = None
    tokens: StrictInt | None = None
    steps: StrictInt | None = None
    tool_calls: StrictInt | None = None
    effects: StrictInt | None = None
    seconds: float | None = None
    concurrency: StrictInt | None = None
    bytes: StrictInt | None = None


class Extension(Body):
    """`budget` has the new totals."""

    budget: Limits
    node: str | None = None


class Cancellation(Body):
    """The reason is stored with the run."""

    reason: str = ""


class Signal(Body):
    """Under one name, a known `id` is not taken again."""

    name: str
    value: Any = None
    id: str | None = None


class Submission(Body):
    """`agent` names one of the runtime's `agents`. A known `id` gives its run, and starts none."""

    agent: str
    input: Any = None
    id: str | None = None
    context: dict[str, Any] | None = None
    labels: dict[str, str] | None = None
    accounts: list[str] = []
    budget: Limits = Limits()
    deadline: AwareDatetime | None = None
    at: AwareDatetime | None = None


@router.post("/requests/{id}/approve", responses=gives(Run))
async def approve(access: Annotated[Access, needs("approve")], id: str, body: Approval) -> Response:
    """Vote for exactly the call that this request shows."""
    return answer(await access.rt.approve(id, by=access.by, args=body.args))


@router.post("/requests/{id}/deny", responses=gives(Run))
async def deny(access: Annotated[Access, needs("deny")], id: str, body: Denial) -> Response:
    """The call never runs."""
    return answer(await access.rt.deny(id, by=access.by, reason=body.reason, stop=body.stop))


@router.post("/requests/approve", responses=gives(list[Run[Any]]))
async def approve_many(access: Annotated[Access, needs("approve")], body: Approvals) -> Response:
    """Vote for several calls."""
    return answer(await access.rt.approve(body.ids, by=access.by))


@router.post("/requests/deny", responses=gives(list[Run[Any]]))
async def deny_many(access: Annotated[Access, needs("deny")], body: Denials) -> Response:
    """Deny several calls."""
    return answer(await access.rt.deny(body.ids, by=access.by, reason=body.reason, stop=body.stop))


@router.post("/requests/{id}/answer", responses=gives(Run), name="answer")
async def give_answer(
    access: Annotated[Access, needs("answer")], id: str, body: Answer
) -> Response:
    """Answer a question, or a divergence."""
    return answer(await access.rt.answer(id, body.value, by=access.by))


@router.post("/requests/{id}/resolve", responses=gives(Run))
async def resolve(
    access: Annotated[Access, needs("resolve")], id: str, body: Resolution
) -> Response:
    """Say what an uncertain write did."""
    outcome = Done(body.value) if body.done else NOT_DONE
    return answer(await access.rt.resolve(id, outcome, by=access.by, force=body.force))


@router.post("/runs/{id:path}/extend", responses=gives(Run | ConversationInfo | SessionInfo))
async def extend(access: Annotated[Access, needs("extend")], id: str, body: Extension) -> Response:
    """Raise the limits of a run, a conversation or a session."""
    return answer(await access.extend(id, Budget(**body.budget.model_dump()), body.node))


@router.post("/runs/{id:path}/retry", responses=gives(Run))
async def retry(access: Annotated[Access, needs("retry")], id: str) -> Response:
    """Make a failed run ready again. Nothing that it did is repeated."""
    return answer(await access.rt.retry(id, by=access.by))


@router.post("/runs/{id:path}/cancel", responses=gives(Run))
async def cancel(
    access: Annotated[Access, needs("cancel")], id: str, body: Cancellation
) -> Response:
    """Stop a run for good."""
    return answer(await access.rt.cancel(id, by=access.by, reason=body.reason))


@router.post("/runs/{id:path}/signal", responses=gives(Run))
async def signal(access: Annotated[Access, needs("signal")], id: str, body: Signal) -> Response:
    """Give a value to a `ctx.wait_for` of the run."""
    return answer(await access.rt.signal(id, body.name, body.value, id=body.id, by=access.by))


@router.post("/runs", responses=gives(Run))
async def submit(access: Annotated[Access, needs("submit")], body: Submission) -> Response:
    """Store a run for a worker."""
    if (agent := access.rt.agents.get(body.agent)) is None:
        raise NotFound(f"The runtime has nothing named {body.agent!r} among its `agents`.")
    if body.accounts and (others := {*body.accounts} - {it.name for it in await access.accounts()}):
        raise NotAuthorized(f"{access.by} has no account {min(others)!r}.")
    options = body.model_dump(exclude={"agent", "input", "budget"})
    budget = Budget(**body.budget.model_dump())
    return answer(await access.rt.submit(agent, body.input, budget=budget, **options))
