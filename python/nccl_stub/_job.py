"""What the Dask, Ray and Spark adapters share: how a rank joins and runs, and how the job's outcome is told."""

import concurrent.futures
import contextlib
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from . import _hand_off, _native
from ._communicator import Communicator
from ._errors import Error, InvalidArgumentError
from ._id import UniqueId
from ._types import Config

T = TypeVar("T")

SLOT_SECONDS = 5.0
"""How long slots are awaited, since an engine frees those of its last tasks a moment after they end."""
RETURN_SECONDS = 15.0
"""How long `fit` waits for a lost worker to return, before it goes on with those that remain."""
MAX_RESTARTS = 3
# How often the driver asks whether the workers are all still there.
_POLL_SECONDS = 0.5
# How long a rank that aborted is given to deliver its own exception.
_GRACE_SECONDS = 5.0


def check_settings(config: Config) -> None:
    """Refuses a bad setting on the driver, before any rows are loaded."""
    _native.Config(config)


def check_count(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise InvalidArgumentError(f"{name}={value} is not valid: expected 1 or more")
    return operator.index(value)


def check_wait(seconds: float) -> float:
    if not 0 <= seconds < float("inf"):
        raise InvalidArgumentError(f"wait={seconds} is not valid: expected 0 or more seconds")
    return seconds


def wait_until(is_ready: Callable[[], object], seconds: float) -> bool:
    """Whether `is_ready` came true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


class RankTask:
    """One rank's task. It is a plain object, since Dask searches tuples and dataclasses for keys and futures."""

    def __init__(self, function: Callable[..., Any], unique_id: UniqueId, rank: int, ranks: int, config: Config):
        self.function = function
        self.unique_id = unique_id
        self.rank = rank
        self.ranks = ranks
        self.config = config

    def run(self, *args: Any, is_cancelled: Callable[[], bool] = bool) -> Any:
        own_interrupt = self.config.get("interrupt") or bool
        config = self.config | {"interrupt": lambda: is_cancelled() or own_interrupt()}
        comm = Communicator.join(self.unique_id, self.rank, self.ranks, **config)
        with comm, _hand_off.running(comm):
            return self.function(comm, *args)


def collect(
    futures: Sequence[concurrent.futures.Future[T]],
    places: Sequence[str],
    find_lost: Callable[[], Iterable[int]] = list,
) -> list[T]:
    """The ranks' results, or the failure that began it all. `find_lost` gives the ranks whose workers are gone."""
    pending = set(futures)
    while pending:
        done, pending = concurrent.futures.wait(pending, _POLL_SECONDS, concurrent.futures.FIRST_EXCEPTION)
        for rank, future in enumerate(futures):
            if future in done and future.exception() is not None:
                raise _cause(rank, futures, places)
        for rank in find_lost() if pending else ():
            if not futures[rank].done():
                raise lost(rank, places[rank])
    return [future.result() for future in futures]


def lost(rank: int, place: str) -> Error:
    return Error(f"rank {rank} is lost: {place} is gone", "rank_lost", rank)


def noted(error: BaseException, rank: int, place: str) -> BaseException:
    error.add_note(f"Raised by rank {rank}, on {place}.")
    return error


def is_report(error: BaseException | None) -> bool:
    """Whether `error` only reports another rank's exception."""
    return isinstance(error, Error) and error.kind == "aborted"


def _cause(first: int, futures: Sequence[concurrent.futures.Future[T]], places: Sequence[str]) -> BaseException:
    """The failure of rank `first`, or if that only reports an abort, the exception behind the abort."""
    rank = first
    if is_report(futures[first].exception()):
        with contextlib.suppress(TimeoutError):
            failed = (each for each in concurrent.futures.as_completed(futures, _GRACE_SECONDS) if each.exception())
            rank = futures.index(next((each for each in failed if not is_report(each.exception())), futures[first]))
    error = futures[rank].exception()
    assert error is not None
    return noted(error, rank, places[rank])
