"""Teaches pydantic the types that it does not know: attrs classes, and `typing.TypedDict`."""

import operator
import typing
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, get_args, get_origin, get_type_hints

import attrs
import typing_extensions
from pydantic import AfterValidator

from exagent.definitions.hints import is_alias
from exagent.values.errors import DefinitionError


def adapt(annotation: Any, *, checked: bool = True, within: tuple[type, ...] = ()) -> Any:
    """Return a type hint with each attrs class and `TypedDict` in a form that pydantic accepts.

    If `checked` is False, attrs instances are built without their validators and converters.
    """

    def inner(each: Any) -> Any:
        return adapt(each, checked=checked, within=(*within, annotation))

    origin, args = get_origin(annotation), get_args(annotation)
    if is_alias(annotation) and annotation not in within:
        value = inner(annotation.__value__)
        # Return an unchanged alias itself, so that it keeps its name.
        return annotation if value == annotation.__value__ else value
    if origin is Annotated:
        return Annotated[inner(args[0]), *args[1:]]
    if origin not in (None, Literal):
        if (adapted := tuple(map(inner, args))) == args:
            return annotation
        if origin is UnionType:
            return reduce(operator.or_, adapted)
        return origin[adapted if len(adapted) > 1 else adapted[0]]
    is_attrs = isinstance(annotation, type) and attrs.has(annotation)
    if not (is_attrs or typing.is_typeddict(annotation)) or _knows_pydantic(annotation):
        return annotation
    if annotation in within:
        raise DefinitionError(f"{annotation.__name__} contains itself: make it a dataclass.")
    hints = get_type_hints(annotation, include_extras=True)
    if is_attrs:
        given = [field for field in attrs.fields(annotation) if field.init or not checked]
        hints = {field.name: hints.get(field.name, Any) for field in given}
        optional = {field.name for field in given if field.default is not attrs.NOTHING}
    else:
        optional = annotation.__optional_keys__
    fields = {
        name: NotRequired[inner(hint)] if name in optional else inner(hint)
        for name, hint in hints.items()
    }
    twin: Any = typing_extensions.TypedDict(annotation.__name__, fields)  # type: ignore[misc]
    twin.__doc__ = annotation.__doc__
    if not is_attrs:
        return twin
    return Annotated[twin, AfterValidator((_Checked if checked else Unchecked)(annotation).build)]


def _knows_pydantic(cls: type) -> bool:
    return hasattr(cls, "__get_pydantic_core_schema__")


@attrs.frozen
class _Checked:
    """A builder of attrs instances that calls `__init__`, so validators and converters run."""

    cls: Any

    def build(self, values: dict[str, Any]) -> object:
        fields = attrs.fields_dict(self.cls)
        return self.cls(**{fields[name].alias or name: value for name, value in values.items()})


@attrs.frozen
class Unchecked:
    """A builder of attrs instances that sets the fields directly, without calling `__init__`."""

    cls: Any

    def build(self, values: dict[str, Any]) -> object:
        instance = object.__new__(self.cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance
