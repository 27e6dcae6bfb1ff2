"""Takes the types of Python and of other libraries one step towards JSON.

numpy and pandas are never imported here: a value of theirs means that the program has done so.
"""

import base64
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from enum import Enum
from typing import Any

import attrs

from exagent.values.errors import InvalidInput


def simplify(value: Any) -> object:
    """Something simpler that holds the same data, though its parts may need simplifying too."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(value, numpy)
    if _is_from_pandas(value):
        return _from_pandas(value, sys.modules["pandas"])
    if isinstance(value, Iterator):
        raise InvalidInput(f"a {type(value).__name__} may never end: give a list")
    if hasattr(type(value), "__pydantic_fields__"):  # Not yet as JSON, so that its sets get sorted.
        return value.__pydantic_serializer__.to_python(value, by_alias=True)
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if (columns := _columns(value)) is not None:
        return _row(columns, value)
    if isinstance(value, Sequence | ValuesView):
        return list(value)
    return _by_pydantic(value)


def least_size(value: Any) -> int:
    """A lower bound of the bytes that `simplify` would make of it, found without doing so."""
    if isinstance(value, range):  # It may be too long for `len`.
        return (value.stop - value.start) // value.step
    if isinstance(value, Sequence):
        return len(value)
    if hasattr(type(value), "__pydantic_fields__"):
        return _count_parts(value, {})
    if _is_from_pandas(value) and isinstance(value, sys.modules["pandas"].DataFrame):
        cells = (9 if kind.kind == "f" else 1 for kind in value.dtypes)
        return len(value) * (sum(len(str(name)) + 1 for name in value.columns) + sum(cells))
    if hasattr(type(value), "__array__") and isinstance(
        shape := getattr(value, "shape", ()), tuple
    ):
        return math.prod(max(1, length) for length in shape)
    return 0


def _count_parts(value: Any, known: dict[int, int]) -> int:
    """Each shared part is walked once, where pydantic's serialiser would expand them all."""
    if type(value) in (list, tuple, set, frozenset):
        parts = value
    elif type(value) is dict or hasattr(type(value), "__pydantic_fields__"):
        parts = (value if type(value) is dict else getattr(value, "__dict__", {})).values()
    else:
        return len(value) if type(value) is str else 1
    if id(value) not in known:
        known[id(value)] = 1  # So that a cycle ends here.
        known[id(value)] += sum(_count_parts(part, known) for part in parts)
    return known[id(value)]


def _by_pydantic(value: object) -> object:
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, inf_nan_mode="strings")
    except ValueError as error:
        raise InvalidInput(f"the type {type(value).__name__} has no JSON form: {error}") from error


def _columns(value: Any) -> Sequence[object] | None:
    """The names in a row: a named tuple's, SQLAlchemy's, pyodbc's, sqlite3's or asyncpg's."""
    if not hasattr(type(value), "__getitem__"):
        return None
    if isinstance(fields := getattr(value, "_fields", None), tuple):
        return fields
    if described := getattr(value, "cursor_description", None):
        return [column[0] for column in described]
    is_row = isinstance(value, Sequence) or type(value).__name__.endswith(("Row", "Record"))
    return list(value.keys()) if is_row and hasattr(type(value), "keys") else None


def _row(columns: Iterable[object], row: Any) -> dict[object, object]:
    """A name that a join has repeated is numbered from its second use: `id`, `id_2`."""
    columns = list(columns)
    is_in_order = isinstance(row, Sequence) or len(set(columns)) < len(columns)
    values = row if is_in_order else [row[column] for column in columns]
    found, uses = dict[object, object](), Counter[object]()
    for column, item in zip(columns, values, strict=True):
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
    if kind == "f":  # By way of text, since a float32's 0.1 is 0.10000000149 as a float.
        return float(str(value))
    if kind in "mM" and isinstance(value.item(), int):  # Python has no nanoseconds.
        return value.astype(f"{kind}8[us]").item()
    return complex(value) if kind == "c" else value.item()


def _is_from_pandas(value: object) -> bool:
    modules = (each.__module__ or "" for each in type(value).__mro__)
    is_pandas = any(module.partition(".")[0] == "pandas" for module in modules)
    return is_pandas and not isinstance(value, tuple)  # `itertuples` gives named tuples.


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
    """Whether it says more than each row's position."""
    is_named = any(name is not None for name in index.names)
    counts = index.dtype.kind in "iu" and list(index) == list(range(len(index)))
    return is_named or not (counts or index.empty)


def _cells(series: Any) -> list[object]:
    """Whatever pandas counts as missing, NaN too, is None."""
    cells = series.to_numpy() if str(series.dtype) in ("float16", "float32") else series.tolist()
    return [None if lacks else cell for cell, lacks in zip(cells, series.isna(), strict=True)]
