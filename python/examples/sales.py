"""The table and the training that the Dask, Ray and Spark examples share."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import lightgbm
import nccl_stub
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

REGIONS = ["east", "north", "south", "west"]


def make(rows: int, seed: int) -> pd.DataFrame:
    """Offers, of which some sold. The regions differ in size, and in how much a price matters."""
    random = np.random.default_rng(seed)
    region = random.choice(len(REGIONS), rows, p=[0.6, 0.3, 0.09, 0.01])
    price, visits = random.lognormal(size=rows), random.poisson(3, rows)
    sold = visits - price * (1 + 2 * region) + random.normal(size=rows) > 0
    return pd.DataFrame({"region": np.take(REGIONS, region), "price": price, "visits": visits, "sold": sold})


@contextmanager
def parquet_table() -> Iterator[str]:
    """The path of a table with a folder for each region, so that no file has more than one."""
    with TemporaryDirectory() as folder:
        make(20_000, seed=0).to_parquet(folder, partition_cols=["region"], index=False)
        yield folder


def features(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[["region", "price", "visits"]].astype({"region": str}).astype({"region": "category"})


def estimator() -> lightgbm.LGBMClassifier:
    return lightgbm.LGBMClassifier(n_estimators=20, num_leaves=15, verbosity=-1)


def train(comm: nccl_stub.Communicator, shard: pd.DataFrame) -> lightgbm.LGBMClassifier:
    """Runs on each worker, with that worker's rows."""
    return nccl_stub.lightgbm.fit(comm, estimator(), features(shard), shard["sold"])


def report(model: lightgbm.LGBMClassifier) -> None:
    whole, held_out = make(20_000, seed=0), make(5_000, seed=1)
    alone = estimator().set_params(n_jobs=1).fit(features(whole), whole["sold"])
    for name, each in [("the workers", model), ("one machine", alone)]:
        print(
            f"AUC from {name}: {roc_auc_score(held_out['sold'], each.predict(features(held_out), raw_score=True)):.4f}"
        )
