"""Starts the calling script again as several ranks on one GPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

DEADLINE_SECONDS = 120
STORE = "RANKS_STORE"
WAYS = ["forwarded", "fallen back"]


def is_rank() -> bool:
    return STORE in os.environ


def preloaded(library: str, way: str, ranks: int, **more: str) -> list[dict[str, str]]:
    """Each rank's variables for one of the `WAYS`. A pass shows that the ranks took that way.

    NVIDIA's library refuses ranks that share a GPU, unless it takes them for separate hosts.
    """
    shared = {"LD_PRELOAD": library, **more}
    if way == "fallen back":
        return [shared] * ranks
    return [{**shared, "NCCL_STUB_BACKEND": "nccl", "NCCL_HOSTID": f"rank-{rank}"} for rank in range(ranks)]


def launch(variables: Sequence[Mapping[str, str]], expected: Sequence[int] = ()) -> str:
    """Runs one rank for each set of `variables`, and returns what rank 0 printed. They must end as `expected`, or well."""
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            **os.environ,
            STORE: str(Path(folder, "store")),
            "WORLD_SIZE": str(len(variables)),
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_RAS_ENABLE": "0",
        }
        processes = [
            subprocess.Popen(
                [sys.executable, *sys.argv],
                env={**shared, "RANK": str(rank), **own},
                stdout=subprocess.PIPE if rank == 0 else None,
                text=True,
            )
            for rank, own in enumerate(variables)
        ]
        try:
            output, _ = processes[0].communicate(timeout=DEADLINE_SECONDS)
            codes = [process.wait(timeout=DEADLINE_SECONDS) for process in processes]
        finally:
            for process in processes:
                process.kill()
    if codes != list(expected or [0] * len(codes)):
        sys.exit(f"{output}the ranks ended with {codes}")
    return output


def join(backend: str, **options: Any) -> tuple[int, int]:
    """Joins the process group, and returns this rank and the world size."""
    # Scripts for other clients must not load PyTorch's libraries.
    import torch

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(0)
    torch.distributed.init_process_group(
        backend,
        init_method=Path(os.environ[STORE]).as_uri(),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=60),
        **options,
    )
    return rank, ranks


def drop_in() -> str:
    """The library that the command line names."""
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit(f"usage: {sys.argv[0]} FOLDER/libnccl.so.2")
    return str(Path(sys.argv[1]).resolve())
