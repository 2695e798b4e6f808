"""Fits and applies LightGBM on Ray, from a partitioned Parquet table.

pip install ".[ray,lightgbm]" scikit-learn
python python/examples/ray_lightgbm.py
"""

import os

import nccl_stub.ray
import ray
import sales


def main() -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with ray.init("local", num_cpus=2, include_dashboard=False), sales.parquet_table() as path:
        table = ray.data.read_parquet(path)
        model = nccl_stub.ray.fit(sales.estimator(), table, "sold", ranks=2)
        scored = nccl_stub.ray.predict(model, table, "predict_proba").to_pandas()
    sales.report(scored["sold"], scored["probability_True"])


if __name__ == "__main__":
    main()
