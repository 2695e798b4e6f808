"""PyTorch's operations, under the names and signatures by which it calls a backend.

Each checks its arguments at once, and leaves the tensors' contents to a job that may run later.
"""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._membership import Membership
from ._tensors import check, lengths, operator, read, read_all, read_apart, room_for, write, write_all
from ._work import Job, Work

T = TypeVar("T")

# The defaults of PyTorch's own methods: a sum, rooted at rank 0, that runs in the background.
_REDUCING = c10d.ReduceOptions()
_MOVING = c10d.BroadcastOptions()
_BARRIER = c10d.BarrierOptions()


class Operations:
    """What a process group and a backend have in common."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, membership: Membership) -> None:
        self._membership, self._comm = membership, membership.comm

    # Collectives that work in place.

    def allreduce(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        return self._membership.run(self._all_reduce_job(_only(tensors), opts), tensors, opts.asyncOp)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        return self._run([self._all_reduce_job(tensor, opts) for tensor in tensors], tensors, opts)

    def _all_reduce_job(self, tensor: Tensor, opts: Any) -> Job:
        check(tensor)
        return partial(_in_place, self._comm.all_reduce_in_place, tensor, operator(opts.reduceOp, tensor.dtype))

    def reduce(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        check(tensor := _only(tensors))
        op = operator(opts.reduceOp, tensor.dtype)
        return self._run([partial(_in_place, self._comm.reduce_in_place, tensor, op, opts.rootRank)], [tensor], opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = _MOVING) -> Work:
        check(tensor := _only(tensors))
        root = opts.rootRank

        def job() -> None:
            if self._comm.rank == root:
                self._comm.broadcast_in_place(read(tensor), root)
            else:
                _in_place(self._comm.broadcast_in_place, tensor, root)

        return self._run([job], [tensor], opts)

    # Collectives from one tensor to another, with a block for each rank in either or both.

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _MOVING) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        jobs: list[Job] = []
        for output, input in zip(outputs, inputs, strict=True):
            self._check_blocks(output, input)
            jobs.append(partial(_between, self._comm.all_gather, input, output))
        return self._run(jobs, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _REDUCING) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _REDUCING
    ) -> Work:
        jobs: list[Job] = []
        for output, input in zip(outputs, inputs, strict=True):
            self._check_blocks(input, output)
            op = operator(opts.reduceOp, input.dtype)
            jobs.append(partial(_between, self._comm.reduce_scatter, input, output, op))
        return self._run(jobs, outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _MOVING) -> Work:
        if self._comm.rank != opts.rootRank:
            return self.gather([], [input], opts)
        self._check_blocks(output, input)
        return self._run([partial(_between, self._comm.gather, input, output, opts.rootRank)], [output], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = _MOVING
    ) -> Work:
        check(output, input)
        sent, received = self._split(input, input_splits), self._split(output, output_splits)
        return self._run([partial(_between, self._exchange, input, output, sent, received)], [output], opts)

    # Their names before PyTorch 2.13, and for the gather before 2.14.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    # Collectives with a tensor for each rank.

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        blocks = _only(outputs)
        return self._run([self._all_gather_job(blocks, _only(inputs))], blocks, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's output list must have a tensor for each of the {len(inputs)} inputs")
        jobs = [self._all_gather_job([of_rank[at] for of_rank in outputs], input) for at, input in enumerate(inputs)]
        return self._run(jobs, [output for of_rank in outputs for output in of_rank], opts)

    def _all_gather_job(self, blocks: list[Tensor], input: Tensor) -> Job:
        counts = self._check_list(blocks, input)

        def job() -> None:
            source = read(input)
            self._comm.all_gather_v(source, target := source.new_empty(sum(counts)), counts)
            write_all(blocks, target)

        return job

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _REDUCING) -> Work:
        output, blocks = _only(outputs), _only(inputs)
        counts, op = self._check_list(blocks, output), operator(opts.reduceOp, output.dtype)

        def job() -> None:
            self._comm.reduce_scatter_v(read_all(blocks), target := room_for(output), counts, op)
            write(output, target)

        return self._run([job], [output], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        input, root = _only(inputs), opts.rootRank
        if self._comm.rank != root:
            check(input)
            return self._run([lambda: self._comm.gather(read(input), None, root)], [], opts)
        counts = self._check_list(blocks := _only(outputs), input, must_be_even=True)

        def job() -> None:
            source = read(input)
            self._comm.gather(source, target := source.new_empty(sum(counts)), root)
            write_all(blocks, target)

        return self._run([job], blocks, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _MOVING) -> Work:
        check(output := _only(outputs))
        root, blocks = opts.rootRank, None
        if self._comm.rank == root:
            self._check_list(blocks := _only(inputs), output, must_be_even=True)

        def job() -> None:
            self._comm.scatter(read_all(blocks) if blocks else None, target := room_for(output), root)
            write(output, target)

        return self._run([job], [output], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        self._check_count(inputs, "input tensors")
        received = self._check_list(outputs, inputs[self._comm.rank])
        sent = self._check_list(inputs, outputs[self._comm.rank])

        def job() -> None:
            source = read_all(inputs)
            self._exchange(source, target := source.new_empty(sum(received)), sent, received)
            write_all(outputs, target)

        return self._run([job], outputs, opts)

    # Barriers, sends and receives.

    def barrier(self, opts: Any = _BARRIER) -> Work:
        # No limit is a negative one.
        if opts.timeout <= timedelta(0) or opts.asyncOp:
            return self._membership.run(self._comm.barrier, [], opts.asyncOp)
        self.monitored_barrier(opts)
        return Work([])

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        """Names every late rank. A group is given a `timedelta`, and a backend options that hold one."""
        self._membership.timed_barrier(getattr(timeout, "timeout", timeout).total_seconds())

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        check(tensor := _only(tensors))
        return self._membership.peer(dstRank).sender.send(tensor, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        check(tensor := _only(tensors))
        return self._membership.peer(srcRank).receiver.receive(tensor, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> NoReturn:
        raise NotImplementedError("nccl_stub cannot receive from any source: name the sender with src")

    # The group itself.

    def set_timeout(self, timeout: timedelta) -> None:
        kept = self._membership.timeout
        warnings.warn(f"an nccl_stub group keeps the timeout that it was made with, {kept:g} s", stacklevel=3)

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")
        self._membership.close()

    def shutdown(self) -> None:
        self._membership.close()

    def _run(self, jobs: list[Job], outputs: list[Tensor], opts: Any) -> Work:
        return self._membership.run(lambda: [job() for job in jobs], outputs, opts.asyncOp)

    def _exchange(self, source: Tensor, target: Tensor, sent: list[int], received: list[int]) -> None:
        self._comm.all_to_all_v(source, sent, _starts(sent), target, received, _starts(received))

    def _check_count(self, entries: Sequence[object], name: str) -> None:
        if len(entries) != self._comm.ranks:
            raise ValueError(f"there are {len(entries)} {name} for {self._comm.ranks} ranks")

    def _check_blocks(self, whole: Tensor, block: Tensor) -> None:
        check(whole, block)
        if whole.numel() != block.numel() * self._comm.ranks:
            raise ValueError(f"{whole.numel()} elements are not a block of {block.numel()} for each of the ranks")

    def _check_list(self, blocks: list[Tensor], own: Tensor, must_be_even: bool = False) -> list[int]:
        """The lengths of `blocks`, of which each rank has one, and this rank's is as long as `own`."""
        self._check_count(blocks, "tensors in the list")
        check(own, *blocks)
        for rank, block in enumerate(blocks):
            if (must_be_even or rank == self._comm.rank) and block.numel() != own.numel():
                raise ValueError(f"tensor {rank} of the list has {block.numel()} elements: expected {own.numel()}")
        return lengths(blocks)

    def _split(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The length of each rank's block, where `splits` counts rows, or is empty for even blocks."""
        rows, ranks = len(tensor), self._comm.ranks
        splits = splits or [rows // ranks] * ranks
        self._check_count(splits, "split sizes")
        if sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"a tensor of {rows} rows cannot be split as {splits}")
        return [split * lengths([tensor])[0] // max(rows, 1) for split in splits]


def _only(entries: list[T]) -> T:
    """The one entry of a list that once had an entry for each of a rank's devices."""
    if len(entries) != 1:
        raise ValueError(f"nccl_stub takes one tensor for each rank, not {len(entries)}")
    return entries[0]


def _starts(counts: list[int]) -> list[int]:
    return [0, *accumulate(counts[:-1])]


def _in_place(collective: Callable[..., None], tensor: Tensor, *arguments: object) -> None:
    collective(numbers := read(tensor), *arguments)
    write(tensor, numbers)


def _between(collective: Callable[..., None], input: Tensor, output: Tensor, *arguments: object) -> None:
    target = room_for(output)
    collective(read_apart(input, target), target, *arguments)
    write(output, target)
