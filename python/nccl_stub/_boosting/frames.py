"""Turns the frames of pandas, Arrow and Polars into numbers. None of those packages need be installed."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What pandas says of a column of objects that are all numbers, or missing.
_NUMERIC_OBJECTS = ("empty", "boolean", "integer", "floating", "mixed-integer-float", "decimal")


@dataclass
class Categories:
    values: list[Any]
    is_ordered: bool


def is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def column_names(data: Any) -> list[str] | None:
    """None if `data` is no frame."""
    names = data.columns if is_pandas(data) else getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else list(map(str, names))


def from_arrow(table: Any) -> NDArray[Any]:
    columns = [np.asarray(table[name]) for name in column_names(table) or ()]
    matrix = np.empty(table.shape, np.result_type(np.float32, *(_number_type(each.dtype) for each in columns)), "F")
    for index, (name, column) in enumerate(zip(column_names(table) or (), columns, strict=True)):
        if column.dtype.kind not in "biufO" or column.dtype == object and any(isinstance(v, str) for v in column):
            raise ValueError(f"the column {name!r} does not hold numbers")
        matrix[:, index] = column
    return matrix


def _number_type(dtype: Any) -> Any:
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else np.float64


def categories_of(frame: Any) -> dict[int, Categories]:
    """The categorical columns, by position."""
    found = {index: dtype for index, dtype in enumerate(frame.dtypes) if dtype.name == "category"}
    return {index: Categories(dtype.categories.tolist(), bool(dtype.ordered)) for index, dtype in found.items()}


def to_numbers(frame: Any, order: Sequence[int], categories: Mapping[int, Categories]) -> NDArray[Any]:
    """The columns at the positions in `order`, with codes in place of `categories`, which are keyed by new position."""
    import pandas

    dtypes = list(frame.dtypes)
    dtype = np.result_type(np.float32, *(_number_type(each) for each in dtypes if each.name != "category"))
    are_plain = all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes)
    if are_plain and not categories and list(order) == sorted(order):
        return np.asarray(frame.to_numpy(dtype))
    matrix = np.empty(frame.shape, dtype, "F")
    for index, source in enumerate(order):
        column = frame.iloc[:, source]
        if column.isna().all():
            # With no value to go by, readers give a column any type.
            matrix[:, index] = np.nan
        elif index in categories and column.dtype.name == "category":
            codes = pandas.Index(categories[index].values).get_indexer(column.cat.categories)
            matrix[:, index] = np.append(np.where(codes < 0, np.nan, codes), np.nan)[column.cat.codes]
        elif index in categories or column.dtype.name == "category":
            raise ValueError(f"the column {column.name!r} is categorical in some frames, and not in others")
        elif column.dtype.kind in "biuf" or pandas.api.types.infer_dtype(column) in _NUMERIC_OBJECTS:
            matrix[:, index] = column.to_numpy(dtype, na_value=np.nan)
        else:
            raise ValueError(f'the column {column.name!r} is {column.dtype}: expected numbers, or astype("category")')
    return matrix
