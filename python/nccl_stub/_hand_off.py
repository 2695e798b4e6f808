"""Hands a job to a wheel that embeds the crate, whose `nccl_stub::python` calls these functions.

Wheels of other releases call them too. So they change only with `PROTOCOL`, which a caller reads first.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from . import _native, _tasks
from ._communicator import Communicator
from ._errors import InvalidArgumentError

PROTOCOL: int = _native.HAND_OFF_PROTOCOL

_current = contextvars.ContextVar[Communicator | None]("nccl_stub's rank", default=None)
_running: list[Communicator] = []


@contextlib.contextmanager
def running(comm: Communicator) -> Iterator[None]:
    """Marks the block as the work of one rank of `map_shards`."""
    token = _current.set(comm)
    _running.append(comm)
    try:
        yield
    finally:
        _running.remove(comm)
        _current.reset(token)


def choose(given: object) -> Communicator | None:
    """The communicator to hand off, or None if the caller is to join by itself."""
    if isinstance(given, Communicator):
        return given
    if given is not None:
        raise TypeError(f"comm is of type {type(given).__name__}: expected an nccl_stub.Communicator or None")
    if comm := _current.get():
        return comm
    if _running and not _tasks.is_dask_task():
        # Joining by itself, this thread would train on one shard alone.
        raise InvalidArgumentError(
            "a rank of map_shards is running in this process, but not on this thread: pass its comm"
        )
    if _native.local_rank() is None:
        _tasks.warn_if_in_task()
    return None


def offer(comm: Communicator) -> tuple[bytes, object]:
    return _native.offer_to_guest(comm._native)


def share_id(comm: Communicator, made: bytes) -> bytes:
    return comm.labelled("hand-off").broadcast_bytes(made)


def adopt(comm: Communicator, guest: object) -> None:
    _native.adopt_guest(comm._native, guest)
