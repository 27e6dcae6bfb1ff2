"""Converts values of Python's and other libraries' types one step towards JSON.

numpy and pandas are never imported here. If a value has one of their types, the program has already
imported the library.
"""

import base64
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, ValuesView
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import attrs

from exagent.values.errors import InvalidInput


class Conversion(NamedTuple):
    """The functions that convert values of one type a step towards JSON."""

    least_size: Callable[[Any], int] | None
    """Returns a lower bound on a value's size in bytes, without converting it. It is set only for
    types that `simplify` could expand."""
    simplify: Callable[[Any], object]
    """Returns a simpler value with the same data, whose parts may need simplifying too."""


@lru_cache(maxsize=1024)
def conversion_of(kind: type) -> Conversion:
    libraries = {str(each.__module__).partition(".")[0] for each in kind.__mro__}
    numpy = sys.modules.get("numpy")
    if issubclass(kind, Enum):
        return Conversion(None, lambda value: value.value)
    if issubclass(kind, str):
        return Conversion(None, str.__str__)
    if issubclass(kind, float):
        return Conversion(None, float)
    if issubclass(kind, bytes | bytearray | memoryview):
        return Conversion(len, lambda value: base64.b64encode(value).decode())
    if numpy and issubclass(kind, numpy.ndarray | numpy.generic):
        return Conversion(_count_cells, lambda value: _from_numpy(value, numpy))
    if "pandas" in libraries and not issubclass(kind, tuple):  # `itertuples` gives named tuples.
        return Conversion(_count_cells, lambda value: _from_pandas(value, sys.modules["pandas"]))
    if issubclass(kind, Iterator):
        raise InvalidInput(f"a {kind.__name__} may never end: give a list")
    if hasattr(kind, "__pydantic_fields__"):
        return Conversion(lambda value: count_parts(value, {}), from_model)
    if attrs.has(kind):
        return Conversion(None, lambda value: attrs.asdict(value, recurse=False))
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return Conversion(
            None, lambda value: {n: getattr(value, n) for n in names if hasattr(value, n)}
        )
    if _is_row(kind):
        return Conversion(None, lambda value: _row(_columns(value), value))
    if kind is range:  # A range may be too long for `len`.
        return Conversion(lambda value: (value.stop - value.start) // value.step, list)
    if issubclass(kind, Sequence | ValuesView):
        return Conversion(len, list)
    return Conversion(None, _by_pydantic)


def separate_fields(value: Any) -> list[str]:
    """Return the names of a pydantic model's fields, if each can be serialised separately.

    The list is empty for a root model, a model with its own serialiser, and any other value.
    """
    kind = type(value)
    if not hasattr(kind, "model_computed_fields") or kind.__pydantic_root_model__:
        return []
    if kind.__pydantic_decorators__.model_serializers:
        return []
    shown = (name for name, field in kind.model_fields.items() if not field.exclude)
    return [*shown, *(value.model_extra or ()), *kind.model_computed_fields]


def from_model(value: Any, only: set[str] | None = None) -> Any:
    """Dump a pydantic model to Python values, not JSON, so that `normalise` sorts its sets."""
    return value.__pydantic_serializer__.to_python(value, by_alias=True, include=only)


def _count_cells(value: Any) -> int:
    if hasattr(type(value), "columns"):  # A table repeats the names of its columns in every row.
        cells = sum(9 if each.kind == "f" else 1 for each in value.dtypes)
        return len(value) * (cells + sum(len(str(name)) + 1 for name in value.columns))
    return math.prod(max(1, length) for length in getattr(value, "shape", ()))


def count_parts(value: Any, sizes: dict[int, int]) -> int:
    """Estimate the size of a value once it is serialised, without serialising it.

    A shared part is walked once and remembered in `sizes`, whereas pydantic's serialiser would
    expand it at every occurrence.
    """
    if type(value) in (list, tuple, set, frozenset):
        parts = value
    elif type(value) is dict or hasattr(type(value), "__pydantic_fields__"):
        parts = (value if type(value) is dict else getattr(value, "__dict__", {})).values()
    else:
        return len(value) if type(value) is str else 1
    if id(value) not in sizes:
        sizes[id(value)] = 1  # This placeholder ends the recursion if the value contains itself.
        sizes[id(value)] += sum(count_parts(part, sizes) for part in parts)
    return sizes[id(value)]


def _by_pydantic(value: object) -> object:
    import pydantic_core

    try:
        return pydantic_core.to_jsonable_python(value, inf_nan_mode="strings")
    except ValueError as error:
        raise InvalidInput(f"the type {type(value).__name__} has no JSON form: {error}") from error


def _is_row(kind: type) -> bool:
    """Whether `kind` is a named tuple or a database row.

    The rows of SQLAlchemy, pyodbc, sqlite3, psycopg2 and asyncpg are recognised.
    """
    has_cells = issubclass(kind, Sequence) or kind.__name__.endswith(("Row", "Record"))
    return has_cells and any(hasattr(kind, n) for n in ("_fields", "cursor_description", "keys"))


def _columns(row: Any) -> Iterable[object]:
    if hasattr(type(row), "cursor_description"):
        return [column[0] for column in row.cursor_description]
    return list(row._fields if hasattr(type(row), "_fields") else row.keys())


def _row(columns: Iterable[object], row: Any) -> dict[object, object]:
    """Return a row as a dict. A repeated column name, as from a join, is numbered: `id`, `id_2`."""
    columns = list(columns)
    is_in_order = isinstance(row, Sequence) or hasattr(type(row), "cursor_description")
    if len(set(columns)) == len(columns):
        return dict(
            zip(columns, row if is_in_order else map(row.__getitem__, columns), strict=True)
        )
    found, uses = dict[object, object](), Counter[object]()
    for column, item in zip(columns, row, strict=True):
        name = column
        while name in found or (name is not column and name in columns):
            uses[column] += 1
            name = f"{column}_{uses[column] + 1}"
        found[name] = item
    return found


def _from_numpy(value: Any, numpy: Any) -> object:
    kind, is_masked = value.dtype.kind, hasattr(value, "mask")
    if kind in "biuUO" or value.dtype == float or (is_masked and not value.ndim):
        return value.tolist()
    if isinstance(value, numpy.ndarray):
        return list(value if is_masked else numpy.asarray(value)) if value.ndim else value[()]
    if value.dtype.names:
        return _row(value.dtype.names, list(value))
    if kind == "f":  # Convert through text, or a float32's 0.1 would become 0.10000000149.
        return float(str(value))
    if kind in "mM" and isinstance(value.item(), int):  # Python has no nanoseconds.
        return value.astype(f"{kind}8[us]").item()
    return complex(value) if kind == "c" else value.item()


def _from_pandas(value: Any, pandas: Any) -> object:
    if value is pandas.NaT or value is pandas.NA:
        return None
    if isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    if isinstance(value, pandas.Series) and _has_labels(value.index):
        if value.index.is_unique:
            return dict(zip(value.index, _cells(value), strict=True))
        value = value.to_frame()
    if isinstance(value, pandas.DataFrame):
        if _has_labels(value.index):
            value = value.reset_index(allow_duplicates=True)
        names = list(_row(value.columns, range(value.shape[1])))
        columns = [_cells(column) for _, column in value.items()]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(value, pandas.MultiIndex):
        return list(value)
    if isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
        return _cells(pandas.Series(value))
    return _by_pydantic(value)


def _has_labels(index: Any) -> bool:
    """Whether a pandas index holds more than each row's position."""
    is_named = any(name is not None for name in index.names)
    counts = index.dtype.kind in "iu" and list(index) == list(range(len(index)))
    return is_named or not (counts or index.empty)


def _cells(series: Any) -> list[object]:
    """Return the cells of a series, with None for all that pandas counts as missing, even NaN."""
    cells = series.to_numpy() if str(series.dtype) in ("float16", "float32") else series.tolist()
    return [None if lacks else cell for cell, lacks in zip(cells, series.isna(), strict=True)]
