"""Reads what another implementation hands in: records, answers to the vectors, and traces."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from exagent.specs import spin
from exagent.specs.records import Fault
from exagent.values.errors import InvalidInput

VECTORS = spin.FOLDER / "vectors.json"
MOST_BYTES = 256 << 20
SPACE = re.compile(r"\s*")

Number: TypeAlias = Annotated[int, Field(ge=spin.ANY_VIEW, lt=2**31)]


@cache
def vectors() -> dict[str, dict[str, Any]]:
    return {each["name"]: each for each in json.loads(VECTORS.read_bytes())}


def question(vector: dict[str, Any]) -> dict[str, Any]:
    """A vector without its answer."""
    return {key: value for key, value in vector.items() if key not in ("state", "error")}


class Claim(BaseModel):
    """Something that an implementation says it has done."""

    model_config = ConfigDict(extra="forbid", val_json_bytes="hex", hide_input_in_errors=True)

    name: str = ""


class RecordClaim(Claim):
    """Commits, and perhaps what the implementation makes of them."""

    kind: Literal["run", "conversation", "session", "account"] = "run"
    lifetime: Annotated[str, StringConstraints(to_lower=True, pattern="^[0-9a-fA-F]{24}$")]
    commits: Annotated[list[bytes], Field(min_length=1)]
    state: dict[str, Any] | None = None
    error: Fault | None = None

    @model_validator(mode="after")
    def _has_one_answer(self) -> Self:
        if self.state is not None and self.error:
            raise ValueError("give a state or an error, and not both")
        return self


class Answer(RecordClaim):
    """What the implementation makes of a vector, which it need only name."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_vector(cls, given: dict[str, Any]) -> dict[str, Any]:
        if str(given.get("name")) not in vectors():
            raise ValueError("give `commits`, or `model` and `steps`, or the `name` of a vector")
        if given.get("state") is None and given.get("error") is None:
            raise ValueError("an answer needs a state or an error")
        return question(vectors()[given["name"]]) | given


def _filled(step: Any) -> Any:
    """An argument that is left out is 0, and a view that is left out is not checked."""
    parts = [step] if isinstance(step, str) else step
    return [*parts, *[0, spin.ANY_VIEW][len(parts) - 1 :]] if isinstance(parts, list) else parts


class TraceClaim(Claim):
    """What the implementation has done, as the steps of one model."""

    model: Annotated[str, BeforeValidator(lambda name: str(name).removesuffix(".pml"))]
    steps: Annotated[
        list[Annotated[tuple[str, Number, Number], BeforeValidator(_filled)]], Field(min_length=1)
    ]

    @model_validator(mode="after")
    def _has_known_names(self) -> Self:
        if self.model not in spin.models():
            raise ValueError(f"the models are {', '.join(spin.models())}")
        known = spin.actions(self.model)
        for number, (action, *_) in enumerate(self.steps, 1):
            if action not in known:
                raise ValueError(f"step {number} is {action!r}, and none of {', '.join(known)}")
        return self


def read_claims(source: str, data: bytes) -> Iterator[tuple[str, Claim]]:
    """Each claim in JSON Lines or in a JSON array, with where it stands."""
    if len(data) > MOST_BYTES:
        raise InvalidInput(f"{source} is larger than {MOST_BYTES >> 20} MiB. Split it.")
    for number, given in enumerate(_objects(source, data), 1):
        where = f"{source}, item {number}"
        if not isinstance(given, dict):
            raise InvalidInput(f"{where} is no JSON object.")
        is_trace = "model" in given or "steps" in given
        is_own = "commits" in given and str(given.get("name")) not in vectors()
        kind = TraceClaim if is_trace else RecordClaim if is_own else Answer
        try:
            claim = kind.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            field = ".".join(map(str, error["loc"]))
            why = error["msg"].removeprefix("Value error, ")
            raise InvalidInput(f"{where}: {field}{': ' * bool(field)}{why}.") from None
        yield where + (f" ({claim.name})" if claim.name else ""), claim


def _objects(source: str, data: bytes) -> Iterator[Any]:
    try:
        text, end, decoder = data.decode(json.detect_encoding(data)), 0, json.JSONDecoder()
        while (space := SPACE.match(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            yield from value if isinstance(value, list) else [value]
    except (RecursionError, ValueError) as error:
        raise InvalidInput(f"{source} is not JSON: {error}.") from None
