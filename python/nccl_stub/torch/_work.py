"""The handle on an operation, and the thread that runs operations in the background."""

import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

Job = Callable[[], object]

# Shared by every operation that ended within its call, since a new future costs more than a small collective.
_SUCCEEDED: futures.Future[None] = futures.Future()
_SUCCEEDED.set_result(None)


class Work(dist.Work):
    """An operation that writes `tensors`, and has ended when `outcome` is done."""

    def __init__(
        self, tensors: list[torch.Tensor], outcome: futures.Future[None] = _SUCCEEDED, source: int | None = None
    ) -> None:
        super().__init__()
        self._tensors, self._outcome, self._source = tensors, outcome, source

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the operation's failure. To PyTorch, a `timeout` of zero means none. Past it, the work goes on."""
        if self._outcome is not _SUCCEEDED:
            try:
                self._outcome.result(timeout.total_seconds() if timeout else None)
            except TimeoutError:
                raise dist.DistBackendError(f"the operation timed out: it has not ended after {timeout}") from None
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        # PyTorch's C++, as in DistributedDataParallel, takes what `set_exception` stores for a result.
        # It sees a failure only in a future whose callback raised.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class Worker:
    """Runs jobs in order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Job, futures.Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="nccl-stub-torch", daemon=True)
        self._starting = threading.Lock()
        self._is_stopped = False
        self.pending: set[futures.Future[None]] = set()
        """The outcomes of the jobs that are queued or running, or whose callbacks are."""

    def submit(self, job: Job) -> futures.Future[None]:
        outcome: futures.Future[None] = futures.Future()
        with self._starting:
            if self._is_stopped:
                raise ValueError("the process group has been destroyed")
            if self._thread.ident is None:
                self._thread.start()
            self.pending.add(outcome)
            self._queue.put((job, outcome))
        return outcome

    def is_current(self) -> bool:
        """Whether the caller is a job, or the callback of one."""
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Ends the thread, once it has run its jobs."""
        with self._starting:
            self._is_stopped = True
            self._queue.put(None)
        if self._thread.is_alive() and not self.is_current():
            self._thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        # A call of its own, so that an idle thread holds no tensor.
        if (entry := self._queue.get()) is None:
            return False
        job, outcome = entry
        try:
            job()
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        self.pending.remove(outcome)
        return True
