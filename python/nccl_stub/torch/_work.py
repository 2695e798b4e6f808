"""The handles that PyTorch is given on an operation."""

import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Error
from ._dynamo import uncompiled
from ._worker import Worker

# The values of PyTorch's `WorkResult`.
_SUCCESS = 0
_TIMEOUT = 1
_COMM_ERROR = 2

# Shared by every operation that ended within its call, since a new future costs more than a small collective.
_SUCCEEDED = torch.futures.Future()
_SUCCEEDED.set_result(_SUCCESS)


@uncompiled
class Ended(dist.Work):
    """An operation that wrote `tensors` within its call."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._tensors)
        return future

    def get_future_result(self) -> Any:
        return _SUCCEEDED


@uncompiled
class Started(dist.Work):
    """An operation that writes `tensors`, and has ended when `outcome` is done."""

    def __init__(self, tensors: list[torch.Tensor], outcome: futures.Future[Any]) -> None:
        super().__init__()
        self._tensors = tensors
        self._outcome = outcome

    def ends_within(self, seconds: float | None) -> bool:
        try:
            self._outcome.exception(seconds)
        except TimeoutError:
            return False
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the operation's failure. To PyTorch, a `timeout` of zero means none. Past it, the work goes on."""
        if not self.ends_within(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"the operation timed out: it has not ended after {timeout}")
        self._outcome.result()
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

    def get_future(self) -> Any:
        # PyTorch's C++, as in DistributedDataParallel, takes what `set_exception` stores for a result.
        # It sees a failure only in a future whose callback raised.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._when_done(lambda: ended.set_result(None))
        return future

    def get_future_result(self) -> Any:
        """A future of the `WorkResult`, which does not raise."""
        future = torch.futures.Future()
        self._outcome.add_done_callback(lambda outcome: future.set_result(_work_result(outcome.exception())))
        return future

    def before_end(self, callback: Callable[[], object]) -> None:
        """Calls `callback` once the operation has ended, and before anyone is told so."""
        told: futures.Future[Any] = futures.Future()

        def tell(outcome: futures.Future[Any]) -> None:
            callback()
            if (error := outcome.exception()) is None:
                told.set_result(outcome.result())
            else:
                told.set_exception(error)

        self._outcome.add_done_callback(tell)
        self._outcome = told

    def _when_done(self, callback: Callable[[], object]) -> None:
        self._outcome.add_done_callback(lambda _: callback())


@uncompiled
class Collective(Started):
    """A collective that `worker` runs. Its future's callbacks run there too, before the next collective."""

    def __init__(self, tensors: list[torch.Tensor], outcome: futures.Future[Any], worker: Worker) -> None:
        super().__init__(tensors, outcome)
        self._worker = worker

    def ends_within(self, seconds: float | None) -> bool:
        self._worker.catch_up(self._outcome)
        return super().ends_within(seconds)

    def get_future(self) -> Any:
        # PyTorch's wait for a future cannot catch up, and a callback that asks for one may be about to wait for it.
        self._worker.catch_up(self._outcome)
        return super().get_future()


@uncompiled
class Transfer(Started):
    """A send or a receive. Its outcome is the rank that sent."""

    def source_rank(self) -> int:
        source: int = self._outcome.result()
        return source

    _source_rank = source_rank

    def _when_done(self, callback: Callable[[], object]) -> None:
        if self._outcome.done():
            callback()
        else:
            # The user's callback may wait for another transfer, which needs the thread that ended this one.
            super()._when_done(threading.Thread(target=callback, name="nccl-stub-torch", daemon=True).start)


Work = Ended | Started


def _work_result(error: BaseException | None) -> int:
    if error is None:
        return _SUCCESS
    cause = error.__cause__
    return _TIMEOUT if isinstance(cause, Error) and cause.kind == "timeout" else _COMM_ERROR
