"""One rank's place in a process group: its communicators, the order of its calls, and its end."""

import atexit
import secrets
import threading
from collections.abc import Sequence
from concurrent import futures

import torch
import torch.distributed as dist

from .. import Error
from ._channels import Peer
from ._rendezvous import meet, translate
from ._work import Job, Work, Worker


class Membership:
    """Collectives share one communicator and run in the order of their calls. Sends and receives have channels."""

    def __init__(self, store: dist.Store, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        self.store, self.global_ranks, self.timeout = store, global_ranks, timeout
        self.is_closed = False
        self._worker = Worker()
        self._turn = threading.Lock()
        self._peers: dict[int, Peer] = {}
        try:
            self.comm = meet(store, rank, len(global_ranks), timeout, self.must_interrupt)
            # A store can outlive its group and serve another of the same name. This keeps their keys apart,
            # and holds every rank back until the id is gone.
            self._prefix = "nccl_stub/" + self.comm.broadcast_bytes(secrets.token_bytes(8)).hex()
        except Error as error:
            raise translate(error, global_ranks) from error
        atexit.register(self._close_at_exit)

    def run(self, job: Job, tensors: list[torch.Tensor], is_async: bool) -> Work:
        """Runs a collective that writes `tensors`: on this thread, if its caller waits and nothing comes before it."""
        worker = self._worker
        # A future's callback cannot wait behind itself. Its calls go first, which is also their place on a rank
        # where the future was already done, and ran the callback at once.
        if (is_async or worker.pending) and not worker.is_current():
            work = Work(tensors, worker.submit(lambda: self._run_here(job)))
            if not is_async:
                work.wait()
            return work
        self._run_here(job)
        return Work(tensors)

    def _run_here(self, job: Job) -> None:
        try:
            with self._turn:
                job()
        except Error as error:
            raise translate(error, self.global_ranks) from error

    def timed_barrier(self, timeout: float) -> None:
        """A barrier with a limit of its own. The engine has one limit for all calls, so the store says who is late."""
        keys = [f"{self._prefix}/barriers/{rank}" for rank in self.global_ranks]
        count = self.store.add(keys[self.comm.rank], 1)
        outcome = self._worker.submit(lambda: self._run_here(self.comm.barrier))
        if futures.wait([outcome], timeout).not_done:
            late = [rank for rank, key in zip(self.global_ranks, keys, strict=True) if self.store.add(key, 0) < count]
            if late:
                self.comm.abort(f"{', '.join(f'rank {rank}' for rank in late)} missed a barrier's {timeout:g} s limit")
        outcome.result()

    def peer(self, rank: int) -> Peer:
        if self.is_closed:
            raise ValueError("the process group has been destroyed")
        if not 0 <= rank < self.comm.ranks:
            raise ValueError(f"there is no rank {rank} in a group of {self.comm.ranks}")
        return self._peers.get(rank) or self._peers.setdefault(rank, Peer(self, rank))

    def must_interrupt(self) -> bool:
        """Whether the caller waits for a send or a receive in a group that has ended. Any waiting thread asks."""
        channels = [channel for peer in self._peers.copy().values() for channel in (peer.sender, peer.receiver)]
        is_channel = any(channel.worker.is_current() for channel in channels)
        return is_channel and (self.is_closed or self.comm.failure() is not None)

    def close(self) -> None:
        """Finishes the collectives, cancels the sends and receives that are still waiting, and leaves."""
        self._worker.stop()
        self.is_closed = True
        for peer in self._peers.copy().values():
            peer.close()
        self.comm.close()
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        # Python must not shut down under a thread that is inside PyTorch, nor wait out a timeout to do so.
        if not all(outcome.done() for outcome in self._worker.pending.copy()):
            self.comm.abort("it exited without waiting for a collective")
        self.close()
