"""Runs a function as one rank in each task of a Spark barrier stage, over the partitions of a frame."""

import base64
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, Unpack

import pandas
from pyspark import BarrierTaskContext, SparkContext, cloudpickle
from pyspark.sql import DataFrame, functions

from . import _outcome
from ._errors import Error, InvalidArgumentError
from ._id import UniqueId
from ._job import SLOT_SECONDS, RankTask, check_count, check_settings, is_report, lost, noted
from ._partitions import OnShards
from ._types import Config

__all__ = ["map_shards"]

T = TypeVar("T")

# Spark tells the driver of a failed task only in text.
_RAISED = re.compile(r"nccl-stub rank (\d+) raised <([\w+/=]+)>")
_FAILED_TASK = re.compile(r"barrier task ResultTask\(\d+, (\d+)\)")
_DEATH = re.compile(r"exited unexpectedly|ExecutorLostFailure|TaskKilled|TaskResultLost")
# Spark's refusal of a barrier stage that reads a union or a coalesced frame, and ours of one with other partitions.
_NEEDS_SHUFFLE = re.compile(r"SPARK-24820|nccl-stub needs \d+ tasks")


def map_shards(function: Callable[..., T], dataframe: DataFrame, *, ranks: int, **config: Unpack[Config]) -> list[T]:
    """Calls `function(comm, shard)` in `ranks` barrier tasks, and returns the results in rank order.

    A shard is one pandas frame, which has no rows if the task got none. If `dataframe` has `ranks` partitions, each
    is read where it is. Otherwise Spark moves whole partitions to the ranks, in turn. The other keywords are the
    communicator's settings.

    A failure raises the exception that began it, and not a peer's report of it. Too few free slots or a lost worker
    raises `Error`. Either way the other tasks are ended. No rank is run twice.
    """
    ranks = check_count("ranks", ranks)
    check_settings(config)
    if not isinstance(dataframe, DataFrame):
        raise TypeError(f"expected a pyspark.sql.DataFrame, not {type(dataframe).__name__}")
    _check_slots(dataframe.sparkSession.sparkContext, ranks)
    task = partial(_run_rank, function, dataframe.columns, ranks, config)
    rows = _run_stage(task, dataframe) if dataframe.rdd.getNumPartitions() == ranks else None
    if rows is None:
        rows = _run_stage(task, _regroup(dataframe, ranks))
    if not rows:
        raise InvalidArgumentError("Spark started no ranks, as happens when the frame has no rows at all")
    outcomes = [_outcome.unpack(outcome) for _, outcome in sorted(rows)]
    for rank, (_, error) in enumerate(outcomes):
        if error is not None:
            raise noted(error, rank, _place(rank))
    return [result for result, _ in outcomes]


def _place(rank: int) -> str:
    return f"the worker of barrier task {rank}"


def _check_slots(context: SparkContext, ranks: int) -> None:
    """Spark itself would try for ten minutes if it has too few slots, and wait for ever if they are taken."""
    # The public status tracker learns of a running task seconds late.
    scala = context._jsc.sc()
    deadline = time.monotonic() + SLOT_SECONDS
    while True:
        total = scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        running = scala.taskScheduler().runningTasksByExecutors().values().mkString(" ")
        if (free := total - sum(map(int, running.split()))) >= ranks:
            return
        if time.monotonic() > deadline:
            raise Error(f"too few free slots for {ranks} ranks: Spark has {free} free of {total}", "unavailable")
        time.sleep(0.1)


def _regroup(dataframe: DataFrame, ranks: int) -> DataFrame:
    """Puts partition `p` whole into partition `p % ranks`. A plain repartition would tear apart a query's rows."""
    # Spark places a row by the hash of a key, so this finds a key for each place.
    place = functions.pmod(functions.hash("id"), functions.lit(ranks)).alias("place")
    candidates = dataframe.sparkSession.range(0, 64 * ranks, 1, 1).select(place, "id")
    keys = dict(map(tuple, candidates.collect()))
    table = functions.array(*(functions.lit(keys[rank]).cast("long") for rank in range(ranks)))
    keyed = dataframe.withColumn("_nccl_stub_key", table[functions.spark_partition_id() % ranks])
    return keyed.repartition(ranks, "_nccl_stub_key").drop("_nccl_stub_key")


def _run_stage(task: Callable[..., Any], dataframe: DataFrame) -> list[Any] | None:
    """Each rank's number and outcome, or None if these partitions cannot be the ranks."""
    try:
        return list(dataframe.mapInPandas(task, "rank int, outcome binary", barrier=True).collect())
    except Exception as failure:
        text = str(failure)
        if raised := _RAISED.search(text):
            _, error = _outcome.unpack(base64.b64decode(raised[2]))
            raise noted(error or failure, int(raised[1]), _place(int(raised[1]))) from None
        if _NEEDS_SHUFFLE.search(text):
            return None
        if failed := _FAILED_TASK.search(text):
            rank = int(failed[1])
            if _DEATH.search(text):
                raise lost(rank, _place(rank)) from failure
            noted(failure, rank, _place(rank))
        raise


def _run_rank(
    function: Callable[..., Any], columns: list[str], ranks: int, config: Config, batches: Iterator[pandas.DataFrame]
) -> Iterator[pandas.DataFrame]:
    context = BarrierTaskContext.get()
    rank = context.partitionId()
    if len(context.getTaskInfos()) != ranks:
        raise RuntimeError(f"nccl-stub needs {ranks} tasks")
    # Reading comes first, so that Spark sees a failure to read as it is, and tries again before any rank has begun.
    parts = list(batches) or [pandas.DataFrame(columns=columns)]

    def run() -> Any:
        if context.attemptNumber():
            raise Error(f"rank {rank} is lost: Spark ran its task again", "rank_lost", rank)
        # The tasks can reach each other, but perhaps not the driver, so one of them makes the id.
        unique_id = UniqueId.parse(context.allGather(str(UniqueId(**config)) if rank == 0 else "")[0])
        return RankTask(OnShards(function), unique_id, rank, ranks, config).run([parts])

    outcome, error = _outcome.pack(run, cloudpickle.dumps)
    # Only a failed task ends the others, and the driver hears of the first alone. So reports do not fail theirs.
    if error is not None and not is_report(error):
        raise RuntimeError(f"nccl-stub rank {rank} raised <{base64.b64encode(outcome).decode()}>")
    yield pandas.DataFrame({"rank": [rank], "outcome": [outcome]})
