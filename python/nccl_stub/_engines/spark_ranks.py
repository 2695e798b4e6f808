"""Runs a function as one rank in each task of a Spark barrier stage, from a classic session or under Spark Connect."""

import base64
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pandas
from pyspark import BarrierTaskContext, cloudpickle
from pyspark.sql import DataFrame, SparkSession

from .. import _outcome
from .._errors import Error, InvalidArgumentError
from .._id import UniqueId
from .._job import RETURN_SECONDS, SLOT_SECONDS, RankTask, check_wait, is_report, lost, noted, wait_until
from .._partitions import OnShards
from .._types import Config

# Spark tells the driver of a failed task only in text.
_RAISED = re.compile(r"nccl-stub rank (\d+) raised <([\w+/=]+)>")
_FAILED_TASK = re.compile(r"barrier task ResultTask\(\d+, (\d+)\)")
_DEATH = re.compile(r"exited unexpectedly|ExecutorLostFailure|TaskKilled|TaskResultLost")
# Spark's refusal of a barrier stage that reads a union or a coalesced frame, and ours of one with other partitions.
_NEEDS_SHUFFLE = re.compile(r"SPARK-24820|nccl-stub needs \d+ tasks")
# As Spark 3.5 ends the tasks of a failed stage, it can kill a Python worker that is back in its pool (SPARK-54217). The
# next task that is given that worker fails as it starts.
_DEAD_WORKER = re.compile(r"Socket is closed\s+at \S+\s+at \S+\.BasePythonRunner\.compute\(")
# A try takes as many workers from the pool as it has tasks, so the dead ones are soon gone.
_MAX_TRIES = 10
# Under Connect, the wait also covers starting Python in each task.
_CONNECT_WAIT_SECONDS = 60.0


class NeedsShuffle(Exception):
    """The frame's own partitions cannot be the ranks."""


def is_connect(value: Any) -> bool:
    """Whether a session or a frame is one of Spark Connect."""
    return any(each.__module__.startswith("pyspark.sql.connect.") for each in type(value).__mro__)


class Slots:
    """Waits, under a limit, for the slots of a barrier stage.

    Spark itself would try for ten minutes if it has too few slots, and wait for ever if they are taken.
    """

    def __init__(self, session: SparkSession, wait: float | None) -> None:
        self.session = session
        if is_connect(session) and session.version.startswith("3."):
            # It cuts the text of a task's failure short, and a rank's exception travels in that.
            raise Error(f"Spark Connect must be 4.0 or later, and this is {session.version}", "unavailable")
        usual_wait = _CONNECT_WAIT_SECONDS if is_connect(session) else SLOT_SECONDS
        self.wait = usual_wait if wait is None else check_wait(wait)

    def require(self, ranks: int) -> None:
        self._require(ranks, self.wait)

    def after_loss(self, ranks: int) -> int:
        """All the `ranks` if their slots are there soon. Otherwise about as many as are free, and at least one."""
        while ranks > 1:
            with suppress(Error):
                self._require(ranks, max(self.wait, RETURN_SECONDS))
                break
            if not is_connect(self.session):
                return min(ranks, max(1, self._count()[0]))
            ranks //= 2
        return ranks

    def _require(self, ranks: int, seconds: float) -> None:
        if is_connect(self.session):
            self._try_a_stage(ranks, seconds)
        elif not wait_until(lambda: self._count()[0] >= ranks, seconds):
            free, total = self._count()
            raise Error(f"too few free slots for {ranks} ranks: Spark has {free} free of {total}", "unavailable")

    def _count(self) -> tuple[int, int]:
        """How many slots are free, and how many there are."""
        # The public status tracker learns of a running task seconds late.
        scala = self.session.sparkContext._jsc.sc()
        total = scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        running = scala.taskScheduler().runningTasksByExecutors().values().mkString(" ")
        return total - sum(map(int, running.split())), total

    def _try_a_stage(self, ranks: int, seconds: float) -> None:
        """Connect does not show the slots, so this gives a barrier stage that does nothing `seconds` to run."""
        tag = f"nccl-stub-{uuid.uuid4().hex}"
        has_ended = threading.Event()
        is_late = threading.Event()

        def interrupt_when_late() -> None:
            # An interrupt that comes before the server knows of the query does nothing, so it is repeated.
            pause = seconds
            while not has_ended.wait(pause):
                is_late.set()
                self.session.interruptTag(tag)
                pause = 1.0

        watcher = threading.Thread(target=interrupt_when_late, name="nccl-stub slots", daemon=True)
        self.session.addTag(tag)
        watcher.start()
        try:
            rows = self.session.range(0, ranks, 1, ranks)
            rows.mapInPandas(lambda batches: batches, "id long", barrier=True).collect()
        except Exception as failure:
            if not is_late.is_set():
                raise
            message = (
                f"too few free slots for {ranks} ranks: Spark did not run that many tasks at once in {seconds:g} s"
            )
            raise Error(message, "unavailable") from failure
        finally:
            has_ended.set()
            watcher.join()
            self.session.removeTag(tag)


def run(function: Callable[..., Any], dataframe: DataFrame, ranks: int, config: Config) -> list[Any]:
    """The results of `function(comm, [shard])`, where each of the frame's `ranks` partitions is a shard."""
    rows = _run_stage(partial(_run_rank, function, dataframe.columns, ranks, config), dataframe)
    if not rows:
        raise InvalidArgumentError("Spark started no ranks, as happens when the frame has no rows at all")
    outcomes = [_outcome.unpack(outcome) for _, outcome in sorted(rows)]
    for rank, (_, error) in enumerate(outcomes):
        if error is not None:
            raise noted(error, rank, _place(rank))
    return [result for result, _ in outcomes]


def _place(rank: int) -> str:
    return f"the worker of barrier task {rank}"


def _run_stage(task: Callable[..., Any], dataframe: DataFrame) -> list[Any]:
    """Each rank's number and outcome."""
    try:
        return _collect(dataframe.mapInPandas(task, "rank int, outcome binary", barrier=True))
    except Exception as failure:
        text = str(failure)
        if raised := _RAISED.search(text):
            _, error = _outcome.unpack(base64.b64decode(raised[2]))
            raise noted(error or failure, int(raised[1]), _place(int(raised[1]))) from None
        if _NEEDS_SHUFFLE.search(text):
            raise NeedsShuffle from failure
        if failed := _FAILED_TASK.search(text):
            rank = int(failed[1])
            if _DEATH.search(text):
                raise lost(rank, _place(rank)) from failure
            noted(failure, rank, _place(rank))
        raise


def _collect(stage: DataFrame) -> list[Any]:
    """The stage's rows. Spark does not retry a barrier stage, so this does, if a task was given a dead worker.

    No rank runs twice, since the ranks begin only after every task has reached `allGather`.
    """
    for _ in range(_MAX_TRIES - 1):
        try:
            return list(stage.collect())
        except Exception as failure:
            if not _DEAD_WORKER.search(str(failure)):
                raise
    return list(stage.collect())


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
