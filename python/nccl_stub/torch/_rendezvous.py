"""Joins a communicator through PyTorch's store, and turns its errors into PyTorch's."""

import re
import time
from collections.abc import Sequence

import torch.distributed as dist

from .. import Communicator, Error, InvalidArgumentError, UniqueId, _native

_KEY = "nccl_stub/id"
_POLL_SECONDS = 0.005


def meet(store: dist.Store, rank: int, ranks: int, timeout: float) -> Communicator:
    """Joins the ranks that share `store`. Rank 0 leaves an id there for as long as the join lasts."""
    if rank != 0:
        return _join(_await_id(store, timeout), rank, ranks, timeout)
    id = UniqueId(timeout=timeout)
    store.set(_KEY, bytes(id))
    try:
        return _join(id, rank, ranks, timeout)
    finally:
        store.delete_key(_KEY)


def _join(id: UniqueId, rank: int, ranks: int, timeout: float) -> Communicator:
    # A signal handler may make a collective of its own, which cannot run inside another. On Gloo it waits too.
    config = _native.Config({"timeout": timeout}).deferring_signal_handlers()
    return Communicator(_native.Communicator.join(bytes(id), rank, ranks, config))


def _await_id(store: dist.Store, timeout: float) -> UniqueId:
    # A store's own wait would keep this process's other threads from using it.
    deadline = time.monotonic() + timeout
    while not store.check([_KEY]):
        if time.monotonic() > deadline:
            raise Error(f"join failed: rank 0 did not join within {timeout:g} s", "timeout", 0)
        time.sleep(_POLL_SECONDS)
    return UniqueId.from_bytes(store.get(_KEY))


def translate(error: Error, global_ranks: Sequence[int]) -> Exception:
    """`error` as PyTorch would raise it, with ranks numbered as the job knows them."""
    if isinstance(error, InvalidArgumentError):
        return ValueError(str(error))
    failure: Exception = dist.DistBackendError(_renumber(str(error), global_ranks))
    return failure


def _renumber(message: str, ranks: Sequence[int]) -> str:
    """`message`, with each rank that it names looked up in `ranks`."""

    def look_up(mention: re.Match[str]) -> str:
        return re.sub(r"\d+", lambda rank: str(numbers.get(int(rank[0]), rank[0])), mention[0])

    numbers = dict(enumerate(ranks))
    # The reason for an abort has global ranks already.
    report, aborted, reason = message.partition(" aborted ")
    return re.sub(r"\brank \d+|\branks \[[\d, ]+\]", look_up, report) + aborted + reason
