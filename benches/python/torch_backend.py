"""The torch.distributed backend against Gloo, on 2 ranks: a blocking f32 all-reduce, and a DDP step.

Needs PyTorch. Both backends run in the same processes, turn by turn. A figure is the median turn's mean.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import common
import nccl_stub.torch
import torch
import torch.distributed as dist

TURNS = 9
TURN_SECONDS = 0.05
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "16 KiB": 16 << 10, "256 KiB": 256 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
WIDTHS = [128, 1024]

Call = Callable[[], object]


def seconds_each(comm: nccl_stub.Communicator, call: Call, repeats: int) -> float:
    """The slower rank's mean."""
    comm.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(comm.all_gather_object(time.perf_counter() - start)) / repeats


def race(comm: nccl_stub.Communicator, name: str, calls: list[Call]) -> None:
    for call in calls:
        seconds_each(comm, call, 5)
    repeats = [max(3, int(TURN_SECONDS / seconds_each(comm, call, 5))) for call in calls]
    turns = [[seconds_each(comm, *each) for each in zip(calls, repeats, strict=True)] for _ in range(TURNS)]
    ours, gloo = map(statistics.median, zip(*turns, strict=True))
    common.print_row(comm, [name, f"{ours * 1e6:.1f}", f"{gloo * 1e6:.1f}", f"{gloo / ours:.1f}x"])


def training_step(width: int, group: dist.ProcessGroup) -> Call:
    """SGD on four square layers, with 32 rows for each rank."""
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with common.join(2) as comm, tempfile.TemporaryDirectory() as folder:
        store = f"file://{comm.broadcast_object(folder)}/store"
        dist.init_process_group("nccl_stub", store, rank=comm.rank, world_size=comm.ranks)
        groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
        common.print_row(comm, [f"PyTorch {torch.__version__}", "nccl_stub, µs", "Gloo, µs", "Ratio"], is_header=True)
        for name, size in SIZES.items():
            tensor = torch.zeros(size // 4)
            race(comm, f"All-reduce, {name}", [partial(dist.all_reduce, tensor, group=group) for group in groups])
        for width in WIDTHS:
            race(comm, f"DDP step, 4 layers of {width}", [training_step(width, group) for group in groups])
        dist.destroy_process_group()
        comm.barrier()


if __name__ == "__main__":
    main()
