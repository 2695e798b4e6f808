"""`fit` against the estimators' own, on one machine."""

import inspect
import pickle

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone
from support import on_threads
from tables import (
    HELD_OUT,
    NUMBERS,
    ROWS,
    TABLE,
    assert_equal,
    assert_refused,
    by,
    cut,
    features,
    rows_seen,
    the_same,
)

OPTIONS = {"n_estimators": 8, "num_leaves": 8, "learning_rate": 0.3, "max_bin": 31, "n_jobs": 1, "verbosity": -1}
GRADES = np.array(["poor", "fair", "good", "best"])


def grades(shard):
    return pd.Series(GRADES[np.digitize(shard.y, [3, 3.7, 4.5])])


def validation_set(X, y):
    """In the newest form that this LightGBM takes."""
    has_new_form = "eval_X" in inspect.signature(lightgbm.LGBMModel.fit).parameters
    return {"eval_X": X, "eval_y": y} if has_new_form else {"eval_set": [(X, y)]}


def fit_both(estimator, shards, arguments):
    """The ranks' estimator and one machine's. `arguments(shard, valid)` gives those of `fit`."""
    valids = cut(HELD_OUT.sort_values("y"), *[200] * (len(shards) - 1))

    def run(comm):
        own = clone(estimator)
        assert nccl_stub.lightgbm.fit(comm, own, **arguments(shards[comm.rank], valids[comm.rank])) is own
        assert own.get_params() == estimator.get_params()
        return pickle.loads(pickle.dumps(own))

    found = the_same(on_threads(len(shards), run))
    expected = clone(estimator).fit(**arguments(pd.concat(shards), pd.concat(valids)))
    assert set(vars(found)) >= set(vars(expected)) - {"_class_weight"}
    assert rows_seen(found.booster_) == ROWS and found.n_features_in_ == expected.n_features_in_
    return found, expected


@pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
@pytest.mark.parametrize("class_weight", [None, "balanced", {"best": 3}])
def test_ranks_may_lack_classes_that_are_text(class_weight):
    def arguments(shard, valid):
        validation = {"eval_set": [(features(valid), grades(valid))], "eval_class_weight": [class_weight]}
        return {"X": features(shard), "y": grades(shard), "eval_metric": "error", "eval_names": ["late"]} | validation

    # With one town to a split, the ranks find no split that one machine has stopped looking for.
    estimator = lightgbm.LGBMClassifier(class_weight=class_weight, max_cat_to_onehot=10, **OPTIONS)
    found, expected = fit_both(estimator, cut(TABLE.sort_values("y"), 0, 100, 900), arguments)
    assert list(found.classes_) == sorted(GRADES)
    # Old versions have no such attribute.
    assert list(getattr(found, "feature_names_in_", ())) == list(getattr(expected, "feature_names_in_", ()))
    assert np.mean(found.predict(features(HELD_OUT)) == expected.predict(features(HELD_OUT))) > 0.99
    assert found.best_score_["late"] == pytest.approx(expected.best_score_["late"], abs=0.003)


def test_a_regressor_with_sparse_rows_initial_scores_and_early_stopping():
    def worst(labels, predictions):
        return "worst", np.abs(labels - predictions).max(), False

    def arguments(shard, valid):
        X, eval_X = (scipy.sparse.csr_matrix(each[NUMBERS].to_numpy()) for each in (shard, valid))
        stopping = {"eval_metric": ["l1", worst], "callbacks": [lightgbm.early_stopping(2, verbose=False)]}
        validation = validation_set(eval_X, valid.y) | {"eval_sample_weight": [valid.weight]}
        return (
            {"X": X, "y": shard.y, "init_score": shard.noise / 10, "categorical_feature": [0]} | validation | stopping
        )

    found, expected = fit_both(lightgbm.LGBMRegressor(**OPTIONS | {"n_estimators": 50}), by("day"), arguments)
    assert_equal(found.booster_, expected.booster_, HELD_OUT[NUMBERS].to_numpy())
    assert found.best_iteration_ == expected.best_iteration_ < 50
    for metric, history in expected.evals_result_["valid_0"].items():
        assert found.evals_result_["valid_0"][metric] == pytest.approx(history, rel=1e-5)


@pytest.mark.parametrize("learner", ["data", "voting"])
def test_a_ranker_keeps_each_query_whole(learner):
    def arguments(shard, valid):
        queries = {"group": [10] * (len(shard) // 10), "eval_group": [[10] * (len(valid) // 10)], "eval_at": [3]}
        validation = validation_set(features(valid), (valid.y * 7).astype(int) % 3)
        return {"X": features(shard), "y": shard.is_high, "sample_weight": shard.weight} | queries | validation

    estimator = lightgbm.LGBMRanker(tree_learner=learner, **OPTIONS)
    found, expected = fit_both(estimator, cut(TABLE.sort_values("day"), 0, 10), arguments)
    assert np.corrcoef(found.predict(features(HELD_OUT)), expected.predict(features(HELD_OUT)))[0, 1] > 0.95
    assert list(found.best_score_["valid_0"]) == ["ndcg@3"]


@pytest.mark.parametrize(
    "estimator, labels, cause",
    [
        (lightgbm.LGBMRegressor(), TABLE.site, "the estimator"),
        (lightgbm.LGBMClassifier(class_weight="balanced"), TABLE.site, "class_weight"),
        (lightgbm.LGBMClassifier(min_child_samples=5), TABLE.site, "min_data_in_leaf"),
        (lightgbm.LGBMClassifier(), TABLE.site.astype(str), "type of the classes"),
        (lightgbm.LGBMClassifier(), TABLE.site.where(TABLE.site > 0), "missing"),
        (object(), TABLE.site, "no LGBMClassifier"),
    ],
)
def test_what_one_rank_gets_wrong_is_told_to_all(estimator, labels, cause):
    def run(comm):
        own, y = (estimator, labels) if comm.rank else (lightgbm.LGBMClassifier(), TABLE.site)
        nccl_stub.lightgbm.fit(comm, own, features(TABLE), y)

    assert_refused(2, run, cause)
