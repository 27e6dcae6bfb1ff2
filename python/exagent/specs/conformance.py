"""Finds the first step at which another implementation departs from the protocol."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from exagent.specs import spin
from exagent.specs.claims import Answer, Claim, RecordClaim, TraceClaim, vectors
from exagent.specs.records import Refusal, judge, summary
from exagent.values.normalise import as_text


def problems(claims: Sequence[tuple[str, Claim]]) -> Iterator[str]:
    """For each claim that is wrong, in order: where it stands, and its first wrong step."""
    rejected = _rejections([claim for _, claim in claims])
    for index, (where, claim) in enumerate(claims):
        problem = _of_record(claim) if isinstance(claim, RecordClaim) else rejected.get(index)
        if problem:
            yield f"{where}: {problem}"
    if answered := {claim.name for _, claim in claims if isinstance(claim, Answer)}:
        yield from (
            f"The vector {name!r} has no answer." for name in vectors() if name not in answered
        )


def _of_record(claim: RecordClaim) -> str | None:
    found = judge(claim.kind, claim.lifetime, claim.commits)
    if isinstance(found, Refusal):
        if found.error == claim.error:
            return None
        instead = f", and not {claim.error}" if claim.error else ""
        return f"{found.where} is {found.error}{instead}: {found.why}"
    if claim.error:
        return f"the commits are sound, and not {claim.error}"
    if claim.state is None:
        return None
    for field, value in (right := summary(found)).items():
        if field not in claim.state or claim.state[field] != value:
            given = as_text(claim.state[field]) if field in claim.state else "absent"
            return f"state.{field} is {given}, but the commits fold to {as_text(value)}"
    return next(
        (f"a state has no field {each!r}" for each in claim.state if each not in right), None
    )


def _rejections(claims: Sequence[Claim]) -> dict[int, str]:
    """Spin is compiled once for each model."""
    by_model: dict[str, dict[int, list[spin.Step]]] = defaultdict(dict)
    for index, claim in enumerate(claims):
        if isinstance(claim, TraceClaim):
            by_model[claim.model][index] = [spin.Step(*each) for each in claim.steps]
    found = {}
    for model, traces in by_model.items():
        indexes = list(traces)
        for number, (at, views) in spin.rejections(model, list(traces.values())).items():
            action, argument, view = traces[indexes[number]][at]
            shown = " or ".join(map(str, views))
            why = f"shows {view} where {model}.pml shows {shown}"
            why = why if views else f"is not one that {model}.pml allows there"
            found[indexes[number]] = f"step {at + 1}, {action}({argument}), {why}"
    return found
