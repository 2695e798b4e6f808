"""Turns the frames of pandas, Arrow and Polars into numbers. None of those packages need be installed."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from . import private


@dataclass
class Categories:
    values: list[Any]
    is_ordered: bool


def is_pandas(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def column_names(data: Any) -> list[str] | None:
    """The names of a frame's columns, or None if `data` is no frame."""
    names = data.columns if is_pandas(data) else getattr(data, "column_names", getattr(data, "columns", None))
    return None if names is None else list(map(str, names))


def from_arrow(table: Any) -> NDArray[Any]:
    columns = [np.asarray(table[name]) for name in column_names(table) or ()]
    matrix = np.empty(table.shape, np.result_type(np.float32, *(_number_type(each.dtype) for each in columns)), "F")
    for index, (name, column) in enumerate(zip(column_names(table) or (), columns, strict=True)):
        if column.dtype.kind not in "biufO" or column.dtype == object and any(isinstance(v, str) for v in column):
            raise ValueError(f"the column {name!r} does not hold numbers")
        matrix[:, index] = column
    if len(matrix):
        _require_readable(table)
    return matrix


def _require_readable(table: Any) -> None:
    """Refuses a frame that LightGBM could not predict on.

    Which frames and types it takes depends on its version, so a model with no trees tries this one.
    """
    names = " ".join(f"Column_{index}" for index in range(table.shape[1]))
    header = {"version": "v4", "num_class": 1, "label_index": 0, "max_feature_idx": table.shape[1] - 1}
    header |= {"feature_names": names, "feature_infos": names, "tree_sizes": ""}
    text = "".join(f"{key}={value}\n" for key, value in header.items())
    model = lightgbm.Booster(model_str=f"tree\n{text}\nend of trees\n\npandas_categorical:null\n")
    try:
        model.predict(table[:1])
    except (TypeError, ValueError, lightgbm.basic.LightGBMError) as error:
        raise ValueError(f"LightGBM cannot predict on this {type(table).__name__}: {error}") from error


def _number_type(dtype: Any) -> Any:
    return dtype if dtype.kind in "biuf" else np.float64


def categories_of(frame: Any) -> dict[int, Categories]:
    """The categorical columns, by position."""
    found = {index: dtype for index, dtype in enumerate(frame.dtypes) if dtype.name == "category"}
    categories = {index: Categories(dtype.categories.tolist(), bool(dtype.ordered)) for index, dtype in found.items()}
    for index, each in categories.items():
        if others := [value for value in each.values if not isinstance(value, str | int | float | np.number)]:
            raise ValueError(
                f"the column {frame.columns[index]!r} has categories of type {type(others[0]).__name__}, "
                "which a model cannot store: expected text or numbers"
            )
    return categories


def to_numbers(frame: Any, order: Sequence[int], categories: Mapping[int, Categories]) -> NDArray[Any]:
    """The columns at the positions in `order`, as a model with `categories` reads them.

    The keys of `categories` are the columns' new positions.
    """
    if list(order) != sorted(order):
        frame = frame.iloc[:, list(order)]
    for index, (name, dtype) in enumerate(frame.dtypes.items()):
        if (index in categories) != (dtype.name == "category"):
            raise ValueError(f"the column {name!r} is categorical in some frames, and not in others")
        if dtype.name != "category" and not issubclass(dtype.type, np.integer | np.floating | np.bool_):
            raise ValueError(
                f"the column {name!r} is {dtype}, on which LightGBM cannot predict: "
                'convert it with astype("float64") or astype("category")'
            )
    return private.frame_as_numbers(frame, [each.values for each in categories.values()])
