"""Reads a `File` from disk. It is no method of `File`, which the core imports, and has no IO."""

import mimetypes
import os
from pathlib import Path
from typing import Any

from exagent.values.errors import InvalidInput
from exagent.values.files import EXTENSIONS, File

KNOWN = EXTENSIONS | {"md": "text/markdown"}
"""Python's own table lacks some of these before 3.13."""


def read_file(path: str | os.PathLike[str], media_type: str = "", **options: Any) -> File:
    """The media type is told from the extension, unless it is given. `options` are a `File`'s."""
    path = Path(path).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    guess = KNOWN.get(path.suffix[1:].lower()) or mimetypes.guess_type(path.name)[0] or ""
    return File(data, media_type or guess, **{"name": path.name, **options})
