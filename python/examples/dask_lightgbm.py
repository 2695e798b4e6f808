"""Fits and applies LightGBM on Dask, from a partitioned Parquet table.

pip install ".[dask,lightgbm]" "dask[dataframe]" scikit-learn
python python/examples/dask_lightgbm.py
"""

import dask.dataframe
import nccl_stub.dask
import sales
from distributed import Client, LocalCluster


def main() -> None:
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client, sales.parquet_table() as path:
        table = dask.dataframe.read_parquet(path)
        model = nccl_stub.dask.fit(client, sales.estimator(), table.drop(columns="sold"), table["sold"])
        probabilities = nccl_stub.dask.predict(model, table, "predict_proba").compute()
        sales.report(table["sold"].compute(), probabilities[True])


if __name__ == "__main__":
    main()
