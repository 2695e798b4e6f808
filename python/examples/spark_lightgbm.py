"""Fits and applies LightGBM on Spark, from a partitioned Parquet table. Spark needs a JDK.

pip install ".[spark,lightgbm]" scikit-learn
python python/examples/spark_lightgbm.py
"""

import os
import sys

import nccl_stub.spark
import sales
from pyspark.sql import SparkSession


def main() -> None:
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False)
    with builder.getOrCreate() as spark, sales.parquet_table() as path:
        table = spark.read.parquet(path)
        model = nccl_stub.spark.fit(sales.estimator(), table, "sold", ranks=2)
        scored = nccl_stub.spark.predict(model, table, "predict_proba").toPandas()
    sales.report(scored["sold"], scored["probability_True"])


if __name__ == "__main__":
    main()
