"""Times ranks that compute and reduce beside other busy processes, against blocking sockets and turn by turn.

pip install . numpy && python benches/python/busy_hosts.py
"""

import argparse
import contextlib
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

import nccl_stub
import numpy as np
from common import Floats, join, print_row, sockets_to_rank_0

ROUNDS = 300
HISTOGRAM_BYTES = 12_000


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen(["timeout", "300", "sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def sum_over_sockets(comm: nccl_stub.Communicator, sockets: list[socket.socket], histogram: Floats) -> None:
    """Two ranks swap their histograms. More send theirs to rank 0, which sends back the sum."""
    theirs = np.empty_like(histogram)
    sends_first = comm.ranks == 2 or comm.rank != 0
    if sends_first:
        sockets[0].sendall(histogram.data)
    if comm.ranks > 2 and comm.rank != 0:
        sockets[0].recv_into(histogram.data, 0, socket.MSG_WAITALL)
        return
    for connection in sockets:
        connection.recv_into(theirs.data, 0, socket.MSG_WAITALL)
        histogram += theirs
    if not sends_first:
        for connection in sockets:
            connection.sendall(histogram.data)


def time_rounds(comm: nccl_stub.Communicator, reduce: Callable[[Floats], object], work: Floats) -> float:
    """The slowest rank's microseconds for a round, each with its seconds of `work`."""
    histogram = np.empty(HISTOGRAM_BYTES // 8)
    comm.barrier()
    began = time.perf_counter()
    for seconds in work:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass
        histogram.fill(1)
        reduce(histogram)
        assert histogram[-1] == comm.ranks
    return max(comm.all_gather_object(time.perf_counter() - began)) * 1e6 / len(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    with join(options.ranks) as comm:
        sockets = sockets_to_rank_0(comm, "127.0.0.1")
        random = np.random.default_rng(comm.rank)
        print_row(comm, ["Other busy processes", "Sockets, us", "nccl-stub, us", "Speed-up"], is_header=True)
        for busy in (0, 1, 2, 4):
            theirs = []
            ours = []
            with busy_processes(busy if comm.rank == 0 else 0):
                for _ in range(options.turns):
                    work = random.uniform(20e-6, 200e-6, ROUNDS)
                    theirs.append(time_rounds(comm, lambda data: sum_over_sockets(comm, sockets, data), work))
                    ours.append(time_rounds(comm, comm.all_reduce_in_place, work))
            medians = [f"{statistics.median(times):.0f}" for times in (theirs, ours)]
            print_row(comm, [busy, *medians, f"{np.median(np.divide(theirs, ours)):.2f}"])


if __name__ == "__main__":
    main()
