"""A shard's features as numbers: a float array, a CSR matrix, or rows that are read on demand."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import lightgbm
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Matrix: TypeAlias = Any
"""A matrix has a `shape`, and gives the rows at a slice or at ascending indices."""


class Sequences:
    """`lightgbm.Sequence`s end to end, which may hold more than fits in memory."""

    def __init__(self, parts: Sequence[lightgbm.Sequence]) -> None:
        self.parts = [part for part in parts if len(part)]
        self.starts = np.cumsum([0, *map(len, self.parts)])
        self.shape = int(self.starts[-1]), np.size(self.parts[0][0]) if self.parts else 0

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> NDArray[np.float64]:
        indices = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        found = [np.empty((0, self.shape[1]))]
        for part, start, end in zip(self.parts, self.starts, self.starts[1:], strict=False):
            own = (indices[(start <= indices) & (indices < end)] - start).tolist()
            if own:
                is_run = own[-1] - own[0] == len(own) - 1
                found.append(np.asarray(part[own[0] : own[-1] + 1] if is_run else [part[row] for row in own]))
        return np.concatenate(found)


def as_matrix(data: Any) -> Matrix:
    """Makes a matrix of whatever `lightgbm.Dataset` takes, other than a frame or a path."""
    parts = data if isinstance(data, list) else [data]
    if parts and all(isinstance(part, lightgbm.Sequence) for part in parts):
        return Sequences(parts)
    if scipy.sparse.issparse(data):
        matrix = scipy.sparse.csr_matrix(data)
    elif isinstance(data, list) and parts and all(np.ndim(part) == 2 for part in parts):
        matrix = np.concatenate(parts)
    else:
        matrix = np.asarray([] if data is None else data)
        matrix = matrix.reshape(0, 0) if matrix.shape == (0,) else matrix
    if matrix.ndim != 2:
        raise ValueError(f"the features have the shape {matrix.shape}: expected rows and columns")
    # LightGBM makes the same cast, also when it predicts.
    return matrix if matrix.dtype in (np.float32, np.float64) else matrix.astype(np.float32)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """The rows of all the parts, of which some may be dense and some sparse."""
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack([scipy.sparse.csr_matrix(part) for part in parts], format="csr")
    return np.concatenate(parts)
