"""The adapter on a real Ray. It is no `test_` file, since only scripts/test-ray installs Ray and confines it."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import nccl_stub.ray
import pandas
import pyarrow
import pytest
import ray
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
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import DEADLINE

NODE = {"num_cpus": 2, "object_store_memory": 200 << 20}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Two nodes of two CPUs, each with its own object store."""
    # Ray asks the clouds' metadata services where it runs, unless it finds this file. The home is the tests' own.
    with open(os.path.expanduser("~/ray_bootstrap_config.yaml"), "x") as file:
        file.write("{}")
    cluster = Cluster()
    cluster.add_node(include_dashboard=False, **NODE)
    cluster.add_node(**NODE)
    ray.init(cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def nodes(cluster):
    return [node.node_id for node in cluster.list_all_nodes()]


def dataset_of(parts):
    return ray.data.from_arrow([pyarrow.Table.from_pandas(part, preserve_index=False) for part in parts])


@pytest.fixture
def map_shards():
    def call(function, parts, **settings):
        return nccl_stub.ray.map_shards(
            function, dataset_of(parts), **{"ranks": 3, "timeout": 10 * DEADLINE} | settings
        )

    return call


@pytest.fixture
def two_slots_taken():
    group = ray.util.placement_group([{"CPU": 2}])
    assert group.wait(DEADLINE)
    yield
    ray.util.remove_placement_group(group)


class TestMapShards(EngineChecks, SlotChecks):
    ENGINE = "ray"

    def test_blocks_go_to_a_rank_on_their_own_node(self, nodes):
        # The blocks are large, since Ray keeps a small object with its owner, and not in a node's store.
        on_second = NodeAffinitySchedulingStrategy(nodes[1], soft=False)
        rows = ray.data.range(200_000, override_num_blocks=4)
        rows = rows.map_batches(lambda batch: batch, batch_size=None, scheduling_strategy=on_second)

        def locate(comm, shard):
            return ray.get_runtime_context().get_node_id(), len(shard)

        assert dict(nccl_stub.ray.map_shards(locate, rows, ranks=2, cpus=2)) == {nodes[0]: 0, nodes[1]: 200_000}

    def test_a_lazy_dataset_is_read_even_if_the_ranks_take_every_cpu(self):
        odd = ray.data.range(100, override_num_blocks=6).filter(lambda row: row["id"] % 2)
        assert sum(nccl_stub.ray.map_shards(lambda comm, shard: int(shard.id.sum()), odd, ranks=4)) == 2500

    def test_a_dataset_with_no_rows_gives_empty_frames(self):
        none = ray.data.range(10).filter(lambda row: False)
        assert nccl_stub.ray.map_shards(lambda comm, shard: len(shard), none, ranks=2) == [0, 0]

    def test_lightgbm_can_read_a_shard(self, tmp_path):
        TABLE[["day", "gaps"]].to_parquet(tmp_path / "table.parquet")
        (shard,) = nccl_stub.ray.map_shards(lambda comm, shard: shard, ray.data.read_parquet(str(tmp_path)), ranks=1)
        assert list(map(str, shard.dtypes)) == ["int64", "float64"]


def regressor():
    return lightgbm.LGBMRegressor(n_estimators=20, **PARAMS)


class TestFit(FitChecks, TableChecks):
    ADAPTER = nccl_stub.ray

    @staticmethod
    def to_pandas(dataset):
        return pandas.DataFrame(dataset.take_all())

    @pytest.fixture
    def table(self):
        return dataset_of

    @pytest.fixture
    def fit(self):
        def call(estimator, parts, label, eval_set=None, **keywords):
            valid = eval_set and dataset_of(eval_set)
            options = {"features": FEATURES, "eval_set": valid, "ranks": 3}
            return nccl_stub.ray.fit(estimator, dataset_of(parts), label, **options, **keywords)

        return call

    @pytest.fixture
    def predict(self):
        def call(model, parts, method, **arguments):
            scored = self.to_pandas(nccl_stub.ray.predict(model, dataset_of(parts), method, **arguments))
            return scored.sort_values("id").drop(columns=parts[0].columns)

        return call

    def test_a_small_parquet_table_is_shared_out(self, tmp_path):
        def note_rows(env):
            (tmp_path / f"rows-{os.getpid()}").write_text(str(env.model.train_set.num_data()))

        TABLE[[*FEATURES, "y"]].to_parquet(tmp_path / "table.parquet")
        dataset = ray.data.read_parquet(str(tmp_path / "table.parquet"), override_num_blocks=1)
        nccl_stub.ray.fit(regressor(), dataset, "y", ranks=3, callbacks=[note_rows])
        assert [path.read_text() for path in tmp_path.glob("rows-*")] == ["400"] * 3


@pytest.mark.timeout(10 * DEADLINE)
def test_a_node_that_comes_for_a_pending_request_is_used(cluster):
    """The test does an autoscaler's part, and takes longer than slots that are merely being freed do."""
    rows = ray.data.range(90)
    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(1) as pool:
        job = pool.submit(nccl_stub.ray.map_shards, lambda comm, shard: len(shard), rows, ranks=3, cpus=2, wait=120)
        while not any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()):
            time.sleep(0.1)
        time.sleep(8)
        added = cluster.add_node(**NODE)
        lengths = job.result()
    cluster.remove_node(added)
    assert any("Waiting up to 120 s" in str(each.message) for each in caught)
    assert len(lengths) == 3 and sum(lengths) == 90


@pytest.mark.timeout(10 * DEADLINE)
def test_training_goes_on_without_a_lost_node_and_with_its_rows(cluster, nodes, tmp_path):
    # The blocks are large, since Ray keeps a small object with its owner, and not in a node's store.
    on_second = NodeAffinitySchedulingStrategy(nodes[1], soft=True)
    table = TABLE[[*FEATURES, "y"]].loc[TABLE.index.repeat(20)]
    dataset = dataset_of(cut(table, 12_000)).map_batches(
        lambda batch: batch, batch_size=None, batch_format="pyarrow", scheduling_strategy=on_second
    )

    callback = saboteur(tmp_path, [12], strike=lambda: time.sleep(10 * DEADLINE))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(nccl_stub.ray.fit, regressor(), dataset, "y", ranks=2, cpus=2, callbacks=[callback], wait=60)
        while not (tmp_path / "struck-12").exists() and not job.done():
            time.sleep(0.05)
        cluster.remove_node(cluster.list_all_nodes()[1], allow_graceful=False)
        model = job.result()
    assert_same_model(model, regressor().fit(features(table), table.y))
    assert rounds_run(tmp_path)[[3, 19]].tolist() == [2, 1]
