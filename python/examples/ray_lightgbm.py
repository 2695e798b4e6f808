"""Trains LightGBM on Ray, from a partitioned Parquet table.

pip install ".[ray,lightgbm]" scikit-learn
python python/examples/ray_lightgbm.py
"""

import os

import nccl_stub.ray
import ray
import sales


def main() -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # The workers cannot import this folder's modules.
    ray.cloudpickle.register_pickle_by_value(sales)
    with ray.init("local", num_cpus=2, include_dashboard=False), sales.parquet_table() as path:
        model, *_ = nccl_stub.ray.map_shards(sales.train, ray.data.read_parquet(path), ranks=2)
    sales.report(model)


if __name__ == "__main__":
    main()
