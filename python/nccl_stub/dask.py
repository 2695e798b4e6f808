"""Runs a function as one rank on each worker of a Dask cluster."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

import distributed

from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError
from ._id import UniqueId
from ._types import Config

__all__ = ["run"]

T = TypeVar("T")

# How often the client asks whether the workers are all still there.
_POLL_SECONDS = 0.5
# How long a rank that aborted is given to deliver its own exception.
_GRACE_SECONDS = 5.0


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
            seat = _Seat(function, unique_id, rank, len(addresses), config)
            futures.append(executor.submit(seat.run, *([] if each is None else [each[rank]]), *args, workers=[address]))
        _wait(client, addresses, futures)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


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


def _make_id(config: Config) -> UniqueId:
    return UniqueId(**config)


class _Seat:
    """One rank's task. Dask searches plain arguments for keys and futures, and leaves an object alone."""

    def __init__(self, function: Callable[..., Any], unique_id: UniqueId, rank: int, ranks: int, config: Config):
        self.function, self.place, self.config = function, (unique_id, rank, ranks), config

    def run(self, *args: Any) -> Any:
        worker = distributed.get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        own_interrupt = self.config.get("interrupt") or (lambda: False)
        # Dask cannot stop a running task. It only marks it, when the client cancels it or goes away.
        config = self.config | {"interrupt": lambda: task.state == "cancelled" or own_interrupt()}
        # Two jobs could otherwise each hold a thread that the other needs.
        distributed.secede()
        with Communicator.join(*self.place, **config) as comm:
            return self.function(comm, *args)


def _wait(client: distributed.Client, addresses: list[str], futures: list[concurrent.futures.Future[T]]) -> None:
    """Returns when all the ranks have succeeded, and otherwise raises the first real failure."""
    pending = set(futures)
    while pending:
        done, pending = concurrent.futures.wait(pending, _POLL_SECONDS, concurrent.futures.FIRST_EXCEPTION)
        for rank, future in enumerate(futures):
            if future in done and future.exception() is not None:
                raise _cause(rank, addresses, futures)
        # Dask would keep a task that is tied to a lost worker waiting for ever.
        present = client.nthreads() if pending else addresses
        for rank, address in enumerate(addresses):
            if address not in present and not futures[rank].done():
                raise Error(f"rank {rank} is lost: its worker at {address} left the cluster", "rank_lost", rank)


def _cause(first: int, addresses: list[str], futures: list[concurrent.futures.Future[T]]) -> BaseException:
    """The failure of rank `first`, or if that only reports an abort, the exception behind the abort."""
    rank = first
    if _is_report(futures[first].exception()):
        with contextlib.suppress(TimeoutError):
            failed = (each for each in concurrent.futures.as_completed(futures, _GRACE_SECONDS) if each.exception())
            rank = futures.index(next((each for each in failed if not _is_report(each.exception())), futures[first]))
    error = futures[rank].exception()
    assert error is not None
    error.add_note(f"Raised by rank {rank}, on the worker at {addresses[rank]}.")
    return error


def _is_report(error: BaseException | None) -> bool:
    return isinstance(error, Error) and error.kind == "aborted"
