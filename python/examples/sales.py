"""The table and the estimator that the Dask, Ray and Spark examples share."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

REGIONS = ["east", "north", "south", "west"]


def make(rows: int = 20_000) -> pd.DataFrame:
    """Offers, of which some sold. The regions differ in size, and in how much a price matters."""
    random = np.random.default_rng(0)
    region = random.choice(len(REGIONS), rows, p=[0.6, 0.3, 0.09, 0.01])
    price, visits = random.lognormal(size=rows), random.poisson(3, rows)
    sold = visits - price * (1 + 2 * region) + random.normal(size=rows) > 0
    return pd.DataFrame({"region": np.take(REGIONS, region), "price": price, "visits": visits, "sold": sold})


@contextmanager
def parquet_table() -> Iterator[str]:
    """The path of a table with a folder for each region, so that no file has more than one."""
    with TemporaryDirectory() as folder:
        make().to_parquet(folder, partition_cols=["region"], index=False)
        yield folder


def estimator() -> lightgbm.LGBMClassifier:
    return lightgbm.LGBMClassifier(n_estimators=20, num_leaves=15, verbosity=-1)


def report(sold: pd.Series, probability: pd.Series) -> None:
    """Compares the workers' predictions for the table with those of a model from one machine."""
    features = make().astype({"region": "category"})
    labels = features.pop("sold")
    alone = estimator().set_params(n_jobs=1).fit(features, labels)
    print(f"AUC from the workers: {roc_auc_score(sold, probability):.4f}")
    print(f"AUC from one machine: {roc_auc_score(labels, alone.predict(features, raw_score=True)):.4f}")
