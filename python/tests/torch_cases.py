"""Calls of torch.distributed, for test_torch_backend.py to make on one backend's group and then on another's.

A case checks its results against what one process computes from every rank's input, and returns them.
"""

import copy
import functools
import os
import signal
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

warnings.simplefilter("ignore", FutureWarning)

CASES = []
"""Each case's name, its function of a `Rank`, and whether Gloo can run it too."""

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
# The last one is longer than the engine's buffers.
SHAPES = [(), (0,), (1,), (7, 3), (300_007,)]


def case(*, gloo=True, **variants):
    """Lists a case, once for each value of its one optional parameter."""

    def add(function):
        for keywords in [{name: value} for name, values in variants.items() for value in values] or [{}]:
            CASES.append((f"{function.__name__} {keywords}", functools.partial(function, **keywords), gloo))
        return function

    return add


class Rank:
    """One rank of `group`, which makes its calls in one `style`: blocking or async, on contiguous or strided memory."""

    def __init__(self, group, style=()):
        self.group, self.style = group, style
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.all, self.last = range(self.size), self.size - 1
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def lay_out(self, tensor):
        return torch.stack([tensor, tensor], -1)[..., 0] if "strided" in self.style else tensor

    def input(self, rank, shape=(7, 3), dtype=torch.float32):
        """Small whole numbers, whose sums and products are exact in any order and type."""
        generator = torch.Generator().manual_seed(rank)
        real, imaginary = torch.randint(0, 4, (2, *shape), generator=generator)
        return self.lay_out((real + 1j * imaginary if dtype.is_complex else real).to(dtype))

    def output(self, shape=(7, 3), dtype=torch.float32):
        return self.lay_out(torch.full(shape, 9).to(dtype))

    def call(self, function, *arguments, **keywords):
        work = function(*arguments, **keywords, group=self.group, async_op="async" in self.style)
        if "async" in self.style:
            work.wait()


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return actual


# Collectives. Each of these runs in every style.


@case(dtype=FLOATS + INTEGERS)
@case(gloo=False, dtype=[torch.bool, torch.int16])
def all_reduce_operators(me, dtype):
    results = []
    for name, fold in FOLDS.items():
        if not (dtype.is_floating_point and name.startswith("B")):
            inputs = [me.input(rank, dtype=dtype) for rank in me.all]
            expected = functools.reduce(fold, inputs)
            me.call(dist.all_reduce, inputs[me.rank], getattr(ReduceOp, name))
            results.append(same(inputs[me.rank], expected))
    return results


@case(shape=SHAPES)
@case(dtype=[torch.complex64])
def all_reduce(me, shape=(5,), dtype=torch.float32):
    me.call(dist.all_reduce, tensor := me.input(me.rank, shape, dtype))
    return same(tensor, sum(me.input(rank, shape, dtype) for rank in me.all))


@case(gloo=False, dtype=FLOATS)
def average(me, dtype):
    me.call(dist.all_reduce, tensor := me.input(me.rank, dtype=dtype), ReduceOp.AVG)
    torch.testing.assert_close(tensor, sum(me.input(rank, dtype=dtype) for rank in me.all) / me.size)


@case()
def all_reduce_coalesced(me):
    me.call(dist.all_reduce_coalesced, tensors := [me.input(me.rank, shape) for shape in SHAPES], ReduceOp.MAX)
    return same(tensors, [torch.stack([me.input(rank, shape) for rank in me.all]).amax(0) for shape in SHAPES])


@case(shape=SHAPES)
def reduce(me, shape):
    me.call(dist.reduce, tensor := me.input(me.rank, shape), group_dst=me.last)
    return same(tensor, sum(me.input(rank, shape) for rank in me.all)) if me.rank == me.last else None


@case(shape=SHAPES)
@case(dtype=[torch.bool, torch.bfloat16])
@case(gloo=torch.__version__ >= "2.13", dtype=[torch.complex64])
@case(gloo=False, dtype=[torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def broadcast(me, shape=(5,), dtype=torch.float32):
    me.call(dist.broadcast, tensor := me.input(me.rank, shape, dtype), group_src=me.last)
    return same(tensor.to(torch.complex64), me.input(me.last, shape, dtype).to(torch.complex64))


@case(shape=SHAPES)
@case(dtype=[torch.bool, torch.complex64])
def all_gather(me, shape=(5,), dtype=torch.float32):
    me.call(dist.all_gather, outputs := [me.output(shape, dtype) for _ in me.all], me.input(me.rank, shape, dtype))
    return same(outputs, [me.input(rank, shape, dtype) for rank in me.all])


@case(gloo=False)
def all_gather_uneven(me):
    me.call(dist.all_gather, outputs := [me.output((rank, 2)) for rank in me.all], me.input(me.rank, (me.rank, 2)))
    same(outputs, [me.input(rank, (rank, 2)) for rank in me.all])


@case(is_view=[False, True])
def all_gather_into_tensor(me, is_view):
    output, input = me.output((7 * me.size, 3)), me.input(me.rank)
    me.call(dist.all_gather_into_tensor, output, output.chunk(me.size)[me.rank].copy_(input) if is_view else input)
    return same(output, torch.cat([me.input(rank) for rank in me.all]))


@case()
def all_gather_coalesced(me):
    outputs = [[me.output(shape) for shape in SHAPES] for _ in me.all]
    me.call(dist.all_gather_coalesced, outputs, [me.input(me.rank, shape) for shape in SHAPES])
    return same(outputs, [[me.input(rank, shape) for shape in SHAPES] for rank in me.all])


@case(shape=SHAPES)
def gather(me, shape):
    outputs = [me.output(shape) for _ in me.all] if me.rank == me.last else None
    me.call(dist.gather, me.input(me.rank, shape), outputs, group_dst=me.last)
    return outputs and same(outputs, [me.input(rank, shape) for rank in me.all])


if hasattr(dist, "gather_single"):

    @case(gloo=False)
    def gather_single(me):
        me.call(dist.gather_single, me.input(me.rank), output := me.output((7 * me.size, 3)), group_dst=me.last)
        same(output, torch.cat([me.input(rank) if me.rank == me.last else me.output() for rank in me.all]))


@case(shape=SHAPES)
def scatter(me, shape):
    inputs = [me.input(rank, shape) for rank in me.all] if me.rank == me.last else None
    me.call(dist.scatter, output := me.output(shape), inputs, group_src=me.last)
    return same(output, me.input(me.rank, shape))


@case(step=[0])
@case(gloo=False, step=[1])
def reduce_scatter(me, step):
    def block(source, target):
        return me.input(source * me.size + target, (3 + step * target, 2))

    output = me.output((3 + step * me.rank, 2))
    me.call(dist.reduce_scatter, output, [block(me.rank, rank) for rank in me.all])
    return same(output, sum(block(rank, me.rank) for rank in me.all))


@case(is_view=[False, True])
def reduce_scatter_tensor(me, is_view):
    input = me.input(me.rank, (7 * me.size, 3))
    me.call(dist.reduce_scatter_tensor, output := input.chunk(me.size)[me.rank] if is_view else me.output(), input)
    return same(output, sum(me.input(rank, (7 * me.size, 3)) for rank in me.all).chunk(me.size)[me.rank])


def exchanged(me, is_even):
    """The blocks that this rank sends in an all-to-all, and those that it should receive."""

    def block(source, target):
        return me.input(source * me.size + target, (2 if is_even else (source + 2 * target) % 3, 3))

    return [block(me.rank, rank) for rank in me.all], [block(rank, me.rank) for rank in me.all]


@case(is_even=[True, False])
def all_to_all_single(me, is_even):
    sent, expected = exchanged(me, is_even)
    splits = [] if is_even else [list(map(len, expected)), list(map(len, sent))]
    output = me.output(torch.cat(expected).shape)
    me.call(dist.all_to_all_single, output, me.lay_out(torch.cat(sent)), *splits)
    return same(output, torch.cat(expected))


@case(gloo=torch.__version__ >= "2.14", is_even=[True])
@case(gloo=False, is_even=[False])
def all_to_all(me, is_even):
    sent, expected = exchanged(me, is_even)
    me.call(dist.all_to_all, outputs := [me.output(block.shape) for block in expected], sent)
    return same(outputs, expected)


@case()
def barrier(me):
    time.sleep(0.02 * (me.rank == me.last))
    entered = time.monotonic()
    me.call(dist.barrier)
    left, entries = time.monotonic(), [None] * me.size
    dist.all_gather_object(entries, entered, me.group)
    assert left >= max(entries)


@case(shape=SHAPES)
@case(dtype=[torch.bool, torch.bfloat16, torch.complex64])
def ring(me, shape=(5,), dtype=torch.float32):
    """Every rank sends before it receives."""
    output = me.output(shape, dtype)
    operations = [
        dist.P2POp(dist.isend, me.input(me.rank, shape, dtype), group=me.group, group_peer=me.next),
        dist.P2POp(dist.irecv, output, group=me.group, group_peer=me.previous),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return same(output, me.input(me.previous, shape, dtype))


STYLED = len(CASES)
"""The cases from here on run once."""


@case()
def coalescing_manager(me):
    gathered, shards = [me.output((7 * me.size, 3)) for _ in range(2)], [me.output(), me.output()]
    with dist._coalescing_manager(me.group):
        for output in gathered:
            dist.all_gather_into_tensor(output, me.input(me.rank), me.group)
    with dist._coalescing_manager(me.group, async_ops=True) as manager:
        for output, input in zip(shards, gathered, strict=True):
            dist.reduce_scatter_tensor(output, input.clone(), group=me.group)
    manager.wait()
    return same(shards, [me.input(me.rank) * me.size] * 2)


@case()
def objects(me):
    values = [{"rank": rank, "text": "x" * 1000 * rank} for rank in me.all]
    dist.all_gather_object(everyone := [None] * me.size, values[me.rank], me.group)
    dist.gather_object(values[me.rank], gathered := None if me.rank else [None] * me.size, group=me.group, group_dst=0)
    dist.broadcast_object_list(copies := [values[me.rank], me.rank], group=me.group, group_src=me.last)
    dist.scatter_object_list(own := [None], values, group=me.group, group_src=0)
    assert (everyone, gathered or values, copies, own) == (values, values, [values[-1], me.last], [values[me.rank]])
    if me.rank == 0:
        dist.send_object_list(values, group=me.group, group_dst=1)
    elif me.rank == 1:
        dist.recv_object_list(received := [None] * me.size, group=me.group, group_src=0)
        assert received == values


@case()
def tags_match_in_any_order(me):
    shape, outputs = SHAPES[-1], [me.output(SHAPES[-1]) for _ in range(4)]
    sends = [dist.isend(me.input(at, shape), group=me.group, group_dst=me.next, tag=at % 3) for at in range(4)]
    for at in 2, 0, 3, 1:
        dist.recv(outputs[at], group=me.group, group_src=me.previous, tag=at % 3)
    for work in sends:
        work.wait()
    return same(outputs, [me.input(at, shape) for at in range(4)])


@case()
def a_waiting_receive_holds_nothing_up(me):
    late = dist.irecv(last := me.output(), group=me.group, group_src=me.previous, tag=1)
    early = dist.irecv(first := me.output(), group=me.group, group_src=me.previous, tag=2)
    dist.send(me.input(2), group=me.group, group_dst=me.next, tag=2)
    early.wait()
    assert not late.is_completed()
    dist.barrier(me.group)
    dist.send(me.input(1), group=me.group, group_dst=me.next, tag=1)
    late.wait()
    assert late._source_rank() == me.previous
    return same([last, first], [me.input(1), me.input(2)])


@case()
def an_overtaken_message_stays_with_its_sender(me):
    shape = SHAPES[-1]
    overtaken = [dist.isend(me.input(at, shape), group=me.group, group_dst=me.next, tag=1) for at in range(3)]
    last = dist.isend(me.input(3), group=me.group, group_dst=me.next, tag=2)
    dist.recv(first := me.output(), group=me.group, group_src=me.previous, tag=2)
    last.wait()
    dist.barrier(me.group)
    assert not any(work.is_completed() for work in overtaken)
    dist.barrier(me.group)
    for at in range(3):
        dist.recv(output := me.output(shape), group=me.group, group_src=me.previous, tag=1)
        same(output, me.input(at, shape))
    for work in overtaken:
        work.wait()
    return same(first, me.input(3))


@case()
def any_source(me):
    """Each rank in turn hears from all the others: early or late, by tag, and among receives that name their source."""
    for target in me.all:
        if me.rank != target:
            time.sleep(0.02 * (target % 2))
            sends = [dist.isend(me.input(me.rank + tag), group=me.group, group_dst=target, tag=tag) for tag in range(3)]
            for work in sends:
                work.wait()
            continue
        others, sources = [rank for rank in me.all if rank != target], []
        outputs = [me.output() for _ in others]
        works = [dist.irecv(output, group=me.group, tag=2) for output in outputs]
        for rank in others:
            sources.append(source := dist.recv(output := me.output(), group=me.group, tag=1))
            same(output, me.input(source + 1))
            dist.recv(output, group=me.group, group_src=rank, tag=0)
            same(output, me.input(rank))
        for work, output in zip(works, outputs, strict=True):
            work.wait()
            same(output, me.input(work._source_rank() + 2))
        assert sorted(sources) == sorted(work._source_rank() for work in works) == others


@case(length=[0, 3])
@case(gloo=False, style=[("strided",)])
def a_receive_may_be_larger_than_its_send(me, length=3, style=()):
    me = Rank(me.group, style)
    sending = dist.isend(me.input(me.rank, (length,)), group=me.group, group_dst=me.next)
    dist.recv(output := me.output((5,)), group=me.group, group_src=me.previous)
    sending.wait()
    return same(output, torch.cat([me.input(me.previous, (length,)), me.output((5 - length,))]))


@case(gloo=False)
def a_receives_callback_may_receive(me):
    def receive_another(_):
        dist.recv(output := me.output(), group=me.group, group_src=me.previous)
        return output

    second = dist.irecv(me.output(), group=me.group, group_src=me.previous).get_future().then(receive_another)
    dist.barrier(me.group)
    for at in range(2):
        dist.send(me.input(at), group=me.group, group_dst=me.next)
    same(second.wait(), me.input(1))


@case(gloo=False)
def send_to_self(me):
    sending = dist.isend(me.input(1), group=me.group, group_dst=me.rank)
    dist.irecv(output := me.output(), group=me.group, group_src=me.rank).wait()
    sending.wait()
    same(output, me.input(1))


@case()
def work_and_futures(me):
    """Only rank 0 is early, so its call must return before the others make theirs."""
    tensors, total = [me.input(me.rank) for _ in range(20)], sum(me.input(rank) for rank in me.all)
    if me.rank != 0:
        dist.recv(torch.empty(1), group=me.group, group_src=0)
    works = [dist.all_reduce(tensor, group=me.group, async_op=True) for tensor in tensors]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    if me.rank == 0:
        assert not works[0].is_completed() and not doubled.done()
        with pytest.raises(RuntimeError, match="timed out"):
            works[0].wait(timedelta(milliseconds=10))
        for rank in me.all[1:]:
            dist.send(torch.ones(1), group=me.group, group_dst=rank)
    dist.broadcast(own := me.input(me.rank), group=me.group, group_src=0)
    assert all(work.wait() for work in works) and isinstance(works[0], dist.Work)
    return same(
        [*tensors, doubled.wait(), *works[1].get_future().wait(), own], [total] * 20 + [total * 2, total, me.input(0)]
    )


@case(gloo=False)
def future_results(me):
    for is_async in False, True:
        options = dist.AllreduceOptions()
        options.asyncOp = is_async
        assert me.group.allreduce([me.input(0)], options).get_future_result().wait() == 0


@case(wait=["work", "future"])
def a_callback_may_wait_for_a_later_collective(me, wait):
    """Rank 0's callback is in place before the others let the first collective end."""
    if me.rank != 0:
        dist.recv(torch.empty(1), group=me.group, group_src=0)
    tensors = [me.input(me.rank) for _ in range(2)]
    first, second = (dist.all_reduce(tensor, group=me.group, async_op=True) for tensor in tensors)
    waited = first.get_future().then(lambda _: second.wait() if wait == "work" else second.get_future().wait())
    if me.rank == 0:
        for rank in me.all[1:]:
            dist.send(torch.ones(1), group=me.group, group_dst=rank)
    waited.wait()
    return same(tensors, [sum(me.input(rank) for rank in me.all)] * 2)


@case(form=["blocking", "async", "coalesced"])
def a_signal_handler_may_make_a_collective(me, form):
    """Rank 0 gets its signal while it waits for the others. They make the same calls with no signal."""
    outer, inner = [me.input(me.rank), me.input(me.rank)], me.input(me.rank + 1)

    def handle(*_):
        dist.all_reduce(inner, group=me.group, async_op=True).wait()

    before = signal.signal(signal.SIGUSR1, handle)
    dist.barrier(me.group)
    if me.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    else:
        time.sleep(0.7)
    if form == "coalesced":
        dist.all_reduce_coalesced(outer, group=me.group)
    else:
        Rank(me.group, (form,)).call(dist.all_reduce, outer[0])
    if me.rank != 0:
        handle()
    signal.signal(signal.SIGUSR1, before)
    return same([outer[0], inner], [sum(me.input(rank + shift) for rank in me.all) for shift in (0, 1)])


@case(dtype=[torch.float32, torch.int64])
@case(sparse_dimensions=[1])
@case(style=[("async",)])
def sparse_all_reduce(me, dtype=torch.float64, sparse_dimensions=2, style=()):
    def sparse(rank):
        """Rank 1 has no entries, and the others have each of theirs twice."""
        once = (me.input(rank, dtype=dtype) * (rank != 1)).to_sparse(sparse_dimensions)
        return torch.sparse_coo_tensor(once.indices().repeat(1, 2), torch.cat([once.values()] * 2), once.shape)

    Rank(me.group, style).call(dist.all_reduce, tensor := sparse(me.rank))
    return same(tensor.to_dense(), sum(sparse(rank).to_dense() for rank in me.all))


@case(gloo=False)
def the_profiler_shows_each_call(me):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(me.input(0), group=me.group)
        dist.broadcast(me.input(0), group=me.group, group_src=0, async_op=True).wait()
        sending = dist.isend(me.input(0), group=me.group, group_dst=me.next)
        dist.recv(me.output(), group=me.group, group_src=me.previous)
        sending.wait()
        time.sleep(0.2 * (me.rank != 0))
        dist.barrier(me.group, async_op=True).wait()
    events = {event.name: event for event in profile.events() if event.name.startswith("nccl_stub:")}
    expected = {f"nccl_stub:{title}": [[7, 3]] for title in ("all_reduce", "broadcast", "send", "recv")}
    assert {name: event.input_shapes for name, event in events.items()} == expected | {"nccl_stub:barrier": []}
    # An event lasts until its work ends, and not just until its call returns.
    assert me.rank != 0 or events["nccl_stub:barrier"].time_range.elapsed_us() > 20_000


@case(gloo=False)
def short_forms_with_a_root(me):
    inputs = [me.input(rank) for rank in me.all]
    me.group.reduce(reduced := me.input(me.rank), 1, ReduceOp.MAX).wait()
    me.group.gather(gathered := [me.output() for _ in me.all if me.rank == 1], me.input(me.rank), 1).wait()
    me.group.scatter(own := me.output(), gathered, 1).wait()
    same(own, inputs[me.rank])
    if me.rank == 1:
        same([reduced, *gathered], [torch.stack(inputs).amax(0), *inputs])


@case()
def short_forms(me):
    me.group.allreduce(tensor := me.input(me.rank), op=ReduceOp.MAX).wait()
    me.group.broadcast(copied := me.input(me.rank), 1).wait()
    me.group.allgather(outputs := [me.output() for _ in me.all], me.input(me.rank)).wait()
    me.group.barrier().wait()
    return same([tensor, copied], [torch.stack(outputs).amax(0), me.input(1)])


@case(gloo=False, style=[(), ("async",), ("async", "strided")])
def unusual_tensors(me, style):
    me, total = Rank(me.group, style), sum(me.input(rank) for rank in me.all)
    me.call(dist.all_reduce, parameter := torch.nn.Parameter(me.input(me.rank)))
    with torch.inference_mode():
        me.call(dist.all_reduce, inferred := me.input(me.rank))
    me.call(dist.all_reduce, pending := functional.all_reduce(me.input(me.rank).contiguous(), "sum", me.group))
    same([parameter.data, inferred, pending + 0], [total, total, total * me.size])
    me.call(dist.all_reduce, negated := (me.input(me.rank) * 1j).conj().imag)
    same(negated, -total)


@case()
def functional_collectives(me):
    input = me.input(me.rank, (2 * me.size, 3))
    inputs = [me.input(rank, input.shape) for rank in me.all]
    results = [
        functional.all_reduce(input, "sum", me.group),
        functional.broadcast(input, 1, me.group),
        functional.all_gather_tensor(input, 0, me.group),
        functional.reduce_scatter_tensor(input, "sum", 0, me.group),
        functional.all_to_all_single(input, None, None, me.group),
        *functional.all_reduce_coalesced([input], "sum", me.group),
    ]
    own = [each.chunk(me.size)[me.rank] for each in inputs]
    expected = [sum(inputs), inputs[1], torch.cat(inputs), sum(own), torch.cat(own), sum(inputs)]
    return same([result + 0 for result in results], expected)


@case()
def distributed_tensors(me):
    mesh, whole = DeviceMesh.from_group(me.group, "cpu"), me.input(0, (7, 5))
    rows = distribute_tensor(me.input(me.rank, whole.shape), mesh, [Shard(0)])
    summed = DTensor.from_local(whole, mesh, [Partial()]).redistribute(mesh, [Shard(0)])
    results = [rows.redistribute(mesh, [Shard(1)]), rows.redistribute(mesh, [Replicate()]), summed]
    return same([result.full_tensor() for result in results], [whole, whole, whole * me.size])


# Training. Beyond 2 ranks, the order of a sum changes its last bits.


def train(me, wrap):
    """Trains a wrapped model on this rank's batches, and returns it with one that saw every rank's."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3)]
    alone = torch.nn.Sequential(*layers)
    model, batches = wrap(copy.deepcopy(alone)), torch.randn(5, me.size, 4, 8)
    for each, rows in (model, me.rank), (alone, slice(None)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            each(batch[rows]).square().mean().backward()
            optimizer.step()
    return [[weights.detach() for weights in each.parameters()] for each in (model, alone)]


@case(keywords=[{}, {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, {"find_unused_parameters": True}])
@case(hook=["allreduce_hook"])
def data_parallel(me, keywords=None, hook=None):
    def wrap(model):
        model.register_buffer("shared", torch.ones(3))
        model = DistributedDataParallel(model, process_group=me.group, **keywords or {})
        if hook:
            model.register_comm_hook(me.group, getattr(default_hooks, hook))
        return model

    weights, expected = train(me, wrap)
    torch.testing.assert_close(weights, expected)
    return weights


@case()
def sparse_gradients(me):
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Embedding(20, 4, sparse=True), torch.nn.Linear(4, 1))
    model = DistributedDataParallel(copy.deepcopy(alone), process_group=me.group)
    batch = torch.randint(20, (me.size, 6))
    model(batch[me.rank]).mean().backward()
    alone(batch).mean().backward()
    assert model.module[0].weight.grad.is_sparse
    gradients, expected = ([weights.grad.to_dense() for weights in each.parameters()] for each in (model, alone))
    torch.testing.assert_close(gradients, expected)
    return gradients


@case(gloo=False)
def callbacks_that_wait_for_collectives(me):
    """PowerSGD's do, and with several buckets they hang on Gloo."""

    def wrap(model):
        model = DistributedDataParallel(model, process_group=me.group, bucket_cap_mb=0.001)
        model.register_comm_hook(
            powerSGD_hook.PowerSGDState(me.group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
        )
        return model

    for weights in train(me, wrap)[0]:
        dist.broadcast(first := weights.clone(), group=me.group, group_src=0)
        same(weights, first)


# With Gloo, PyTorch 2.8 ends with other weights than one process does.
@case(gloo=torch.__version__ >= "2.13")
def fully_sharded(me):
    def wrap(model):
        mesh = DeviceMesh.from_group(me.group, "cpu")
        for module in *model[::2], model:
            fully_shard(module, mesh=mesh)
        return model

    shards, expected = train(me, wrap)
    torch.testing.assert_close(weights := [shard.full_tensor() for shard in shards], expected)
    return weights


@case(gloo=False)
def refusals_leave_the_group_usable(me):
    ones, group = torch.ones(2), me.group
    for kind, cause, call in [
        (NotImplementedError, "(?i)sparse", lambda: dist.broadcast(ones.to_sparse(), 0, group)),
        (ValueError, "sparse torch.float32 with MAX", lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX, group)),
        (NotImplementedError, "PREMUL_SUM", lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0), group)),
        (ValueError, "torch.bool with AVG", lambda: dist.all_reduce(ones.bool(), ReduceOp.AVG, group)),
        (ValueError, "integers", lambda: dist.all_reduce(ones, ReduceOp.BXOR, group)),
        (ValueError, "1 tensors in the list", lambda: dist.all_gather([ones], ones, group)),
        (ValueError, "not a block of 2", lambda: dist.all_gather_into_tensor(torch.ones(9), ones, group)),
        (ValueError, "cannot be split", lambda: dist.all_to_all_single(torch.ones(7), torch.ones(7), group=group)),
        (ValueError, "no rank 9", lambda: group.send([ones], 9, 0)),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    dist.all_reduce(ones, group=group)
    assert ones.tolist() == [me.size] * 2


def compare(ours, gloo):
    """Runs every case on both groups, and returns how many runs there were, and how many were compared."""
    runs = compared = 0
    for index, (name, function, is_gloo_able) in enumerate(CASES):
        for style in [(), ("async",), ("strided",), ("async", "strided")][: 4 if index < STYLED else 1]:
            try:
                result = function(me := Rank(ours, style))
                runs += 1
                # Gloo refuses some strided tensors and garbles others, so it is given the same values contiguous.
                if is_gloo_able:
                    expected = function(Rank(gloo, style[:1] if "async" in style else ()))
                    torch.testing.assert_close(result, expected, **({"rtol": 0, "atol": 0} if me.size == 2 else {}))
                    compared += 1
            except BaseException as error:
                error.add_note(f"in the case {name} {style}")
                raise
    return runs, compared
