"""Operations that run together, at once or in the background."""

from __future__ import annotations

from . import _native
from ._collectives import Collectives
from ._errors import InvalidArgumentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Self


class Group(Collectives):
    """Collects operations, and runs them when its `with` block ends: the collectives in order, then all the
    sends and receives at once. If the block raises, none is run.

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

    def _start(self, add: Callable[[Group], object]) -> Request:
        try:
            add(self.__enter__())
        finally:
            operations = self._take()
        return Request(self._comm.start_group(operations))

    def _take(self) -> list[object]:
        operations, self._operations = self._operations, None
        return operations or []

    def _submit(self, name: str, *arguments: object) -> None:
        if self._operations is None:
            raise InvalidArgumentError(f"{name}: the group is not open: use `with comm.group() as group:`")
        self._operations.append(self._comm.prepare(name, arguments))


class Request:
    """Operations in flight, from `Communicator.start`. Leave their arrays alone until they end.

    Dropping it does not cancel them, since the other ranks count on them.
    """

    __module__ = "nccl_stub"

    def __init__(self, request: _native.Request) -> None:
        self._request = request

    def is_done(self) -> bool:
        """Whether the operations have ended, so that `wait` would return at once."""
        return self._request.is_done()

    def wait(self) -> None:
        """Waits for the operations to end, on the device too, and raises their failure."""
        self._request.wait()
