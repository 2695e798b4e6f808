"""Turns the frames that engines hand out into ones that LightGBM reads."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What pandas says of a column of objects that are all numbers.
_NUMERIC_OBJECTS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal")


def is_frame(rows: Any) -> bool:
    return hasattr(rows, "iloc") and rows.ndim == 2


def numpy_backed(frame: Any) -> Any:
    """`frame`, with each Arrow-backed column as Arrow itself would give it to pandas."""
    import pandas

    frame = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pandas.ArrowDtype):
            import pyarrow

            frame.isetitem(position, pyarrow.array(frame.iloc[:, position].array).to_pandas().array)
    return frame


def as_array(column: Any) -> NDArray[Any]:
    """Labels, weights, scores or query ids, from any kind of column."""
    if not hasattr(column, "iloc"):
        return np.asarray(column)
    frame = numpy_backed(column if is_frame(column) else column.to_frame())
    if not all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in frame.dtypes):
        frame = frame.astype(object).where(frame.notna(), np.nan).infer_objects()
    values: NDArray[Any] = frame.to_numpy()
    return values[:, 0] if values.shape[1] == 1 else values


def categorical_columns(frame: Any) -> list[Any]:
    """The names of the columns that hold categories or text."""
    from pandas.api.types import infer_dtype

    return [name for name, column in frame.items() if infer_dtype(column) in ("categorical", "string")]


def readable(frame: Any, categorical: Collection[Any]) -> Any:
    """A NumPy-backed `frame`, with categories in the columns that `categorical` names, and numbers in the others."""
    frame = frame.copy(deep=False)
    own_categorical = categorical_columns(frame)
    for position, (name, column) in enumerate(list(frame.items())):
        if name in categorical:
            if name not in own_categorical and column.notna().any():
                raise ValueError(f"the column {name!r} holds text or categories in some rows, and not in others")
            frame.isetitem(position, column.astype("category").array)
        elif not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"):
            frame.isetitem(position, _as_numbers(column))
    return frame


def _as_numbers(column: Any) -> Any:
    from pandas.api.types import infer_dtype

    # With no value to go by, readers give a column any type.
    if column.isna().all():
        return np.full(len(column), np.nan)
    if (kind := infer_dtype(column.dropna())) not in _NUMERIC_OBJECTS:
        raise ValueError(f"the column {column.name!r} holds {kind} values: expected numbers, text or categories")
    return column.to_numpy(np.float64, na_value=np.nan)
