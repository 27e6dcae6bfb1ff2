"""Fills the templates. Whatever they print is escaped, and has its hidden characters shown."""

import base64
import json
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from exagent.values.files import MARK, File
from exagent.values.next_steps import limit_in
from exagent.values.normalise import Json, normalise
from exagent.values.text import safe
from exagent.web.access import Access
from exagent.web.pages import stops, words
from exagent.web.refusals import Refusal

FOLDER = Path(__file__).parents[1]
STYLE = (FOLDER / "templates/console.css").read_text()
POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self'; "
    f"style-src 'sha256-{base64.b64encode(sha256(STYLE.encode()).digest()).decode()}'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
"""The style is in each page, so that one which refuses a stranger has it too."""


def page(template: str, access: Access, *, status: int = 200, **values: Any) -> Response:
    link = partial(link_to, namespace=access.namespace)
    return _html(
        template, status, {"access": access, "can": access.user.can, "link": link} | values
    )


def link_to(page: str, **query: object) -> str:
    wanted = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(wanted)}".removesuffix("?")


def refuse_in_html(request: Request, refusal: Refusal) -> Response:
    access = request.scope.get(Access.KEY)
    title, advice = words.for_refusal(refusal)
    values = {"refusal": refusal, "title": title, "advice": advice, "access": access}
    # An address that no page has may lie in a deeper folder than they do.
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    root, namespace = "../" * (path.count("/") - 1), access and access.namespace
    values["link"] = lambda page: root + link_to(page, namespace=namespace)
    response = _html("refusal.html", refusal.status, values)
    response.headers.update(refusal.headers or {})
    return response


def _html(template: str, status: int, values: dict[str, Any]) -> Response:
    text = _TEMPLATES.get_template(template).render(values)
    return HTMLResponse(text, status, {"content-security-policy": POLICY})


def in_lines(text: str) -> str:
    """As `safe`, for a text that keeps its line breaks."""
    return "\n".join(safe(line, keep="\t") for line in text.split("\n"))


def as_json(value: Json, indent: int | None = 2) -> str:
    return json.dumps(_readable(value), ensure_ascii=False, indent=indent)


def _readable(value: Json) -> Json:
    """JSON in which a file is described, since nobody can read its bytes."""
    if isinstance(value, dict) and MARK in value:
        value = File.from_json(value)
    if isinstance(value, File):
        content = value.data.decode() if value.is_text else f"{len(value.data):,} bytes"
        return {"file": str(value), "content": value.url or content}
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    return [*map(_readable, value)] if isinstance(value, list) else normalise(value)


def _printed(value: object) -> object:
    return safe(value) if type(value) is str else value


def _time(at: datetime) -> Markup:
    """The page's script puts this into the reader's own zone."""
    at = at.astimezone(UTC)
    text = f"{at.day} {at:%b %Y, %H:%M} UTC"
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(timespec="seconds"), text)


def dollars(amount: Decimal | None) -> str:
    """A small amount keeps enough digits to be told from none."""
    if amount is None:
        return "unknown"
    if 0 < amount < Decimal("0.1"):
        return f"${amount.quantize(Decimal('0.0001'), ROUND_UP)}"
    return f"${amount:,.2f}"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.0f} ms"


_TEMPLATES = Environment(
    loader=FileSystemLoader(FOLDER / "templates"),
    autoescape=True,
    finalize=_printed,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {"style": Markup(STYLE), "words": words, "stops": stops, "limit_in": limit_in}
_TEMPLATES.filters |= {
    "lines": lambda text: escape(in_lines(text)),
    "json": as_json,
    "plain": _readable,
    "time": _time,
    "dollars": dollars,
    "duration": _duration,
    "number": "{:,}".format,
}
