"""Runs unmodified PyTorch on the drop-in with several ranks on one GPU, on NVIDIA's library and fallen back.

Usage: python check.py FOLDER/libnccl.so.2
"""

import copy
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from ranks import WAYS, drop_in, is_rank, join, launch, preloaded
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close


def collectives(rank: int, ranks: int, count: int, dtype: torch.dtype) -> None:
    def data(owner: int, blocks: int = 1) -> torch.Tensor:
        return (torch.arange(count * blocks, device="cuda") % 7 + owner).to(dtype)

    def check(found: torch.Tensor, expected: torch.Tensor) -> None:
        assert_close(found, expected.to(dtype), rtol=0, atol=0)

    every = torch.stack([data(owner) for owner in range(ranks)])
    mine = torch.stack([data(owner, ranks).chunk(ranks)[rank] for owner in range(ranks)])
    root = ranks - 1

    for op, expected in [(dist.ReduceOp.SUM, every.sum(0)), (dist.ReduceOp.MAX, every[-1])]:
        dist.all_reduce(tensor := data(rank), op)
        check(tensor, expected)
    if dtype.is_floating_point:
        dist.all_reduce(tensor := data(rank), dist.ReduceOp.AVG, async_op=True).wait()
        check(tensor, every.mean(0))
    dist.broadcast(tensor := data(rank), root)
    check(tensor, every[root])
    dist.reduce(tensor := data(rank), root)
    check(tensor, every.sum(0) if rank == root else data(rank))
    dist.all_gather_into_tensor(tensor := torch.empty_like(every), data(rank))
    check(tensor, every)
    dist.reduce_scatter_tensor(tensor := data(0), data(rank, ranks))
    check(tensor, mine.sum(0))
    dist.all_to_all_single(tensor := data(0, ranks), data(rank, ranks))
    check(tensor, mine.flatten())
    tensor = torch.zeros_like(every)
    dist.gather(data(rank), list(tensor) if rank == root else None, root)
    check(tensor, every * (rank == root))
    dist.scatter(tensor := data(9), list(every) if rank == root else None, root)
    check(tensor, every[rank])
    after, before, tensor = (rank + 1) % ranks, (rank - 1) % ranks, data(9)
    ring = [dist.P2POp(dist.isend, data(rank), after), dist.P2POp(dist.irecv, tensor, before)]
    for request in dist.batch_isend_irecv(ring):
        request.wait()
    check(tensor, every[before])


def subgroups_and_objects(rank: int, ranks: int) -> None:
    tensor = torch.tensor([float(rank)], device="cuda")
    if rank % 2:
        dist.recv(tensor, rank - 1)
    else:
        dist.send(tensor, rank + 1)
    assert tensor.item() == rank - rank % 2

    evens = dist.new_group(list(range(0, ranks, 2)))
    if rank % 2 == 0:
        dist.all_reduce(tensor, group=evens)
        assert tensor.item() == sum(range(0, ranks, 2))
    objects = [None] * ranks
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": owner} for owner in range(ranks)]
    dist.barrier(device_ids=[0])


def late_peer(rank: int, ranks: int) -> float:
    """Returns the seconds for which a call holds rank 0, whose peers come 2 seconds later."""
    tensor = torch.ones(1 << 18, device="cuda")
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    time.sleep(2 if rank else 0)
    began = time.perf_counter()
    work = dist.all_reduce(tensor, async_op=True)
    held = time.perf_counter() - began
    assert rank or (held < 0.5 and not work.is_completed())
    work.wait()
    assert tensor.unique().tolist() == [ranks**2]
    return held


def opposite_orders(rank: int, ranks: int) -> None:
    groups = [dist.new_group(), dist.new_group()]
    for count in [1, 1 << 22]:
        pairs = [(torch.full([count], 1.0 + index, device="cuda"), group) for index, group in enumerate(groups)]
        # A group's first call may make its communicator, which waits for the peers on NCCL too.
        for tensor, group in pairs:
            dist.all_reduce(tensor, group=group)
        ordered = reversed(pairs) if rank % 2 else pairs
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in ordered]
        for work in works:
            work.wait()
        assert [tensor.unique().tolist() for tensor, _ in pairs] == [[ranks**2], [2 * ranks**2]]


def replayed_graph(ranks: int) -> None:
    tensor, graph = torch.zeros(1_000_003, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor.add_(1))
    graph.replay()
    graph.replay()
    dist.all_reduce(tensor)
    assert tensor.unique().tolist() == [(ranks + 1) * ranks**2]


def replicated(model: torch.nn.Module) -> torch.nn.Module:
    return torch.nn.parallel.DistributedDataParallel(model, device_ids=[0])


def sharded(model: torch.nn.Module) -> torch.nn.Module:
    for layer in [*(child for child in model.children() if isinstance(child, torch.nn.Linear)), model]:
        fully_shard(layer)
    return model


def train(rank: int, ranks: int, distribute: Callable[[torch.nn.Module], torch.nn.Module]) -> float:
    """Trains on a share of each batch, and returns how far the weights are from training on all of it."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1024), torch.nn.Tanh()]
    start = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 1)).cuda()
    alone = copy.deepcopy(start)
    shared = distribute(copy.deepcopy(start))
    batches = torch.randn(30, 128, 64, device="cuda")
    for model, rows in [(alone, slice(None)), (shared, slice(rank, None, ranks))]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for batch in batches[:, rows]:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch[:, :3].sum(1, keepdim=True)).backward()
            optimizer.step()

    def distance(first: torch.nn.Module, second: torch.nn.Module) -> float:
        whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in second.parameters())
        pairs = zip(first.parameters(), whole, strict=True)
        return max(float((one - other).detach().abs().max()) for one, other in pairs)

    assert distance(alone, start) > 1e-2, "the model did not train"
    assert distance(alone, shared) < 1e-5
    return distance(alone, shared)


def be_rank() -> None:
    # With a device named, PyTorch makes its communicator at once, and makes subgroups by splitting it.
    options = {"device_id": torch.device("cuda:0")} if os.environ["EAGER"] == "1" else {}
    rank, ranks = join("nccl", **options)
    for dtype in [torch.float32, torch.bfloat16, torch.int64]:
        for count in [1, 1021, 1_000_003]:
            collectives(rank, ranks, count, dtype)
    subgroups_and_objects(rank, ranks)
    held = late_peer(rank, ranks)
    opposite_orders(rank, ranks)
    ddp, fsdp = (train(rank, ranks, distribute) for distribute in [replicated, sharded])
    replayed_graph(ranks)
    if rank == 0:
        print(f"ok; an early call took {1e6 * held:.0f} us; weights within {ddp:.1e} (DDP) and {fsdp:.1e} (FSDP2)")
    dist.destroy_process_group()


def main() -> None:
    library = drop_in()
    print(f"PyTorch {torch.__version__}")
    for way in WAYS:
        for ranks, eager, non_blocking in [(2, 0, 0), (4, 0, 0), (4, 1, 0), (2, 1, 1)]:
            settings = {"EAGER": str(eager), "TORCH_NCCL_USE_COMM_NONBLOCKING": str(non_blocking)}
            output = launch(preloaded(library, way, ranks, **settings))
            print(f"{way}, {ranks} ranks, {eager=}, {non_blocking=}: {output}", end="", flush=True)


if __name__ == "__main__":
    be_rank() if is_rank() else main()
