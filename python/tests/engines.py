"""What `map_shards` must do on every engine.

A subclass gives the fixture `map_shards(function, parts, **settings)`, which runs 3 ranks on a list of pandas frames.
"""

import os
import signal
import sys
import time
import warnings

import nccl_stub
import numpy as np
import pandas as pd
import pytest
from support import DEADLINE, ROOT, started


def partitions(*lengths):
    ids = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [pd.DataFrame({"id": each, "part": part, "value": each / 2}) for part, each in enumerate(ids)]


class EngineChecks:
    @pytest.mark.parametrize("lengths", [(5, 0, 40, 1, 7, 7, 300), (4, 5, 6), (9,)], ids=str)
    def test_every_row_comes_once_and_partitions_stay_whole(self, map_shards, lengths):
        results = map_shards(lambda comm, shard: (comm.rank, comm.ranks, shard), partitions(*lengths))
        assert [result[:2] for result in results] == [(0, 3), (1, 3), (2, 3)]
        shards = [result[2] for result in results]
        assert sorted(pd.concat(shards).id) == list(range(sum(lengths)))
        assert sum(shard.part.nunique() for shard in shards) == np.count_nonzero(lengths)
        # An empty shard too has the table's columns and types.
        assert all(list(shard) == ["id", "part", "value"] for shard in shards)
        assert all([dtype.kind for dtype in shard.dtypes] == ["i", "i", "f"] for shard in shards)

    def test_a_failure_raises_the_exception_that_began_it(self, map_shards):
        class NoSuchColumn(KeyError):
            pass

        def fail(comm, shard):
            if comm.rank == 1:
                # The peers' reports come first.
                comm.abort("giving up")
                time.sleep(0.3)
                raise NoSuchColumn("price")
            comm.barrier()

        with pytest.raises(NoSuchColumn, match="price") as raised:
            map_shards(fail, partitions(1, 1, 1))
        assert "rank 1" in raised.value.__notes__[-1]

    def test_settings_reach_the_communicator_and_bad_ones_are_refused(self, map_shards):
        found = map_shards(lambda comm, shard: comm.transport((comm.rank + 1) % 3), partitions(3), transport="tcp")
        assert found == ["tcp"] * 3
        with pytest.raises(TypeError, match='no setting "timeuot"'):
            map_shards(print, partitions(3), timeuot=5)

    def test_from_env_warns_in_a_task(self, map_shards):
        def join(comm, shard):
            with warnings.catch_warnings(record=True, action="always") as caught:
                nccl_stub.Communicator.from_env().close()
            return [str(each.message) for each in caught]

        for (message,) in map_shards(join, partitions(3)):
            assert f"nccl_stub.{self.ENGINE}.map_shards" in message
        assert join(None, None) == []

    @pytest.mark.timeout(6 * DEADLINE)
    def test_the_example_trains_on_a_partitioned_parquet_table(self, monkeypatch):
        # A Spark Connect session in this process sets it, and the example makes a session of its own.
        monkeypatch.delenv("SPARK_CONNECT_MODE_ENABLED", raising=False)
        with started([sys.executable, str(ROOT / f"python/examples/{self.ENGINE}_lightgbm.py")]) as child:
            output, errors = child.communicate(timeout=5 * DEADLINE)
        assert child.returncode == 0, output + errors
        ours, one_machine = (float(line.split()[-1]) for line in output.splitlines() if line.startswith("AUC"))
        assert ours > 0.9 and abs(ours - one_machine) < 0.005

    def test_a_killed_worker_ends_the_job_with_its_rank_and_nothing_runs_twice(self, map_shards, tmp_path):
        def die(comm, shard):
            with open(tmp_path / str(comm.rank), "a") as file:
                file.write("ran")
            comm.barrier()
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            comm.barrier()

        start = time.monotonic()
        with pytest.raises(nccl_stub.Error, match="rank 1") as raised:
            map_shards(die, partitions(1, 1, 1))
        assert (raised.value.kind, raised.value.rank) == ("rank_lost", 1) and time.monotonic() - start < DEADLINE
        assert [path.read_text() for path in tmp_path.iterdir()] == ["ran"] * 3


class SlotChecks:
    """For engines that can end a running task, and whose fixture also takes `ranks`. They have 4 slots."""

    SHORTAGE = " 2 free of 4"

    def test_more_ranks_than_slots_is_an_error(self, map_shards):
        with pytest.raises(nccl_stub.Error, match="too few free slots.* 5 ranks"):
            map_shards(print, partitions(3), ranks=5, wait=1)
        with pytest.raises(nccl_stub.InvalidArgumentError, match="ranks=0"):
            map_shards(print, partitions(3), ranks=0)

    def test_slots_that_are_taken_are_an_error(self, map_shards, two_slots_taken):
        with pytest.raises(nccl_stub.Error, match=f"too few free slots.*{self.SHORTAGE}"):
            map_shards(print, partitions(3), wait=5)

    @pytest.mark.parametrize("is_killed", [False, True])
    def test_a_failure_does_not_wait_for_ranks_that_make_no_call(self, map_shards, is_killed):
        def fail(comm, shard):
            if comm.rank < 2:
                time.sleep(10 * DEADLINE)
            elif is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("bad rows")

        with pytest.raises(nccl_stub.Error if is_killed else ValueError, match="rank 2"):
            map_shards(fail, partitions(1, 1, 1))
        # Every slot is free again. Which rank has which rows depends on where the engine keeps the partitions.
        totals = map_shards(lambda comm, shard: comm.all_reduce_value(len(shard)), partitions(2, 2, 2, 2), ranks=4)
        assert totals == [8] * 4

    def test_an_exception_that_cannot_be_pickled_keeps_its_text(self, map_shards):
        class Awkward(Exception):
            def __init__(self, first, second):
                super().__init__(first + second)

        def fail(comm, shard):
            raise Awkward("bad ", "rows")

        with pytest.raises(RuntimeError, match="Awkward: bad rows"):
            map_shards(fail, partitions(3), ranks=1)
