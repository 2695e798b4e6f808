"""Times a DDP step on NVIDIA's library in its non-blocking mode, directly and through the drop-in.

Usage: python bench_ddp.py FOLDER/libnccl.so.2
"""

import statistics
import time

import torch
from ranks import drop_in, is_rank, join, launch, preloaded

ROUNDS = 2
# A communicator's speed depends on where its threads land, so each launch times several.
GROUPS = 8
WARM_UP = 5
STEPS = 15


def median_step(group: torch.distributed.ProcessGroup) -> float:
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    alone = torch.nn.Sequential(*layers).cuda()
    model = torch.nn.parallel.DistributedDataParallel(alone, device_ids=[0], process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(256, 1024, device="cuda")
    times = []
    for _ in range(WARM_UP + STEPS):
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UP:])


def be_rank() -> None:
    rank, _ = join("nccl")
    for _ in range(GROUPS):
        group = torch.distributed.new_group()
        milliseconds = 1e3 * median_step(group)
        torch.distributed.destroy_process_group(group)
        if rank == 0:
            print(milliseconds)
    torch.distributed.destroy_process_group()


def main() -> None:
    through = preloaded(drop_in(), "forwarded", 2)
    direct = [{"NCCL_HOSTID": own["NCCL_HOSTID"], "TORCH_NCCL_USE_COMM_NONBLOCKING": "1"} for own in through]
    runs = {"NVIDIA's": direct, "through the drop-in": through}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, variables in runs.items():
            times[name] += map(float, launch(variables).split())
    for name, own in times.items():
        print(f"{name}: median {statistics.median(own):.2f} ms of", *(f"{each:.1f}" for each in own))


if __name__ == "__main__":
    be_rank() if is_rank() else main()
