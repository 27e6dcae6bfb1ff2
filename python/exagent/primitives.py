"""The Rust primitives: canonical JSON, digests, byte reservation and the validation of commits.

`docs/core.md` shows them in use, and `docs/journal.md` has the layout of a commit.
"""

from exagent._native import (
    FORMAT,
    CommitRejected,
    admit,
    canonical,
    digest,
    fits,
    measure,
    origin,
    seal,
    verify,
)

OWNER, CLAIM, GUEST = range(3)
"""The roles in which a commit is sealed: under the present fence, raising it, or needing none."""

__all__ = [
    "CLAIM",
    "FORMAT",
    "GUEST",
    "OWNER",
    "CommitRejected",
    "admit",
    "canonical",
    "digest",
    "fits",
    "measure",
    "origin",
    "seal",
    "verify",
]
