"""Images and documents, as parts of a prompt or of a tool's result."""

import base64
import re
from typing import Any, Self

from attrs import field, frozen

from exagent.values.errors import InvalidInput

MARK = "exagent:file"
"""The key that marks a stored JSON object as a file. `normalise` renames this key in any other
mapping, so that plain data is never taken for a file."""

IMAGES = ("image/gif", "image/jpeg", "image/png", "image/webp")
PDF = "application/pdf"
EXTENSIONS = {each.partition("/")[2]: each for each in (*IMAGES, PDF)} | {"jpg": "image/jpeg"}
IMAGE_TOKENS = 6000
PAGE_TOKENS = 8000
PAGE_BYTES = 20_000
"""The assumed size of a page, for a PDF whose pages cannot be counted because it is compressed."""
URL_PAGES = 10


def _media_type(text: str) -> str:
    cleaned = str(text).partition(";")[0].strip().lower()
    return "image/jpeg" if cleaned == "image/jpg" else cleaned


@frozen
class File:
    """An image, a PDF or a text. With a `url` and no `data`, the provider fetches it."""

    data: bytes = field(repr=False)
    media_type: str = field(converter=_media_type)
    name: str = field(default="", kw_only=True)
    url: str = field(default="", kw_only=True)
    tokens: int = field(kw_only=True, repr=False)
    """The tokens that a budget reserves for the file. Only the provider knows the true count."""

    @tokens.default
    def _estimate(self) -> int:
        if self.media_type in IMAGES or not isinstance(self.data, bytes):
            return IMAGE_TOKENS
        if self.media_type != PDF:
            return len(self.data)
        pages = len(re.findall(rb"/Type\s*/Page\b", self.data))
        return PAGE_TOKENS * (URL_PAGES if self.url else pages or 1 + len(self.data) // PAGE_BYTES)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.data, bytes) or bool(self.data) == bool(self.url):
            raise InvalidInput("A File needs its bytes, which are not empty, or else a url.")
        if not (self.media_type in (*IMAGES, PDF) or (self.is_text and self.data)):
            raise InvalidInput(
                "A File is a PNG, JPEG, GIF or WebP image, a PDF or the bytes of a text, "
                f"not {self.media_type or 'of unknown type'} ({self.name or 'unnamed'})."
            )
        if self.is_text and self.data.decode(errors="ignore").encode() != self.data:
            raise InvalidInput(f"The text {self.name or 'file'} is not UTF-8. Convert it first.")
        if type(self.tokens) is not int or not 0 <= self.tokens < 2**40:
            raise InvalidInput(f"File.tokens must be a whole number, not {self.tokens!r}.")

    @classmethod
    def from_url(cls, url: str, media_type: str = "", **options: Any) -> Self:
        if not re.match(r"https?://", url := url.strip(), re.I):
            raise InvalidInput(f"A file's url starts with http:// or https://, not {url[:80]!r}.")
        extension = re.split("[?#]", url)[0].rpartition(".")[2].lower()
        return cls(b"", media_type or EXTENSIONS.get(extension, ""), url=url, **options)

    @property
    def is_text(self) -> bool:
        return self.media_type.startswith("text/") or self.media_type == "application/json"

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def __str__(self) -> str:
        return f"[{self.media_type} {self.name}".strip() + "]"

    def to_json(self) -> dict[str, Any]:
        metadata = {"name": str(self.name), "url": self.url, "tokens": self.tokens}
        return {MARK: self.media_type, **metadata, "data": self.base64}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        metadata = {key: stored[key] for key in ("name", "url", "tokens")}
        return cls(base64.b64decode(stored["data"]), stored[MARK], **metadata)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        """Let pydantic read a stored file, so that a flow can pass a file to a tool."""
        from pydantic_core import core_schema

        def read(stored: dict[str, Any]) -> File:
            if MARK not in stored:
                raise ValueError("only a flow's input or an earlier step can supply a file")
            return cls.from_json(stored)

        stored = core_schema.no_info_after_validator_function(read, core_schema.dict_schema())
        either = core_schema.union_schema([core_schema.is_instance_schema(cls), stored])
        return core_schema.json_or_python_schema(stored, either)
