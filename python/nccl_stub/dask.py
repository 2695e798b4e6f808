"""Runs a function as one rank on each worker of a Dask cluster."""

import concurrent.futures
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar, Unpack

import distributed

from ._errors import InvalidArgumentError
from ._id import UniqueId
from ._job import RankTask, check_settings, collect, lost
from ._partitions import OnShards, assign, rows_of
from ._types import Config

__all__ = ["map_shards", "run"]

T = TypeVar("T")


def run(
    client: distributed.Client,
    function: Callable[..., T],
    /,
    *args: Any,
    each: Sequence[Any] | None = None,
    workers: Iterable[str] | None = None,
    **config: Unpack[Config],
) -> list[T]:
    """Calls `function(comm, *args)` on each worker, and returns the results in rank order.

    `workers` lists the addresses of the ranks; by default that is every worker, sorted. With `each`, which has an
    item for each rank, the call is `function(comm, each[rank], *args)`. Futures among the arguments are resolved.
    The other keywords are the communicator's settings.

    A failure raises the exception that began it, and not a peer's report of it. A lost worker raises `Error`.
    Either way, and on Ctrl-C, the other ranks are aborted.
    """
    addresses = _choose_workers(client, workers)
    if each is not None and len(each) != len(addresses):
        raise InvalidArgumentError(f"`each` has {len(each)} items: expected {len(addresses)}, one for each worker")
    # The workers can reach each other, but perhaps not the client, so one of them makes the id.
    unique_id = client.run(_make_id, config, workers=addresses[:1])[addresses[0]]
    # An executor's futures hold their results, so reading one cannot wait on a worker that has since gone.
    executor = client.get_executor(pure=False, allow_other_workers=False, retries=0)
    futures: list[concurrent.futures.Future[T]] = []
    try:
        for rank, address in enumerate(addresses):
            rank_task = RankTask(function, unique_id, rank, len(addresses), config)
            own = [] if each is None else [each[rank]]
            futures.append(executor.submit(_run_rank, rank_task, *own, *args, workers=[address]))
        # Dask would keep a task that is tied to a lost worker waiting for ever.
        return collect(futures, list(map(_describe, addresses)), lambda: _find_lost(client, addresses))
    finally:
        for future in futures:
            future.cancel()


def map_shards(
    client: distributed.Client,
    function: Callable[..., T],
    /,
    *collections: Any,
    workers: Iterable[str] | None = None,
    **config: Unpack[Config],
) -> list[T]:
    """Calls `function(comm, *shards)` on each worker, with a shard of each collection. Results are in rank order.

    A collection is a Dask frame, series or array. Its shard is the partitions that the worker holds, joined into one
    pandas or NumPy object, which has no rows if it holds none. Collections with the same number of rows, such as
    features and labels, are kept row for row. Others with the same number of partitions are kept partition for
    partition. `workers`, the settings and failures are as for `run`.
    """
    if not collections:
        raise InvalidArgumentError("map_shards needs a collection: with none, use run")
    check_settings(config)
    addresses = _choose_workers(client, workers)
    delayed = [_partitions(collection) for collection in collections]
    computed = iter(client.compute([part for parts in delayed for part in parts]))
    shards = _place(client, [[next(computed) for _ in parts] for parts in delayed], addresses)
    for rank in _find_lost(client, addresses):
        raise lost(rank, _describe(addresses[rank]))
    return run(client, OnShards(function), each=shards, workers=addresses, **config)


def _choose_workers(client: distributed.Client, wanted: Iterable[str] | None) -> list[str]:
    present = sorted(client.nthreads())
    addresses = present if wanted is None else [wanted] if isinstance(wanted, str) else list(wanted)
    if not addresses:
        raise InvalidArgumentError("there are no workers: call client.wait_for_workers first")
    for address in addresses:
        if address not in present:
            raise InvalidArgumentError(f"there is no worker at {address!r}: expected one of {present}")
        if addresses.count(address) > 1:
            raise InvalidArgumentError(f"the worker at {address!r} is listed twice")
    return addresses


def _find_lost(client: distributed.Client, addresses: list[str]) -> list[int]:
    present = client.nthreads()
    return [rank for rank, address in enumerate(addresses) if address not in present]


def _describe(address: str) -> str:
    return f"the worker at {address}"


def _make_id(config: Config) -> UniqueId:
    return UniqueId(**config)


def _run_rank(rank_task: RankTask, *args: Any) -> Any:
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    # Two jobs could otherwise each hold a thread that the other needs.
    distributed.secede()
    # Dask cannot stop a running task. It only marks it, when the client cancels it or goes away.
    return rank_task.run(*args, is_cancelled=lambda: task.state == "cancelled")


def _partitions(collection: Any) -> list[Any]:
    """The delayed partitions, each of which has whole rows."""
    if not hasattr(collection, "to_delayed") or not getattr(collection, "ndim", 0):
        raise TypeError(f"expected a Dask frame, series or array, not {type(collection).__name__}")
    if not hasattr(collection, "chunks"):
        return list(collection.to_delayed())
    return list(collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1)).to_delayed().ravel())


def _count_rows(partition: Any) -> int:
    return int(partition.shape[0])


def _place(client: distributed.Client, tables: list[list[Any]], addresses: list[str]) -> list[list[list[Any]]]:
    """For each rank and each collection, the futures of its partitions. Only their lengths come to the client."""
    lengths = client.gather([[client.submit(_count_rows, part) for part in parts] for parts in tables])
    holders = client.who_has([part for parts in tables for part in parts])
    rank_of = {address: rank for rank, address in enumerate(addresses)}
    shards: list[list[list[Any]]] = [[[] for _ in tables] for _ in addresses]
    layouts: list[tuple[list[int], list[int]]] = []
    for index, (parts, own) in enumerate(zip(tables, lengths, strict=True)):
        if same_rows := next((layout for layout in layouts if sum(layout[0]) == sum(own)), None):
            pieces, owners = _cut(client, parts, own, same_rows[0]), same_rows[1]
        else:
            near = [[rank_of[address] for address in holders[part.key] if address in rank_of] for part in parts]
            alike = [owners for _, owners in layouts if len(owners) == len(parts)]
            pieces, owners = [[part] for part in parts], alike[0] if alike else assign(own, near, len(addresses))
            layouts.append((own, owners))
        for owner, piece in zip(owners, pieces, strict=True):
            shards[owner][index] += piece
    return shards


def _cut(client: distributed.Client, parts: list[Any], lengths: list[int], wanted: list[int]) -> list[list[Any]]:
    """For each of the `wanted` runs of rows, the futures that make it up."""
    if lengths == wanted or not any(wanted):
        return [parts[index : index + 1] for index in range(len(wanted))]
    starts = [0, *accumulate(lengths)]
    runs = []
    for first, end in pairwise([0, *accumulate(wanted)]):
        overlapping = range(bisect_right(starts, first) - 1, bisect_left(starts, end))
        runs.append([client.submit(rows_of, parts[i], max(0, first - starts[i]), end - starts[i]) for i in overlapping])
    return runs
