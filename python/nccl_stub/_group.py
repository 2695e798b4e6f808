"""Operations that run together, at once or in the background."""

from __future__ import annotations

import sys
import time

from . import _native
from ._collectives import Collectives
from ._errors import InvalidArgumentError, describe

TYPE_CHECKING = False
if not TYPE_CHECKING:
    # `typing` is slow to load.
    def overload(signature):
        return signature
else:
    from collections.abc import Callable, Generator
    from typing import Any, Self, overload


class Group(Collectives):
    """Collects operations, and runs them when its `with` block ends: the collectives in order, then all the
    sends and receives at once. So an array that it receives into must not overlap one that it sends or receives.

    If the block raises, none is run, and the group counts as abandoned: this rank's later calls are a mismatch with
    those of any rank that has not abandoned its own.

    It comes from `Communicator.group` or `Communicator.start`.
    """

    __module__ = "nccl_stub"

    def __init__(self, comm: _native.Communicator) -> None:
        self._comm = comm
        self._operations: list[object] | None = None

    def __enter__(self) -> Self:
        if self._operations is not None:
            raise InvalidArgumentError("the group is already open")
        self._operations = []
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        operations = self._take()
        if error is None:
            self._comm.run_group(operations)
        else:
            self._comm.abandon()

    def _start(self, add: Callable[[Group], object]) -> Request:
        try:
            add(self.__enter__())
            return Request(self._comm.start_group(self._take()))
        except BaseException:
            self._take()
            self._comm.abandon()
            raise

    def _take(self) -> list[object]:
        operations = self._operations
        self._operations = None
        return operations or []

    def _submit(self, name: str, *arguments: object) -> None:
        if self._operations is None:
            raise InvalidArgumentError(f"{name}: the group is not open: use `with comm.group() as group:`")
        self._operations.append(self._comm.prepare(name, arguments))


class Request:
    """Operations in flight, from `Communicator.start`. Leave their arrays alone until they end.

    In asyncio, `await request`. Neither dropping it nor cancelling an `await` stops them, since
    the other ranks count on them.
    """

    __module__ = "nccl_stub"

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def is_done(self) -> bool:
        """Whether the operations have ended, so that `wait` would return at once."""
        return self._request.is_done()

    @overload
    def wait(self) -> None: ...
    @overload
    def wait(self, timeout: float | None) -> None: ...
    def wait(self, timeout: float | None = None) -> None:
        """Waits for the operations to end, on the device too, and raises their failure.

        After `timeout` seconds it raises Python's `TimeoutError`. They then go on, and can be waited for again.
        """
        if timeout is not None and not timeout >= 0:
            raise InvalidArgumentError(f"the timeout is {timeout}: expected 0 or more seconds, or None")
        if timeout is not None and not self._ends_within(timeout):
            raise TimeoutError(f"the request has not ended within {timeout} s, and goes on")
        self._request.wait()

    def _ends_within(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        try:
            # Python runs its signal handlers between the sleeps.
            while not self._request.ends_within(min(deadline - time.monotonic(), 0.05)):
                if time.monotonic() >= deadline:
                    return False
        except BaseException as error:
            self._request.abort(describe(error))
            raise
        return True

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio
        import atexit

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(ended.set)
            except RuntimeError:
                pass  # The loop has closed.

        if self._request.notify(wake):
            atexit.register(self._abort_if_interrupted)
            self._request.notify(lambda: atexit.unregister(self._abort_if_interrupted))
            yield from ended.wait().__await__()
        self._request.wait()

    def _abort_if_interrupted(self) -> None:
        # To a task, Ctrl-C looks like any cancellation. A program that it has ended must not wait for its peers.
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not self.is_done():
            import logging

            # The traceback has said why, so standard error gets no warning after it.
            logging.getLogger("nccl_stub").addHandler(logging.NullHandler())
            self._request.abort("KeyboardInterrupt")
