"""PyTorch's operations, under the names and signatures by which it calls a backend.

Each checks its arguments at once, and leaves the tensors' contents to a job that may run later.
"""

import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._dynamo import uncompiled
from ._membership import Membership
from ._profiling import is_profiling, profiled
from ._sparse import all_reduce_sparse
from ._tensors import check, is_plain, lengths, operator, read, read_all, read_apart, write, write_all, write_target
from ._work import Work
from ._worker import Job

T = TypeVar("T")

# The defaults of PyTorch's own methods: a sum, rooted at rank 0, that runs in the background.
_REDUCING = c10d.ReduceOptions()
_MOVING = c10d.BroadcastOptions()
_BARRIER = c10d.BarrierOptions()


@uncompiled
class Operations:
    """What a process group and a backend have in common."""

    supports_coalescing = False
    supports_splitting = True

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._comm = membership.comm

    # Collectives that work in place.

    def allreduce(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._run("all_reduce", self._all_reduce_job(tensor, opts), tensors, tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        check(tensor := _only(tensors), layout=torch.sparse_coo)
        op = operator(opts.reduceOp, tensor.dtype)
        name = opts.reduceOp.op.name
        if name != "SUM" and not (name == "AVG" and tensor.is_floating_point()):
            raise ValueError(f"nccl_stub cannot reduce sparse {tensor.dtype} with {name}: use SUM, or AVG for floats")
        job = partial(all_reduce_sparse, self._comm, tensor, op)
        return self._run("sparse_all_reduce", job, tensors, tensors, opts, is_one_call=False)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        jobs = [self._all_reduce_job(tensor, opts) for tensor in tensors]
        return self._run_all("all_reduce", jobs, tensors, tensors, opts)

    def _all_reduce_job(self, tensor: Tensor, opts: Any) -> Job:
        if is_plain(tensor):
            return partial(self._comm.all_reduce_in_place, tensor, operator(opts.reduceOp, tensor.dtype))
        check(tensor)
        return partial(_in_place, self._comm.all_reduce_in_place, tensor, operator(opts.reduceOp, tensor.dtype))

    def reduce(self, tensors: list[Tensor], opts: Any = _REDUCING) -> Work:
        check(tensor := _only(tensors))
        op = operator(opts.reduceOp, tensor.dtype)
        job = partial(_in_place, self._comm.reduce_in_place, tensor, op, opts.rootRank)
        return self._run("reduce", job, tensors, tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = _MOVING) -> Work:
        check(tensor := _only(tensors))
        root = opts.rootRank

        def job() -> None:
            if self._comm.rank == root:
                self._comm.broadcast_in_place(read(tensor), root)
            else:
                _in_place(self._comm.broadcast_in_place, tensor, root)

        return self._run("broadcast", job, tensors, tensors, opts)

    # Collectives from one tensor to another, with a block for each rank in either or both.

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _MOVING) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        jobs: list[Job] = []
        for output, input in zip(outputs, inputs, strict=True):
            self._check_blocks(output, input)
            jobs.append(partial(_between, self._comm.all_gather, input, output))
        return self._run_all("all_gather", jobs, inputs, outputs, opts)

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
        return self._run_all("reduce_scatter", jobs, inputs, outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = _MOVING) -> Work:
        if self._comm.rank != opts.rootRank:
            return self.gather([], [input], opts)
        self._check_blocks(output, input)
        job = partial(_between, self._comm.gather, input, output, opts.rootRank)
        return self._run("gather", job, [input], [output], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = _MOVING
    ) -> Work:
        check(output, input)
        sent = self._split(input, input_splits)
        received = self._split(output, output_splits)
        job = partial(_between, self._exchange, input, output, sent, received)
        return self._run("all_to_all", job, [input], [output], opts)

    # The names of these collectives before PyTorch 2.13, and for the gather before 2.14.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    # Collectives with a tensor for each rank.

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        blocks = _only(outputs)
        return self._run("all_gather", self._all_gather_job(blocks, _only(inputs)), inputs, blocks, opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's output list must have a tensor for each of the {len(inputs)} inputs")
        jobs = [self._all_gather_job([of_rank[at] for of_rank in outputs], input) for at, input in enumerate(inputs)]
        return self._run_all("all_gather", jobs, inputs, [output for of_rank in outputs for output in of_rank], opts)

    def _all_gather_job(self, blocks: list[Tensor], input: Tensor) -> Job:
        counts = self._check_list(blocks, input)

        def job() -> None:
            source = read(input)
            self._comm.all_gather_v(source, target := source.new_empty(sum(counts)), counts)
            write_all(blocks, target)

        return job

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _REDUCING) -> Work:
        output = _only(outputs)
        blocks = _only(inputs)
        counts = self._check_list(blocks, output)
        op = operator(opts.reduceOp, output.dtype)

        def job() -> None:
            self._comm.reduce_scatter_v(read_all(blocks), target := write_target(output), counts, op)
            write(output, target)

        return self._run("reduce_scatter", job, blocks, outputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        input = _only(inputs)
        root = opts.rootRank
        if self._comm.rank != root:
            check(input)
            return self._run("gather", lambda: self._comm.gather(read(input), None, root), inputs, [], opts)
        counts = self._check_list(blocks := _only(outputs), input, must_be_even=True)

        def job() -> None:
            source = read(input)
            self._comm.gather(source, target := source.new_empty(sum(counts)), root)
            write_all(blocks, target)

        return self._run("gather", job, inputs, blocks, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _MOVING) -> Work:
        check(output := _only(outputs))
        root = opts.rootRank
        blocks = None
        if self._comm.rank == root:
            self._check_list(blocks := _only(inputs), output, must_be_even=True)

        def job() -> None:
            self._comm.scatter(read_all(blocks) if blocks else None, target := write_target(output), root)
            write(output, target)

        return self._run("scatter", job, blocks or [], outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _MOVING) -> Work:
        self._check_count(inputs, "input tensors")
        received = self._check_list(outputs, inputs[self._comm.rank])
        sent = self._check_list(inputs, outputs[self._comm.rank])

        def job() -> None:
            source = read_all(inputs)
            self._exchange(source, target := source.new_empty(sum(received)), sent, received)
            write_all(outputs, target)

        return self._run("all_to_all", job, inputs, outputs, opts)

    # Barriers, sends and receives.

    def barrier(self, opts: Any = _BARRIER) -> Work:
        # A negative timeout means that there is no limit.
        if opts.timeout <= timedelta(0) or opts.asyncOp:
            return self._run("barrier", self._comm.barrier, [], [], opts)
        start = partial(self._membership.timed_barrier, opts.timeout.total_seconds())
        return profiled("barrier", [], start) if is_profiling() else start()

    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> None:
        """Names every late rank. A group is given a `timedelta`, and a backend options that hold one."""
        self._membership.timed_barrier(getattr(timeout, "timeout", timeout).total_seconds())

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return self._transfer("send", self._membership.transfers.send, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:
        return self._transfer("recv", self._membership.transfers.receive, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._transfer("recvAnySource", self._membership.transfers.receive, tensors, None, tag)

    # The name by which PyTorch's C++ calls a process group.
    recvAnysource = recv_anysource

    # The group itself.

    def set_timeout(self, timeout: timedelta) -> None:
        kept = self._membership.timeout
        warnings.warn(f"an nccl_stub group keeps the timeout that it was made with, {kept:g} s", stacklevel=3)

    def _get_sequence_number_for_group(self) -> int:
        return self._membership.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The ranks have connected already."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks that are left out of a new group take no part in making it."""

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")
        self._membership.close()

    def shutdown(self) -> None:
        self._membership.close()

    def _run(
        self, title: str, job: Job, inputs: list[Tensor], outputs: list[Tensor], opts: Any, is_one_call: bool = True
    ) -> Work:
        """Runs a collective. The profiler shows its `title`, and the shapes of its `inputs`."""
        if is_profiling():
            return profiled(title, inputs, partial(self._membership.run, job, outputs, opts.asyncOp, is_one_call))
        return self._membership.run(job, outputs, opts.asyncOp, is_one_call)

    def _run_all(self, title: str, jobs: list[Job], inputs: list[Tensor], outputs: list[Tensor], opts: Any) -> Work:
        return self._run(title, lambda: [job() for job in jobs], inputs, outputs, opts, is_one_call=len(jobs) == 1)

    def _transfer(
        self, title: str, call: Callable[..., Work], tensors: list[Tensor], peer: int | None, tag: int
    ) -> Work:
        check(tensor := _only(tensors))
        if peer is not None and not 0 <= peer < self._comm.ranks:
            raise ValueError(f"there is no rank {peer} in a group of {self._comm.ranks}")
        start = partial(call, tensor, peer, tag)
        return profiled(title, tensors, start) if is_profiling() else start()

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
        rows = len(tensor)
        ranks = self._comm.ranks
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
    target = write_target(output)
    collective(read_apart(input, target), target, *arguments)
    write(output, target)
