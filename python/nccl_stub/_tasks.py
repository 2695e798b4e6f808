"""Notices that the caller runs in a task of Dask, Ray or Spark, without importing any of them."""

import sys
import warnings


def warn_if_in_task() -> None:
    """For `from_env`, when it has found no launcher."""
    if engine := _engine():
        warnings.warn(
            f"Communicator.from_env() gives a world of one inside a {engine} task, which no launcher started: "
            f"use nccl_stub.{engine.lower()}.map_shards to run one rank on each worker",
            RuntimeWarning,
            stacklevel=3,
        )


def _engine() -> str | None:
    if (worker := sys.modules.get("distributed.worker")) and getattr(worker.thread_state, "key", None) is not None:
        return "Dask"
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return "Ray"
    if (spark := sys.modules.get("pyspark.taskcontext")) and spark.TaskContext.get() is not None:
        return "Spark"
    return None
