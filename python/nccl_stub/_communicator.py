"""One rank's handle on a group of ranks."""

from __future__ import annotations

from . import _native
from ._batch import Batch
from ._collectives import Collectives
from ._errors import InvalidArgumentError, describe
from ._fixed_point import FixedPoint
from ._group import Group, Request
from ._id import UniqueId
from ._stats import CallStats, Stats
from ._table import WholeTable
from ._values import all_reduce_value, as_blocks, as_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn, Self, TypeVar, Unpack

    from ._errors import Error
    from ._types import Array, Config, Op

    T = TypeVar("T")


class Communicator(Collectives, WholeTable):
    """One rank's handle on a group of ranks. Get one from `from_env`, `join`, `join_named` or `local`.

    Host arrays go through the CPU engine, and are done when the call returns. If the communicator names a
    `device`, device tensors go through NCCL where every rank can use it, and through the CPU engine otherwise.
    They are ordered on their library's current stream, and `synchronize` awaits them.

    Every wait has a deadline, releases the GIL and obeys Ctrl-C. The first failure reaches every rank as an
    `Error` that names the rank at fault, and is the answer to every later call.

    Any thread may make calls, but if a collective that carries data overlaps another thread's, or another thread's
    request, the communicator fails. A `batch` is for that.

    Leaving a `with` block synchronizes and closes the communicator. If the block raised, the peers are told why.
    """

    __module__ = "nccl_stub"

    def __init__(self, native: _native.Communicator | None = None, /) -> None:
        if not isinstance(native, _native.Communicator):
            raise TypeError("get a Communicator from its from_env, join, join_named or local")
        self._native = native
        self._submit = native.run

    @classmethod
    def from_env(cls, **config: Unpack[Config]) -> Self:
        """Joins the job that a launcher such as mpirun, torchrun or srun started, or else is a world of one."""
        from ._tasks import refuse_import_by_worker, warn_if_in_task

        refuse_import_by_worker()
        comm = cls(_native.Communicator.from_env(_native.Config(config)))
        if comm.ranks == 1 and _native.local_rank() is None:
            warn_if_in_task()
        return comm

    @classmethod
    def join(cls, id: UniqueId, rank: int, ranks: int, **config: Unpack[Config]) -> Self:
        """Joins the job that `id` names, as `rank` of `ranks`. The ranks may be threads or processes, anywhere."""
        if not isinstance(id, UniqueId):
            raise TypeError(f"the id is of type {type(id).__name__}: use UniqueId.from_bytes or UniqueId.parse")
        return cls(_native.Communicator.join(bytes(id), rank, ranks, _native.Config(config)))

    @classmethod
    def join_named(cls, name: str, rank: int, ranks: int, **config: Unpack[Config]) -> Self:
        """Joins the threads of this process that give the same `name`. Each can name its own device."""
        return cls(_native.Communicator.join_named(name, rank, ranks, _native.Config(config)))

    @classmethod
    def local(cls, ranks: int, **config: Unpack[Config]) -> list[Self]:
        """Makes all `ranks` of a world at once, one for each thread to take."""
        return [cls(native) for native in _native.Communicator.local(ranks, _native.Config(config))]

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Splits the world by `color`. Every rank calls this, and those with no color get no communicator.

        The new ranks are ordered by `key`, and then by their old rank.
        """
        native = self._native.split(color, key)
        return None if native is None else type(self)(native)

    def subgroup(self, ranks: Iterable[int]) -> Self:
        """Makes a communicator of `ranks`, in that order. Only those ranks call this, each with the same list."""
        return type(self)(self._native.subgroup(ranks))

    def shrink(self) -> Self:
        """After a failure, makes a communicator of the ranks that call this, in their old order.

        They may be one collective apart, so their first task is to agree on where to resume.
        """
        return type(self)(self._native.shrink())

    def replace(self, wait: float, id: UniqueId | None = None) -> Self:
        """Like `shrink`, but waits up to `wait` seconds for new processes to take all the lost ranks' numbers.

        Under a launcher they call `from_env`. Otherwise they `join` a new `id`, which the survivors give here.
        If they do not all come, the result holds the survivors alone, so look at its `ranks`.
        """
        if not isinstance(id, UniqueId | None):
            raise TypeError(f"the id is of type {type(id).__name__}: use UniqueId.from_bytes or UniqueId.parse")
        return type(self)(self._native.replace(wait, None if id is None else bytes(id)))

    @property
    def is_replacement(self) -> bool:
        """Whether this rank joined a running job in the place of a lost one, and so needs the others' state."""
        return self._native.is_replacement

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._native.rank

    @property
    def ranks(self) -> int:
        """The world size."""
        return self._native.ranks

    @property
    def local_ranks(self) -> int:
        """How many of the ranks are on this host, this one included."""
        return self._native.local_ranks

    @property
    def core_share(self) -> int:
        """This rank's fair share of its host's cores, by affinity and CPU quota, for sizing a thread pool. At least 1."""
        return self._native.core_share

    @property
    def original_ranks(self) -> list[int]:
        """Each member's number in the first join. After a `shrink`, those missing are the ranks that were lost."""
        return self._native.original_ranks

    @property
    def device(self) -> int | None:
        """The CUDA device that was named at join."""
        return self._native.device

    @property
    def backend(self) -> str:
        """What carries device tensors: "nccl" or "cpu". It is the same on every rank."""
        return self._native.backend

    @property
    def backend_reason(self) -> str:
        """Why the backend is what it is, for people to read."""
        return self._native.backend_reason

    def transport(self, peer: int) -> str | None:
        """How the CPU engine reaches `peer`: "shm" or "tcp". None if that is no peer."""
        return self._native.transport(peer)

    def failure(self) -> Error | None:
        """The first failure, if there has been one."""
        return self._native.failure()

    def alloc_shared(self, count: int, dtype: object = "f32") -> _native.SharedBuffer:
        """Allocates `count` zeros that the other ranks can reach. Every rank calls this, each with any count.

        When all ranks are on one host and give a collective parts of the same allocation, nothing is copied.
        `dtype` is one of our names, or NumPy's or PyTorch's type. `numpy.asarray` makes an array of the result.
        """
        from ._dtypes import name_of

        return _native.alloc_shared(self._native, count, name_of(dtype))

    def barrier(self) -> None:
        """Returns when every rank has called it. It does not wait for device work."""
        self._native.barrier()

    def synchronize(self) -> None:
        """Waits for this rank's requests and device work. Device results can be trusted once this returns.

        It also raises, once, the refusal of a request that nobody has waited for.
        """
        self._native.synchronize()

    def group(self) -> Group:
        """Collects operations in a `with` block, and runs them together when it ends."""
        return Group(self._native)

    def batch(self) -> Batch:
        """Collects all-reduces from any threads in a `with` block, and runs them, paired by key, when it ends."""
        return Batch(self._native)

    def labelled(self, label: str) -> Self:
        """A view with all the operations, whose calls pair only with calls of the same label.

        Different labels are a mismatch that shows both. Other failures name the label too, and `stats` has rows for
        each. Closing a view, or leaving its `with` block, does nothing.
        """
        return type(self)(self._native.labelled(label))

    def stats(self) -> Stats:
        """This rank's statistics, for all labels. It communicates with nobody, and any thread may call it."""
        rows, waited_for, slowest, table = self._native.stats()
        return Stats(self.rank, [CallStats(row) for row in rows], waited_for, slowest, table)

    def start(self, add: Callable[[Group], object]) -> Request:
        """Calls `add` to fill a group, and runs that in the background.

        Requests run in the order they were started, and a blocking call made later waits for them. One that is
        refused, here or in the background, counts as abandoned, as a `Group` does whose block raises.
        """
        return self.group()._start(add)

    def start_all_reduce(self, buffer: Array, op: Op = "sum") -> Request:
        """Starts an in-place all-reduce of `buffer`."""
        return self.start(lambda group: group.all_reduce_in_place(buffer, op))

    def all_reduce_value(self, value: Any, op: Op = "sum") -> Any:
        """Reduces every rank's one number, and returns the result on all, as Python's own int, float or bool.

        A sum or a product of integers is exact. A sum counts bools, and is a float if any rank gives one. An average is
        a float. The other operators need floats on all ranks or on none.
        """
        return all_reduce_value(self._native, value, op)

    def fixed_point(self, largest: float, terms: int) -> FixedPoint:
        """Agrees on the finest scale for sums to which this rank adds up to `terms` values, none beyond `largest`.

        It does not depend on how the values are shared out. If any rank's `largest` is not finite, all are refused.
        """
        return FixedPoint(*self._native.fixed_point(largest, terms))

    def broadcast_bytes(self, data: bytes | None, root: int = 0) -> bytes:
        """Returns `data` as given at `root`. Elsewhere it may be None."""
        return self._native.broadcast_bytes(as_bytes(data) if self.rank == root else b"", root)

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Returns every rank's `data`, in rank order. Lengths may differ."""
        return self._native.all_gather_bytes(as_bytes(data))

    def all_to_all_bytes(self, blocks: Iterable[bytes]) -> list[bytes]:
        """Sends `blocks[r]` to rank `r`, and returns what each rank sent to this one, in rank order."""
        return self._native.all_to_all_bytes(as_blocks(blocks, self.ranks))

    def gather_bytes(self, data: bytes, root: int = 0) -> list[bytes] | None:
        """Returns every rank's `data` at `root`, in rank order, and None elsewhere."""
        return self._native.gather_bytes(as_bytes(data), root)

    def scatter_bytes(self, blocks: Iterable[bytes] | None, root: int = 0) -> bytes:
        """Returns to rank `r` the `blocks[r]` given at `root`. Elsewhere they may be None."""
        if self.rank == root and blocks is None:
            raise InvalidArgumentError("the root has None to scatter: expected one item for each rank")
        given = blocks if self.rank == root and blocks is not None else ()
        return self._native.scatter_bytes(as_blocks(given, self.ranks), root)

    def send_bytes(self, data: bytes, peer: int) -> None:
        """Sends `data` to `peer`. This may wait until the peer calls `recv_bytes`."""
        self._native.send_bytes(as_bytes(data), peer)

    def recv_bytes(self, peer: int) -> bytes:
        """Returns what `peer` gives to `send_bytes`."""
        return self._native.recv_bytes(peer)

    def all_reduce_bytes(self, data: bytes, merge: Callable[[bytes, bytes], bytes]) -> bytes:
        """Merges every rank's `data`, and returns the result on all.

        `merge` must be associative. Its first argument comes from lower ranks than its second.
        If it raises, the communicator fails.
        """
        return self._native.all_reduce_bytes(as_bytes(data), lambda low, high: as_bytes(merge(low, high)))

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        """Returns a copy of `value` as given at `root`. It travels pickled, so the ranks must trust each other."""
        import pickle

        return pickle.loads(self.broadcast_bytes(pickle.dumps(value) if self.rank == root else None, root))

    def all_gather_object(self, value: T) -> list[T]:
        """Returns a copy of every rank's `value`, in rank order. They travel pickled."""
        import pickle

        return [pickle.loads(data) for data in self.all_gather_bytes(pickle.dumps(value))]

    def gather_object(self, value: T, root: int = 0) -> list[T] | None:
        """Returns a copy of every rank's `value` at `root`, in rank order, and None elsewhere. They travel pickled."""
        import pickle

        gathered = self.gather_bytes(pickle.dumps(value), root)
        return None if gathered is None else [pickle.loads(data) for data in gathered]

    def scatter_object(self, values: Iterable[Any] | None, root: int = 0) -> Any:
        """Returns to rank `r` a copy of `values[r]` as given at `root`. Elsewhere they may be None."""
        import pickle

        blocks = map(pickle.dumps, values) if self.rank == root and values is not None else None
        return pickle.loads(self.scatter_bytes(blocks, root))

    def send_object(self, value: object, peer: int) -> None:
        """Sends a copy of `value` to `peer`, pickled. This may wait until the peer calls `recv_object`."""
        import pickle

        self.send_bytes(pickle.dumps(value), peer)

    def recv_object(self, peer: int) -> Any:
        """Returns what `peer` gives to `send_object`."""
        import pickle

        return pickle.loads(self.recv_bytes(peer))

    def all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merges every rank's `value` as `all_reduce_bytes` does, and returns the result on all. They travel pickled."""
        from pickle import dumps, loads

        merged: T = loads(self.all_reduce_bytes(dumps(value), lambda low, high: dumps(merge(loads(low), loads(high)))))
        return merged

    def abort(self, reason: str) -> None:
        """Fails the communicator on every rank, and frees any blocked call. Any thread may call this."""
        self._native.abort(reason)

    def close(self) -> None:
        """Tells the peers that this rank has left, and frees everything. Closing again does nothing."""
        if self._native.label is None:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._native.label is not None:
            return
        try:
            if error is None:
                self._native.finish()
            elif not (isinstance(error, SystemExit) and error.code in (None, 0)):
                self.abort(describe(error))
        finally:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled or copied: send a UniqueId, and join in the other process")

    def __repr__(self) -> str:
        label = f", label={self._native.label!r}" if self._native.label else ""
        return f"Communicator(rank={self.rank}, ranks={self.ranks}, backend={self.backend!r}{label})"
