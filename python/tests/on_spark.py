"""The adapter on a real Spark. It is no `test_` file, since only scripts/test-spark installs Spark and confines it.

One process can have only one kind of session, so SPARK_SESSION says which: classic, connect or cluster.
"""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import nccl_stub.spark
import pandas
import pyarrow
import pytest
from engine_fits import (
    FEATURES,
    PARAMS,
    TABLE,
    FitChecks,
    TableChecks,
    assert_same_model,
    cut,
    features,
    rounds_run,
    saboteur,
)
from engines import EngineChecks, SlotChecks
from nccl_stub._engines.line import LineInbox
from nccl_stub._engines.progress import Progress
from pyspark.sql import SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema
from support import DEADLINE

SESSION = os.environ.get("SPARK_SESSION", "classic")


@pytest.fixture(scope="module")
def spark():
    builder = SparkSession.builder.config("spark.ui.enabled", False).config("spark.log.level", "OFF")
    if SESSION == "connect":
        builder = builder.remote("local[4,4]")
    else:
        # Four attempts for each task, as on a cluster.
        builder = builder.master("local[4,4]" if SESSION == "classic" else "local-cluster[2,1,1024]")
    session = builder.getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def table(spark):
    """Makes a frame with a partition for each of a list of pandas frames."""

    def make(parts):
        inferred = pyarrow.Schema.from_pandas(max(parts, key=len), preserve_index=False)
        schema = pyarrow.schema(
            (each.name, "string" if each.type == "large_string" else each.type) for each in inferred
        )
        tables = [pyarrow.Table.from_pandas(part, schema, preserve_index=False) for part in parts]

        def read(batches):
            for batch in batches:
                for index in batch["id"].to_pylist():
                    yield from tables[index].to_batches()

        return spark.range(0, len(parts), 1, len(parts)).mapInArrow(read, from_arrow_schema(schema))

    return make


@pytest.fixture
def map_shards(table):
    def call(function, parts, **settings):
        return nccl_stub.spark.map_shards(function, table(parts), **{"ranks": 3, "timeout": 10 * DEADLINE} | settings)

    return call


@pytest.fixture
def two_slots_taken(spark, tmp_path):
    def wait(batches):
        (tmp_path / str(os.getpid())).touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)
        return batches

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "done").touch)
        pool.submit(spark.range(0, 2, 1, 2).mapInPandas(wait, "id long").collect)
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        yield


def ids(frame, ranks):
    return nccl_stub.spark.map_shards(lambda comm, shard: shard.id.tolist(), frame, ranks=ranks)


class TestMapShards(EngineChecks, SlotChecks):
    ENGINE = "spark"
    SHORTAGE = " in 5 s" if SESSION == "connect" else SlotChecks.SHORTAGE

    def test_partitions_go_to_the_ranks_in_turn(self, spark):
        assert [sorted(each) for each in ids(spark.range(0, 7, 1, 7), 3)] == [[0, 3, 6], [1, 4], [2, 5]]

    def test_frames_that_a_barrier_stage_cannot_read_are_shuffled_first(self, spark):
        union = spark.range(0, 4, 1, 1).union(spark.range(4, 8, 1, 1))
        grouped = spark.range(80).groupBy((functions.col("id") % 8).alias("id")).count()
        for frame, ranks in [(spark.range(0, 8, 1, 4).coalesce(2), 2), (union, 2), (grouped, 1), (grouped, 2)]:
            assert sorted(id for each in ids(frame, ranks) for id in each) == list(range(8))

    def test_a_failure_to_read_names_its_cause(self, spark):
        frame = spark.range(0, 2, 1, 2).withColumn("bad", functions.assert_true(functions.col("id") < 1, "bad row"))
        with pytest.raises(Exception, match="bad row") as raised:
            ids(frame.withColumn("bad", functions.col("bad").cast("int")), 2)
        assert not isinstance(raised.value, nccl_stub.Error)

    def test_a_frame_with_no_rows_is_refused(self, spark):
        with pytest.raises(nccl_stub.InvalidArgumentError, match="no rows"):
            ids(spark.range(5).filter("false"), 2)


def regressor():
    return lightgbm.LGBMRegressor(n_estimators=20, **PARAMS)


class TestFit(FitChecks, TableChecks):
    ADAPTER = nccl_stub.spark

    @staticmethod
    def to_pandas(frame):
        return pandas.DataFrame(frame.collect(), columns=frame.columns)

    @pytest.fixture
    def fit(self, table):
        def call(estimator, parts, label, eval_set=None, **keywords):
            options = {"features": FEATURES, "eval_set": eval_set and table(eval_set), "ranks": 3}
            return nccl_stub.spark.fit(estimator, table(parts), label, **options, **keywords)

        return call

    @pytest.fixture
    def predict(self, table):
        def call(model, parts, method, **arguments):
            scored = self.to_pandas(nccl_stub.spark.predict(model, table(parts), method, **arguments))
            assert scored.id.is_monotonic_increasing
            return scored.drop(columns=parts[0].columns)

        return call

    def test_progress_comes_while_the_stage_runs(self, fit, tmp_path, monkeypatch):
        def await_the_driver(env):
            deadline = time.monotonic() + DEADLINE
            while env.iteration == 2 and not (tmp_path / "shown").exists():
                assert time.monotonic() < deadline
                time.sleep(0.05)

        monkeypatch.setattr(Progress, "show", lambda self, finished: (tmp_path / "shown").touch())
        assert fit(regressor(), [TABLE], "y", callbacks=[await_the_driver]).n_iter_ == 20

    def test_tasks_that_cannot_reach_the_driver_lose_only_a_few_rounds(self, fit, tmp_path, monkeypatch):
        def closed_line():
            inbox = LineInbox()
            inbox.close()
            return inbox

        monkeypatch.setattr(nccl_stub.spark, "LineInbox", closed_line)
        model = fit(regressor(), [TABLE], "y", callbacks=[saboteur(tmp_path, [12])])
        assert_same_model(model, regressor().fit(features(TABLE), TABLE.y))
        assert rounds_run(tmp_path)[3] == 3


@pytest.mark.timeout(10 * DEADLINE)
def test_a_killed_executor_costs_a_few_rounds(table, tmp_path):
    """For the session `cluster`. In the others the executor is the driver."""

    def kill_executor():
        # A task's Python is a child of PySpark's daemon, which is a child of the executor.
        with open(f"/proc/{os.getppid()}/stat") as status:
            executor = int(status.read().rpartition(")")[2].split()[1])
        os.kill(executor, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    assert SESSION == "cluster"
    options = {"features": FEATURES, "ranks": 2, "wait": 2 * DEADLINE}
    callback = saboteur(tmp_path, [12], kill_executor)
    model = nccl_stub.spark.fit(regressor(), table(cut(TABLE, 500)), "y", callbacks=[callback], **options)
    assert_same_model(model, regressor().fit(features(TABLE), TABLE.y))
    assert (tmp_path / "struck-12").exists() and rounds_run(tmp_path)[3] == 2
