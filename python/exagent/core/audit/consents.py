"""The audit's books of what people have approved, by value and not by digest."""

from decimal import Decimal, InvalidOperation
from typing import NamedTuple
from unicodedata import normalize

from exagent.core.types.job import ToolJob
from exagent.core.types.terms import Terms
from exagent.values.normalise import Json


class Consent(NamedTuple):
    """A version of a tool and the arguments that a person was shown, with that person's edit."""

    contract: str
    shown: Json
    edit: Json = None
    is_deep: bool = False
    by: str = ""

    def covers(self, contract: str, args: Json) -> bool:
        is_as_edited = self.edit is not None and self._has_edit(args, self.edit, self.shown)
        return contract == self.contract and (args == self.shown or is_as_edited)

    def _has_edit(self, value: Json, edit: Json, shown: Json) -> bool:
        """Whether each part is as it was edited, or else as it was shown, or else a new default."""
        if isinstance(value, dict) and isinstance(edit, dict):
            shown = shown if isinstance(shown, dict) else {}
            below = shown if self.is_deep else {}
            is_rest_kept = all(value[k] == shown[k] for k in (value.keys() & shown) - edit.keys())
            return is_rest_kept and all(
                key in value and self._has_edit(value[key], part, below.get(key))
                for key, part in edit.items()
            )
        if isinstance(value, list) and isinstance(edit, list):
            pairs = zip(value, edit, strict=False)
            return len(value) == len(edit) and all(self._has_edit(*pair, None) for pair in pairs)
        try:  # Validation stores a number for a Decimal as text.
            return bool(value == edit) or Decimal(str(value)) == Decimal(str(edit))
        except InvalidOperation:
            return False


class Quorum(NamedTuple):
    """The most that has ever been asked for one call."""

    size: int = 1
    barred: frozenset[str] = frozenset()

    def raised_to(self, terms: Terms) -> "Quorum":
        return Quorum(max(self.size, terms.approvers), self.barred | {*map(_plain, terms.excluded)})

    def is_met_by(self, consents: list[Consent]) -> bool:
        return len({_plain(each.by) for each in consents} - self.barred) >= self.size


def _plain(name: str) -> str:
    return "".join(c for c in normalize("NFKC", name).casefold() if not c.isspace())


def about_to_run(job: ToolJob) -> tuple[str, Json]:
    """The version of the tool, and the arguments that it would be given."""
    if (checked := job.checked) is None:
        return "", job.call.args
    given = job.call.args if checked.given is None else checked.given
    return checked.contract, {**given, **checked.args} if checked.args else given
