"""What the engines share of `fit` and `predict`, with threads for workers."""

import pickle
import queue
import threading

import cloudpickle
import lightgbm
import nccl_stub
import numpy as np
import pandas as pd
import pytest
from engine_fits import FEATURES, HELD_OUT, PARAMS, TABLE, assert_same_model, cut, features, rounds_run, saboteur
from nccl_stub._engines import frames, rows
from nccl_stub._engines.fitting import Fitting
from nccl_stub._engines.line import LineInbox
from nccl_stub._engines.prediction import Predictor
from nccl_stub._engines.spool import Spool
from nccl_stub._partitions import assign
from support import DEADLINE, on_threads, outcomes


class Inbox:
    def __init__(self, is_reachable):
        self.messages = queue.SimpleQueue()
        self.outbox = self
        self.is_reachable = is_reachable

    def open(self):
        return self.messages.put if self.is_reachable else self.refuse

    def refuse(self, message):
        raise ConnectionRefusedError

    def take(self):
        return [self.messages.get() for _ in range(self.messages.qsize())]

    def close(self):
        pass


class Threads:
    """A cluster of three, which has one fewer after each loss."""

    dumps = staticmethod(cloudpickle.dumps)

    def __init__(self, columns, spool=None):
        self.ranks = 3
        self.columns = columns
        self.spool = spool

    def open_inbox(self):
        return Inbox(is_reachable=self.spool is None)

    def run(self, training, config):
        def train(comm):
            shards = [table.iloc[comm.rank :: comm.ranks] for table in (TABLE, HELD_OUT)]
            sets = [{role: shard[names] for role, names in self.columns.items()} for shard in shards]
            return training(comm, sets)

        results = outcomes(self.ranks, train)
        if any(isinstance(result, SystemError) for result in results):
            raise nccl_stub.Error("rank 1 is lost", "rank_lost", 1)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def recover(self, loss):
        self.ranks -= 1


def strike():
    raise SystemError


def fit(estimator, columns=None, spool=None, max_restarts=3, **keywords):
    cluster = Threads({"X": FEATURES, "y": "y"} | (columns or {}), spool)
    Fitting(estimator, keywords, max_restarts, has_queries=False).run(cluster, [1])
    return estimator


def regressor(**params):
    return lightgbm.LGBMRegressor(**PARAMS | {"n_estimators": 24} | params)


def slow_down(env):
    if env.iteration == 3:
        env.model.reset_parameter({"learning_rate": 0.02})


class StopAfter:
    """Its state is all that tells it when to stop."""

    def __init__(self, rounds):
        self.left = rounds

    def __call__(self, env):
        self.left -= 1
        if not self.left:
            raise lightgbm.callback.EarlyStopException(env.iteration, env.evaluation_result_list)


def earlier():
    return regressor(n_estimators=3).fit(features(TABLE), TABLE.y)


CASES = {
    "plain": lambda: (regressor(), {}),
    "rounds by an alias": lambda: (regressor(num_round=22), {}),
    "a schedule": lambda: (
        regressor(),
        {"callbacks": [lightgbm.reset_parameter(eta=np.linspace(0.3, 0.1, 24).tolist())]},
    ),
    "a parameter reset once": lambda: (regressor(), {"callbacks": [slow_down]}),
    "a callback with state": lambda: (regressor(), {"callbacks": [StopAfter(21)]}),
    "early stopping": lambda: (regressor(learning_rate=0.9), {"callbacks": [lightgbm.early_stopping(18)]}),
    "early stopping that is not met": lambda: (regressor(learning_rate=0.9, n_iter_no_change=50), {}),
    "init_model": lambda: (regressor(), {"init_model": earlier()}),
    "init_score": lambda: (regressor(), {"columns": {"init_score": "offset"}}),
    "no more splits": lambda: (regressor(min_split_gain=60, learning_rate=0.9), {}),
    "l1": lambda: (regressor(objective="l1"), {}),
    "classes": lambda: (lightgbm.LGBMClassifier(n_estimators=24, **PARAMS), {"columns": {"y": "grade"}}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_job_that_is_resumed_twice_ends_as_one_that_never_stopped(case, tmp_path):
    estimator, keywords = CASES[case]()
    expected = fit(estimator, **keywords)
    estimator, keywords = CASES[case]()
    keywords["callbacks"] = [saboteur(tmp_path, [12, 17], strike), *keywords.get("callbacks", ())]
    assert_same_model(fit(estimator, **keywords), expected)
    assert (tmp_path / "struck-17").exists() and rounds_run(tmp_path)[3] == 3


@pytest.mark.parametrize(
    "params", [{"boosting_type": "dart"}, {"boosting_type": "rf", "colsample_bytree": 0.7}], ids=str
)
def test_what_lightgbm_cannot_continue_starts_again(params, tmp_path):
    model = fit(regressor(**params), callbacks=[saboteur(tmp_path, [12], strike)])
    assert_same_model(model, fit(regressor(**params)))
    assert rounds_run(tmp_path)[0] == 3 + 2


def test_a_callback_that_cannot_be_saved_starts_again(tmp_path):
    class Locking(StopAfter):
        def __call__(self, env):
            self.lock = threading.Lock()
            super().__call__(env)

    model = fit(regressor(), callbacks=[Locking(9), saboteur(tmp_path, [5], strike)])
    assert model.best_iteration_ == 9 and rounds_run(tmp_path)[3] == 3 + 2


def test_restarts_are_bounded_and_the_model_so_far_is_kept(tmp_path):
    with pytest.raises(nccl_stub.Error, match="max_restarts is 1") as raised:
        fit(regressor(), max_restarts=1, callbacks=[saboteur(tmp_path, [8, 16], strike)])
    saved = raised.value.booster.current_iteration()
    assert raised.value.kind == "rank_lost" and 8 < saved <= 17
    expected = fit(regressor()).predict(features(HELD_OUT), num_iteration=saved)
    np.testing.assert_allclose(raised.value.booster.predict(features(HELD_OUT)), expected, atol=1e-4)


def test_ranks_that_cannot_reach_the_driver_resume_from_their_disks(tmp_path):
    model = fit(regressor(), spool=Spool(lambda: tmp_path), callbacks=[saboteur(tmp_path, [12, 17], strike)])
    assert_same_model(model, fit(regressor()))
    assert rounds_run(tmp_path)[3] == 3 and not list(tmp_path.glob("nccl-stub-*"))


def test_progress_shows_unless_the_estimator_is_quiet(tmp_path, capsys):
    fit(regressor(verbosity=0), callbacks=[saboteur(tmp_path, [12], strike)])
    lines = capsys.readouterr().err.splitlines()
    assert (
        lines[0].startswith("nccl-stub: round 1 of 24, valid_0's l2 ") and lines[-1] == "nccl-stub: trained 24 rounds"
    )
    assert sum("rank 1 is lost. Training goes on" in line for line in lines) == 1
    fit(regressor())
    assert capsys.readouterr().err == ""


def test_the_line_to_the_driver_delivers_and_ends_with_or_without_a_sender(caplog):
    inbox = LineInbox()
    outbox = pickle.loads(pickle.dumps(inbox.outbox))
    send = outbox.open()
    send(b"first")
    send(b"second")
    outbox.close()
    inbox.thread.join(DEADLINE)
    assert inbox.take() == [b"first", b"second"]
    inbox.close()
    unused = LineInbox()
    unused.close()
    assert unused.has_sender.is_set() and not caplog.records


@pytest.mark.parametrize("seed", range(12))
def test_rows_are_evened_out_and_queries_are_whole(seed):
    random = np.random.default_rng(seed)
    ranks = int(random.integers(2, 6))
    table = TABLE if seed % 2 else TABLE.assign(query=np.sort(random.integers(60, size=len(TABLE))))
    shards = cut(table, *np.sort(random.choice([0, 3, 40, 900, len(table)], ranks - 1)))
    has_queries = seed % 3 > 0

    def prepare(comm):
        shard = shards[comm.rank]
        own = {"X": shard[["id", "town"]], "y": shard.id} | ({"qid": shard["query"]} if has_queries else {})
        rows.prepare(comm, [own])
        return own

    prepared = on_threads(ranks, prepare)
    assert sorted(np.concatenate([own["y"] for own in prepared])) == table.id.tolist()
    queries = []
    for own in prepared:
        assert own["X"].id.tolist() == own["y"].tolist() and own["X"].town.tolist() == table.town[own["y"]].tolist()
        assert own["X"].town.dtype == "category" and len(own["y"]) <= 1.2 * len(table) / ranks
        if has_queries:
            queries += [set(ids) for ids in np.split(table["query"].to_numpy()[own["y"]], np.cumsum(own["group"])[:-1])]
    assert not has_queries or sorted(map(list, queries)) == [[query] for query in np.unique(table["query"])]


@pytest.mark.parametrize("ids", [[1.0, np.nan], ["a", None]], ids=str)
def test_a_missing_query_id_is_refused(ids):
    with pytest.raises(ValueError, match="missing query ids"):
        on_threads(2, lambda comm: rows.prepare(comm, [{"X": np.ones((2, 1)), "y": [0, 1], "qid": pd.Series(ids)}]))


def test_partitions_leave_a_worker_that_has_too_many():
    assert assign([5] * 6, [[0]] * 6, 3) == [0] * 6
    assert sorted(assign([5] * 6, [[0]] * 6, 3, evenly=True)) == [0, 0, 1, 1, 2, 2]
    assert assign([5, 6, 5], [[2], [0], [1]], 3, evenly=True) == [2, 0, 1]


def test_arrow_backed_frames_become_ones_that_lightgbm_reads():
    table = TABLE[FEATURES].assign(flag=[True, None, False] * 400).convert_dtypes(dtype_backend="pyarrow")
    converted = frames.numpy_backed(table)
    assert [dtype.kind for dtype in converted.dtypes] == ["i", "f", "f", "O", "O"]
    readable = frames.readable(converted, frames.categorical_columns(converted))
    pd.testing.assert_frame_equal(readable, features(TABLE).assign(flag=[1, np.nan, 0] * 400), check_categorical=False)
    with pytest.raises(ValueError, match="the column 'when' holds datetime"):
        frames.readable(pd.DataFrame({"when": pd.to_datetime(["2020-01-01"])}), [])


@pytest.mark.parametrize("blank", [["town"], ["gaps"], ["gaps", "town"], ["grade", "gaps"]], ids=str)
@pytest.mark.parametrize("dtype", [object, float, "string"])
def test_a_column_with_no_value_in_a_partition_is_read_as_in_training(blank, dtype):
    def typed(table):
        return table[[*FEATURES, "grade"]].astype({"town": "category", "grade": "category"})

    model = regressor().fit(typed(TABLE), TABLE.y)
    partition = HELD_OUT[[*FEATURES, "grade"]].assign(
        **{name: pd.Series(None, HELD_OUT.index, dtype) for name in blank}
    )
    expected = model.predict(typed(HELD_OUT.assign(**dict.fromkeys(blank, np.nan))))
    np.testing.assert_array_equal(Predictor(model, "predict", {})(partition), expected)
