"""Times `nccl_stub.lightgbm.train` against the raw hook on tidy shards, from the Dataset to the model, turn by turn.

pip install ".[lightgbm]" scikit-learn && python benches/python/lightgbm_shards.py
"""

import argparse
import statistics
import time
from typing import Any

import lightgbm
import nccl_stub
import nccl_stub.lightgbm
import numpy as np
import scipy.sparse
from common import join, print_row
from lightgbm_network import Rows, large_table
from sklearn.datasets import load_digits


def one_hot_table(rank: int, rows: int) -> Rows:
    """20 columns of 50 categories each, which LightGBM bundles again."""
    codes = np.random.default_rng(rank).integers(50, size=(rows, 20))
    parts = np.ones(codes.size), (codes + 50 * np.arange(20)).ravel(), 20 * np.arange(rows + 1)
    return scipy.sparse.csr_matrix(parts, (rows, 1000)), (codes[:, :8] % 3 == 0).sum(1) > 2


def seconds(comm: nccl_stub.Communicator, params: dict[str, Any], rows: Rows, *, is_raw: bool) -> float:
    comm.barrier()
    start = time.perf_counter()
    if is_raw:
        with nccl_stub.lightgbm.network(comm) as distributed:
            lightgbm.train(params | distributed, lightgbm.Dataset(*rows))
    else:
        nccl_stub.lightgbm.train(comm, params, lightgbm.Dataset(*rows))
    return max(comm.all_gather_object(time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rows", type=int, default=300_000, help="of the large tables, over all ranks")
    options = parser.parse_args()
    with join(options.ranks) as comm:
        digits = tuple(part[comm.rank :: comm.ranks].copy() for part in load_digits(return_X_y=True))
        dense, sparse = (make(comm.rank, options.rows // comm.ranks) for make in (large_table, one_hot_table))
        amounts = dense[0], dense[0][:, :5].sum(axis=1) + dense[1]
        shared: dict[str, Any] = {"objective": "binary", "num_iterations": 50, "force_col_wise": True, "verbosity": -1}
        print_row(comm, [f"{comm.ranks} ranks, 50 rounds", "Raw hook, s", "train, s", "Ratio"], is_header=True)
        cases: list[tuple[str, Any, dict[str, Any]]] = [
            ("Digits", digits, {"objective": "multiclass", "num_class": 10}),
            (f"{options.rows:,} x 50", dense, {}),
            (f"{options.rows:,} x 50, l2", amounts, {"objective": "l2"}),
            (f"{options.rows:,} x 50, l1", amounts, {"objective": "l1"}),
            (f"{options.rows:,} x 1,000, one-hot", sparse, {}),
        ]
        for name, rows, params in cases:
            turns = [
                [seconds(comm, shared | params, rows, is_raw=is_raw) for is_raw in (True, False)]
                for _ in range(options.turns)
            ]
            ratio = statistics.median(ours / raw for raw, ours in turns)
            print_row(comm, [name, *(f"{each:.2f}" for each in np.median(turns, axis=0)), f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
