"""Fits and applies LightGBM on a Dask cluster, or runs any function as one rank on each of its workers."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import distributed
import distributed.protocol.pickle

from ._engines.dask_shards import Placement, require_collection
from ._errors import Error, InvalidArgumentError
from ._id import UniqueId
from ._job import MAX_RESTARTS, RETURN_SECONDS, RankTask, check_settings, check_wait, collect, lost, wait_until
from ._partitions import OnShards, Spread
from ._types import Config

# Only `fit` and `predict` need LightGBM, so they import what uses it.
if TYPE_CHECKING:
    from ._engines.rows import Rows
    from ._engines.training import Outcome, Training

__all__ = ["fit", "map_shards", "predict", "run"]

T = TypeVar("T")


def fit(
    client: distributed.Client,
    estimator: T,
    X: Any,
    y: Any,
    *,
    workers: Iterable[str] | None = None,
    max_restarts: int = MAX_RESTARTS,
    wait: float = 600.0,
    **fit_arguments: Any,
) -> T:
    """`estimator.fit(X, y, **fit_arguments)` for a Dask frame or array, with one rank on each worker.

    The estimator is an `LGBMClassifier`, `LGBMRegressor` or `LGBMRanker`. It is fitted in place, and returned.
    Labels, weights, groups and validation sets may be Dask collections, partitioned in any way. A ranker takes `qid`
    and `eval_qid`, with each row's query, in place of `group` and `eval_group`. Keywords may also be the
    communicator's settings.

    After a lost worker, training resumes from the model so far, up to `max_restarts` times. If no worker is left,
    it waits up to `wait` seconds for one.
    """
    from ._engines import dask_tables
    from ._engines.fitting import Fitting

    sets, validation = dask_tables.take_sets(X, y, fit_arguments)
    fitting = Fitting(estimator, fit_arguments, max_restarts, has_queries=dask_tables.has_queries(sets[0]))
    fitting.run(_Cluster(client, sets, workers, check_wait(wait)), validation)
    return estimator


def predict(model: Any, X: Any, method: str = "predict", **arguments: Any) -> Any:
    """`model.method(X, **arguments)`, lazily, with the partitions of `X`. The model is an estimator or a `Booster`.

    An array gives an array. A frame gives a series or a frame with the same index, and its columns are found by name.
    `method="predict_proba"` gives probabilities, and `pred_contrib=True` gives SHAP values.
    """
    from ._engines import dask_tables
    from ._engines.prediction import Predictor

    return dask_tables.predict(Predictor(model, method, arguments), X)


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
    for collection in collections:
        require_collection(collection)
    addresses = _choose_workers(client, workers)
    with _placing(client, addresses) as placement:
        shards = placement.place_collections(placement.compute(collections))
        return run(client, OnShards(Spread(function)), each=shards, workers=addresses, **config)


class _Cluster:
    """The workers and the sets of one `fit`."""

    spool = None

    def __init__(
        self, client: distributed.Client, sets: "list[Rows]", workers: Iterable[str] | None, wait: float
    ) -> None:
        self.client = client
        self.sets = sets
        self.wait = wait
        self.addresses = _choose_workers(client, workers)
        self.listed = None if workers is None else self.addresses

    @staticmethod
    def dumps(value: Any) -> bytes:
        return bytes(distributed.protocol.pickle.dumps(value))

    def open_inbox(self) -> "_Inbox":
        return _Inbox(self.client)

    def run(self, training: "Training", config: Config) -> "list[Outcome | None]":
        from ._engines.dask_tables import OnColumns

        with _placing(self.client, self.addresses) as placement:
            computed = iter(placement.compute([column for rows in self.sets for column in rows.values()]))
            placed = [placement.place_rows({name: next(computed) for name in rows}) for rows in self.sets]
            function = OnShards(OnColumns(training, [list(shards[0]) for shards in placed]))
            each = [[parts for shard in own for parts in shard.values()] for own in zip(*placed, strict=True)]
            return run(self.client, function, each=each, workers=self.addresses, **config)

    def recover(self, loss: Error) -> None:
        # A peer can see the loss before the scheduler does.
        gone = None if loss.rank is None else self.addresses[loss.rank]
        # A worker that its nanny starts again has a new address, so it is not among those that the user listed.
        expected = len(self.addresses) if self.listed is None else 0
        wait_until(lambda: gone not in (present := self._present()) and len(present) >= expected, RETURN_SECONDS)
        wait_until(self._present, self.wait)
        self.addresses = self._present()
        if not self.addresses:
            raise Error(f"no worker is left, and none came within {self.wait:g} s", "unavailable") from loss

    def _present(self) -> list[str]:
        return sorted(address for address in self.client.nthreads() if self.listed is None or address in self.listed)


class _Inbox:
    """A queue on the scheduler, which the client and the workers can all reach."""

    def __init__(self, client: distributed.Client) -> None:
        self.queue = distributed.Queue(client=client)
        self.outbox = _Outbox(self.queue.name)

    def take(self) -> list[bytes]:
        return list(self.queue.get(batch=True))

    def close(self) -> None:
        self.queue.close()


class _Outbox:
    def __init__(self, name: str) -> None:
        self.name = name

    def open(self) -> Callable[[bytes], None]:
        self.queue = distributed.Queue(self.name, distributed.get_client())
        return self.queue.put

    def close(self) -> None:
        self.queue.close()


@contextmanager
def _placing(client: distributed.Client, addresses: list[str]) -> Iterator[Placement]:
    """Reports a worker that goes before its rank has begun as a lost rank. Dask shows that as one of several errors."""
    try:
        with Placement(client, addresses) as placement:
            yield placement
    except (InvalidArgumentError, OSError, KeyError, concurrent.futures.CancelledError) as error:
        for rank in _find_lost(client, addresses):
            raise lost(rank, _describe(addresses[rank])) from error
        raise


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
