"""Reads a `File` from disk.

This is not a method of `File`, because the core imports `File` and must not do any IO.
"""

import mimetypes
import os
from pathlib import Path
from typing import Any

from exagent.values.errors import InvalidInput
from exagent.values.files import EXTENSIONS, File

KNOWN = EXTENSIONS | {"md": "text/markdown"}
"""Media types by extension. Python's own table lacks some of these before 3.13."""


def read_file(path: str | os.PathLike[str], media_type: str = "", **options: Any) -> File:
    """Read a file, guessing `media_type` from the extension by default. `options` go to `File`."""
    path = Path(path).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    guess = KNOWN.get(path.suffix[1:].lower()) or mimetypes.guess_type(path.name)[0] or ""
    return File(data, media_type or guess, **{"name": path.name, **options})
