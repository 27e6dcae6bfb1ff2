"""Divides a docstring between a tool's description and the descriptions of its parameters.

Only the entries of known parameters are taken out, in the styles of Google, NumPy, Sphinx, Epydoc
and Markdown. Everything else stays as it was written, whereas a docstring parser would drop what it
does not recognise.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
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
OTHER_HEADING = re.compile(r"#+ .*|\**[A-Z][\w ]*\**:\**")
SYNONYMS = {"string": "str", "integer": "int", "boolean": "bool", "number": "float"}
FILLERS = ("optional", "of", "or")


def docstring_of(function: Callable[..., Any]) -> str:
    """Return the docstring of the outermost wrapper or function that has one of its own.

    For a callable object, the docstring of `__call__` is added to the object's.
    """
    texts = []
    for layer in layers(function):
        is_call = getattr(layer, "__name__", "") == "__call__"
        text = inspect.cleandoc(layer.__doc__ or "") if is_call else inspect.getdoc(layer) or ""
        # A dataclass without a docstring gets its signature, with its fields' defaults, as one.
        is_signature = text.startswith(f"{type(layer).__name__}(")
        if text and text != inspect.getdoc(partial) and not is_signature:
            texts.append(text)
            if hasattr(layer, "__name__"):
                break
    return "\n\n".join(texts)


def divide(docstring: str, hints: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return the docstring without its parameters' entries, and each parameter's text by name.

    `hints` maps each parameter's name to its type hint as text.
    """
    kept: list[str] = []
    texts: dict[str, list[str]] = {name: [] for name in hints}
    for heading, blocks in _sections(docstring.splitlines()):
        style = NUMPY_ENTRY if len(heading) == 2 else ENTRY
        left = []
        for first, *more in blocks:
            entry = FIELD.fullmatch(first.strip()) or (heading and style.fullmatch(first.strip()))
            named = re.split(", *", entry["names"]) if entry else []
            if entry and set(named) <= texts.keys():
                for name in named:
                    texts[name] += _entry_texts(entry, more, hints[name])
            else:
                left += [first, *more]
        # Drop the heading along with its entries, unless an entry is still left under it.
        has_entry = bool(blocks) and bool(left) and left[0] == blocks[0][0]
        kept += [*heading, *left] if has_entry or not blocks else ["", *left] if heading else left
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()
    return description, {name: " ".join(pieces) for name, pieces in texts.items() if pieces}


def _sections(lines: list[str]) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield each section as its parameters heading, which is empty if it has none, and its blocks.

    A block is a line together with the lines that are indented below it.
    """
    heading: list[str] = []
    blocks: list[list[str]] = []
    for line in lines:
        if HEADING.fullmatch(line.strip()):
            yield heading, blocks
            heading, blocks = [line], []
        elif heading and not blocks and UNDERLINE.fullmatch(line):
            heading.append(line)
        elif heading and blocks and UNDERLINE.fullmatch(line):  # The last line was a heading.
            yield heading, blocks[:-1]
            heading, blocks = [], [blocks[-1], [line]]
        elif heading and blocks and OTHER_HEADING.fullmatch(line):
            yield heading, blocks
            heading, blocks = [], [[line]]
        elif blocks and (not line.strip() or _indent(line) > _indent(blocks[-1][0])):
            blocks[-1].append(line)
        elif line.strip():
            blocks.append([line])
    yield heading, blocks


def _entry_texts(entry: re.Match[str], more: list[str], hint: str) -> list[str]:
    """Return an entry's text, and the type that it documents if that says more than the hint."""
    text = "\n".join([entry["text"], textwrap.dedent("\n".join(more))]).strip()
    kind = (entry["type"] or "").strip()
    if entry.groupdict().get("field") == "type":
        text, kind = "", text
    words = {SYNONYMS.get(word, word) for word in re.findall(r"\w+", kind.lower())}
    adds_nothing = words <= {*re.findall(r"\w+", hint.lower()), *FILLERS}
    return [*filter(None, [text, "" if adds_nothing else f"({kind})"])]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
