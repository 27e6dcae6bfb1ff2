"""Names a stop in a form, so that a stale page cannot act on a later stop of the same run."""

from hashlib import sha256

from exagent import AlreadyDecided, Attention
from exagent.web.access import Access


def version_of(item: Attention) -> str:
    """An item keeps its id if its run stops again, but then it has other words."""
    words = "" if item.request else f"{item.kind} {item.detail}"
    return sha256(f"{item.id} {words}".encode()).hexdigest()[:16]


def name_of(item: Attention) -> str:
    return f"{version_of(item)} {item.run_id}"


async def is_listed(access: Access, name: str) -> bool:
    items = await access.rt.attention(name.partition(" ")[2], limit=None)
    return name in map(name_of, items)


async def run_of(access: Access, name: str) -> str:
    """Raises unless the run still stands as it did."""
    run = name.partition(" ")[2]
    if not await is_listed(access, name):
        raise AlreadyDecided(f"Run {run!r} has moved on since this page was shown.")
    return run
