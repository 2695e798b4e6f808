"""Each rank has its own validation rows, and sees the metrics of them all."""

from unittest import mock

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pytest
from nccl_stub._boosting import evaluation
from support import on_threads
from tables import HELD_OUT, PARAMS, TABLE, alone, assert_equal, auc, by, cut, dataset, features, the_same

# Of one class, empty, and of both.
VALID = cut(HELD_OUT.sort_values("y"), 300, 300)
CASES = {
    "regression": ("y", "l1 l2 rmse quantile mape huber fair poisson gamma gamma_deviance tweedie r2"),
    "binary": ("is_high", "auc average_precision binary_logloss binary_error xentropy xentlambda kldiv"),
    "multiclass": ("site", "multi_logloss multi_error auc_mu"),
    "multiclassova": ("site", "auc_mu"),
    "lambdarank": ("is_high", "ndcg map"),
}


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("objective", CASES)
def test_every_metric_is_lightgbms_own_over_all_the_rows(objective, is_weighted):
    label, metrics = CASES[objective]
    params = PARAMS | {"objective": objective, "metric": metrics.split(), "num_iterations": 2}
    params |= {"num_class": 3} if label == "site" else {}

    def make_dataset(shard):
        group = [10] * (len(shard) // 10) if objective == "lambdarank" else None
        X = features(shard).assign(site=shard.site + shard.noise)
        return lightgbm.Dataset(X, shard[label], weight=shard.weight if is_weighted else None, group=group)

    def run(comm):
        train_set = make_dataset(by("day")[comm.rank])
        return nccl_stub.lightgbm.train(comm, params, train_set, valid_sets=[make_dataset(VALID[comm.rank]), train_set])

    models = on_threads(3, run)
    for name, shards in [("valid_0", VALID), ("training", by("day"))]:
        # One machine gives the metrics of this very model, from its scores and one round that changes nothing.
        whole, history = make_dataset(pd.concat(shards)), {}
        whole.set_init_score(models[0].predict(whole.data, raw_score=True))
        still = params | {"min_gain_to_split": 1e30, "num_iterations": 1}
        lightgbm.train(still, whole, valid_sets=[whole], callbacks=[lightgbm.record_evaluation(history)])
        expected = {metric: values[0] for metric, values in history["training"].items()}
        assert all(model.best_score[name] == pytest.approx(expected, rel=1e-5) for model in models)


@pytest.mark.parametrize("metric", ["l2", "None"])
def test_all_ranks_stop_where_one_machine_does(metric):
    params = {"metric": metric, "num_iterations": 100, "learning_rate": 0.9, "early_stopping_round": 2}

    def median_error(predictions, rows):
        return "median", np.median(np.abs(predictions - rows.get_label())), False

    def run(comm):
        valid = dataset(VALID[comm.rank])
        return nccl_stub.lightgbm.train(
            comm, PARAMS | params, dataset(by("town")[comm.rank]), valid_sets=[valid], feval=median_error
        )

    expected = alone(dataset(TABLE), params, valid_sets=[dataset(HELD_OUT)], feval=median_error)
    assert expected.best_iteration < 50
    for model in (models := on_threads(3, run)):
        assert model.best_iteration == expected.best_iteration
        assert model.best_score["valid_0"] == pytest.approx(expected.best_score["valid_0"], rel=1e-4)
    the_same(models)


def test_rows_that_every_rank_holds_count_once():
    def count(predictions, rows):
        return [("rows", len(predictions), True), ("labels", len(rows.get_label()), True)]

    def run(comm):
        shard = by("day")[comm.rank]
        return nccl_stub.lightgbm.train(comm, PARAMS, dataset(shard), valid_sets=[dataset(HELD_OUT)], feval=count)

    for model in on_threads(3, run):
        assert model.best_score["valid_0"]["rows"] == model.best_score["valid_0"]["labels"] == len(HELD_OUT)


def test_a_validation_frame_is_aligned_by_name():
    def run(comm):
        frame = features(HELD_OUT)
        valid_sets = [lightgbm.Dataset(each, HELD_OUT.y) for each in (frame, frame[frame.columns[::-1]])]
        return nccl_stub.lightgbm.train(comm, PARAMS, dataset(by("day")[comm.rank]), valid_sets=valid_sets)

    scores = the_same(on_threads(3, run)).best_score
    assert scores["valid_0"] == scores["valid_1"]


def test_auc_gathers_no_predictions():
    def run(comm):
        params = PARAMS | {"objective": "binary", "metric": "auc"}
        train_set = dataset(by("day")[comm.rank], "is_high")
        return nccl_stub.lightgbm.train(comm, params, train_set, valid_sets=[dataset(VALID[comm.rank], "is_high")])

    with mock.patch.object(evaluation, "gather", wraps=evaluation.gather) as gather:
        model = the_same(on_threads(3, run))
    assert model.best_score["valid_0"]["auc"] == pytest.approx(auc(model))
    assert gather.called and not any(isinstance(call.args[1], np.ndarray) for call in gather.call_args_list)


def test_the_training_sets_auc_does_not_disturb_dart():
    params = {"objective": "binary", "metric": "auc", "boosting": "dart", "drop_rate": 0.5, "skip_drop": 0}

    def run(comm):
        train_set = dataset(by("day")[comm.rank], "is_high")
        return nccl_stub.lightgbm.train(comm, PARAMS | params, train_set, valid_sets=[train_set])

    found = the_same(on_threads(3, run))
    whole = dataset(TABLE, "is_high")
    expected = alone(whole, params, valid_sets=[whole])
    assert_equal(found, expected)
    assert found.best_score["training"] == pytest.approx(expected.best_score["training"])
