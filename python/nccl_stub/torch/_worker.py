"""A thread that runs jobs in the background."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

Job = Callable[[], object]


class Worker:
    """Runs jobs in order, on a thread that starts with the first job."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Job, Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="nccl-stub-torch", daemon=True)
        self._submissions = itertools.count()
        # A signal handler may submit a job while its thread is submitting another.
        self._submitting = threading.RLock()
        self._is_stopped = False
        self.pending: set[Future[Any]] = set()
        """The outcomes of the jobs that are queued or running, or whose callbacks are."""

    def submit(self, job: Job) -> Future[Any]:
        outcome: Future[Any] = Future()
        with self._submitting:
            if self._is_stopped:
                raise ValueError("the process group has been destroyed")
            self.pending.add(outcome)
            self._queue.put((job, outcome))
            if next(self._submissions) == 0:
                self._thread.start()
        return outcome

    def is_current(self) -> bool:
        """Whether the caller is a job, or the callback of one."""
        return threading.current_thread() is self._thread

    def catch_up(self, outcome: Future[Any]) -> None:
        """Lets a callback wait for a job that is queued behind it, by running the jobs up to that one."""
        if self.is_current():
            while not outcome.done():
                self._run_next()

    def stop(self) -> None:
        """Ends the thread, once it has run its jobs."""
        with self._submitting:
            self._is_stopped = True
            self._queue.put(None)
        if self._thread.is_alive() and not self.is_current():
            self._thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        # This is a method of its own, so that its locals are freed and an idle thread holds no tensor.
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
