"""Has unmodified PyTorch meet a mismatch and a killed rank, on NVIDIA's library and fallen back.

Usage: python failures.py FOLDER/libnccl.so.2
"""

import os
import signal
import time

import torch
import torch.distributed as dist
from ranks import WAYS, drop_in, is_rank, join, launch, preloaded

EXPECTED = {"mismatch": ["ranks disagree", "4 x f32", "4 x i32"], "killed": ["rank 1 is lost"]}


def be_rank(case: str) -> None:
    rank, _ = join("nccl")
    dist.all_reduce(torch.ones(4, device="cuda"))
    torch.cuda.synchronize()
    # Rank 0's first call is over by then.
    time.sleep(0.5)
    if rank == 1 and case == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    began = time.perf_counter()
    try:
        for _ in range(3):
            dist.all_reduce(torch.ones(4, device="cuda", dtype=torch.int32 if rank else torch.float32))
            torch.cuda.synchronize()
    except dist.DistBackendError as error:
        print(f"after {time.perf_counter() - began:.2f} s: {str(error).splitlines()[-1]}", flush=True)
    # PyTorch's own teardown after an error takes a minute.
    os._exit(0)


def main() -> None:
    for way in WAYS:
        for case, words in EXPECTED.items():
            variables = preloaded(drop_in(), way, 2, CASE=case)
            output = launch(variables, expected=[0, -signal.SIGKILL if case == "killed" else 0])
            print(f"{way}, {case}: {output}", end="", flush=True)
            assert all(word in output for word in words)


if __name__ == "__main__":
    be_rank(os.environ["CASE"]) if is_rank() else main()
