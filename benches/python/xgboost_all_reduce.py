"""Times an all-reduce of NumPy arrays against XGBoost's collective, in the same processes and turn by turn.

pip install . xgboost-cpu && python benches/python/xgboost_all_reduce.py
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import nccl_stub
import numpy as np
import xgboost
from common import join, print_row
from numpy.typing import NDArray
from xgboost import collective
from xgboost.tracker import RabitTracker

SIZES = [8, 1 << 10, 12_000, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
TURNS = 5


def sample(comm: nccl_stub.Communicator, reduce: Callable[[NDArray[Any]], Any], size: int) -> NDArray[np.float64]:
    """The slowest rank's microseconds for each of several checked calls."""
    values, times = np.empty(size // 4, np.float32), np.empty(max(2, min(200, (32 << 20) // size)))
    for index in range(len(times)):
        values.fill(comm.rank + index)
        comm.barrier()
        start = time.perf_counter()
        result = reduce(values)
        times[index] = time.perf_counter() - start
        if not np.all((values if result is None else result) == sum(range(index, index + comm.ranks))):
            raise SystemExit(f"a sum of {size} bytes is wrong")
    comm.all_reduce_in_place(times, "max")
    return times * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    with join(parser.parse_args().ranks) as comm:
        tracker = RabitTracker(comm.ranks, "127.0.0.1") if comm.rank == 0 else None
        if tracker:
            tracker.start()
        xgboost.set_config(verbosity=0)
        with collective.CommunicatorContext(**comm.broadcast_object(tracker and tracker.worker_args())):
            compare(comm)
        if tracker:
            tracker.wait_for()


def compare(comm: nccl_stub.Communicator) -> None:
    # XGBoost's only all-reduce in Python copies the array first.
    contenders = [lambda values: collective.allreduce(values, collective.Op.SUM), comm.all_reduce_in_place]
    header = [
        f"f32 sum, {comm.ranks} ranks, bytes",
        f"XGBoost {xgboost.__version__}, us",
        "p99",
        "nccl-stub, us",
        "p99",
    ]
    print_row(comm, [*header, "Speed-up"], is_header=True)
    for size in SIZES:
        # The axes are the turn, the contender and the call. The first turn warms up.
        times = np.array([[sample(comm, reduce, size) for reduce in contenders] for _ in range(TURNS + 1)])[1:]
        cells = [f"{np.percentile(times[:, each], share):.1f}" for each in (0, 1) for share in (50, 99)]
        print_row(comm, [f"{size:,}", *cells, f"{np.median(np.divide(*np.median(times, 2).T)):.1f}"])


if __name__ == "__main__":
    main()
