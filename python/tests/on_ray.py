"""`map_shards` on a real Ray. It is no `test_` file, since only scripts/test-ray installs Ray and confines it."""

import nccl_stub.ray
import pyarrow
import pytest
import ray
from engines import EngineChecks, SlotChecks
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import DEADLINE


@pytest.fixture(scope="module", autouse=True)
def nodes():
    """Two nodes of two CPUs, each with its own object store."""
    cluster = Cluster()
    options = {"num_cpus": 2, "object_store_memory": 200 << 20}
    added = [cluster.add_node(include_dashboard=False, **options), cluster.add_node(**options)]
    ray.init(cluster.address)
    yield [node.node_id for node in added]
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def map_shards():
    def call(function, parts, **settings):
        dataset = ray.data.from_arrow([pyarrow.Table.from_pandas(part) for part in parts])
        return nccl_stub.ray.map_shards(function, dataset, **{"ranks": 3, "timeout": 10 * DEADLINE} | settings)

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
