"""Tells a rank, through PyTorch's store, which peers have offers that it has not read.

A receive from any source needs this, since it may read only from a peer that has written.
"""

import contextlib

import torch.distributed as dist


class Announcements:
    """How many offers each rank has made to each other."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store = store
        self._rank = rank

    def announce(self, receiver: int, offers: int) -> None:
        # The store's host may have left. A receive that names its source goes on without it.
        with contextlib.suppress(RuntimeError):
            self._store.set(f"{self._rank}/{receiver}", str(offers))

    def offers_from(self, sender: int) -> int:
        key = f"{sender}/{self._rank}"
        return int(self._store.get(key)) if self._store.check([key]) else 0
