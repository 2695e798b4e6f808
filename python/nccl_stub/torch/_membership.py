"""One rank's place in a process group: its communicator, the order of its collectives, and its end."""

import atexit
import secrets
import threading
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from .. import Error
from ._announcements import Announcements
from ._rendezvous import meet, translate
from ._transfers import Transfers
from ._work import Collective, Ended, Work
from ._worker import Job, Worker


class Membership:
    """Collectives run in the order of their calls. Sends and receives go on beside them."""

    def __init__(self, store: dist.Store, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        self.store = store
        self.global_ranks = global_ranks
        self.timeout = timeout
        self.collectives = 0
        """How many collectives have been called."""
        self._worker = Worker()
        # A signal handler runs just before or just after the engine's call, while its thread has the turn.
        self._turn = threading.RLock()
        try:
            self.comm = meet(store, rank, len(global_ranks), timeout)
            # A store can outlive its group and serve another of the same name. This keeps their keys apart,
            # and holds every rank back until the id is gone.
            self._prefix = "nccl_stub/" + self.comm.broadcast_bytes(secrets.token_bytes(8)).hex()
        except Error as error:
            raise translate(error, global_ranks) from error
        announcements = Announcements(dist.PrefixStore(f"{self._prefix}/offers", store), rank)
        self.transfers = Transfers(self.comm, announcements, global_ranks, timeout)
        atexit.register(self._close_at_exit)

    def split(self, store: dist.Store, ranks: list[int], timeout: float) -> "Membership | None":
        """This rank's place among `ranks` of this group, if it is one of them."""
        if self.comm.rank not in ranks:
            return None
        return Membership(store, ranks.index(self.comm.rank), [self.global_ranks[rank] for rank in ranks], timeout)

    def run(self, job: Job, tensors: list[torch.Tensor], is_async: bool, is_one_call: bool = True) -> Work:
        """Runs a collective that writes `tensors`: on this thread, if its caller waits and nothing comes before it.

        A job that makes several calls of the engine is left to the worker, so that no signal handler comes between.
        """
        self.collectives += 1
        if (is_async or self._worker.pending or not is_one_call) and not self._is_reentered():
            work = Collective(tensors, self._worker.submit(partial(self._run_here, job)), self._worker)
            if not is_async:
                work.wait()
            return work
        self._run_here(job)
        return Ended(tensors)

    def _is_reentered(self) -> bool:
        """Whether the caller is a future's callback or a signal handler, and so cannot wait for the worker.

        A callback's calls go first, which is also their place on a rank where the future was already done.
        """
        return self._worker.is_current() or self._turn._is_owned()  # type: ignore[attr-defined]

    def _run_here(self, job: Job) -> None:
        try:
            with self._turn:
                job()
        except Error as error:
            raise translate(error, self.global_ranks) from error

    def timed_barrier(self, timeout: float) -> Work:
        """A barrier with a limit of its own. The engine has one limit for all calls, so the store says who is late."""
        keys = [f"{self._prefix}/barriers/{rank}" for rank in self.global_ranks]
        count = self.store.add(keys[self.comm.rank], 1)
        work = self.run(self.comm.barrier, [], is_async=True)
        if isinstance(work, Collective) and not work.ends_within(timeout):
            late = [rank for rank, key in zip(self.global_ranks, keys, strict=True) if self.store.add(key, 0) < count]
            if late:
                self.comm.abort(f"{', '.join(f'rank {rank}' for rank in late)} missed a barrier's {timeout:g} s limit")
        work.wait()
        return work

    def close(self) -> None:
        """Finishes the collectives, fails the sends and receives that are still waiting, and leaves."""
        self._worker.stop()
        self.transfers.close()
        self.comm.close()
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        # Python must not shut down under a thread that is inside PyTorch, nor wait out a timeout to do so.
        if not all(outcome.done() for outcome in self._worker.pending.copy()):
            self.comm.abort("it exited without waiting for a collective")
        self.close()
