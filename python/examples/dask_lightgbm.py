"""Trains LightGBM on a Dask cluster, with nccl-stub as its network.

pip install ".[dask,lightgbm]" scikit-learn
python python/examples/dask_lightgbm.py
"""

import lightgbm
import nccl_stub
import nccl_stub.dask
import nccl_stub.lightgbm
import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray
from sklearn.datasets import load_digits

WORKERS = 2
HELD_OUT = 300
PARAMS = {"objective": "multiclass", "num_class": 10, "learning_rate": 0.3, "num_threads": 1, "verbosity": -1}


def train(comm: nccl_stub.Communicator, part: tuple[NDArray[np.float64], NDArray[np.int64]]) -> lightgbm.Booster:
    """Runs on each worker, with that worker's rows."""
    return nccl_stub.lightgbm.train(comm, PARAMS, lightgbm.Dataset(*part), num_boost_round=5)


def main() -> None:
    features, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    test, rest = order[:HELD_OUT], order[HELD_OUT:]
    parts = [(features[rows], labels[rows]) for rows in np.array_split(rest, WORKERS)]

    cluster = LocalCluster(n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        model, *_ = nccl_stub.dask.run(client, train, each=parts)

    accuracy = np.mean(np.argmax(model.predict(features[test]), axis=1) == labels[test])
    print(f"{model.num_trees()} trees on {WORKERS} workers; accuracy on held-out digits: {accuracy:.3f}")


if __name__ == "__main__":
    main()
