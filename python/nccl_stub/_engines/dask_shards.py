"""Computes Dask collections together, and finds which of their partitions make up each rank's shards."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import distributed

from .._errors import InvalidArgumentError
from .._partitions import assign, rows_of

# The first step of each of Dask's kinds of shuffle, by its name in a graph.
_SHUFFLE = re.compile(r"shuffle-transfer|hash-join-transfer|shuffle-partition|group-\w*shuffle|shuffle-group")


def is_collection(value: Any) -> bool:
    return hasattr(value, "to_delayed") and bool(getattr(value, "ndim", 0))


def require_collection(value: Any) -> None:
    if not is_collection(value):
        raise TypeError(f"expected a Dask frame, series or array, not {type(value).__name__}")


def with_whole_rows(collection: Any) -> Any:
    """The collection, with each row in one partition."""
    if hasattr(collection, "chunks"):
        return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection


def require_one_shuffle(columns: Mapping[str, Any]) -> None:
    """Refuses arrays that would each shuffle the same frame.

    Making an array of a frame fixes its graph. Two arrays from one shuffled frame then each run their own shuffle.
    """
    collections = {name: column for name, column in columns.items() if is_collection(column)}
    if not any(hasattr(collection, "chunks") for collection in collections.values()):
        return
    shuffles = {name: _shuffles(collection) for name, collection in collections.items()}
    for name, own in shuffles.items():
        if own and shuffles.get("X") and own != shuffles["X"]:
            raise InvalidArgumentError(
                f"X and {name} each run their own shuffle, which may order the rows differently: "
                "pass them as a frame and a series, or persist the frame before making arrays of it"
            )


def _shuffles(collection: Any) -> set[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in collection.__dask_graph__()}
    return set(filter(_SHUFFLE.search, names))


class Placement:
    """The futures of one job. They are released when the block ends, so that the next job computes all its rows anew.

    Otherwise Dask would compute a lost partition of labels again, perhaps in another order than its features have.
    """

    def __init__(self, client: distributed.Client, addresses: Sequence[str]) -> None:
        self.client = client
        self.addresses = addresses
        self.futures: list[distributed.Future[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for future in self.futures:
            future.release()

    def compute(self, values: Sequence[Any]) -> list[list[Any]]:
        """The futures of each collection's partitions. A value that is on the client is one partition."""
        collections = [with_whole_rows(value) for value in values if is_collection(value)]
        # Dask optimises each collection alone, which gives each its own copy of a shuffle or a random step.
        is_alone = len(collections) == 1
        delayed = [_flat(collection.to_delayed(optimize_graph=is_alone)) for collection in collections]
        futures = self.client.compute([part for parts in delayed for part in parts], optimize_graph=is_alone)
        self.futures += futures
        remaining = iter(futures)
        computed = iter([[next(remaining) for _ in parts] for parts in delayed])
        return [next(computed) if is_collection(value) else [self._scatter(value)] for value in values]

    def place_collections(self, tables: Sequence[list[Any]]) -> list[list[list[Any]]]:
        """For each rank and each of `tables`, the futures of its partitions. They stay where they are."""
        shards: list[list[list[Any]]] = [[[] for _ in tables] for _ in self.addresses]
        layouts: list[tuple[list[int], list[int]]] = []
        for index, (parts, own) in enumerate(zip(tables, self._lengths(tables), strict=True)):
            if same_rows := next((layout for layout in layouts if sum(layout[0]) == sum(own)), None):
                wanted, owners = same_rows
                pieces = self._cut(parts, own, wanted)
            else:
                alike = [owners for _, owners in layouts if len(owners) == len(parts)]
                owners = alike[0] if alike else assign(own, self._holders(parts), len(self.addresses))
                pieces = [[part] for part in parts]
                layouts.append((own, owners))
            for owner, piece in zip(owners, pieces, strict=True):
                shards[owner][index] += piece
        return shards

    def place_rows(self, columns: Mapping[str, list[Any]]) -> list[dict[str, list[Any]]]:
        """For each rank, the futures of about an even share of `X`, and of the same rows of the other columns.

        `group` has the sizes of the queries, and becomes `qid`.
        """
        lengths = dict(zip(columns, self._lengths(list(columns.values())), strict=True))
        wanted = lengths["X"]
        pieces = {}
        for name, parts in columns.items():
            if name == "group":
                pieces["qid"] = [[ids] for ids in self._query_ids(parts, wanted)]
            elif sum(lengths[name]) != sum(wanted):
                raise InvalidArgumentError(f"{name} has {sum(lengths[name])} rows, and its X has {sum(wanted)}")
            else:
                pieces[name] = self._cut(parts, lengths[name], wanted)
        shards: list[dict[str, list[Any]]] = [{name: [] for name in pieces} for _ in self.addresses]
        owners = assign(wanted, self._holders(columns["X"]), len(self.addresses), evenly=True)
        for name, runs in pieces.items():
            for owner, run in zip(owners, runs, strict=True):
                shards[owner][name] += run
        return shards

    def _scatter(self, value: Any) -> Any:
        import numpy

        rows = value if hasattr(value, "shape") else numpy.asarray(value)
        self.futures += self.client.scatter([rows], hash=False)
        return self.futures[-1]

    def _submit(self, function: Any, *args: Any) -> Any:
        self.futures.append(self.client.submit(function, *args, pure=False))
        return self.futures[-1]

    def _lengths(self, tables: Sequence[list[Any]]) -> list[list[int]]:
        counts = [[self._submit(_count_rows, part) for part in parts] for parts in tables]
        lengths: list[list[int]] = self.client.gather(counts)
        return lengths

    def _holders(self, parts: list[Any]) -> list[list[int]]:
        """For each partition, the ranks whose workers hold it."""
        holders = self.client.who_has(parts)
        rank_of = {address: rank for rank, address in enumerate(self.addresses)}
        return [[rank_of[address] for address in holders[part.key] if address in rank_of] for part in parts]

    def _cut(self, parts: list[Any], lengths: list[int], wanted: list[int]) -> list[list[Any]]:
        """For each of the `wanted` runs of rows, the futures that make it up."""
        if lengths == wanted or not any(wanted):
            return [parts[index : index + 1] for index in range(len(wanted))]
        starts = [0, *accumulate(lengths)]
        runs = []
        for first, end in pairwise([0, *accumulate(wanted)]):
            overlapping = range(bisect_right(starts, first) - 1, bisect_left(starts, end))
            runs.append(
                [self._submit(rows_of, parts[i], max(0, first - starts[i]), end - starts[i]) for i in overlapping]
            )
        return runs

    def _query_ids(self, group: list[Any], wanted: list[int]) -> Iterator[Any]:
        """For each of the `wanted` runs of rows, the future of its rows' query numbers."""
        import numpy

        sizes = numpy.concatenate([numpy.asarray(part, numpy.int64).ravel() for part in self.client.gather(group)])
        if sizes.sum() != sum(wanted) or numpy.any(sizes < 0):
            raise InvalidArgumentError(
                f"group must have sizes that add up to the {sum(wanted)} rows of its X: for each row's query, use qid"
            )
        ends = numpy.cumsum(sizes)
        for start, end in pairwise([0, *accumulate(wanted)]):
            queries = numpy.arange(numpy.searchsorted(ends, start, "right"), numpy.searchsorted(ends, end) + 1)
            queries = queries[queries < len(ends)]
            yield self._submit(numpy.repeat, queries, numpy.diff(ends[queries].clip(start, end), prepend=start))


def _flat(delayed: Any) -> list[Any]:
    return list(delayed.ravel() if hasattr(delayed, "ravel") else delayed)


def _count_rows(partition: Any) -> int:
    return int(partition.shape[0])
