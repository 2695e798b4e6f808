"""One rank's rows of a `lightgbm.Dataset`, in a form that can be checked, cut and sent."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import lightgbm
import numpy as np
from numpy.typing import NDArray

from . import frames
from .matrix import Matrix, as_matrix, stack

FIELD_TYPES = {"label": np.float32, "weight": np.float32, "init_score": np.float64, "position": np.int32}


@dataclass
class Shard:
    features: Matrix | None
    """The rows' features, or None if the Dataset has only binned rows.

    A pandas frame stays a frame until its columns are aligned.
    """
    rows: int
    fields: dict[str, NDArray[Any]] = field(default_factory=dict)
    """What there is for each row, among `FIELD_TYPES`. `init_score` has a column for each class."""
    group: NDArray[np.int32] | None = None
    """The number of rows in each query."""
    columns: list[str] | None = None
    """The names by which columns are matched between ranks."""
    has_header: bool = False
    """Whether `columns` are a file's. A model reads such a file by name, and all else by position."""
    is_ragged: bool = False
    """Whether the source leaves out the last columns where they are all zero."""

    @classmethod
    def of(cls, data: Any) -> Self:
        columns = frames.column_names(data)
        features = as_matrix(data) if columns is None else data if frames.is_pandas(data) else frames.from_arrow(data)
        return cls(features, features.shape[0], columns=columns)

    @property
    def units(self) -> int:
        """The number of queries, or with none, of rows. A unit is never divided between ranks."""
        return self.rows if self.group is None else len(self.group)

    def set_fields(self, group: Any, **fields: Any) -> None:
        """Takes the arguments of `lightgbm.Dataset` that are not None, and checks their lengths."""
        for name, given in fields.items():
            if given is None:
                continue
            values = np.asarray(given, FIELD_TYPES[name])
            width = max(1, values.size // max(1, self.rows)) if name == "init_score" else 1
            if values.size != self.rows * width or values.ndim > 1 and len(values) != self.rows:
                raise ValueError(f"{name} has the shape {values.shape}, but the features have {self.rows} rows")
            self.fields[name] = values.reshape(self.rows, width, order="F") if name == "init_score" else values.ravel()
        if group is not None:
            sizes = np.asarray(group, np.int32).ravel()
            if sizes.sum() != self.rows or (sizes < 0).any():
                raise ValueError(f"group's sizes add up to {sizes.sum()}, but the features have {self.rows} rows")
            self.group = sizes[sizes > 0]

    def set_on(self, dataset: lightgbm.Dataset) -> None:
        """Gives a constructed Dataset these fields and no others."""
        # A Dataset that was made by reference starts with zeros in the fields that the reference has.
        absent = dict.fromkeys(("weight", "init_score"))
        # `set_weight` would drop weights that are all 1, and that rank would then take percentiles by another rule.
        for name, values in (absent | self.fields | {"group": self.group}).items():
            dataset.set_field(name, None if values is None else values.ravel("F"))
            setattr(dataset, name, dataset.get_field(name) if name == "init_score" else values)

    def rows_of(self, is_chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
        """The rows of the chosen units."""
        return np.flatnonzero(is_chosen if self.group is None else np.repeat(is_chosen, self.group))

    def take(self, is_chosen: NDArray[np.bool_]) -> Self:
        """A shard of the chosen units."""
        return self.take_rows(self.rows_of(is_chosen))

    def take_rows(self, rows: NDArray[np.intp]) -> Self:
        """A shard of the rows at ascending indices."""
        group = None
        if self.group is not None:
            group = np.diff(np.searchsorted(rows, np.cumsum(self.group)), prepend=0).astype(np.int32)
            group = group[group > 0]
        features: Matrix = getattr(self.features, "iloc", self.features)
        features = None if features is None else features[rows]
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, features=features, rows=len(rows), fields=fields, group=group)


def join(shards: Sequence[Shard]) -> Shard:
    """The rows of aligned shards, of which at least one has any."""
    first, *_ = shards = [shard for shard in shards if shard.rows]
    return Shard(
        None if first.features is None else stack([shard.features for shard in shards]),
        sum(shard.rows for shard in shards),
        {name: np.concatenate([shard.fields[name] for shard in shards]) for name in first.fields},
        None if first.group is None else np.concatenate([shard.group for shard in shards if shard.group is not None]),
    )


def path_of(dataset: lightgbm.Dataset) -> str | None:
    return os.fspath(dataset.data) if isinstance(dataset.data, str | os.PathLike) else None
