"""Canonical JSON, digests, byte reservation and record validation, in Rust.

A *tip* is the end of a chain of commits, as opaque bytes.
"""

from collections.abc import Sequence

FORMAT: int

class CommitRejected(Exception):
    """`args` is a code and an explanation.

    The code is one of corrupt, newer, lifetime, receipt, revision, fence and full.
    """

def canonical(value: object) -> bytes:
    """RFC 8785 JSON, with every integer exact. NaN, infinities and depth over 128 are refused."""

def digest(value: object) -> str:
    """The SHA-256 of `canonical(value)`, in hex."""

def measure(value: object) -> int:
    """The bytes that a value takes in a commit: exact for JSON, an upper bound for an event."""

def fits(limit: int, stored: int, reserved: int, wanted: int) -> bool:
    """Whether `wanted` more bytes fit under `limit`."""

def origin(lifetime: str) -> bytes:
    """The tip of a record with no commits."""

def seal(
    tip: bytes, writer: tuple[int, int, int], body: bytes, limit: int, reserved: int
) -> tuple[bytes, bytes]:
    """The commit that follows `tip`, and the tip after it. `writer` is role, fence and nonce."""

def admit(tip: bytes | None, commit: bytes, stored: bytes | None) -> tuple[bytes, int, int] | None:
    """The new tip, revision and fence; or None if `stored`, at that revision, is this commit."""

def verify(tip: bytes, commits: Sequence[bytes]) -> tuple[bytes, list[bytes]]:
    """Check the commits that follow `tip`, and give the new tip and their bodies."""
