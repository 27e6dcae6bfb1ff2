"""Divides a docstring between a tool's description and those of its parameters.

Only the entries of known parameters are taken out, in the styles of Google, NumPy, Sphinx, Epydoc
and Markdown. All else stays as it was written, where a parser would drop what it does not know.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import Any

from exagent.definitions.signatures import layers

HEADING = re.compile(
    r"[#* ]*((keyword|other|optional|required) )?(args|arguments|param(eter)?s|kwargs)[*: ]*", re.I
)
UNDERLINE = re.compile(r"\s*[-=]{3,}\s*")
FIELD = re.compile(
    r"[:@](?P<field>param(eter)?|arg(ument)?|key(word)?|kwarg|type) +(?P<type>[^:]+ )?"
    r"(?P<names>\w+) *:(?P<text>.*)"
)
ENTRY = re.compile(
    r"([-*] +)?[`*]*(?P<names>\w+)[`*]* *(\((?P<type>.*?)\))? *(:|--?|—)(?P<text>.*)"
)
NUMPY_ENTRY = re.compile(r"(?P<names>\w+(, *\w+)*)( *:(?P<type>.*))?(?P<text>)")
ONLY_A_TYPE = re.compile(r"[\w.\[\]|]*((, *| *\| *| o[fr] )[\w.\[\]|]+)*")


def docstring_of(function: Callable[..., Any]) -> str:
    """That of the outermost layer which has one of its own. An object adds that of `__call__`."""
    texts = []
    for layer in layers(function):
        kind = type(layer)
        if kind.__module__ == "functools" and "__doc__" not in vars(layer):
            continue  # It would describe `partial`.
        is_call = getattr(layer, "__name__", "") == "__call__"
        text = inspect.cleandoc(layer.__doc__ or "") if is_call else inspect.getdoc(layer) or ""
        # A dataclass is given its signature, with the defaults of its fields, as a docstring.
        if text and not text.startswith((f"{kind.__name__}(", "partial(func")):
            texts.append(text)
            if hasattr(layer, "__name__"):
                break
    return "\n\n".join(texts)


def divide(
    docstring: str, names: Collection[str], untyped: Collection[str]
) -> tuple[str, dict[str, str]]:
    """What is left once the entries for `names` are taken out, and the text of each of those."""
    kept: list[str] = []
    texts: dict[str, list[str]] = {name: [] for name in names}
    for heading, blocks in _sections(docstring.splitlines()):
        style = NUMPY_ENTRY if len(heading) == 2 else ENTRY
        left = []
        for first, *more in blocks:
            entry = FIELD.fullmatch(first.strip()) or (heading and style.fullmatch(first.strip()))
            named = re.split(", *", entry["names"]) if entry else []
            if entry and set(named) <= texts.keys():
                for name in named:
                    texts[name] += _said(entry, more, has_hint=name not in untyped)
            else:
                left += [first, *more]
        # The heading goes with its entries, unless it still has one.
        has_entry = bool(blocks) and bool(left) and left[0] == blocks[0][0]
        kept += [*heading, *left] if has_entry or not blocks else ["", *left] if heading else left
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()
    return description, {name: " ".join(said) for name, said in texts.items() if said}


def _sections(lines: list[str]) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Each heading of parameters, or none, and the blocks up to the next.

    A block is a line with those that are indented below it.
    """
    heading: list[str] = []
    blocks: list[list[str]] = []
    for line in lines:
        if HEADING.fullmatch(line.strip()):
            yield heading, blocks
            heading, blocks = [line], []
        elif heading and not blocks and UNDERLINE.fullmatch(line):
            heading.append(line)
        elif blocks and (not line.strip() or _indent(line) > _indent(blocks[-1][0])):
            blocks[-1].append(line)
        elif line.strip():
            blocks.append([line])
    yield heading, blocks


def _said(entry: re.Match[str], more: list[str], *, has_hint: bool) -> list[str]:
    """An entry's text, and its type if that says more than the hint does."""
    text = "\n".join([entry["text"], textwrap.dedent("\n".join(more))]).strip()
    kind = (entry["type"] or "").strip()
    if entry.groupdict().get("field") == "type":
        text, kind = "", text
    adds_nothing = not kind or (has_hint and ONLY_A_TYPE.fullmatch(kind))
    return [*filter(None, [text, "" if adds_nothing else f"({kind})"])]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
