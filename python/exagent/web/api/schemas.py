"""Describes the API's answers for its OpenAPI document, from the classes that they are made of."""

from collections.abc import Sequence
from decimal import Decimal
from functools import cache, reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

import attrs
from pydantic import BaseModel, Field, create_model

from exagent import Attention, Request
from exagent.values.rendering import PROPERTIES, rendered
from exagent.web.refusals import JsonResponse


class Error(BaseModel):
    """Why a request was refused."""

    error: str
    message: str


def gives(hint: Any) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that gives `answer` a value of this type."""
    refused = {"model": Error, "description": "Refused."}
    return {200: {"model": _as_rendered(hint)}, "4XX": refused, 422: refused, 503: refused}


def answer(value: object) -> JsonResponse:
    return JsonResponse(rendered(value))


def _as_rendered(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return reduce(or_, map(_as_rendered, arguments))
    if origin in (list, tuple, Sequence):
        return list.__class_getitem__(_as_rendered(arguments[0]))
    if attrs.has(origin or hint):
        return _model_of(origin or hint)
    if hint is Decimal:
        return str
    return Any if isinstance(hint, TypeVar) else hint


@cache
def _model_of(cls: type) -> type[BaseModel]:
    fields = _fields_of(cls)
    if cls is Attention:  # It has the fields of its request among its own, if it has a request.
        del fields["request_"]
        fields = {name: (hint, None) for name, (hint, _) in _fields_of(Request).items()} | fields
    return create_model(cls.__name__, __doc__=cls.__doc__, **fields)


def _fields_of(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls)
    found = {each.name.lstrip("_"): hints[each.name] for each in attrs.fields(cls)}
    for name in PROPERTIES:
        if isinstance(member := getattr(cls, name, None), property):
            found[name] = get_type_hints(member.fget)["return"]
        elif isinstance(member, str):
            found[name] = str
    # A field of a model cannot be named `schema`.
    return {
        f"{name}_": (Annotated[_as_rendered(hint), Field(alias=name)], ...)
        for name, hint in found.items()
    }
