"""Prepares text for storage: makes it valid UTF-8, limits its size and checks names."""

import json
import re
import unicodedata
from collections.abc import Iterable

from exagent.values.errors import InvalidInput

MAX_NAME = 256
HIDDEN = "***"
# A password may have any character, since people do not always escape them.
USER_INFO = re.compile(r"""(:\\?/\\?/)(?:[^\s/?#:"]*:(?!\d+[\\/?"])\S*|[^\s/?#"]*)@""")
# Some clients give only the end of a URL, and leave its spaces and quotes as they are.
QUERY_VALUE = re.compile(r"""([?&;#][\w$.%\[\]-]+=)[^&\s]*?(?=['")>,]{0,4}(?:[&\s]|$))""")
BARE_QUERY = re.compile(r"(/[^\s/?#]*\?)[\w.~%+-]{8,}+(?!=)")
# Python calls these printable, but they take no room: fillers, joiners and variation selectors. The
# one that follows an emoji, to give it its colour, is let through.
INVISIBLE = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0e\uffa0\U000e0100-\U000e01ef]"
    r"|(?<![\u2190-\u2bff\U0001f000-\U0001faff])\ufe0f"
)


def clip(text: str, size: int) -> str:
    """Return `text`, cut to at most `size` bytes of UTF-8."""
    if len(text) <= size and text.isascii():
        return text
    data = mend(text[: size + 1]).encode()
    return data.decode() if len(data) <= size else data[: size - 3].decode(errors="ignore") + "…"


def safe(text: str, keep: str = "") -> str:
    """Escape every character that could move the cursor, reorder text or hide it."""
    if not text.isascii():
        text = INVISIBLE.sub(lambda found: json.dumps(found[0])[1:-1], text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else json.dumps(c)[1:-1] for c in text)


def without_credentials(text: str) -> str:
    """Hide the user, the password and the query's values in each URL of an error's text."""
    text = USER_INFO.sub(rf"\1{HIDDEN}@", text)
    return BARE_QUERY.sub(rf"\1{HIDDEN}", QUERY_VALUE.sub(rf"\1{HIDDEN}", text))


def name(what: str, text: object) -> str:
    """Check an id or an actor's name, and drop the spaces around it."""
    cleaned = text.strip() if isinstance(text, str) else ""
    if not cleaned or not cleaned.isprintable() or len(cleaned.encode()) > MAX_NAME:
        raise InvalidInput(
            f"{what} must be printable text of 1 to {MAX_NAME} bytes, not {clip(repr(text), 80)}"
        )
    return cleaned


def mend(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def person(name: str) -> str:
    """What two names have in common if they differ only in case or spacing."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_among(name: str, names: Iterable[str]) -> bool:
    return person(name) in map(person, names)
