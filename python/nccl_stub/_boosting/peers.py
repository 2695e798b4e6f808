"""How ranks compare what they hold, exchange rows, and learn of each other's failures."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from .._communicator import Communicator
from .._errors import Error, describe
from . import wire

T = TypeVar("T")

_LISTED = 8


@contextmanager
def aborting(comm: Communicator) -> Iterator[None]:
    """Tells the peers of an exception. Every rank raises an `Error` by itself, unless its own host lacks something."""
    try:
        yield
    except Error as error:
        if error.kind == "unavailable":
            comm.abort(describe(error))
        raise
    except BaseException as error:
        comm.abort(describe(error))
        raise


def listing(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}"


def disagreement(what: str, values: Mapping[int, object]) -> Error:
    """The error that shows each of the `values`, and the ranks that have it. The rarest is taken to be at fault."""
    holders: dict[str, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(str(value), []).append(rank)
    sides = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in list(holders.items())[:_LISTED])
    return Error(f"ranks disagree on {what}: {sides}", "mismatch", min(reversed(holders.values()), key=len)[0])


def require_same(what: str, values: Mapping[int, object]) -> None:
    if len(set(map(str, values.values()))) > 1:
        raise disagreement(what, values)


def require_all_same(comm: Communicator, own: Mapping[str, object]) -> None:
    """Raises on every rank for the first of the things in `own` that differs between ranks."""
    everyone = gather(comm, {what: str(value) for what, value in own.items()})
    for what in dict.fromkeys(what for each in everyone for what in each):
        require_same(what, {rank: each.get(what, "unset") for rank, each in enumerate(everyone)})


def digest(*parts: Any) -> str:
    """A short stand-in for texts, bytes and arrays, by which ranks compare them."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part if isinstance(part, bytes) else _as_bytes(part))
    return state.hexdigest()[:16]


def _as_bytes(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else str(value).encode()


def gather(comm: Communicator, value: T, *classes: type) -> list[T]:
    """Every rank's `value`, which may hold the dataclasses in `classes`. `max_bytes` does not limit its size."""
    own = wire.encode(value)
    counts = np.empty(comm.ranks, np.int64)
    comm.all_gather(np.array([own.size], np.int64), counts)
    received = np.empty(counts.sum(), np.uint8)
    comm.all_gather_v(own, received, counts.tolist())
    return [wire.decode(message, classes) for message in np.split(received, counts.cumsum()[:-1])]


def broadcast(comm: Communicator, value: T) -> T:
    """Rank 0's `value`."""
    values: list[Any] = gather(comm, value if comm.rank == 0 else None)
    first: T = values[0]
    return first


def swap(comm: Communicator, value: T, to: int, source: int) -> T:
    """Sends `value`, which may be a dataclass, to the rank `to`, and returns what the rank `source` sent."""
    own = wire.encode(value)
    size = np.empty(1, np.int64)
    with comm.group() as group:
        group.send(np.array([own.size], np.int64), to)
        group.recv(size, source)
    received = np.empty(size[0], np.uint8)
    with comm.group() as group:
        group.send(own, to)
        group.recv(received, source)
    result: T = wire.decode(received, [type(value)])
    return result
