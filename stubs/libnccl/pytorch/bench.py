"""Times PyTorch's all-reduce with 2 processes on one GPU: on the drop-in, on Gloo and on NVIDIA's NCCL.

Usage: python bench.py FOLDER/libnccl.so.2

Each figure is the median, in microseconds, of the slower rank's time from the call until the GPU is idle.
"""

import json
import os
import time

import torch
import torch.distributed as dist
from ranks import drop_in, is_rank, join, launch

SIZES = [8, 1 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20]
WARM_UP = 10
SAMPLES = 60


def measure(size: int, rank: int, group: dist.ProcessGroup) -> float:
    tensor = torch.empty(size // 4, device="cuda")
    times = []
    for sample in range(WARM_UP + SAMPLES):
        tensor.fill_(rank + sample)
        torch.cuda.synchronize()
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        assert bool((tensor == 2 * sample + 1).all())
    slower = torch.tensor(times[WARM_UP:])
    dist.all_reduce(slower, dist.ReduceOp.MAX)
    return 1e6 * float(slower.median())


def be_rank() -> None:
    # Gloo on the host lines the ranks up, at the same cost whichever backend is timed.
    rank, _ = join("gloo")
    group = dist.new_group(backend=os.environ["BACKEND"])
    figures = [measure(size, rank, group) for size in SIZES]
    if rank == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


def main() -> None:
    # NVIDIA's library lets ranks share a GPU only if it takes them for separate hosts.
    runs = [
        [{"BACKEND": "nccl", "LD_PRELOAD": drop_in()}] * 2,
        [{"BACKEND": "gloo"}] * 2,
        [{"BACKEND": "nccl", "NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"} for rank in range(2)],
    ]
    columns = [json.loads(launch(run).splitlines()[-1]) for run in runs]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    print(f"{'bytes':>9} {'drop-in':>8} {'Gloo':>8} {'NCCL':>8} {'lead':>6}")
    for size, ours, gloo, nccl in zip(SIZES, *columns, strict=True):
        print(f"{size:9} {ours:8.0f} {gloo:8.0f} {nccl:8.0f} {min(gloo, nccl) / ours:5.1f}x")


if __name__ == "__main__":
    be_rank() if is_rank() else main()
