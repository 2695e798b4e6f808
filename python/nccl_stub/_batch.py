"""All-reduces that many threads add in any order, and that run together, paired by key."""

from __future__ import annotations

from _thread import RLock

from . import _native
from ._errors import InvalidArgumentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Self, SupportsIndex

    from ._types import Array, Op


class Batch:
    """Collects all-reduces from any number of threads, and runs them as one collective when its `with` block ends.

    They pair across ranks by key, whatever their order, and small ones are fused. If the ranks differ in their keys, or
    in a key's length, type or operator, the mismatch names the key.

    If the block raises, none is run, and the batch counts as abandoned: this rank's later calls are a mismatch with
    those of any rank that has not abandoned its own.

    It comes from `Communicator.batch`.
    """

    __module__ = "nccl_stub"

    def __init__(self, comm: _native.Communicator) -> None:
        self._comm = comm
        # Re-entrant, because a signal handler may add a call while its thread is adding one.
        self._lock = RLock()
        self._entries: dict[object, object] | None = None

    def all_reduce_in_place(
        self, key: SupportsIndex | str | tuple[SupportsIndex | str, ...], buffer: Array, op: Op = "sum"
    ) -> None:
        """Adds an all-reduce of `buffer`, which is read when the block ends.

        A key is an integer, text, or a tuple of them, such as `(node, feature)`. `7` and `"7"` are different keys.
        """
        key = tuple(map(_plain, key)) if isinstance(key, tuple) else _plain(key)
        operation = self._comm.prepare("all_reduce_in_place", (buffer, op))
        with self._lock:
            if self._entries is None:
                raise InvalidArgumentError("the batch is not open: add its calls inside `with comm.batch() as batch:`")
            if self._entries.setdefault(key, operation) is not operation:
                raise InvalidArgumentError(f"batch: key {key!r} is used twice")

    def __enter__(self) -> Self:
        if self._entries is not None:
            raise InvalidArgumentError("the batch is already open")
        self._entries = {}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            entries = self._entries or {}
            self._entries = None
        if error is None:
            self._comm.run_batch(list(entries.items()))
        else:
            self._comm.abandon()


def _plain(key: SupportsIndex | str) -> int | str:
    if isinstance(key, str):
        return key
    if not hasattr(key, "__index__"):
        raise TypeError(
            f"batch: the key is of type {type(key).__name__}: expected an integer or text, or a tuple of them"
        )
    return key.__index__()
