"""Times LightGBM over nccl-stub against its own sockets, in the same processes and turn by turn.

pip install ".[lightgbm]" scikit-learn && python benches/python/lightgbm_network.py
"""

import argparse
import logging
import socket
import statistics
import time
from typing import Any

import lightgbm
import nccl_stub
import nccl_stub.lightgbm
import numpy as np
from common import join, print_row
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Rows = tuple[NDArray[Any], NDArray[Any]]


def large_table(rank: int, rows: int) -> Rows:
    random = np.random.default_rng(rank)
    features = random.standard_normal((rows, 50), np.float32)
    return features, features[:, 0] * features[:, 1] + np.sin(features[:, 2:10]).sum(1) > random.standard_normal(rows)


def train(
    comm: nccl_stub.Communicator, params: dict[str, Any], rows: Rows, *, over_sockets: bool, address: str = "127.0.0.1"
) -> tuple[float, Any]:
    """The slowest rank's seconds from the first round to the last, and the model's predictions.

    Connecting is left out, since LightGBM's sockets often sleep for 200 ms there, and so is binning.
    """
    times: list[float] = []

    def begin(state: lightgbm.callback.CallbackEnv) -> None:
        if not times:
            comm.barrier()
            times.append(time.perf_counter())

    vars(begin)["before_iteration"] = True
    callbacks = [begin, lambda state: times.append(time.perf_counter())]
    if over_sockets:
        with socket.create_server((address, 0)) as reserved:
            ends = comm.all_gather_object(reserved.getsockname())
        # Otherwise LightGBM could connect to a peer's reservation.
        comm.barrier()
        network = {"machines": [f"{host}:{port}" for host, port in ends], "local_listen_port": ends[comm.rank][1]}
        booster = lightgbm.train(params | network, lightgbm.Dataset(*rows), callbacks=callbacks).free_network()
    else:
        with nccl_stub.lightgbm.network(comm, params["tree_learner"]) as distributed:
            booster = lightgbm.train(params | distributed, lightgbm.Dataset(*rows), callbacks=callbacks)
    return max(comm.all_gather_object(times[-1] - times[0])), booster.predict(rows[0][:1000])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the large table, over all ranks")
    parser.add_argument("--threads", type=int, default=1, help="OpenMP threads for each rank")
    options = parser.parse_args()
    lightgbm.register_logger(logging.getLogger("lightgbm"))
    with join(options.ranks) as comm:
        digits = tuple(part[comm.rank :: comm.ranks].copy() for part in load_digits(return_X_y=True))
        large = large_table(comm.rank, options.rows // comm.ranks)
        shared: dict[str, Any] = {"num_iterations": options.rounds, "num_threads": options.threads}
        shared |= {"force_col_wise": True, "verbosity": -1}
        multiclass: dict[str, Any] = {"objective": "multiclass", "num_class": 10}
        title = f"{comm.ranks} ranks, {options.rounds} rounds"
        header = [title, "Sockets, s", "nccl-stub, s", "Speed-up", "Same predictions"]
        print_row(comm, header, is_header=True)
        for name, rows, params in [
            ("digits, data", digits, multiclass | {"tree_learner": "data"}),
            ("digits, voting", digits, multiclass | {"tree_learner": "voting"}),
            (f"{options.rows:,} x 50, data", large, {"objective": "binary", "tree_learner": "data"}),
        ]:
            theirs, ours, are_same = [], [], True
            for _ in range(options.turns):
                their_time, expected = train(comm, shared | params, rows, over_sockets=True)
                our_time, found = train(comm, shared | params, rows, over_sockets=False)
                theirs.append(their_time)
                ours.append(our_time)
                are_same &= np.array_equal(found, expected)
            ratio = statistics.median(np.divide(theirs, ours))
            medians = [f"{statistics.median(times):.3f}" for times in (theirs, ours)]
            print_row(comm, [name, *medians, f"{ratio:.2f}", "yes" if are_same else "no"])


if __name__ == "__main__":
    main()
