"""Starts a benchmark's ranks on loopback, and prints its table."""

import os
import sys
from collections.abc import Sequence

import nccl_stub


def join(ranks: int) -> nccl_stub.Communicator:
    """This process's communicator. With no launcher, the script first replaces itself with `ranks` copies."""
    if nccl_stub.local_rank() is None:
        environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        launcher = [sys.executable, "-m", "nccl_stub", "run", "-n", str(ranks), "--"]
        os.execve(sys.executable, [*launcher, sys.executable, *sys.argv], environment)
    # The peers' native code prints notes that no setting silences, and they would break up the table.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return nccl_stub.Communicator.from_env(timeout=600)


def print_row(comm: nccl_stub.Communicator, cells: Sequence[object], *, is_header: bool = False) -> None:
    """Rank 0 prints one row of a Markdown table."""
    if comm.rank == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if is_header:
            print("|---" * len(cells) + "|")
