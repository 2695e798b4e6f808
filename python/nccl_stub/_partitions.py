"""Gives a table's partitions to ranks, and joins each rank's into one shard."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from ._communicator import Communicator

MOST_OF_A_SHARE = 1.2
"""Shards are lopsided if one has more than this many times an even share of the rows."""


def assign(lengths: Sequence[int], holders: Sequence[Sequence[int]], ranks: int, *, evenly: bool = False) -> list[int]:
    """Chooses a rank for each partition.

    The rank with the fewest rows so far takes it: among the ranks that hold it and have capacity, or else among all.

    With `evenly`, a partition leaves the ranks that hold it, if it would make their shards lopsided.
    """
    most = sum(lengths) / ranks * MOST_OF_A_SHARE if evenly else sum(lengths)
    loads = [0] * ranks
    owners = [0] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: (not holders[index], -lengths[index])):
        with_capacity = [rank for rank in holders[index] if loads[rank] + lengths[index] <= most]
        owners[index] = min(with_capacity or [*holders[index], *range(ranks)], key=loads.__getitem__)
        loads[owners[index]] += lengths[index]
    return owners


class OnShards:
    """Makes `function(comm, shards)` take a list of partitions for each shard, and empty it to free them."""

    def __init__(self, function: Callable[[Communicator, list[Any]], Any]) -> None:
        self.function = function

    def __call__(self, comm: Communicator, tables: Sequence[list[Any]]) -> Any:
        return self.function(comm, [_shard(comm, parts) for parts in tables])


class Spread:
    """Makes `function(comm, *shards)` take a list of the shards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, comm: Communicator, shards: list[Any]) -> Any:
        return self.function(comm, *shards)


def rows_of(partition: Any, start: int, stop: int) -> Any:
    return getattr(partition, "iloc", partition)[start:stop]


def _shard(comm: Communicator, parts: list[Any]) -> Any:
    # A partition with no rows may have other types, or no columns. So a rank with no rows copies a peer's columns.
    full = [part for part in parts if part.shape[0]]
    shard = join(full) if full else parts[0] if parts else None
    parts.clear()
    lengths = comm.all_gather_object(-1 if shard is None else shard.shape[0])
    if min(lengths) > 0:
        return shard
    root = lengths.index(max(lengths))
    empty = comm.broadcast_object(rows_of(shard, 0, 0) if comm.rank == root else None, root)
    return shard if full else empty


def join(parts: list[Any]) -> Any:
    """Joins frames, series, arrays or sparse matrices end to end."""
    if hasattr(parts[0], "tocsr"):
        import scipy.sparse

        return scipy.sparse.vstack(parts, format="csr")
    if not hasattr(parts[0], "iloc"):
        import numpy

        return numpy.concatenate(parts)
    import pandas

    # Pandas would turn a column into objects if its partitions have different categories.
    if parts[0].ndim == 1:
        dtype = _shared_categories(parts)
        return pandas.concat(parts if dtype is None else [part.astype(dtype) for part in parts])
    names = dict.fromkeys(name for part in parts for name in part.select_dtypes("category"))
    dtypes = {name: _shared_categories([part[name] for part in parts if name in part]) for name in names}
    return pandas.concat([part.astype({name: dtypes[name] for name in names if name in part}) for part in parts])


def _shared_categories(columns: list[Any]) -> Any:
    """The type that holds the categories and values of all `columns`, or None if none is categorical."""
    import pandas

    dtypes = [column.dtype for column in columns if column.dtype.name == "category"]
    if not dtypes:
        return None
    lists = [column.astype("category").cat.categories.tolist() for column in columns]
    union = list(dict.fromkeys(value for values in sorted(lists, key=len, reverse=True) for value in values))
    with contextlib.suppress(TypeError):
        if all(values == sorted(values) for values in lists):
            union.sort()
    return pandas.CategoricalDtype(union, all(dtype.ordered for dtype in dtypes))
