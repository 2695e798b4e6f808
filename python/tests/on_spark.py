"""`map_shards` on a real Spark. It is no `test_` file, since only scripts/test-spark installs Spark and confines it."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import nccl_stub.spark
import pytest
from engines import EngineChecks, SlotChecks
from pyspark.sql import SparkSession, functions
from support import DEADLINE


@pytest.fixture(scope="module")
def spark():
    # Four attempts for each task, as on a cluster.
    session = SparkSession.builder.master("local[4,4]").config("spark.ui.enabled", False).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture
def map_shards(spark):
    def call(function, parts, **settings):
        rows = spark.sparkContext.parallelize([list(part.itertuples(False, None)) for part in parts], len(parts))
        frame = spark.createDataFrame(rows.flatMap(iter), "id long, part long, value double")
        return nccl_stub.spark.map_shards(function, frame, **{"ranks": 3, "timeout": 10 * DEADLINE} | settings)

    return call


@pytest.fixture
def two_slots_taken(spark, tmp_path):
    def wait(index):
        (tmp_path / str(index)).touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "done").touch)
        pool.submit(spark.sparkContext.parallelize(range(2), 2).foreach, wait)
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)
        yield


def ids(frame, ranks):
    return nccl_stub.spark.map_shards(lambda comm, shard: shard.id.tolist(), frame, ranks=ranks)


class TestMapShards(EngineChecks, SlotChecks):
    ENGINE = "spark"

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
