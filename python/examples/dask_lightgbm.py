"""Trains LightGBM on Dask, from a partitioned Parquet table.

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
        model, *_ = nccl_stub.dask.map_shards(client, sales.train, dask.dataframe.read_parquet(path))
    sales.report(model)


if __name__ == "__main__":
    main()
