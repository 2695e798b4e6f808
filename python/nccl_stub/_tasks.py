"""Notices that the caller runs in a task of Dask, Ray or Spark, or in a pool's worker, without importing any."""

import sys
import warnings

from . import _native
from ._errors import Error


def refuse_import_by_worker() -> None:
    """Refuses `from_env` in a worker that `multiprocessing` has spawned, while that worker imports the script.

    Such a worker inherits the rank's variables, and would join in the rank's place.
    """
    process = sys.modules.get("multiprocessing.process")
    # By this flag `multiprocessing` itself refuses to start a process from such an import.
    if process and getattr(process.current_process(), "_inheriting", False) and _native.launched_ranks() > 1:
        raise Error(
            "Communicator.from_env() was called while a spawned child process imported the script again. The child "
            "only inherited its parent's variables, and is not a rank: move the call under "
            '`if __name__ == "__main__":`',
            "invalid_config",
        )


def warn_if_in_task() -> None:
    """Warns if the caller runs in an engine's task. `from_env` calls this when it has found no launcher."""
    if engine := _engine():
        warnings.warn(
            f"Communicator.from_env() gives a world of one inside a {engine} task, which no launcher started: "
            f"use nccl_stub.{engine.lower()}.map_shards to run one rank on each worker",
            RuntimeWarning,
            stacklevel=3,
        )


def is_dask_task() -> bool:
    """Whether this very thread runs a task of Dask's. A worker runs unrelated tasks side by side."""
    worker = sys.modules.get("distributed.worker")
    return worker is not None and getattr(worker.thread_state, "key", None) is not None


def _engine() -> str | None:
    if is_dask_task():
        return "Dask"
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
        return "Ray"
    if (spark := sys.modules.get("pyspark.taskcontext")) and spark.TaskContext.get() is not None:
        return "Spark"
    return None
