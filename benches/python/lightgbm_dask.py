"""Times `nccl_stub.dask.fit` beside `lightgbm.dask` on one local cluster, turn by turn, and gives each model's AUC.

pip install ".[dask,lightgbm]" "dask[dataframe]" scikit-learn && python benches/python/lightgbm_dask.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.dataframe
import distributed
import lightgbm
import nccl_stub.dask
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

COLUMNS = [f"x{index}" for index in range(50)]
HELD_OUT_ROWS = 50_000


def make(rows: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, len(COLUMNS))).astype(np.float32), columns=COLUMNS)
    signal = np.sin(3 * table.x0) + table.x1 * table.x2 + table[COLUMNS[3:13]].sum(axis=1) / 4
    return table.assign(label=(signal + random.normal(size=rows) / 2 > 0).astype(np.int8))


def spread_over(client: distributed.Client, table: pd.DataFrame) -> Any:
    """The table in the workers' memory, with one run of its rows on each."""
    workers = sorted(client.nthreads())
    runs = np.array_split(np.arange(len(table)), len(workers))
    parts = [client.scatter(table.iloc[run], workers=[worker]) for run, worker in zip(runs, workers, strict=True)]
    return dask.dataframe.from_delayed(parts, table[:0], verify_meta=False)


def ours(client: distributed.Client, params: dict[str, Any], table: Any) -> Any:
    return nccl_stub.dask.fit(client, lightgbm.LGBMClassifier(**params), table[COLUMNS], table["label"])


def theirs(client: distributed.Client, params: dict[str, Any], table: Any) -> Any:
    model: Any = lightgbm.DaskLGBMClassifier(client=client, **params)
    return model.fit(table[COLUMNS], table["label"]).to_local()


def auc(model: Any, held_out: pd.DataFrame) -> str:
    return f"{roc_auc_score(held_out.label, model.predict(held_out[COLUMNS], raw_score=True)):.4f}"


def compare(fits: list[Callable[[], Any]], turns: int, held_out: pd.DataFrame) -> list[str]:
    """Each one's median time, and then each one's AUC. A first turn, which imports modules, is not timed."""
    models = [fit() for fit in fits]
    seconds: list[list[float]] = [[] for _ in fits]
    for _ in range(turns):
        for fit, own in zip(fits, seconds, strict=True):
            start = time.perf_counter()
            fit()
            own.append(time.perf_counter() - start)
    return [f"{statistics.median(own):.2f}" for own in seconds] + [auc(model, held_out) for model in models]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    params = {"n_estimators": options.rounds, "force_col_wise": True, "verbosity": -1}
    large = make(options.rows, seed=0)
    held_out = make(HELD_OUT_ROWS, seed=1)
    cases = {
        f"{len(large) // 20:,} x 50": large[: len(large) // 20],
        f"{len(large):,} x 50": large,
        f"{len(large):,} x 50, sorted by a feature": large.sort_values("x1", ignore_index=True),
    }
    rows = []
    cluster = distributed.LocalCluster(
        n_workers=options.workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        for name, table in cases.items():
            spread = spread_over(client, table)
            cells = compare([partial(fit, client, params, spread) for fit in (ours, theirs)], options.turns, held_out)
            alone = lightgbm.LGBMClassifier(**params).fit(table[COLUMNS], table.label)
            rows.append([name, *cells, auc(alone, held_out)])
    # The table comes last, since `lightgbm.dask` prints as it goes.
    header = ["Table", "`fit`, s", "`lightgbm.dask`, s", "`fit`, AUC", "`lightgbm.dask`, AUC", "One machine, AUC"]
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
