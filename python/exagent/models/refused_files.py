"""Puts a note in place of each image or document that a provider refuses.

A refused file stays in the history, so without the note it would fail its run and every later turn.
The next response records the refusal, so later requests leave the file out from the start.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from attrs import evolve

from exagent._native import digest
from exagent.models.failures import ProviderError
from exagent.values.files import MARK, File
from exagent.values.messages import Message, ModelRequest, ModelResponse
from exagent.values.normalise import Json, as_text, normalise

KEY = "refused_files"
"""The key in a response's `native` that maps each refused file's digest to the provider's error."""


def recorded(request: ModelRequest, origin: str) -> dict[str, str]:
    """Return the files that the history records as refused by `origin`, as errors by digest.

    Refusals by another model, or at another address, are ignored: this one may accept the file.
    """
    refused: dict[str, str] = {}
    for message in request.messages:
        if type(message) is ModelResponse and type(native := message.native) is dict:
            refused |= native[KEY] if KEY in native and native.get("to") == origin else {}
    return refused


def record(response: ModelResponse, origin: str, refused: Mapping[str, str]) -> ModelResponse:
    native = response.native or {"to": origin, "data": None}
    return evolve(response, native=native | {KEY: dict(refused)})


def with_notes(request: ModelRequest, refused: Mapping[str, str]) -> ModelRequest:
    def with_note(message: Message) -> Message:
        if not any(digest(file) in refused for file in _files(message.content)):
            return message
        parts = [_note(part, refused) or part for part in message.parts]
        has_files = File in map(type, parts)
        return evolve(
            message, content=normalise(parts) if has_files else "\n".join(map(str, parts))
        )

    return request.replace(messages=[*map(with_note, request.messages)]) if refused else request


def blamed(error: ProviderError, request: ModelRequest, sent: bytes) -> list[str]:
    """Return the digests of the files that probably caused the error.

    These are the files at the places that the error names. If it names none, they are the files
    that the provider has not been sent before, or failing that all files.
    """
    if not error.is_about_a_file:
        return []
    files: list[Json] = []
    unsent = 0
    for message in request.messages:
        files += _files(message.content)
        unsent = len(files) if type(message) is ModelResponse else unsent
    body = json.loads(sent)
    places = as_text([_find(body, place) for place in error.places])
    named = [file for file in files if f'{file["data"] or file["url"]}"' in places]
    return [*map(digest, named or files[unsent:] or files)]


def _note(part: str | File, refused: Mapping[str, str]) -> str | None:
    why = refused.get(digest(part.to_json())) if isinstance(part, File) else None
    return why and f"{part} is left out, because the provider refused it. {why}"


def _files(value: Json) -> Iterator[Json]:
    """Yield the images and PDFs in a value, in their stored form.

    Text files are skipped: they are sent as plain text, so they are never refused as files.
    """
    if type(value) is dict and MARK in value:
        if not value[MARK].startswith("text/") and value[MARK] != "application/json":
            yield value
    elif type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from _files(item)


def _find(body: Json, place: str) -> Json:
    """Return the part of the request body at the path `place`, following it as far as it exists.

    Anthropic ends its paths with names that the request does not contain.
    """
    with suppress(LookupError, TypeError):
        for step in re.findall(r"\w+", place):
            body = body[int(step) if step.isdecimal() else step]
    return body
