"""Reads what a person types."""

import io
import os
import sys
import termios
from contextlib import ExitStack, suppress

import click

from exagent.values.runs import Request
from exagent.values.text import is_among, safe


def read(prompt: str) -> str:
    if sys.stdin.isatty():
        return input(prompt).removeprefix("\ufeff").strip()
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.decode("utf-8-sig", "replace").strip()


def discard_typeahead() -> None:
    """Drop all that has been typed or piped in so far, so that none of it can approve a call."""
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        return
    with ExitStack() as restoring:
        with suppress(io.UnsupportedOperation):  # It is in memory, so reading it never blocks.
            os.set_blocking(descriptor := sys.stdin.fileno(), False)
            restoring.callback(os.set_blocking, descriptor, True)
        early = sys.stdin.buffer.read()
    if early and early.strip():
        note("The input that came before this call was shown is ignored.")


def note(text: str) -> None:
    click.secho(safe(text, keep="\n"), dim=True, err=True)


def why_not_for(request: Request, by: str) -> str:
    """Why there is no use in asking this person to approve, if there is a reason."""
    if is_among(by, request.excluded):
        return f"{by} may not approve request {request.id} of {request.tool}."
    return f"{by} has already approved request {request.id}." if is_among(by, request.votes) else ""
