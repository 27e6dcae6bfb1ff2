"""Lays out what to do next, with each command on a line that works as it is pasted."""

import re
from urllib.parse import urlsplit

import click

from exagent.values.next_steps import COMMAND, with_options


def lines_of(step: str, *, has_namespace: bool = False) -> list[str]:
    """`has_namespace` says that the step already names any namespace but the default."""
    ctx = click.get_current_context(silent=True)
    meta = ctx.meta if ctx else {}
    options = ["--db", _without_password(db)] if (db := meta.get("exagent.db")) else []
    namespace = meta.get("exagent.namespace")
    if namespace and not (has_namespace and namespace.strip() != "default"):
        options += ["--namespace", namespace]
    parts = re.split(f"({COMMAND.pattern})", with_options(step, options))
    return [part.strip() for part in parts if part.strip()]


def _without_password(db: str) -> str:
    """Output ends up in logs. PostgreSQL's clients also read PGPASSWORD and ~/.pgpass."""
    if "://" not in db:
        return db
    user, _, host = (netloc := urlsplit(db).netloc).rpartition("@")
    db = db.replace(netloc, f"{user.partition(':')[0]}@{host}", 1) if user else db
    if "@" in db.partition(host)[2]:  # The password has a character that should be escaped.
        return "URL"
    return re.sub(r"(?<=[?&])\w*password=[^&]*&?", "", db).rstrip("?&")
