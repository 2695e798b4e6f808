"""Starts a benchmark's ranks on loopback, and prints its table."""

import os
import socket
import sys
from collections.abc import Sequence

import nccl_stub
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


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


def sockets_to_rank_0(comm: nccl_stub.Communicator, host: str) -> list[socket.socket]:
    """Plain blocking connections: rank 0's to every other rank, or another rank's one to rank 0, which is on `host`."""
    if comm.rank == 0:
        with socket.create_server((host, 0)) as listener:
            comm.broadcast_object(listener.getsockname()[1])
            sockets = [listener.accept()[0] for _ in range(1, comm.ranks)]
    else:
        port: int = comm.broadcast_object(0)
        sockets = [socket.create_connection((host, port))]
    for connection in sockets:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sockets


def print_row(comm: nccl_stub.Communicator, cells: Sequence[object], *, is_header: bool = False) -> None:
    """Rank 0 prints one row of a Markdown table."""
    if comm.rank == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if is_header:
            print("|---" * len(cells) + "|")
