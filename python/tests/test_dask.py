"""One rank on each worker of a real cluster, on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array
import dask.dataframe
import distributed
import lightgbm
import nccl_stub
import nccl_stub.dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from engine_fits import FEATURES, HELD_OUT, PARAMS, TABLE, FitChecks, assert_same_model, features, saboteur
from engines import EngineChecks
from support import DEADLINE


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 3, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Otherwise the cluster closes a worker for good if it happens to be down 15 s after it was first killed.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def run(client, function, *args, **options):
    return nccl_stub.dask.run(client, function, *args, timeout=10 * DEADLINE, **options)


def frame_of(parts):
    return dask.dataframe.from_delayed(list(map(dask.delayed, parts)), parts[0][:0], verify_meta=False)


def assert_idle(client):
    """No rank is left running, long before its timeout."""
    deadline = time.monotonic() + DEADLINE
    while any(client.run(lambda dask_worker: len(dask_worker.active_keys)).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_results_come_in_rank_order_and_futures_are_resolved(client):
    def gather(comm, own, shared):
        return distributed.get_worker().address, comm.all_gather_object(own + shared)

    workers = sorted(client.nthreads(), reverse=True)[:2]
    results = run(client, gather, client.submit(int, "100"), each=client.map(abs, [-1, -2]), workers=workers)
    assert results == [(worker, [101, 102]) for worker in workers]


def test_two_jobs_share_workers_that_have_one_thread(client):
    with ThreadPoolExecutor(2) as pool:
        jobs = pool.map(lambda job: run(client, lambda comm: comm.all_gather_object(job)), "ab")
    assert list(jobs) == [[[job] * 3] * 3 for job in "ab"]


def test_the_first_real_failure_is_raised(client):
    def fail(comm):
        if comm.rank == 2:
            # The peers' reports reach the client first.
            comm.abort("giving up")
            time.sleep(0.3)
            raise KeyError("no such column")
        comm.barrier()

    with pytest.raises(KeyError, match="no such column") as raised:
        run(client, fail)
    assert "rank 2" in raised.value.__notes__[0]


def test_a_rank_that_never_starts_does_not_leave_the_others_waiting(client):
    def load():
        time.sleep(0.5)
        raise FileNotFoundError("part 1")

    # A worker with a busy thread would only delay its rank, so the failing task runs on that rank's own worker.
    failing = client.submit(load, workers=sorted(client.nthreads())[1])
    with pytest.raises(FileNotFoundError, match="part 1"):
        run(client, lambda comm, part: comm.barrier(), each=[0, failing, 2])
    assert_idle(client)


@pytest.mark.parametrize(
    "options, cause",
    [({"each": [1]}, "expected 3"), ({"workers": []}, "no workers"), ({"workers": ["nowhere"]}, "no worker at")],
)
def test_bad_arguments_are_refused(client, options, cause):
    with pytest.raises(nccl_stub.InvalidArgumentError, match=cause):
        run(client, print, **options)


@pytest.mark.parametrize("ranks", [2, 1], ids=["seen by a peer", "seen by the client"])
def test_a_killed_worker_is_named(client, ranks):
    def die(comm):
        if comm.rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    workers = sorted(client.nthreads())[:ranks]
    with pytest.raises(nccl_stub.Error) as raised:
        run(client, die, workers=workers)
    assert (raised.value.kind, raised.value.rank) == ("rank_lost", ranks - 1)
    while workers[-1] in client.nthreads():
        time.sleep(0.05)
    client.wait_for_workers(3, timeout=DEADLINE)


class TestMapShards(EngineChecks):
    ENGINE = "dask"

    @pytest.fixture
    def map_shards(self, client):
        def call(function, parts, **settings):
            frame = frame_of(parts)
            return nccl_stub.dask.map_shards(client, function, frame, **{"timeout": 10 * DEADLINE} | settings)

        yield call
        client.wait_for_workers(3, timeout=DEADLINE)

    def test_partitions_stay_on_the_workers_that_hold_them(self, client):
        workers = sorted(client.nthreads())
        homes = [2, 0, 2, 2]
        parts = [client.submit(np.full, (5, 2), home, workers=workers[home], pure=False) for home in homes]
        array = dask.array.concatenate([dask.array.from_delayed(part, (5, 2), int) for part in parts]).persist()
        distributed.wait(array)
        held = client.has_what()
        keys = {future.key for future in distributed.futures_of(array)}
        expected = [(5 * len(keys.intersection(held[worker])), 2) for worker in workers]
        assert nccl_stub.dask.map_shards(client, lambda comm, shard: shard.shape, array) == expected

    def test_collections_of_the_same_rows_are_kept_row_for_row(self, client):
        features = dask.array.from_array(np.arange(300).reshape(100, 3), chunks=(30, 2))
        labels = dask.dataframe.from_pandas(pd.Series(np.arange(100) * 3), npartitions=7)
        sparse = features.rechunk((45, 3)).map_blocks(scipy.sparse.csr_matrix)
        groups, others = dask.array.from_array([30, 30, 30, 10], chunks=1), dask.array.arange(11, chunks=6)
        shards = nccl_stub.dask.map_shards(client, lambda comm, *each: each, features, labels, sparse, groups, others)
        for features, labels, sparse, groups, _ in shards:
            assert features[:, 0].tolist() == labels.tolist() and np.array_equal(sparse.toarray(), features)
            assert groups.sum() == len(features)
        assert sorted(label for shard in shards for label in shard[1]) == list(range(0, 300, 3))
        assert sorted(value for shard in shards for value in shard[4]) == list(range(11))

    def test_partitions_with_their_own_categories_are_joined_as_categories(self, client):
        frame = dask.dataframe.from_pandas(pd.DataFrame({"town": list("ccaabb")}), npartitions=3).astype("category")
        one = sorted(client.nthreads())[:1]
        (shard,) = nccl_stub.dask.map_shards(client, lambda comm, shard: shard, frame, workers=one)
        assert list(shard.town) == list("ccaabb") and list(shard.town.cat.categories) == list("abc")

    def test_features_and_labels_from_one_shuffle_stay_together(self, client):
        for table in reordered_tables():
            shards = nccl_stub.dask.map_shards(client, lambda comm, *each: each, table[["id", "day"]], table["y"])
            assert sum(len(labels) for _, labels in shards) == len(TABLE)
            assert all(TABLE.y[rows.id].tolist() == labels.tolist() for rows, labels in shards)


def reordered_tables():
    table = dask.dataframe.from_pandas(TABLE, npartitions=6)
    return [
        table.shuffle("day", shuffle_method="disk"),
        table.sort_values("day"),
        table.map_partitions(lambda part: part.sample(frac=1, ignore_index=True)),
    ]


def regressor():
    return lightgbm.LGBMRegressor(n_estimators=8, **PARAMS)


class TestFit(FitChecks):
    @pytest.fixture
    def fit(self, client):
        def call(estimator, parts, label, eval_set=None, **keywords):
            table = frame_of(parts)
            valid = None if eval_set is None else frame_of(eval_set)
            for name in {"sample_weight", "init_score", "qid"}.intersection(keywords):
                keywords[f"eval_{name}"] = None if valid is None else [valid[keywords[name]]]
                keywords[name] = table[keywords[name]]
            pairs = None if valid is None else [(valid[FEATURES], valid[label])]
            return nccl_stub.dask.fit(client, estimator, table[FEATURES], table[label], eval_set=pairs, **keywords)

        yield call
        client.wait_for_workers(3, timeout=DEADLINE)

    @pytest.fixture
    def predict(self, client):
        def call(model, parts, method, **arguments):
            table = frame_of([part.set_index("id") for part in parts])
            outcome = nccl_stub.dask.predict(model, table, method, **arguments)
            found = pd.DataFrame(outcome.compute())
            assert outcome.npartitions == len(parts) and found.index.tolist() == pd.concat(parts).id.tolist()
            assert list(found.dtypes) == list(pd.DataFrame(outcome._meta).dtypes)
            return found

        return call

    def test_features_and_labels_from_one_shuffle_stay_together(self, client):
        expected = regressor().fit(features(TABLE), TABLE.y)
        for table in reordered_tables():
            assert_same_model(nccl_stub.dask.fit(client, regressor(), table[FEATURES], table["y"]), expected)

    def test_rows_that_were_torn_apart_before_the_call_are_refused(self, client):
        table = dask.dataframe.from_pandas(TABLE, npartitions=3)
        with pytest.raises(nccl_stub.InvalidArgumentError, match="y has the index of its X in another order"):
            nccl_stub.dask.fit(client, regressor(), table[FEATURES], TABLE.y.sample(frac=1, random_state=0))
        with pytest.raises(nccl_stub.InvalidArgumentError, match="y has 5 rows, and its X has 1200"):
            nccl_stub.dask.fit(client, regressor(), table[FEATURES], TABLE.y[:5])

    def test_arrays_from_one_shuffle_are_kept_together_or_refused(self, client):
        numbers = ["day", "unit price", "gaps"]
        expected = regressor().fit(TABLE[numbers].to_numpy(), TABLE.y).predict(HELD_OUT[numbers].to_numpy())
        for table in reordered_tables()[:2]:
            try:
                model = nccl_stub.dask.fit(client, regressor(), table[numbers].values, table["y"].values)
            except nccl_stub.InvalidArgumentError as error:
                assert "persist the frame" in str(error)
                table = table.persist()
                model = nccl_stub.dask.fit(client, regressor(), table[numbers].values, table["y"].values)
            np.testing.assert_allclose(model.predict(HELD_OUT[numbers].to_numpy()), expected, atol=1e-4)

    @pytest.mark.parametrize("block", [np.asarray, scipy.sparse.csr_matrix])
    def test_arrays(self, client, block):
        rows = TABLE[["day", "unit price", "relevance"]].to_numpy()
        lazy = dask.array.from_array(rows, chunks=((700, 0, 500), (2, 1))).map_blocks(block)
        model = lightgbm.LGBMClassifier(n_estimators=3, **PARAMS)
        nccl_stub.dask.fit(client, model, lazy, TABLE.grade.tolist(), eval_set=[(block(rows[:90]), TABLE.grade[:90])])
        assert len(model.evals_result_["valid_0"]["multi_logloss"]) == 3
        assert nccl_stub.dask.predict(model, lazy).compute().tolist() == TABLE.grade.tolist()
        shap = nccl_stub.dask.predict(model, lazy, pred_contrib=True)
        assert shap.shape == (len(rows), 12)
        np.testing.assert_allclose(
            scipy.sparse.csr_matrix(shap.compute()).toarray(), model.predict(rows, pred_contrib=True), atol=1e-9
        )

    def test_groups_need_not_follow_the_partitions(self, client):
        def sizes(labels, predictions, weights, group):
            return "sizes", float(sorted(group) == [1, 99, 500, 600]), True

        table = dask.dataframe.from_pandas(TABLE, npartitions=4)
        X, y = table[FEATURES], table["relevance"]
        group = dask.array.from_array([500, 1, 99, 600], chunks=3)
        ranker = lightgbm.LGBMRanker(n_estimators=1, **PARAMS)
        nccl_stub.dask.fit(client, ranker, X, y, group=group, eval_set=[(X, y)], eval_metric=sizes)
        assert ranker.evals_result_["training"]["sizes"] == [1]
        with pytest.raises(nccl_stub.InvalidArgumentError, match="use qid"):
            nccl_stub.dask.fit(client, ranker, X, y, group=table["day"])

    def test_predict_is_lazy(self, client):
        model = regressor().fit(features(TABLE), TABLE.y)
        unreadable = dask.dataframe.from_delayed([dask.delayed(int)("no rows")], TABLE[:0], verify_meta=False)
        outcome = nccl_stub.dask.predict(model, unreadable)
        with pytest.raises(ValueError, match="no rows"):
            outcome.compute()

    def test_training_goes_on_with_the_workers_that_remain(self, client, tmp_path):
        table = reordered_tables()[1]
        workers = sorted(client.nthreads())[:2]
        options = {"workers": workers, "callbacks": [saboteur(tmp_path, [5])]}
        model = nccl_stub.dask.fit(client, regressor(), table[FEATURES], table["y"], **options)
        assert_same_model(model, regressor().fit(features(TABLE), TABLE.y))
        assert len(set(workers).intersection(client.nthreads())) == 1
        client.wait_for_workers(3, timeout=DEADLINE)
